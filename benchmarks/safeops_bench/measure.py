"""Runs a case: for each contender, a first call, a check, and only then the clock."""

import math
from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor

from safeops import watch
from safeops_bench import timing
from safeops_bench.case import PEER_TOLERANCE, Case, Contender
from safeops_bench.results import Measurement, Result


def _measure(case: Case, contender: Contender, tolerance: float) -> Measurement:
    found = Measurement(contender.name, skipped=contender.unavailable)
    if (function := contender.function) is None:
        return found
    if contender.compiled:
        torch.compiler.reset()  # or a suite's many shapes would reach the limit on recompiling
        function = torch.compile(function, fullgraph=True, dynamic=False, mode=contender.mode)
    call, device = case.bind(function), case.inputs[0].device

    results: list[Tensor] = []
    cold = [timing.cold_seconds(call, device) for _ in range(contender.cold_tries)]
    first = timing.seconds(lambda: results.extend(call()), device)
    found.first_call_s = min(cold, default=first)
    if contender.same_result:
        error = case.error(results)
        found.error = error if math.isfinite(error) else None
        if not error <= tolerance:
            found.skipped = f"wrong result (error {error:.2g})"
            return found
    results.clear()

    found.wall = timing.wall(call, device, case.least_runs)
    if device.type == "cuda" or (device.type == "cpu" and case.weigh_on_cpu):
        found.peak_bytes = timing.peak_bytes(call, device)
    if device.type == "cuda" and contender.capturable:
        found.replay = timing.replay(call, device)
    return found


def measure(case: Case, bandwidth: float, announce: Callable[[str], None]) -> Result:
    found = []
    for contender in (case.ours, *case.peers):
        announce(f"{case.block}, {case.task}: {contender.name}")
        exact = contender is case.ours or case.tolerance == 0
        try:
            with watch() if contender.watched else nullcontext():
                found.append(_measure(case, contender, case.tolerance if exact else PEER_TOLERANCE))
        except Exception as error:  # shown as a failure, so that the others' times aren't lost
            reason = str(error).strip().partition("\n")[0][:200]
            found.append(Measurement(contender.name, f"failed ({type(error).__name__}: {reason})"))

    ours, *peers = found
    share = None
    if ours.timing is not None:
        share = case.bytes_moved / (ours.timing.median_ms / 1e3) / bandwidth
        for peer in peers:
            # Like with like: a peer that can't be captured is set against our wall time.
            mine = ours.timing if peer.replay is not None else ours.wall
            if peer.timing is not None and mine is not None:
                peer.ratio = peer.timing.median_ms / mine.median_ms
    dtype = str(case.dtype or case.inputs[0].dtype).removeprefix("torch.")
    return Result(case.block, case.task, case.shape, dtype, case.bytes_moved, share, ours, peers)
