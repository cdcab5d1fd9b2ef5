"""Launches that reach every kernel around a layer's recurrence."""

import torch

from safeops_kernels import args
from safeops_kernels.cache import launch as cache
from safeops_kernels.conv import launch as conv
from safeops_kernels.gating import launch as gating

KERNELS = {
    "sum_partials",
    "varlen_positions",
    "causal_conv1d_fwd",
    "causal_conv1d_bwd",
    "gates_fwd",
    "gates_bwd",
    "gated_rms_norm_fwd",
    "gated_rms_norm_bwd",
    "qkv_conv_step",
    "gated_delta_step",
}


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def launch_all(capability):
    for channels, size, offsets in (1024, 4, None), (60, 9, torch.tensor([0, 5, 9])):
        x, weight, bias = empty(1, 9, channels), empty(channels, size), empty(channels)
        inputs = args.ConvInputs(x, weight, bias, True, offsets)
        conv.forward(inputs, x)
        conv.backward(inputs, x, args.ConvGradients(x, weight, bias))

    gates, wide = (
        args.Gates(empty(2, 1, 2), empty(2), empty(2), empty(2, 1, 2)),
        torch.empty(2, 1, 2),
    )
    gating.gates_forward(gates, (wide, wide))
    gating.gates_backward(gates, wide, wide, gates)
    for size in 128, 256:
        out = empty(2, 1, 2, size)
        norm = args.GatedNorm(empty(size), 1e-6, out)
        gating.norm_forward(out, norm, out)
        gating.norm_backward(out, norm, out, out, norm)

        rows = torch.zeros(2, dtype=torch.int64)
        progress, index = args.Progress(rows, rows), args.Index(rows[:, None], rows)
        step = args.StateStep(args.Pool(2, 2**30, rows[:1]), index, progress, progress)
        widths = size, size, 2 * size
        tokens = args.Unconvolved(*(empty(2, 1, n) for n in widths), *(empty(n, 4) for n in widths))
        buffers = torch.empty(2, 2, size, size), torch.empty(2, 3, 4 * size)
        cache.step_layer(step, *buffers, args.DeltaLayerStep(tokens, gates, norm), out)
