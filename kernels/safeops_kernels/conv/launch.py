"""The convolution's Triton back end: one kernel each way.

Packed sequences first take varlen_plan and varlen_positions. The parameters' gradients are summed
from each program's part by sum_partials, so every run gives the same bits.
"""

import torch
from torch import Tensor

from safeops_kernels.args import ConvGradients, ConvInputs
from safeops_kernels.common import hardware, varlen
from safeops_kernels.common.hardware import cdiv
from safeops_kernels.common.launch import entry_point, launcher
from safeops_kernels.common.partials import add_up
from safeops_kernels.conv import configs
from safeops_kernels.conv.sliding import Tiles, causal_conv1d_bwd, causal_conv1d_fwd

_VECTOR = 8  # elements that a thread may load at once


def _stretch(config: configs.Config, x: Tensor, overlap: int) -> int:
    batch, length, channels = x.shape
    return configs.stretch(hardware.describe(x.device), config, batch * length, channels, overlap)


def _launch(
    kernel: entry_point,
    config: configs.Config,
    stretch: int,
    inputs: ConvInputs,
    sources: dict[str, Tensor],
    **targets: Tensor,
) -> None:
    (batch, length, channels), positions = inputs.x.shape, inputs.positions
    if inputs.cu_seqlens is not None:
        positions = varlen.positions_of(inputs.cu_seqlens, length)
    sources = {name: x if x.stride(2) == 1 else x.contiguous() for name, x in sources.items()}
    strides = {
        f"{name}_{axis}": x.stride(n) if x.shape[n] > 1 else 0
        for name, x in sources.items()
        for n, axis in enumerate("bt")
    }
    unit = 1 if any(size % _VECTOR for size in (channels, *strides.values())) else _VECTOR
    width = inputs.weight.shape[1]
    kernel[(batch * cdiv(length, stretch) * cdiv(channels, config.block_c),)](
        T=length,
        L=stretch,
        **sources,
        **{name: stride // unit for name, stride in strides.items()},
        weight=inputs.weight.contiguous(),
        bias=None if inputs.bias is None else inputs.bias.contiguous(),
        positions=None if positions is None else positions.contiguous(),
        **targets,
        TILES=Tiles(channels, width, inputs.silu, unit, config.block_c, config.rows),
        num_warps=config.warps,
    )


@launcher
def forward(inputs: ConvInputs, y: Tensor) -> None:
    config = configs.choose(configs.FORWARD, *inputs.weight.shape)
    _launch(causal_conv1d_fwd, config, _stretch(config, y, 0), inputs, {"x": inputs.x}, y=y)


@launcher
def backward(inputs: ConvInputs, d_y: Tensor, gradients: ConvGradients) -> None:
    (batch, length, channels), width = d_y.shape, inputs.weight.shape[1]
    config = configs.choose(configs.BACKWARD, channels, width)
    stretch = _stretch(config, d_y, width - 1)
    partials = d_y.new_empty(
        batch * cdiv(length, stretch), width + 1, channels, dtype=torch.float32
    )
    sources = {"x": inputs.x, "dy": d_y}
    _launch(causal_conv1d_bwd, config, stretch, inputs, sources, dx=gradients.x, partials=partials)
    add_up(partials[:, :width], gradients.weight.T)
    if gradients.bias is not None:
        add_up(partials[:, width], gradients.bias)
