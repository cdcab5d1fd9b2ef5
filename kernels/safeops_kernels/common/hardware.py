"""What the launchers need to know of a device to pick tiles and grids."""

from functools import cache
from typing import Any, NamedTuple

import torch


class Hardware(NamedTuple):
    multiprocessors: int
    shared_memory: int  # bytes that one program may use
    generation: int  # the compute capability's major number

    @property
    def uses_tma(self) -> bool:
        """Hopper alone: for sm_100, Triton 3.6 can't compile a pipelined descriptor store."""
        return self.generation == 9

    @property
    def fits_large_tiles(self) -> bool:
        """Large tiles take up to Hopper's 227 KiB; small ones the 99 KiB of any GPU since sm_80."""
        return self.shared_memory >= 227 * 1024


@cache
def describe(device: torch.device) -> Hardware:
    if device.type != "cuda":
        # The interpreter runs programs one by one, so it plays a very small Hopper.
        return Hardware(multiprocessors=4, shared_memory=227 * 1024, generation=9)
    # Typed loosely because torch's stub lacks the shared-memory field.
    properties: Any = torch.cuda.get_device_properties(device)
    return Hardware(
        properties.multi_processor_count,
        properties.shared_memory_per_block_optin,
        properties.major,
    )


# Triton has these two as well, behind a wrapper that costs microseconds at every launch.


def cdiv(total: int, part: int) -> int:
    return -(-total // part)


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()
