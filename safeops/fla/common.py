"""What the operators share: fla's dtypes and state layouts, and the arguments that we refuse."""

import torch
from torch import Tensor

from safeops._backend import without_autocast
from safeops._checks import FLOAT_DTYPES, INDEX_DTYPES, check_tensor
from safeops.linear.api import attend
from safeops.linear.ops import Call, state_shape
from safeops_kernels.args import state_dtype


def check_tokens(q: Tensor, k: Tensor, v: Tensor, grouped: bool = False) -> None:
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_tensor(name, x, FLOAT_DTYPES)
    alike = 2 if grouped else 3
    if not (q.ndim == v.ndim == 4 and k.shape == q.shape and v.shape[:alike] == q.shape[:alike]):
        raise ValueError(
            "q and k must be [batch, time, heads, key_dim] and v [batch, time, heads, value_dim], "
            f"got {list(q.shape)}, {list(k.shape)} and {list(v.shape)}."
        )


def check_channel_gate(name: str, gate: Tensor, q: Tensor, v: Tensor) -> None:
    check_tensor(name, gate, FLOAT_DTYPES)
    if gate.shape != (shape := (*v.shape[:3], q.shape[3])):
        raise ValueError(
            f"{name} must be [batch, time, value_heads, key_dim] = {list(shape)}, "
            f"got {list(gate.shape)}."
        )


def promoted(call: Call) -> Call:
    """fla takes q, k and v in any dtypes. In one that holds all three, none is rounded."""
    dtype = torch.promote_types(torch.promote_types(call.q.dtype, call.k.dtype), call.v.dtype)
    return call._replace(q=call.q.to(dtype), k=call.k.to(dtype), v=call.v.to(dtype))


def plain_state_shape(call: Call) -> tuple[int, int, int, int]:
    """Without normalize's extra column."""
    if call.cu_seqlens is not None:
        check_tensor("cu_seqlens", call.cu_seqlens, INDEX_DTYPES)
    return state_shape(call._replace(normalize=False))


def widened(name: str, state: Tensor, shape: tuple[int, ...], q: Tensor) -> Tensor:
    """fla takes a state in any dtype."""
    check_tensor(name, state, FLOAT_DTYPES)
    if state.shape != shape:
        raise ValueError(f"{name} must be {list(shape)} for this call, got {list(state.shape)}.")
    return state.to(state_dtype(q))


def run(call: Call, state_v_first: bool) -> tuple[Tensor, Tensor | None]:
    """The output is in the dtype that holds q, k and v. As in fla, autocast has no effect."""
    call = promoted(call)
    if (state := call.initial_state) is not None:
        count, heads, key_dim, value_dim = shape = plain_state_shape(call)
        shape = (count, heads, value_dim, key_dim) if state_v_first else shape
        state = widened("initial_state", state, shape, call.q)
        call = call._replace(initial_state=state.mT if state_v_first else state)
    with without_autocast(call.q.device):
        out, state = attend(call)
    return out, state.mT.contiguous() if state_v_first and state is not None else state


def refuse_unserved(reverse: bool, out: Tensor | None) -> None:
    if reverse:
        raise NotImplementedError(
            "reverse=True isn't served. Flip each sequence in time, and flip the output back."
        )
    if out is not None:
        raise NotImplementedError("out= isn't served. Copy the result with out.copy_().")


def refuse(**given: bool) -> None:
    for name, is_given in given.items():
        if is_given:
            raise NotImplementedError(f"{name} isn't served. Leave it out, or call fla's operator.")
