"""A block that trains on wrong gradients when compiled. Check it with --compare."""

import torch
import torch.nn.functional as F
from torch import nn

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 64), nn.Linear(64, 16)

    def forward(self, x):
        hidden = F.dropout(F.gelu(self.up(x)), 0.1)
        return x + self.down(hidden)


# The fault: the backward pass recomputes the dropout too, and so it drops other entries.
with torch._functorch.config.patch(activation_memory_budget=0.0):
    torch.compile(Block())(torch.randn(8, 16)).square().mean().backward()
