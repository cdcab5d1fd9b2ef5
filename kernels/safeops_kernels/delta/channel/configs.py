"""The tile sizes of the two kernels here. The chunk and the scans' tiles are the delta rule's."""

from typing import NamedTuple

import torch

from safeops_kernels.delta.configs import Blocks


class Config(NamedTuple):
    wy_block_k: int
    wy_registers: int | None  # a cap, so that more programs share a multiprocessor
    gradients: Blocks
    ahead: int = 0
    stages: int = 1
    late: int = 0


# By (dtype, whether there is a beta).
TILES = {
    (torch.bfloat16, False): Config(64, None, Blocks(32, 128)),
    (torch.bfloat16, True): Config(64, None, Blocks(32, 128)),
    (torch.float32, False): Config(32, None, Blocks(32, 32)),
    (torch.float32, True): Config(32, None, Blocks(32, 32)),
}
