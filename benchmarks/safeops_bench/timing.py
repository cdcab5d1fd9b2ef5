"""Clocks: wall time with the host's share, and device time by CUDA-graph replay."""

import gc
import time
import warnings
from collections.abc import Callable
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from safeops_bench.results import Timing

BUDGET_SECONDS = 0.5
MIN_RUNS, MAX_RUNS = 5, 200
COPY_BYTES = {"cuda": 2**30}
DEFAULT_COPY_BYTES = 2**28


def seconds(call: Callable[[], object], device: torch.device) -> float:
    """The wall time of one call, until the device has finished it."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    call()
    synchronize()
    return time.perf_counter() - start


def cold_seconds(call: Callable[[], object], device: torch.device) -> float:
    """The same, for a compiled function that has to start from nothing."""
    torch.compiler.reset()
    config: Any = torch.compiler.config
    with config.patch(force_disable_caches=True), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the caches are off
        return seconds(call, device)


def _count_runs(call: Callable[[], object], device: torch.device) -> int:
    return max(MIN_RUNS, min(MAX_RUNS, int(BUDGET_SECONDS / seconds(call, device))))


def _summarise(milliseconds: list[float]) -> Timing:
    low, median, high = torch.tensor(milliseconds).quantile(torch.tensor([0.1, 0.5, 0.9])).tolist()
    return Timing(median, low, high, len(milliseconds))


def wall(call: Callable[[], object], device: torch.device, least_runs: int = 0) -> Timing:
    runs = max(least_runs, _count_runs(call, device))
    return _summarise([1e3 * seconds(call, device) for _ in range(runs)])


@cache
def _ballast(device: torch.device) -> Tensor:
    """Reading this evicts the L2 cache. Writing it would leave write-backs for the timed call."""
    return torch.ones(2 * torch.cuda.get_device_properties(device).L2_cache_size, device=device)


def replay(call: Callable[[], object], device: torch.device) -> Timing:
    """The call captured in a CUDA graph, and replayed from a cold L2 cache."""
    graph, ballast = torch.cuda.CUDAGraph(), _ballast(device)
    with torch.cuda.graph(graph):
        call()
    graph.replay()  # the first replay also uploads the graph
    events = []
    for _ in range(_count_runs(graph.replay, device)):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        ballast.sum()
        start.record()
        graph.replay()
        end.record()
        events.append((start, end))
    torch.cuda.synchronize()
    return _summarise([start.elapsed_time(end) for start, end in events])


def peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    gc.collect()  # or older tensors could be freed during the call, and hide some of it
    if device.type == "cpu":
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            call()
        assert profile.kineto_results is not None
        events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
        return max(accumulate((x.nbytes() for x in events if x.name() == "[memory]"), initial=0))
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    call()
    return torch.cuda.max_memory_allocated(device) - before


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read plus bytes written per second, by a plain copy."""
    source = torch.rand(COPY_BYTES.get(device.type, DEFAULT_COPY_BYTES) // 4, device=device)
    target = source.clone()

    def copy() -> None:
        for _ in range(8):  # enough to hide the host's share
            target.copy_(source)

    return 8 * 2 * source.nbytes / (wall(copy, device).median_ms / 1e3)
