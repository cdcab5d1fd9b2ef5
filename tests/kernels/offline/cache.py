"""Launches that reach every kernel and tile of the caches."""

from functools import partial

import torch

from safeops.cache.state.ops import as_store
from safeops_kernels.args import (
    LinearInputs,
    LinearOutputs,
)
from safeops_kernels.cache import passes as cache_passes
from safeops_kernels.cache import problem as cache
from safeops_kernels.cache import tiles as cache_tiles
from safeops_kernels.state import passes as state_passes

KERNELS = {
    "make_plan",
    "_write",
    "_attend",
    "_merge",
    "_advance",
    "_convolve",
    "mark_readers",
    "_screen_ledgers",
    "_screen_states",
}
DTYPES = {2: torch.bfloat16, 4: torch.float32}


def launch_cache(
    size, dtype, length, *, paged=False, ring=False, packed=False, options=False, fp8=False
):
    """A write and an attend. `options` adds a window, softcap and sinks, and drops the stamps.

    It also adds an attend that stands alone, and the check of several layers.
    """
    data = torch.empty(2, 16 if paged else 1024, 2, size, dtype=cache.FP8 if fp8 else dtype)
    scales = torch.empty(2, 2, data.shape[1]).mT if fp8 else None
    integers = partial(torch.empty, dtype=torch.int64)
    held = integers(2, 1024) if ring else None
    window, ledger = 512 if options else None, integers(2, cache.STAMPS + data.shape[1])
    store = cache.Store(data, data, integers(1), scales, scales, held, window, ledger)
    q = torch.empty(1 if packed else 2, length, 8, size, dtype=dtype)
    homes = (None, integers(2, 64)) if paged else (integers(2), None)
    offsets, stamps = integers(3) if packed else None, None if options else integers(2, 2)
    index = cache.Index(integers(q.shape[:2]), *homes, offsets, stamps)
    scoring = cache.Scoring(1.0, 30.0, q[0, 0, :, 0]) if options else cache.Scoring(1.0)
    located = cache_passes.locate(store, index, written=False)
    located = cache_passes.write(store, located, q[:, :, :2], q[:, :, :2])
    cache_passes.attend(store, located, q, scoring)
    if options:
        cache_passes.attend(store, cache_passes.locate(store, index, written=True), q, scoring)
        cache_passes.refusals(store._replace(ledger=None), index, [ledger] * 3)


def launch_state(length, *, delta=True, packed=False, size=128):
    """A recurrence, by the delta rule or else with normalize, and a convolution."""
    integers = partial(torch.empty, dtype=torch.int64)
    x, gate = torch.empty(1, length, 8, size, dtype=torch.bfloat16), torch.empty(1, length, 8)
    states = torch.empty(2, 8, size, size + (not delta))
    offsets, stamps = integers(2) if packed else None, integers(1, 2) if delta else None
    index = cache.Index(integers(1, length), integers(1), None, offsets, stamps)
    store, progress = as_store(2, integers(1)), cache.Progress(integers(2), integers(2))
    state_passes.refusals(store, index, [progress] * 3)
    step = state_passes.advance(store, index, progress)
    options = index.cu_seqlens, 1.0, not delta, 0.0, delta, gate if delta else None
    outputs = LinearOutputs(x, states, None if delta else gate)
    state_passes.recur(step, LinearInputs(x, x, x, states, gate, *options), outputs)
    state_passes.convolve(torch.empty(2, 3, 8 * size), step, x.flatten(2), torch.empty(8 * size, 4))


def launch_all(capability):
    fp8 = capability >= 89
    launch_state(1)
    launch_state(1, delta=False)
    launch_state(80, packed=True, size=64)
    launch_state(80, delta=False, size=64)
    for size, block_d in cache_tiles.LARGE_TILES:
        # Pages and fp8 change a tile's shared memory. The other options don't.
        for length in (1, 80):
            launch_cache(block_d, DTYPES[size], length)
            launch_cache(block_d, DTYPES[size], length, paged=True)
            if fp8:
                launch_cache(block_d, DTYPES[size], length, paged=True, fp8=True)
    for length in (1, 80):
        launch_cache(128, torch.float16, length, ring=True, options=True, fp8=fp8)
    launch_cache(64, torch.bfloat16, 1, paged=True, options=True)
    launch_cache(64, torch.bfloat16, 80, packed=True)
    launch_cache(64, torch.bfloat16, 4, packed=True, paged=True, options=True)
