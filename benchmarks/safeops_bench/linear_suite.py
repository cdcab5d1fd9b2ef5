"""linear_attention at the shapes and in the variants that docs/benchmarks.md reports."""

from collections.abc import Iterator, Sequence

import torch

from safeops_bench import linear
from safeops_bench.case import Case

# As [batch, length, heads, dim].
WIDE, LONG = (8, 4096, 16, 128), (1, 32768, 16, 128)
NARROW, SMALL = (16, 2048, 16, 64), (2, 1024, 16, 128)
BETWEEN = [(4, 4096, 16, 128), (3, 6000, 16, 128), (8, 4096, 16, 64), (2, 16384, 16, 64)]
GPU_JOBS = [
    *((sizes, variant) for variant in ("plain", "decay") for sizes in (WIDE, LONG, NARROW, SMALL)),
    *((sizes, "plain") for sizes in BETWEEN),
    (WIDE, "normalize"),
    (NARROW, "normalize"),
    (LONG, "packed"),
]
CPU_JOBS = [((1, 8192, 8, 64), variant) for variant in linear.VARIANTS if variant != "delta"]


def cases(_: dict[str, int], dtype: torch.dtype, device: torch.device) -> Iterator[Case]:
    return run(GPU_JOBS if device.type == "cuda" else CPU_JOBS, dtype, device)


def run(
    jobs: Sequence[tuple[Sequence[int], str]], dtype: torch.dtype, device: torch.device
) -> Iterator[Case]:
    for sizes, variant in jobs:
        shape = dict(zip(linear.GPU_SHAPE, sizes, strict=True))
        # Uncompiled like the peers, so that wall times compare.
        yield from linear.cases(shape, dtype, device, variant, compiled=False)
