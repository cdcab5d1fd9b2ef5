"""An LSTM written as one cell, and trained compiled, to predict the next value of a sine wave.

One graph serves every length. A Python loop would be unrolled, and compiled again for each.
"""

import torch
from torch import Tensor, nn

from safeops import scan

State = tuple[Tensor, Tensor]


class LSTM(nn.Module):
    def __init__(self, input_dim: int, hidden_dim: int) -> None:
        super().__init__()
        self.from_input = nn.Linear(input_dim, 4 * hidden_dim)
        self.from_hidden = nn.Linear(hidden_dim, 4 * hidden_dim, bias=False)
        self.head = nn.Linear(hidden_dim, input_dim)

    def cell(self, state: State, projected: Tensor) -> tuple[State, Tensor]:
        hidden, memory = state  # [batch, hidden_dim]
        write, forget, candidate, read = (projected + self.from_hidden(hidden)).chunk(4, dim=-1)
        memory = forget.sigmoid() * memory + write.sigmoid() * candidate.tanh()
        hidden = read.sigmoid() * memory.tanh()
        return (hidden, memory), hidden

    def forward(self, x: Tensor) -> Tensor:  # [batch, time, input_dim]
        zeros = x.new_zeros(x.shape[0], self.head.in_features)
        # What doesn't depend on the state stays outside the loop, as one large product.
        _, hidden = scan(self.cell, (zeros, zeros), self.from_input(x), dim=1)
        return self.head(hidden)


def train(model: nn.Module, steps: int, device: str) -> list[float]:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    losses = []
    for step in range(steps):
        time = torch.arange(40 + step % 7, device=device)
        waves = torch.sin(0.3 * time + 6 * torch.rand(8, 1, device=device))[..., None]
        loss = nn.functional.mse_loss(model(waves[:, :-1].contiguous()), waves[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = LSTM(1, 16).to(device)
    model.compile(fullgraph=True, dynamic=True)
    losses = train(model, 60, device)
    print(f"The loss fell from {losses[0]:.3f} to {losses[-1]:.3f}.")
