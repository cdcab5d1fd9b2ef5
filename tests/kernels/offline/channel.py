"""Launches that reach every kernel and tile of the decay for each key channel."""

from unittest import mock

import torch

from safeops_kernels.args import LinearGradients, LinearInputs, LinearOutputs
from safeops_kernels.delta import configs
from safeops_kernels.delta.channel import launch as channel
from tests.kernels.offline.linear import DTYPES

KERNELS = {"channel_wy_fwd", "channel_chunk_bwd", "delta_segment_map", "fused_recurrent_fwd"}


def launch(size, dtype, *, erases, length=80):
    """With enough heads for the widest tiles, and time split where it can be."""
    x, gate = torch.empty(1, length, 8, size, dtype=dtype), torch.empty(1, length, 8, size)
    beta = torch.empty(1, length, 8) if erases else None
    inputs = LinearInputs(x, x, x, None, gate, None, 1.0, False, 0.0, erases, beta=beta)
    chosen = configs.schedule
    splits = {"segment_length": min(length, 64)} if size <= 128 else {}
    with mock.patch.object(configs, "schedule", lambda *x: chosen(*x)._replace(**splits)):
        channel.forward(inputs, LinearOutputs(x, None, None))
        if length > 1:
            channel.backward(inputs, None, x, None, LinearGradients(x, x, x, None, gate, beta))


def launch_all(capability):
    for size, block_k in configs.LARGE_TILES:
        launch(block_k, DTYPES[size], erases=True)
        if size == 2:  # Without beta, more stages fit.
            launch(block_k, DTYPES[size], erases=False)
    launch(128, torch.bfloat16, erases=True, length=1)
