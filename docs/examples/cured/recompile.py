"""The number is in a tensor, so every instance shares the first one's graph."""

import torch
from torch import nn

from safeops.nn import Scalar


class Block(nn.Module):
    def __init__(self, layer_idx):
        super().__init__()
        self.linear = nn.Linear(16, 16)
        self.layer_idx = Scalar(layer_idx)

    def forward(self, x):
        return x + self.linear(x) / (self.layer_idx() + 1)


x = torch.randn(4, 16, requires_grad=True)
for layer_idx in range(4):
    x = torch.compile(Block(layer_idx), fullgraph=True)(x)
