"""segment_fsm and TokenFSM at several shapes, and scan beside torch's."""

from collections.abc import Iterator

import torch

from safeops_bench import fsm, machine
from safeops_bench.case import Case

# As [batch, length].
GPU_SIZES = [(8, 4096), (512, 32768), (1, 2**20)]
CPU_SIZES = [(8, 4096), (1, 10**5), (1, 10**6), (1, 10**7)]
STATES = (16, 64, 256)


def cases(_: dict[str, int], dtype: torch.dtype, device: torch.device) -> Iterator[Case]:
    on_cuda = device.type == "cuda"
    shapes = [
        dict(zip(fsm.CPU_SHAPE, x, strict=True)) for x in (GPU_SIZES if on_cuda else CPU_SIZES)
    ]
    for shape in shapes:
        yield from fsm.cases(shape, dtype, device, compiled=False)
    for states in STATES:
        for shape in shapes if on_cuda else shapes[:1]:
            yield from machine.cases(shape | {"states": states}, dtype, device, compiled=False)
    yield from fsm.cases(shapes[0], dtype, device, "scan")
