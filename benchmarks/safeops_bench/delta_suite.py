"""The gated delta rule at the shapes that docs/benchmarks.md reports."""

from collections.abc import Iterator

import torch

from safeops_bench import linear_suite
from safeops_bench.case import Case
from safeops_bench.linear_suite import LONG, NARROW, SMALL, WIDE

GPU_JOBS = [(sizes, "delta") for sizes in (WIDE, LONG, NARROW, SMALL)]
CPU_JOBS = [((1, 8192, 8, 64), "delta")]


def cases(_: dict[str, int], dtype: torch.dtype, device: torch.device) -> Iterator[Case]:
    return linear_suite.run(GPU_JOBS if device.type == "cuda" else CPU_JOBS, dtype, device)
