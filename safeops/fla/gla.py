"""The operators that decay and add: simple GLA, GLA and retention."""

from typing import NoReturn

import torch
from torch import Tensor

from safeops.fla.common import check_channel_gate, check_tokens, refuse, refuse_unserved, run
from safeops.linear.ops import Call
from safeops_kernels.args import state_dtype


def chunk_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    *,
    chunk_size: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """g is a log decay for each token, and g_gamma one for each head.

    cu_seqlens_cpu and chunk_size only tune fla, and have no effect here.
    """
    if g is not None and g_gamma is not None:
        raise ValueError("Pass g or g_gamma, not both.")
    check_tokens(q, k, v)
    call = Call(q, k, v, initial_state, log_decay=g_gamma if g is None else g, scale=scale)
    call = call._replace(cu_seqlens=cu_seqlens, output_final_state=output_final_state)
    out, state = run(call, state_v_first)
    return out.to(q.dtype), state


def fused_chunk_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    return chunk_simple_gla(
        q, k, v, g, g_gamma, scale, initial_state, output_final_state, cu_seqlens=cu_seqlens
    )


def fused_recurrent_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    refuse_unserved(reverse, out)
    return chunk_simple_gla(
        q, k, v, g, g_gamma, scale, initial_state, output_final_state, state_v_first, cu_seqlens
    )


def chunk_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    return_intermediate_states: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """g is a log decay for each token and key channel."""
    refuse(return_intermediate_states=return_intermediate_states)
    check_tokens(q, k, v)
    check_channel_gate("g", g, q, v)
    call = Call(q, k, v, initial_state, log_decay=g, scale=scale, cu_seqlens=cu_seqlens)
    out, state = run(call._replace(output_final_state=output_final_state), state_v_first)
    return out.to(v.dtype), state


def fused_chunk_gla(**kwargs: object) -> NoReturn:
    """fla has retired it, but its layer imports the name.

    That layer passes it no cu_seqlens and no state_v_first, so running it would give wrong results.
    """
    raise NotImplementedError("fused_chunk_gla is retired, as in fla. Use chunk_gla.")


def fused_recurrent_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    refuse(gv=gv is not None)
    check_tokens(q, k, v)
    if gk is not None:
        check_channel_gate("gk", gk, q, v)
    refuse_unserved(reverse, out)
    return chunk_simple_gla(
        q, k, v, gk, None, scale, initial_state, output_final_state, state_v_first, cu_seqlens
    )


def fused_recurrent_retention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Head h keeps `1 − 2 ** (−5 − h)` of its state at each token."""
    refuse_unserved(reverse, out)
    check_tokens(q, k, v)
    heads = torch.arange(q.shape[2], dtype=state_dtype(q), device=q.device)
    g_gamma = torch.log1p(-torch.exp2(-5 - heads))
    return chunk_simple_gla(
        q, k, v, None, g_gamma, scale, initial_state, output_final_state, state_v_first, cu_seqlens
    )


def chunk_retention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    chunk_size: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    return fused_recurrent_retention(
        q, k, v, scale, initial_state, output_final_state, cu_seqlens=cu_seqlens
    )


fused_chunk_retention = chunk_retention


def parallel_retention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    output_attentions: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, None]:
    refuse(output_attentions=output_attentions)
    return chunk_retention(q, k, v, scale, cu_seqlens=cu_seqlens)[0], None
