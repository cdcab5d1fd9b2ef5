"""The step is now one CUDA graph. safeops-check --show-code prints the generated code."""

import torch
from torch import nn

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")


class Sampler(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("counts", torch.zeros(4, 50))

    def forward(self, logits):
        tokens = (logits - 0.1 * self.counts).argmax(1, keepdim=True)
        self.counts.scatter_add_(1, tokens, torch.ones(4, 1))
        return torch.where((tokens == 0).all(), -1, tokens + 1)


sample = torch.compile(Sampler(), mode="reduce-overhead")
for _ in range(5):
    tokens = sample(torch.randn(4, 50))
