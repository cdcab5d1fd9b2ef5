"""Measures a contender: a first call, a check of its result, and only then the clocks.

Wall time includes the host's share. Replay time is the GPU's alone, from a CUDA graph.
"""

import gc
import math
import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from itertools import accumulate, product
from typing import Any

import torch
from torch import Tensor

from safeops import watch
from safeops_bench.harness.case import Case, Contender
from safeops_bench.harness.results import Measurement, Result, Timing
from safeops_bench.harness.tolerance import PEER_TOLERANCE

BUDGET_SECONDS = 0.5
MIN_RUNS, MAX_RUNS = 5, 200
JOB_SECONDS = 12  # A job gets no further run once its runs have taken this long on a GPU.
BACK_TO_BACK = 100  # calls in each run of a host-bound case, which share one sync
GPU_COPY_BYTES, CPU_COPY_BYTES = 2**30, 2**28

Call = Callable[[], object]


def _seconds(call: Call, device: torch.device, calls: int = 1) -> float:
    """The wall time of so many calls, until the device has finished them."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    synchronize()
    return time.perf_counter() - start


def _cold_seconds(call: Call, device: torch.device) -> float:
    """The wall time of a compiled function that has to start from nothing."""
    torch.compiler.reset()
    config: Any = torch.compiler.config
    with config.patch(force_disable_caches=True), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that the caches are off
        return _seconds(call, device)


def _count_runs(seconds_each: float) -> int:
    return max(MIN_RUNS, min(MAX_RUNS, int(BUDGET_SECONDS / seconds_each)))


def _summarise(milliseconds: list[float]) -> Timing:
    low, median, high = torch.tensor(milliseconds).quantile(torch.tensor([0.1, 0.5, 0.9])).tolist()
    return Timing(median, low, high, len(milliseconds))


def wall(call: Call, device: torch.device, least_runs: int = 0, calls: int = 1) -> Timing:
    """The time of one call, from runs of so many calls each."""
    runs = max(least_runs, _count_runs(_seconds(call, device, calls)))
    return _summarise([1e3 * _seconds(call, device, calls) / calls for _ in range(runs)])


@cache
def _l2_flush_buffer(device: torch.device) -> Tensor:
    """Reading this evicts the L2 cache. Writing it would leave write-backs for the timed call."""
    return torch.ones(2 * torch.cuda.get_device_properties(device).L2_cache_size, device=device)


def replay(call: Call, device: torch.device) -> Timing:
    """The call captured in a CUDA graph, and replayed from a cold L2 cache."""
    graph, flush = torch.cuda.CUDAGraph(), _l2_flush_buffer(device)
    with torch.cuda.graph(graph):
        call()
    graph.replay()  # the first replay also uploads the graph
    events = []
    for _ in range(_count_runs(_seconds(graph.replay, device))):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        flush.sum()
        start.record()
        graph.replay()
        end.record()
        events.append((start, end))
    torch.cuda.synchronize()
    return _summarise([start.elapsed_time(end) for start, end in events])


def peak_bytes(call: Call, device: torch.device) -> int:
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


def busy_seconds(call: Call, device: torch.device) -> float:
    """For how long the GPU runs a kernel or a copy. The gaps between them don't count."""
    with torch.autograd.profiler.profile(use_device="cuda", use_cpu=False, use_kineto=True) as run:
        _seconds(call, device)
    assert run.kineto_results is not None
    events = [x for x in run.kineto_results.events() if x.device_type().name == "CUDA"]
    busy = last_end = 0
    for start, end in sorted((x.start_ns(), x.end_ns()) for x in events):
        busy, last_end = busy + max(end - max(start, last_end), 0), max(end, last_end)
    return busy / 1e9


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read plus bytes written per second, by a plain copy."""
    size = GPU_COPY_BYTES if device.type == "cuda" else CPU_COPY_BYTES
    source = torch.rand(size // 4, device=device)
    target = source.clone()
    timing = wall(lambda: target.copy_(source), device, calls=8)  # enough to hide the host's share
    return 2 * source.nbytes / (timing.median_ms / 1e3)


def _check_and_time(case: Case, contender: Contender) -> Measurement:
    found = Measurement(contender.name, skipped=contender.unavailable)
    if (function := contender.function) is None:
        return found
    if contender.compiled:
        torch.compiler.reset()  # or a suite's many shapes would reach the limit on recompiling
        function = torch.compile(function, fullgraph=True, dynamic=False, mode=contender.mode)
    call, device = case.bind(function, contender), case.inputs[0].device

    results = []
    cold = [_cold_seconds(call, device) for _ in range(contender.cold_tries)]
    first = _seconds(lambda: results.append(call()), device)
    found.first_call_s = min(cold, default=first)
    if contender.same_result:
        error = case.error(results[0])
        found.error = error if math.isfinite(error) else None
        strict = contender is case.ours or case.tolerance == 0
        if not error <= (case.tolerance if strict else PEER_TOLERANCE):
            found.skipped = f"wrong result (error {error:.2g})"
            return found
    results.clear()

    if case.runs is not None:
        return found
    found.wall = wall(call, device, case.least_runs, BACK_TO_BACK if case.host_bound else 1)
    if device.type == "cuda" or (device.type == "cpu" and case.cpu_peak_memory):
        found.peak_bytes = peak_bytes(call, device)
    if device.type == "cuda" and contender.capturable and not case.host_bound:
        found.replay = replay(call, device)
    return found


def _failure(error: Exception) -> str:
    reason = str(error).strip().partition("\n")[0][:200]
    return f"failed ({type(error).__name__}: {reason})"


def measure(case: Case, contender: Contender) -> Measurement:
    """An exception is recorded as a failure, so that the other contenders' times aren't lost."""
    try:
        watching = watch() if contender.watched else nullcontext()
        with watching, torch.set_grad_enabled(case.d_out is not None):
            return _check_and_time(case, contender)
    except Exception as error:
        return Measurement(contender.name, _failure(error))


@torch.no_grad()
def time_in_turns(case: Case, found: list[Measurement]) -> None:
    """Time a job's contenders, which `measure` only checked. Turns even out the host's drift."""
    device, times = case.inputs[0].device, [list[float]() for _ in found]
    calls = [x.function and case.bind(x.function, x) for x in (case.ours, *case.peers)]
    limit = JOB_SECONDS if device.type == "cuda" else math.inf
    for _, (call, x, seconds) in product(
        range(case.runs or 0), zip(calls, found, times, strict=True)
    ):
        if call is not None and x.skipped is None and sum(seconds) < limit:
            try:
                seconds.append(_seconds(call, device))
                x.wall = _summarise([1e3 * each for each in seconds])
            except Exception as error:
                x.skipped, x.wall = _failure(error), None
    if device.type == "cuda" and calls[0] and case.bytes_moved and (wall := found[0].wall):
        found[0].busy_share = busy_seconds(calls[0], device) / (wall.median_ms / 1e3)


def compare(case: Case, found: list[Measurement], bandwidth: float) -> Result:
    """Sets our measurement, which comes first, against the peers' and against a copy's rate."""
    ours, *peers = found
    share = None
    if ours.timing is not None:
        share = case.bytes_moved / (ours.timing.median_ms / 1e3) / bandwidth
        for peer in peers:
            # A peer that can't be captured is set against our wall time.
            mine = ours.timing if peer.replay is not None else ours.wall
            if peer.timing is not None and mine is not None:
                peer.ratio = peer.timing.median_ms / mine.median_ms
    dtype = str(case.model_dtype or case.inputs[0].dtype).removeprefix("torch.")
    return Result(case.block, case.task, case.shape, dtype, case.bytes_moved, share, ours, peers)
