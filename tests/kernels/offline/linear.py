"""Launches that reach every kernel and tile of linear attention and the delta rule."""

from unittest import mock

import torch

from safeops_kernels.args import LinearGradients, LinearInputs, LinearOutputs, StateRows
from safeops_kernels.delta import configs as delta_configs
from safeops_kernels.delta import launch as delta
from safeops_kernels.linear import configs
from safeops_kernels.linear import launch as linear

KERNELS = {
    "varlen_plan",
    "varlen_fill",
    "l2norm_fwd",
    "l2norm_gqa_bwd",
    "fused_recurrent_fwd",
    "linear_chunk_fwd",
    "linear_chunk_bwd",
    "linear_segment_state",
    "linear_state_passing",
    "linear_decay_cumsum",
    "linear_decay_bwd_per_token",
    "linear_decay_bwd_per_head",
    "linear_normalize_bwd",
    "delta_gates_fwd",
    "delta_wy_fwd",
    "delta_wy_finish",
    "delta_segment_map",
    "delta_state_passing",
    "delta_chunk_fwd",
    "delta_chunk_bwd_states",
    "delta_chunk_bwd",
    "delta_gates_bwd",
}
DTYPES = {2: torch.bfloat16, 4: torch.float32}


def launch_linear(size, dtype, *, decay=None, normalize=False, packed=False, length=400):
    """The forward and backward passes, with the widest tiles and time split every 128 tokens."""
    x, state = (
        torch.empty(1, length, 1, size, dtype=dtype),
        torch.empty(1, 1, size, size + normalize),
    )
    gates = None if decay is None else torch.empty(1, length, 1)
    offsets = torch.tensor([0, length]) if packed else None
    inputs = LinearInputs(x, x, x, state, gates, offsets, 1.0, normalize, 0.0, qk_l2norm=packed)
    outputs = LinearOutputs(x, state, torch.empty(1, 1, length) if normalize else None)
    linear.forward(inputs, outputs)
    gradients = LinearGradients(x, x, x, state, {"token": gates, "head": torch.empty(1)}.get(decay))
    linear.backward(inputs, outputs if normalize else None, x, state, gradients)


def launch_delta(size, dtype, *, length=80):
    """With enough heads for the widest tiles, and time split where it can be."""
    x, gate = torch.empty(1, length, 8, size, dtype=dtype), torch.empty(1, length, 8)
    inputs = LinearInputs(x, x, x, None, gate, None, 1.0, False, 0.0, True, beta=gate)
    chosen = delta_configs.schedule
    splits = {"segment_length": min(length, 64)} if size <= 128 else {}
    with mock.patch.object(delta_configs, "schedule", lambda *x: chosen(*x)._replace(**splits)):
        delta.forward(inputs, LinearOutputs(x, None, None))
        delta.backward(inputs, None, x, None, LinearGradients(x, x, x, None, gate, gate))


def launch_for_a_state_cache(backend, length):
    x, gate = torch.empty(2, length, 8, 128, dtype=torch.bfloat16), torch.empty(2, length, 8)
    states, rows = torch.empty(2, 8, 128, 128), torch.zeros(2, dtype=torch.int32)
    inputs = LinearInputs(x, x, x, states, gate, None, 1.0, False, 0.0, qk_l2norm=True)
    inputs = inputs._replace(
        beta=gate if backend is delta else None,
        state_rows=StateRows(rows, rows, rows.new_zeros(2, length)),
    )
    backend.forward(inputs, LinearOutputs(x, states, None))


@mock.patch.object(configs, "schedule", lambda _, chosen, *__: configs.Schedule(chosen, 128))
def launch_all(capability):
    for size, block_k in configs.LARGE_TILES:
        # The options that need the most shared memory with each of the row's tiles.
        launch_linear(block_k, DTYPES[size], decay="head", length=80)
        launch_linear(block_k, DTYPES[size], decay="token", normalize=True)
    launch_linear(128, torch.float16, decay="token", length=80)
    launch_linear(64, torch.bfloat16, decay="token", normalize=True, packed=True)
    launch_linear(16, torch.float16, packed=True)
    launch_linear(256, torch.bfloat16, decay="token", normalize=True, length=1)
    for size, block_k in delta_configs.LARGE_TILES:
        launch_delta(block_k, DTYPES[size])
    launch_delta(128, torch.float16)
    launch_delta(64, torch.bfloat16, length=1)
    for backend in (linear, delta):
        launch_for_a_state_cache(backend, length=1)
        launch_for_a_state_cache(backend, length=80)
