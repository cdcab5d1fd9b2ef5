"""A whole GatedDeltaNet beside fla's, in training and in decoding; and its convolution alone."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d, silu

from safeops import causal_conv1d
from safeops.nn import GatedDeltaNet
from safeops_bench.cases import linear
from safeops_bench.harness.case import Case, Contender, Setup, for_reference, total_bytes

PROMPT = 80  # tokens before a decode step
_FLA_NAMES = {
    "decay.proj": "a_proj",
    "decay.log_rate": "A_log",
    "decay.bias": "dt_bias",
    "beta_proj": "b_proj",
    "gate_proj": "g_proj",
    "norm.": "o_norm.",
    "_conv.": "_conv1d.",
}


class FlaCache(list[Any]):
    """All that one of fla's layers asks of a cache."""

    def update(self, layer_idx: int, **states: Any) -> None:
        self[:] = [states]


class FlaLayer(nn.Module):
    """fla's own layer, with the weights of one of ours."""

    def __init__(self, ours: GatedDeltaNet) -> None:
        super().__init__()
        linear.fla_operator("gated_delta_rule", "chunk")  # which readies fla
        heads = {"num_heads": ours.key_heads, "num_v_heads": len(ours.beta_proj.weight)}
        self.layer = import_module("fla.layers").GatedDeltaNet(
            ours.dim,
            expand_v=1,
            head_dim=ours.key_dim,
            **heads,
            layer_idx=0,
            norm_eps=ours.norm.eps,
        )
        weights = {}
        for name, weight in ours.state_dict().items():
            for own, theirs in _FLA_NAMES.items():
                name = name.replace(own, theirs)
            weights[name] = (weight[:, None] if "conv" in name else weight).clone()
        self.layer.load_state_dict(weights, assign=True)

    def forward(self, x: Tensor, cache: FlaCache | None = None) -> Any:
        return self.layer(x, past_key_values=cache, use_cache=cache is not None)[0]


def _make_layers(setup: Setup) -> tuple[GatedDeltaNet, GatedDeltaNet]:
    """The layer, and as its reference the same in float32 on the PyTorch path."""
    heads, value_heads, dim = setup.sizes("heads", "value_heads", "dim")
    layer = GatedDeltaNet(
        heads * dim, heads, num_value_heads=value_heads, device=setup.device, dtype=setup.dtype
    )
    exact = copy.deepcopy(layer).float()
    exact.backend = "torch"
    return layer, exact


def _training(layer: nn.Module, d_y: Tensor, *, compiled: bool) -> Callable[[Tensor], list[Tensor]]:
    """It finds every gradient, and returns x's, which has come through all of the layer."""
    # fla's layer breaks the graph, so fullgraph can't be asked of both.
    run = torch.compile(layer, dynamic=False) if compiled else layer

    @torch.enable_grad()
    def step(x: Tensor) -> list[Tensor]:
        y = run(x := x.detach().requires_grad_())
        return [y.detach(), torch.autograd.grad(y, [x, *layer.parameters()], d_y)[0]]

    return step


def _whole_sequences(setup: Setup) -> Iterator[Case]:
    (layer, exact), reason = _make_layers(setup), linear.why_no_fla(setup.device)
    x, d_y = setup.randn(2, *setup.sizes("batch", "length"), layer.dim)
    expected = [y.double() for y in _training(exact, d_y.float(), compiled=False)(x.float())]
    theirs = None if reason else FlaLayer(layer)
    for compiled, way in (False, "eager"), (True, "compiled"):
        runs = [each and _training(each, d_y, compiled=compiled) for each in (layer, theirs)]
        yield Case(
            "GatedDeltaNet",
            f"forward + backward, {way}",
            setup.shape,
            inputs=[x],
            expected=expected,
            bytes_moved=3 * total_bytes(*layer.parameters()) + 5 * x.nbytes,
            ours=Contender("safeops", runs[0], capturable=False),
            peers=[Contender("fla layer", runs[1], unavailable=reason, capturable=False)],
            model_dtype=setup.dtype,
        )


@torch.no_grad()
def _decode_step(setup: Setup) -> Case:
    """Each call reads its positions on the device, so each replay of a graph is the next step."""
    (layer, exact), (batch,) = _make_layers(setup), setup.sizes("batch")
    x, cache = setup.randn(batch, PROMPT + 1, layer.dim), layer.make_cache(batch, PROMPT + 1)
    layer(x[:, :PROMPT], cache, torch.arange(PROMPT, device=setup.device))
    peer = Contender("fla layer", unavailable=linear.why_no_fla(setup.device))
    if peer.unavailable is None:
        peer.function = partial(FlaLayer(layer).eval(), cache=FlaCache())
        peer.function(x[:, :PROMPT])
    positions = cache.next_positions[:, None]
    return Case(
        "GatedDeltaNet",
        "decode step",
        {name: size for name, size in setup.shape.items() if name != "length"},
        inputs=[x[:, PROMPT:].contiguous()],
        expected=[exact(x.float())[:, PROMPT:].double()],
        bytes_moved=total_bytes(*layer.parameters()) + 2 * cache.states.nbytes,
        ours=Contender("safeops", lambda x: layer(x, cache, positions)),
        peers=[peer],
        model_dtype=setup.dtype,
    )


def gated_delta_net(setup: Setup) -> Iterator[Case]:
    yield from [_decode_step(setup)] if setup.variant == "decode" else _whole_sequences(setup)


def _conv1d(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    y = conv1d(x.mT, weight[:, None], bias, padding=weight.shape[1] - 1, groups=len(weight))
    return silu(y[..., : x.shape[1]]).mT


def _fla_conv(x: Tensor, weight: Tensor, bias: Tensor) -> Any:
    module = import_module("fla.modules.causal_conv1d")
    return module.causal_conv1d(x, weight=weight, bias=bias, activation="silu")[0]


def convolution(setup: Setup) -> Iterator[Case]:
    batch, length, channels, size = setup.sizes("batch", "length", "channels", "size")
    x, d_y = setup.randn(2, batch, length, channels)
    inputs = [x, setup.randn(channels, size) / size**0.5, setup.randn(channels)]
    leaves = [for_reference(each).double().requires_grad_() for each in inputs]
    y = causal_conv1d(*leaves, activation="silu", backend="torch")
    gradients = torch.autograd.grad(y, leaves, for_reference(d_y).double())

    ours = Contender("safeops", partial(causal_conv1d, activation="silu"), compiled=setup.compiled)
    reason = linear.why_no_fla(setup.device)
    peers = [Contender("fla", None if reason else _fla_conv, reason), Contender("conv1d", _conv1d)]
    case = partial(Case, "causal_conv1d", shape=setup.shape, inputs=inputs, ours=ours, peers=peers)
    yield case("forward", expected=[y.detach()], bytes_moved=2 * x.nbytes)
    expected = [y.detach(), *gradients]
    yield case("forward + backward", expected=expected, bytes_moved=5 * x.nbytes, d_out=d_y)
