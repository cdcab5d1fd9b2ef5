"""linear_attention beside fla, or where fla can't run, beside what plain PyTorch offers."""

import os
import random
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, scaled_dot_product_attention

from safeops import linear_attention
from safeops.linear import reference
from safeops_bench.harness.case import Case, Contender, Setup, for_reference, total_bytes

PACKED_LENGTHS = (64, 8192)
MAX_SCORES = 2**29  # elements that the quadratic form may allocate


def why_no_fla(device: torch.device) -> str | None:
    if find_spec("fla") is None:
        return "not installed"
    return None if device.type == "cuda" else "needs CUDA"


@cache
def fla_operator(family: str, algorithm: str) -> Any:
    os.environ |= {"FLA_FLASH_QLA": "0", "FLA_TILELANG": "0"}  # or it would hand them its work
    # On Hopper with Triton before 3.7.1, fla refuses its gated backward pass, which may be
    # miscompiled. We let it run in this process, and check its result like any other.
    vars(import_module("fla.ops.common.chunk_o"))["TRITON_ABOVE_3_7_1"] = True
    return getattr(import_module(f"fla.ops.{family}"), f"{algorithm}_{family}")


def _ours(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    **options: Any,
) -> Tensor:
    return linear_attention(q, k, v, log_decay=g, beta=beta, **options)[0]


def _fla(family: str, algorithm: str, *inputs: Tensor) -> Tensor:
    out: Tensor = fla_operator(family, algorithm)(*inputs)[0]
    return out


