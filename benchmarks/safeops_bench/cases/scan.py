"""Plain steps for `scan`, beside kernels written by hand and the loop unfused."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, linear, softplus

from safeops import scan
from safeops_bench.cases import fsm
from safeops_bench.harness.case import Case, Contender, Setup, for_reference, total_bytes

UNFUSED, ACCELERATED_SCAN, CUDNN = PEERS = "safeops, unfused", "accelerated-scan", "cuDNN"
STATE = 16  # of Mamba's selective scan

Model = Callable[..., Tensor]  # of `scan` and tensors, most of them [batch, length, channels]


def affine(scan: Any, a: Tensor, b: Tensor, activation: Any = torch.positive) -> Any:
    def step(h: Tensor, x: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        h = activation(x[0] * h + x[1])
        return h, h

    return scan(step, torch.zeros_like(b[:, 0]), (a, b), dim=1)[1]


def selective_scan(scan: Any, u: Tensor, dt: Tensor, B: Tensor, C: Tensor, A: Tensor) -> Any:
    def step(h: Tensor, x: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        u, dt, B, C = x
        h = torch.exp(dt[:, :, None] * A) * h + (dt * u)[:, :, None] * B[:, None]
        return h, (h * C[:, None]).sum(-1)

    return scan(step, u.new_zeros(len(u), *A.shape), (u, dt, B, C), dim=1)[1]


def lstm(scan: Any, x: Tensor, *weights: Tensor, norm: bool = False) -> Any:
    from_x, from_h, bias, other_bias = weights

    def step(carry: Sequence[Tensor], projected: Tensor) -> tuple[Sequence[Tensor], Tensor]:
        gates = projected + linear(carry[0], from_h)
        i, f, g, o = (layer_norm(gates, gates.shape[1:]) if norm else gates).chunk(4, dim=1)
        c = f.sigmoid() * carry[1] + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return (h, c), h

    zeros = torch.zeros_like(x[:, 0])
    return scan(step, (zeros, zeros), linear(x, from_x, bias + other_bias), dim=1)[1]


def message_machine(scan: Any, tokens: Tensor) -> Any:
    def step(state: Tensor, token: Tensor) -> tuple[Tensor, Tensor]:
        state = fsm.next_state(state, token)
        return state, state

    return scan(step, torch.zeros_like(tokens[:, 0]), tokens, dim=1)[1]


def _by_doubling(a: Tensor, b: Tensor) -> Tensor:
    """The reference for the affine step, whose Python loop would take minutes."""
    for shift in (2**n for n in range((a.shape[1] - 1).bit_length())):
        b = torch.cat([b[:, :shift], a[:, shift:] * b[:, :-shift] + b[:, shift:]], 1)
        a = torch.cat([a[:, :shift], a[:, shift:] * a[:, :-shift]], 1)
    return b


def _accelerated_scan(setup: Setup) -> Contender:
    """It wants time last, and is given inputs that are so already."""
    if find_spec("accelerated_scan") is None or not setup.on_cuda:
        return Contender(
            ACCELERATED_SCAN, unavailable="needs CUDA" if not setup.on_cuda else "not installed"
        )
    return Contender(
        ACCELERATED_SCAN,
        lambda a, b: import_module("accelerated_scan.scalar").scan(a.mT, b.mT).mT,
        layout=lambda x: x.mT.contiguous().mT,
    )


def _cudnn(x: Tensor, *weights: Tensor) -> Tensor:
    zeros = x.new_zeros(1, len(x), x.shape[2])
    return torch.lstm(x, (zeros, zeros), weights, True, 1, 0.0, x.requires_grad, False, True)[0]


def _inputs(setup: Setup) -> tuple[Model, list[Tensor], list[Contender]]:
    batch, length, channels = shape = setup.sizes("batch", "length", "channels")
    variant, x = setup.variant, setup.randn(*shape)
    if variant == "machine":
        return message_machine, [torch.randint(fsm.VOCABULARY, shape[:2], device=setup.device)], []
    if variant == "mamba":
        rates = -torch.arange(1, STATE + 1).repeat(channels, 1).to(x)
        steps = softplus(setup.randn(*shape) - 4)
        return selective_scan, [x, steps, *setup.randn(2, batch, length, STATE), rates], []
    if variant in ("lstm", "norm-lstm"):
        module = torch.nn.LSTM(channels, channels, device=setup.device, dtype=setup.dtype)
        peer = Contender(CUDNN, _cudnn, same_result=variant == "lstm")
        weights = [weight.detach() for weight in module.parameters()]
        return partial(lstm, norm=variant != "lstm"), [x, *weights], [peer] * setup.on_cuda
    inputs = [(setup.randn(*shape) + 2).sigmoid(), x]
    if variant == "tanh":
        return partial(affine, activation=torch.tanh), inputs, []
    return affine, inputs, [_accelerated_scan(setup)]


def recurrence(setup: Setup) -> Iterator[Case]:
    model, inputs, peers = _inputs(setup)
    trains = inputs[0].is_floating_point()
    leaves = [for_reference(x).double().requires_grad_() if trains else x for x in inputs]
    out = _by_doubling(*leaves) if model is affine else model(scan, *leaves)

    unfused = partial(model, partial(scan, backend="torch", unroll=8))
    if setup.on_cuda and out.shape[1] <= fsm.MOST_LOOPED:
        peers.append(Contender(UNFUSED, unfused, compiled=True, capturable=False))
    case = partial(
        Case,
        "scan",
        shape=dict(zip(setup.shape, out.shape, strict=False)),
        inputs=inputs,
        ours=Contender("safeops", partial(model, scan), compiled=True),
        peers=peers,
        model_dtype=setup.dtype if "lstm" in setup.variant else None,  # It rounds at every step.
    )
    name = "affine" if setup.variant == "plain" else setup.variant
    read, written = total_bytes(*inputs), out.numel() * inputs[0].itemsize
    yield case(f"forward, {name}", expected=[out.detach()], bytes_moved=read + written)
    if trains:
        d_out = setup.randn(*out.shape)
        expected = [out.detach(), *torch.autograd.grad(out, leaves, for_reference(d_out).double())]
        moved = 3 * read + 2 * written
        yield case(f"forward + backward, {name}", expected=expected, bytes_moved=moved, d_out=d_out)
