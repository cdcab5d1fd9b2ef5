"""Compile every tile configuration for a GPU that need not be here, and print what each uses.

    python tests/kernels/compile_offline.py 90

Triton must not be in interpreter mode, so the tests run this in a process of its own.
"""

import json
import sys
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from safeops.cache.state.ops import as_store
from safeops.fsm import machine
from safeops_kernels import hardware
from safeops_kernels.cache import passes as cache_passes
from safeops_kernels.cache import problem as cache
from safeops_kernels.cache import tiles as cache_tiles
from safeops_kernels.delta import passes as delta_passes
from safeops_kernels.delta import tiles as delta_tiles
from safeops_kernels.fsm import packed
from safeops_kernels.fsm import passes as fsm_passes
from safeops_kernels.fsm.problem import Rows, Tables
from safeops_kernels.linear import passes, tiles
from safeops_kernels.linear.problem import Gradients, Outputs, Problem
from safeops_kernels.state import passes as state_passes

SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}
DTYPES = {2: torch.bfloat16, 4: torch.float32}


def launch_linear(size, dtype, *, decay=None, normalize=False, packed=False, length=400):
    """The forward and backward passes, with the widest tiles and time cut every 128 tokens."""
    x, state = (
        torch.empty(1, length, 1, size, dtype=dtype),
        torch.empty(1, 1, size, size + normalize),
    )
    gates = None if decay is None else torch.empty(1, length, 1)
    offsets = torch.tensor([0, length]) if packed else None
    problem = Problem(x, x, x, state, gates, offsets, 1.0, normalize, 0.0, qk_l2norm=packed)
    outputs = Outputs(x, state, torch.empty(1, 1, length) if normalize else None)
    passes.forward(problem, outputs)
    gradients = Gradients(x, x, x, state, {"token": gates, "head": torch.empty(1)}.get(decay))
    passes.backward(problem, outputs if normalize else None, x, state, gradients)


def launch_delta(size, dtype, *, length=80):
    """With enough heads for the widest tiles."""
    x, gate = torch.empty(1, length, 8, size, dtype=dtype), torch.empty(1, length, 8)
    problem = Problem(x, x, x, None, gate, None, 1.0, False, 0.0, False, beta=gate)
    delta_passes.forward(problem, Outputs(x, None, None))
    delta_passes.backward(problem, None, x, None, Gradients(x, x, x, None, gate, gate))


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
    outputs = Outputs(x, states, None if delta else gate)
    state_passes.recur(step, Problem(x, x, x, states, gate, *options), outputs)
    state_passes.convolve(torch.empty(2, 3, 8 * size), step, x.flatten(2), torch.empty(8 * size, 4))


def launch_fsm(states, length, *, options=False):
    """The segment machine, or one with tables. `options` adds a state, a mask and resets."""
    tokens = torch.empty(1, length, dtype=torch.int64)
    rows = Rows(tokens, tokens[:, 0].int(), *[tokens.bool()] * 2) if options else Rows(tokens)
    if states is None:
        described = machine.describe(([0], [], [2, 3]), include_prefix=True)
        fsm_passes.run(described, rows, [tokens.int()] * 2 + [tokens.bool()] * 2)
    else:
        table = torch.empty(4, states, dtype=torch.uint8).T
        fsm_passes.run(Tables(table, tokens[0].int(), 0), rows, [tokens.int()])


def launch_everything(fp8):
    for size, block_k in tiles.LARGE_TILES:
        # The options that need the most shared memory with each of the row's tiles.
        launch_linear(block_k, DTYPES[size], decay="head", length=80)
        launch_linear(block_k, DTYPES[size], decay="token", normalize=True)
    launch_linear(128, torch.float16, decay="token", length=80)
    launch_linear(64, torch.bfloat16, decay="token", normalize=True, packed=True)
    launch_linear(256, torch.bfloat16, decay="token", normalize=True, length=1)
    for size, block_k in delta_tiles.LARGE_TILES:
        launch_delta(block_k, DTYPES[size])
    launch_delta(64, torch.bfloat16, length=1)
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
    for length in (packed.TILES[0][0], packed.TILES[1][0], 2 * packed.TILES[1][0]):
        launch_fsm(None, length)
    launch_fsm(6, 256, options=True)
    launch_fsm(200, 64, options=True)


def compile_for(capability, launch):
    """Call `launch`, compiling its kernels instead of running them."""
    kernels, run = [], triton.JITFunction.run

    def compile_only(function, *args, **options):
        kernels.append(run(function, *args, **options | {"warmup": True}))

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    gpu = hardware.Hardware(4, SHARED_MEMORY[capability], generation=capability // 10)
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(hardware, "describe", return_value=gpu),
        mock.patch.object(tiles, "schedule", lambda _, chosen, *__: tiles.Schedule(chosen, 128)),
    ):
        launch()
    return kernels


if __name__ == "__main__":
    capability = int(sys.argv[1])
    kernels = compile_for(capability, partial(launch_everything, fp8=capability >= 89))
    used = [(kernel.name, kernel.metadata.shared) for kernel in kernels]
    # Keys and values are the loads that take 16 bytes a thread, past the L1 cache.
    prefetching = [
        "cp.async.cg" in kernel.asm["ptx"]
        for kernel in kernels
        if kernel.name == "_attend" and kernel.metadata.num_stages > 1
    ]
    print(
        json.dumps({"limit": SHARED_MEMORY[capability], "used": used, "prefetching": prefetching})
    )
