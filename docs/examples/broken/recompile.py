"""Every instance of a module causes a recompilation."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, layer_idx):
        super().__init__()
        self.linear = nn.Linear(16, 16)
        self.layer_idx = layer_idx

    def forward(self, x):
        return x + self.linear(x) / (self.layer_idx + 1)  # the fault: a constant in the graph


x = torch.randn(4, 16, requires_grad=True)
for layer_idx in range(4):
    x = torch.compile(Block(layer_idx), fullgraph=True)(x)
