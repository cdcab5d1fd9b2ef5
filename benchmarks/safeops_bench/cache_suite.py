"""KVCache's attention at several shapes, in each variant."""

from collections.abc import Iterator

import torch

from safeops_bench import cache
from safeops_bench.case import Case

# As [batch, capacity, live]. The last has 1 GB live in bfloat16.
DECODES = [(1, 8192, 512), (1, 32768, 32768), (32, 8192, 1024), (32, 8192, 8192)]
GPU_JOBS = [
    *((sizes, variant) for variant in ("plain", "paged") for sizes in DECODES),
    (DECODES[-1], "fp8"),
    ((1, 131072, 512), "roomy"),
    ((16, 131072, 512), "roomy"),
    ((1, 8192, 4096), "prefill"),
]
CPU_JOBS = [
    *(((4, 4096, 512), variant) for variant in ("plain", "paged", "fp8")),
    ((4, 131072, 512), "roomy"),
    ((1, 4096, 1024), "prefill"),
]


def cases(_: dict[str, int], dtype: torch.dtype, device: torch.device) -> Iterator[Case]:
    on_cuda = device.type == "cuda"
    for sizes, variant in GPU_JOBS if on_cuda else CPU_JOBS:
        shape = cache.GPU_SHAPE if on_cuda else cache.CPU_SHAPE
        shape = shape | dict(zip(("batch", "capacity", "live"), sizes, strict=True))
        # Uncompiled like the peers, so that wall times compare.
        yield from cache.cases(shape, dtype, device, variant, compiled=False)
