"""The tile sizes of the kernels here. The chunk and the scans' tiles are the delta rule's."""

from typing import NamedTuple

import torch

from safeops_kernels.delta.configs import Blocks


class Config(NamedTuple):
    wy_block_k: int
    gradients: Blocks


TILES = {torch.bfloat16: Config(64, Blocks(32, 128)), torch.float32: Config(32, Blocks(32, 32))}
