"""Compile every tile configuration for a GPU that need not be here, and print what each uses.

    python tests/kernels/compile_offline.py 90

Triton must not be in interpreter mode, so the tests run this in a process of its own.
"""

import json
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from safeops.fsm import machine
from safeops_kernels import cache_attend, cache_write, fsm, hardware
from safeops_kernels.linear import passes, tiles
from safeops_kernels.linear.problem import Gradients, Outputs, Problem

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


def launch_everything():
    for size, block_k in tiles.LARGE_TILES:
        # The options that need the most shared memory with each of the row's tiles.
        launch_linear(block_k, DTYPES[size], decay="head", length=80)
        launch_linear(block_k, DTYPES[size], decay="token", normalize=True)
    launch_linear(128, torch.float16, decay="token", length=80)
    launch_linear(64, torch.bfloat16, decay="token", normalize=True, packed=True)
    launch_linear(256, torch.bfloat16, decay="token", normalize=True, length=1)
    fault, rows = torch.zeros(1, dtype=torch.int64), torch.arange(2)
    for size, block_d in cache_attend.LARGE_TILES:
        cache = torch.empty(2, 1024, 1, block_d, dtype=DTYPES[size])
        for length in (1, 80):
            q = torch.empty(2, length, 4, block_d, dtype=DTYPES[size])
            positions = torch.empty(2, length, dtype=torch.int64)
            cache_attend.attend(cache, cache, fault, q, positions, rows, 1.0)
    cache_write.write(cache, cache, fault, q[:, :, :1], q[:, :, :1], positions, None)
    for block, _ in fsm.TILES:
        tokens = torch.empty(2, block, dtype=torch.int64)
        fsm.segment(tokens, ([0], [], [2, 3]), rows.int(), rows.int(), machine.STEPS, 1)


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
    used = [
        (kernel.name, kernel.metadata.shared)
        for kernel in compile_for(capability, launch_everything)
    ]
    print(json.dumps({"limit": SHARED_MEMORY[capability], "used": used}))