def _quadratic(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out: Tensor = (q * q.shape[3] ** -0.5 @ k.mT).tril() @ v
    return out.transpose(1, 2)


def _softmax(q: Tensor, k: Tensor, v: Tensor, *_: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


def _peers(setup: Setup) -> list[Contender]:
    if setup.variant in ("normalize", "packed"):
        return [Contender("safeops, plain", _ours, compiled=setup.compiled, same_result=False)]
    if (obstacle := why_no_fla(setup.device)) is None:
        if setup.variant == "delta":
            return [Contender("fla chunk", partial(_fla, "gated_delta_rule", "chunk"))]
        # fla's linear_attn operators are these with no gate.
        algorithms = "chunk", "fused_chunk"
        return [Contender(f"fla {x}", partial(_fla, "simple_gla", x)) for x in algorithms]
    peers = [Contender("fla", unavailable=obstacle)]
    batch, length, heads = setup.sizes("batch", "length", "heads")
    if setup.variant == "plain" and batch * heads * length**2 > MAX_SCORES:
        peers.append(Contender("masked matmul", unavailable="too large"))
    elif setup.variant == "plain":
        peers.append(Contender("masked matmul", _quadratic))
    return [*peers, Contender("softmax SDPA", _softmax, same_result=False)]


def _random_cu_seqlens(length: int, device: torch.device) -> Tensor:
    rng, offsets = random.Random(0), [0]
    shortest, longest = (min(bound, max(1, length // 4)) for bound in PACKED_LENGTHS)
    while offsets[-1] < length:
        offsets.append(min(length, offsets[-1] + rng.randint(shortest, longest)))
    return torch.tensor(offsets, device=device)


def _expected(
    inputs: dict[str, Tensor], d_out: Tensor, options: dict[str, Any]
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Out and the gradients, from the PyTorch path in float64."""
    leaves = {n: for_reference(x).detach().double().requires_grad_() for n, x in inputs.items()}
    options = {n: for_reference(x) if isinstance(x, Tensor) else x for n, x in options.items()}
    options |= leaves
    out, _ = linear_attention(backend="torch", **options)
    gradients = torch.autograd.grad(out, list(leaves.values()), for_reference(d_out).double())
    return out.detach(), gradients


def attention(setup: Setup) -> Iterator[Case]:
    shape, variant, device = setup.shape, setup.variant, setup.device
    options: dict[str, Any] = {}
    if variant == "packed":
        shape = shape | {"batch": 1, "length": shape["batch"] * shape["length"]}
        options["cu_seqlens"] = _random_cu_seqlens(shape["length"], device)
    q, k, v, d_out = (setup.randn(*shape.values()) for _ in range(4))
    named = {"q": q, "k": k, "v": v}
    if variant in ("decay", "delta"):
        named["log_decay"] = logsigmoid(torch.randn(q.shape[:3], device=device)) / 16
    if variant == "delta":
        k /= k.norm(dim=3, keepdim=True)
        named["beta"] = torch.randn(q.shape[:3], device=device).sigmoid()
    if variant == "normalize":
        options["normalize"] = True
        q.abs_()  # as after a feature map
        k.abs_()
    yield from both_passes(setup, shape, named, d_out, options, _peers(setup))


def both_passes(
    setup: Setup,
    shape: dict[str, int],
    named: dict[str, Tensor],
    d_out: Tensor,
    options: dict[str, Any],
    peers: list[Contender],
) -> Iterator[Case]:
    """The forward pass alone, and then with the backward pass."""
    out, gradients = _expected(named, d_out, options)
    ours = Contender("safeops", partial(_ours, **options), compiled=setup.compiled)
    inputs, variant = list(named.values()), setup.variant
    read, label = total_bytes(*inputs), "" if variant == "plain" else f", {variant}"
    case = partial(Case, "linear_attention", shape=shape, inputs=inputs, ours=ours, peers=peers)
    yield case(f"forward{label}", expected=[out], bytes_moved=read + d_out.nbytes)
    # The backward pass reads the inputs and d_out, and writes the inputs' gradients.
    moved, expected = 3 * read + 2 * d_out.nbytes, [out, *gradients]
    yield case(f"forward + backward{label}", expected=expected, bytes_moved=moved, d_out=d_out)


class DeltaToken(NamedTuple):
    """The inputs of one decode step of the gated delta rule."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor

    @classmethod
    def random(cls, setup: Setup) -> "DeltaToken":
        batch, heads, dim = setup.sizes("batch", "heads", "dim")
        q, k, v = (setup.randn(batch, 1, heads, dim) for _ in range(3))
        g, beta = torch.randn(2, batch, 1, heads, device=setup.device)
        return cls(q, k, v, logsigmoid(g) / 16, beta.sigmoid())

    def expected(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """Out and the final state."""
        q, k, v, g, beta, state = map(for_reference, (*self, state))
        return reference.linear_attention(q, k, v, state, log_decay=g, beta=beta, qk_l2norm=True)

    def bytes_moved(self, state: Tensor) -> int:
        return total_bytes(*self, state) + total_bytes(self.v, state)


def recurrent_step(rule: Callable[..., Any], state: Tensor, *, out_only: bool) -> Any:
    """A decode step on an operator with fla's arguments, which makes a new state."""
    options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}

    def step(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Any:
        out, final_state = rule(q, k, v, g=g, beta=beta, **options)
        return out if out_only else (out, final_state)

    return step


def fla_recurrent(state: Tensor, *, out_only: bool) -> Contender:
    peer = Contender("fla fused_recurrent", unavailable=why_no_fla(state.device))
    if peer.unavailable is None:
        rule = fla_operator("gated_delta_rule", "fused_recurrent")
        peer.function = recurrent_step(rule, state, out_only=out_only)
    return peer


def eager_call(setup: Setup) -> Case:
    """One token of the gated delta rule, from an initial state to a final one."""
    token, (batch, heads, dim) = DeltaToken.random(setup), setup.sizes("batch", "heads", "dim")
    state = torch.randn(batch, heads, dim, dim, device=setup.device)
    options: dict[str, Any] = {"initial_state": state, "output_final_state": True}

    def ours(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Any:
        return linear_attention(q, k, v, log_decay=g, beta=beta, qk_l2norm=True, **options)

    return Case(
        "linear_attention",
        "eager call",
        setup.shape,
        inputs=token,
        expected=token.expected(state),
        bytes_moved=token.bytes_moved(state),
        ours=Contender("safeops", ours),
        peers=[fla_recurrent(state, out_only=False)],
        host_bound=True,
    )
