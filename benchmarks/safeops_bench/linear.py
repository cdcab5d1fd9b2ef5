"""linear_attention beside fla, or off CUDA beside what plain PyTorch offers."""

from collections.abc import Callable, Iterator
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from safeops import linear_attention
from safeops.linear import reference
from safeops_bench.case import Case, Contender, for_reference

GPU_SHAPE = {"batch": 8, "length": 4096, "heads": 16, "dim": 128}
CPU_SHAPE = {"batch": 1, "length": 2048, "heads": 8, "dim": 64}
REFERENCE_PIECE = 64
MAX_SCORES = 2**29  # elements that the quadratic form may allocate


def _ours(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return linear_attention(q, k, v)[0]


def _quadratic(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out: Tensor = (q * q.shape[3] ** -0.5 @ k.mT).tril() @ v
    return out.transpose(1, 2)


def _softmax(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


def _fla(name: str) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    def call(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        operator = getattr(import_module("fla.ops.linear_attn"), f"{name}_linear_attn")
        out: Tensor = operator(q, k, v, normalize=False)[0]
        return out

    return call


def _peers(q: Tensor) -> list[Contender]:
    if q.is_cuda and find_spec("fla") is not None:
        return [Contender(f"fla {name}", _fla(name)) for name in ("chunk", "fused_chunk")]
    batch, length, heads, _ = q.shape
    quadratic = Contender("masked matmul", _quadratic)
    if batch * heads * length**2 > MAX_SCORES:
        quadratic = Contender(quadratic.name, unavailable="too large")
    return [
        Contender("fla", unavailable="not installed" if find_spec("fla") is None else "needs CUDA"),
        quadratic,
        Contender("softmax SDPA", _softmax, same_result=False),
    ]


def _expected(q: Tensor, k: Tensor, v: Tensor, d_out: Tensor) -> list[Tensor]:
    """The reference's out, dq, dk and dv.

    Autograd would keep a state for every token. So a first pass keeps one for every piece, and
    the pieces are then differentiated one at a time, last first.
    """
    split = (for_reference(x).split(REFERENCE_PIECE, dim=1) for x in (q, k, v, d_out))
    pieces = list(zip(*split, strict=True))
    states = [pieces[0][0].new_zeros(q.shape[0], *q.shape[2:], v.shape[3], dtype=torch.float64)]
    for q, k, v, _ in pieces[:-1]:
        states.append(reference.linear_attention(q, k, v, states[-1])[1])

    d_state, results = torch.zeros_like(states[0]), []
    for q, k, v, d_out in reversed(pieces):
        q, k, v, state = leaves = [x.double().requires_grad_() for x in (q, k, v, states.pop())]
        out, final = reference.linear_attention(q, k, v, state)
        *gradients, d_state = torch.autograd.grad((out, final), leaves, (d_out.double(), d_state))
        results.append((out.detach(), *gradients))
    return [torch.cat(parts, dim=1) for parts in zip(*reversed(results), strict=True)]


def cases(shape: dict[str, int], dtype: torch.dtype, device: torch.device) -> Iterator[Case]:
    q, k, v, d_out = (torch.randn(*shape.values(), dtype=dtype, device=device) for _ in range(4))
    expected = _expected(q, k, v, d_out)
    ours, peers, inputs = Contender("safeops", _ours, compiled=True), _peers(q), (q, k, v)
    yield Case(
        "linear_attention", "forward", shape, inputs, expected[:1], 4 * q.nbytes, ours, peers
    )
    # The backward pass reads q, k, v and d_out, and writes three gradients.
    yield Case(
        "linear_attention",
        "forward + backward",
        shape,
        inputs,
        expected,
        (4 + 7) * q.nbytes,
        ours,
        peers,
        d_out,
    )
