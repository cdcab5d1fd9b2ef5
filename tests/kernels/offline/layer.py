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
    "ssd_values",
    "ssd_add_skip",
    "ssd_bwd",
    "qkv_conv_step",
    "gated_delta_step",
    "selective_scan_update",
}


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def launch_all(capability):
    for channels, size, offsets in (1024, 4, None), (60, 9, torch.tensor([0, 5, 9])):
        x, weight, bias = empty(1, 9, channels), empty(channels, size), empty(channels)
        inputs = args.ConvInputs(x, weight, bias, True, offsets)
        conv.forward(inputs, x)
        conv.backward(inputs, x, args.ConvGradients(x, weight, bias))

    x, dt = empty(2, 1, 2, 64), torch.empty(2, 1, 2)
    gating.ssd_values(x, dt, x)
    gating.ssd_add_skip(x, empty(2), x)
    gating.ssd_backward(x, dt, empty(2), x, x, dt, empty(2))
    for size in 4096, 16384:
        out = empty(2, 1, 2, size)
        norm = args.GatedNorm(empty(2, size), 1e-6, out, gate_first=True)
        gating.norm_forward(out, norm, out)
        gating.norm_backward(out, norm, out, out, norm)

    for size, channels, floor in (128, (), None), (128, (128,), None), (256, (256,), -5.0):
        step, logit = empty(2, 1, 2, *channels), empty(2, 1, 2)
        gates = args.Gates(step, empty(2), empty(2, *channels), logit, floor=floor)
        gating.gates_forward(gates, (step.float(), dt))
        gating.gates_backward(gates, step.float(), dt, gates)
        out = empty(2, 1, 2, size)
        norm = args.GatedNorm(empty(size), 1e-6, out, sigmoid=bool(channels))
        gating.norm_forward(out, norm, out)
        gating.norm_backward(out, norm, out, out, norm)

        rows = torch.zeros(2, dtype=torch.int64)
        progress, index = args.Progress(rows, rows), args.Index(rows[:, None], rows)
        step = args.StateStep(args.Pool(2, 2**30, rows[:1]), index, progress, progress)
        widths = size, size, 2 * size
        tokens = args.Unconvolved(*(empty(2, 1, n) for n in widths), *(empty(n, 4) for n in widths))
        buffers = torch.empty(2, 2, size, size), torch.empty(2, 3, 4 * size)
        cache.step_layer(step, *buffers, args.DeltaLayerStep(tokens, gates, norm), out)

    for offsets in None, torch.tensor([0, 1, 2]):
        shape = (2, 1) if offsets is None else (1, 2)
        x, b = empty(*shape, 200), empty(*shape, 2, 16)
        inputs = args.SelectiveInputs(x, x.float(), b, b, torch.empty(200, 16))
        index = args.Index(rows.view(shape), rows, cu_seqlens=offsets)
        step = args.StateStep(args.Pool(2, 2**30, rows[:1]), index, progress)
        cache.selective_scan(step, torch.empty(2, 200, 16, 1), inputs, x.float())
