"""linear_attention beside fla, or off CUDA beside what plain PyTorch offers."""

import random
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, scaled_dot_product_attention

from safeops import linear_attention
from safeops_bench.case import Case, Contender, for_reference

GPU_SHAPE = {"batch": 8, "length": 4096, "heads": 16, "dim": 128}
CPU_SHAPE = {"batch": 1, "length": 2048, "heads": 8, "dim": 64}
VARIANTS = ("plain", "decay", "normalize", "packed", "delta")
GATED = ("decay", "delta")
PACKED_LENGTHS = (64, 8192)
MAX_SCORES = 2**29  # elements that the quadratic form may allocate


def _ours(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    **options: Any,
) -> Tensor:
    return linear_attention(q, k, v, log_decay=g, beta=beta, **options)[0]


def _quadratic(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out: Tensor = (q * q.shape[3] ** -0.5 @ k.mT).tril() @ v
    return out.transpose(1, 2)


def _softmax(q: Tensor, k: Tensor, v: Tensor, *_: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


def _fla(name: str) -> Callable[..., Tensor]:
    """fla's linear_attn operators are these with no gate."""

    def call(q: Tensor, k: Tensor, v: Tensor, g: Tensor | None = None) -> Tensor:
        operator = getattr(import_module("fla.ops.simple_gla"), f"{name}_simple_gla")
        out: Tensor = operator(q, k, v, g)[0]
        return out

    return call


def _fla_delta(*inputs: Tensor) -> Tensor:
    out: Tensor = import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule(*inputs)[0]
    return out


def with_fla_gates_allowed(cases: Iterator[Case], device: torch.device) -> Iterator[Case]:
    """On Hopper with Triton before 3.7.1, fla refuses its gated backward pass, which may be
    miscompiled. Its result is checked here like any other."""
    if fla_obstacle(device):
        yield from cases
        return
    module = import_module("fla.ops.common.chunk_o")
    with mock.patch.object(module, "TRITON_ABOVE_3_7_1", True, create=True):
        yield from cases


def fla_obstacle(device: torch.device) -> str | None:
    if find_spec("fla") is None:
        return "not installed"
    return None if device.type == "cuda" else "needs CUDA"


def _peers(q: Tensor, variant: str, compiled: bool) -> list[Contender]:
    if variant in ("normalize", "packed"):
        return [Contender("safeops, plain", _ours, compiled=compiled, same_result=False)]
    if (obstacle := fla_obstacle(q.device)) is None:
        if variant == "delta":
            return [Contender("fla chunk", _fla_delta)]
        return [Contender(f"fla {name}", _fla(name)) for name in ("chunk", "fused_chunk")]
    batch, length, heads, _ = q.shape
    quadratic = Contender("masked matmul", _quadratic)
    if batch * heads * length**2 > MAX_SCORES:
        quadratic = Contender(quadratic.name, unavailable="too large")
    return [
        Contender("fla", unavailable=obstacle),
        *[quadratic] * (variant == "plain"),
        Contender("softmax SDPA", _softmax, same_result=False),
    ]


def _mixed_offsets(length: int, device: torch.device) -> Tensor:
    rng, offsets = random.Random(0), [0]
    bounds = [min(bound, max(1, length // 4)) for bound in PACKED_LENGTHS]
    while offsets[-1] < length:
        offsets.append(min(length, offsets[-1] + rng.randint(*bounds)))
    return torch.tensor(offsets, device=device)


def _expected(inputs: list[Tensor], d_out: Tensor, options: dict[str, Any]) -> list[Tensor]:
    """Out and the gradients, from the PyTorch path in float64."""
    leaves = [for_reference(x).detach().double().requires_grad_() for x in inputs]
    options = {
        name: for_reference(x) if isinstance(x, Tensor) else x for name, x in options.items()
    }
    options |= dict(zip(("q", "k", "v", "log_decay", "beta"), leaves, strict=False))
    out, _ = linear_attention(backend="torch", **options)
    return [out.detach(), *torch.autograd.grad(out, leaves, for_reference(d_out).double())]


def _cases(
    shape: dict[str, int], dtype: torch.dtype, device: torch.device, variant: str, compiled: bool
) -> Iterator[Case]:
    options: dict[str, Any] = {}
    if variant == "packed":
        shape = shape | {"batch": 1, "length": shape["batch"] * shape["length"]}
        options["cu_seqlens"] = _mixed_offsets(shape["length"], device)
    q, k, v, d_out = (torch.randn(*shape.values(), dtype=dtype, device=device) for _ in range(4))
    inputs = [q, k, v]
    if variant in GATED:
        inputs.append(logsigmoid(torch.randn(q.shape[:3], device=device)) / 16)
    if variant == "delta":
        k /= k.norm(dim=3, keepdim=True)
        inputs.append(torch.randn(q.shape[:3], device=device).sigmoid())
    if variant == "normalize":
        options["normalize"] = True
        q.abs_()  # as after a feature map
        k.abs_()

    expected = _expected(inputs, d_out, options)
    ours = Contender("safeops", partial(_ours, **options), compiled=compiled)
    peers, label = _peers(q, variant, compiled), "" if variant == "plain" else f", {variant}"
    read = sum(x.nbytes for x in inputs)
    case = partial(Case, "linear_attention", shape=shape, inputs=inputs, ours=ours, peers=peers)
    yield case(f"forward{label}", expected=expected[:1], bytes_moved=read + q.nbytes)
    # The backward pass reads the inputs and d_out, and writes the inputs' gradients.
    moved = 3 * read + 2 * q.nbytes
    yield case(f"forward + backward{label}", expected=expected, bytes_moved=moved, d_out=d_out)


def cases(
    shape: dict[str, int],
    dtype: torch.dtype,
    device: torch.device,
    variant: str = "plain",
    compiled: bool = True,
) -> Iterator[Case]:
    found = _cases(shape, dtype, device, variant, compiled)
    return with_fla_gates_allowed(found, device) if variant in GATED else found
