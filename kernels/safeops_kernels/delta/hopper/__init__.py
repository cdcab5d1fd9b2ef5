"""Gluon kernels for bfloat16 on Hopper. Each has a portable twin one level up, with its formulas.

Triton overlaps loads with work only in a loop over few tiles, and waits for each product before it
goes on. The kernels that take a chunk at a time have too many tiles for that, so in Triton they
mostly wait. Gluon lets them load the next chunk, and run products, while they work on this one.
"""

import torch
import triton

from safeops_kernels.common.hardware import Hardware
from safeops_kernels.common.primitives import INTERPRETED

# Gluon is experimental, and its names change. Other releases of Triton run the portable kernels.
TRITON_RELEASES = ("3.6.", "3.7.", "3.8.", "3.9.")
MAX_HEAD_SIZE = 128


def triton_is_known() -> bool:
    return str(triton.__version__).startswith(TRITON_RELEASES)


def serves(gpu: Hardware, dtype: torch.dtype, *head_sizes: int) -> bool:
    if INTERPRETED or not triton_is_known():
        return False
    is_hopper = gpu.generation == 9 and gpu.fits_large_tiles
    return is_hopper and dtype == torch.bfloat16 and max(head_sizes) <= MAX_HEAD_SIZE
