"""The block saves memory with a checkpoint, which draws the same random numbers again."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 64), nn.Linear(64, 16)

    def branch(self, x):
        return self.down(F.dropout(F.gelu(self.up(x)), 0.1))

    def forward(self, x):
        return x + checkpoint(self.branch, x, use_reentrant=False)


torch.compile(Block())(torch.randn(8, 16)).square().mean().backward()
