"""Launches that reach every kernel and tile of linear attention and the delta rule."""

from unittest import mock

import torch

from safeops_kernels.args import (
    LinearGradients,
    LinearInputs,
    LinearOutputs,
)
from safeops_kernels.delta import launch as delta_passes
from safeops_kernels.delta import tiles as delta_tiles
from safeops_kernels.linear import launch as passes
from safeops_kernels.linear import tiles

KERNELS = {
    "forward",
    "backward",
    "_recur",
    "_summarise",
    "_chain",
    "_sum_decays",
    "_plan",
    "_fill",
    "_for_each_token",
    "_for_each_head",
    "_l2norm",
    "_gather_gradient",
    "_undivide",
    "solve",
    "sweep_forward",
    "sweep_backward",
    "differentiate",
    "sum_shares",
}
DTYPES = {2: torch.bfloat16, 4: torch.float32}


def launch_linear(size, dtype, *, decay=None, normalize=False, packed=False, length=400):
    """The forward and backward passes, with the widest tiles and time cut every 128 tokens."""
    x, state = (
        torch.empty(1, length, 1, size, dtype=dtype),
        torch.empty(1, 1, size, size + normalize),
    )
    gates = None if decay is None else torch.empty(1, length, 1)
    offsets = torch.tensor([0, length]) if packed else None
    problem = LinearInputs(x, x, x, state, gates, offsets, 1.0, normalize, 0.0, qk_l2norm=packed)
    outputs = LinearOutputs(x, state, torch.empty(1, 1, length) if normalize else None)
    passes.forward(problem, outputs)
    gradients = LinearGradients(x, x, x, state, {"token": gates, "head": torch.empty(1)}.get(decay))
    passes.backward(problem, outputs if normalize else None, x, state, gradients)


def launch_delta(size, dtype, *, length=80):
    """With enough heads for the widest tiles."""
    x, gate = torch.empty(1, length, 8, size, dtype=dtype), torch.empty(1, length, 8)
    problem = LinearInputs(x, x, x, None, gate, None, 1.0, False, 0.0, False, beta=gate)
    delta_passes.forward(problem, LinearOutputs(x, None, None))
    delta_passes.backward(problem, None, x, None, LinearGradients(x, x, x, None, gate, gate))


@mock.patch.object(tiles, "schedule", lambda _, chosen, *__: tiles.Schedule(chosen, 128))
def launch_all(capability):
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
