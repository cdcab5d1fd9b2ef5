"""flash-linear-attention 0.6's operators, with its arguments, defaults and state shapes.

They all run `linear_attention`, which picks its own algorithm. So fla's chunk, fused_chunk and
fused_recurrent forms differ here only in their arguments.
"""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from safeops._backend import without_autocast
from safeops._checks import FLOAT_DTYPES, INDEX_DTYPES, check_tensor
from safeops.linear.api import attend
from safeops.linear.ops import Call, state_shape
from safeops_kernels.args import state_dtype

__all__ = [
    "chunk_gated_delta_rule",
    "chunk_linear_attn",
    "chunk_retention",
    "chunk_simple_gla",
    "fused_chunk_linear_attn",
    "fused_chunk_simple_gla",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_linear_attn",
    "fused_recurrent_simple_gla",
]

# With normalize, fla keeps the sum of keys apart: ([N, H, K, V], [N, 1, H, K]).
State = Tensor | tuple[Tensor | None, Tensor | None] | None


def _check_tokens(q: Tensor, k: Tensor, v: Tensor, grouped: bool = False) -> None:
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_tensor(name, x, FLOAT_DTYPES)
    alike = 2 if grouped else 3
    if not (q.ndim == v.ndim == 4 and k.shape == q.shape and v.shape[:alike] == q.shape[:alike]):
        raise ValueError(
            "q and k must be [batch, time, heads, key_dim] and v [batch, time, heads, value_dim], "
            f"got {list(q.shape)}, {list(k.shape)} and {list(v.shape)}."
        )


def _promoted(call: Call) -> Call:
    """fla takes q, k and v in any dtypes. In one that holds all three, none is rounded."""
    dtype = torch.promote_types(torch.promote_types(call.q.dtype, call.k.dtype), call.v.dtype)
    return call._replace(q=call.q.to(dtype), k=call.k.to(dtype), v=call.v.to(dtype))


def _state_shape(call: Call) -> tuple[int, int, int, int]:
    """Without normalize's extra column."""
    if call.cu_seqlens is not None:
        check_tensor("cu_seqlens", call.cu_seqlens, INDEX_DTYPES)
    return state_shape(call._replace(normalize=False))


def _widened(name: str, state: Tensor, shape: tuple[int, ...], q: Tensor) -> Tensor:
    """fla takes a state in any dtype."""
    check_tensor(name, state, FLOAT_DTYPES)
    if state.shape != shape:
        raise ValueError(f"{name} must be {list(shape)} for this call, got {list(state.shape)}.")
    return state.to(state_dtype(q))


def _join(state: State, call: Call) -> Tensor | None:
    """fla's pair as one state, whose last column is the sum of keys."""
    products, keys = state if isinstance(state, tuple) else (state, None)
    if products is None and keys is None:
        return None
    count, heads, key_dim, _ = shape = _state_shape(call)
    q, keys_shape = call.q, (count, 1, heads, key_dim)
    products = q.new_zeros(shape) if products is None else products
    keys = q.new_zeros(keys_shape) if keys is None else keys
    products = _widened("initial_state[0]", products, shape, q)
    keys = _widened("initial_state[1]", keys, keys_shape, q)
    return torch.cat([products, keys[:, 0, :, :, None]], dim=3)


def _attend(call: Call, state_v_first: bool) -> tuple[Tensor, Tensor | None]:
    """The output is in the dtype that holds q, k and v. As in fla, autocast has no effect."""
    call = _promoted(call)
    if (state := call.initial_state) is not None:
        count, heads, key_dim, value_dim = shape = _state_shape(call)
        shape = (count, heads, value_dim, key_dim) if state_v_first else shape
        state = _widened("initial_state", state, shape, call.q)
        call = call._replace(initial_state=state.mT if state_v_first else state)
    with without_autocast(call.q.device):
        out, state = attend(call)
    return out, state.mT.contiguous() if state_v_first and state is not None else state


def _refuse_unserved(reverse: bool, out: Tensor | None) -> None:
    if reverse:
        raise NotImplementedError(
            "reverse=True isn't served. Flip each sequence in time, and flip the output back."
        )
    if out is not None:
        raise NotImplementedError("out= isn't served. Copy the result with out.copy_().")


def chunk_linear_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: State = None,
    output_final_state: bool = False,
    normalize: bool = True,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, State]:
    """With normalize the state is a pair, whose sum of keys fla returns even if not asked to."""
    if not normalize:
        if isinstance(initial_state, tuple):
            raise TypeError("initial_state must be one tensor unless normalize=True, got a tuple.")
        return chunk_simple_gla(
            q, k, v, None, None, scale, initial_state, output_final_state, cu_seqlens=cu_seqlens
        )
    _check_tokens(q, k, v)
    call = _promoted(Call(q, k, v, scale=scale, cu_seqlens=cu_seqlens, normalize=True))
    call = call._replace(initial_state=_join(initial_state, call), output_final_state=True)
    with without_autocast(q.device):
        out, state = attend(call)
    assert state is not None
    products = state[..., :-1].contiguous() if output_final_state else None
    return out.to(q.dtype), (products, state[:, None, :, :, -1].contiguous())


fused_chunk_linear_attn = chunk_linear_attn


def fused_recurrent_linear_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: State = None,
    output_final_state: bool = False,
    reverse: bool = False,
    normalize: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, State]:
    """Unlike the other two forms, and as in fla, it doesn't normalize by default."""
    _refuse_unserved(reverse, out)
    return chunk_linear_attn(
        q, k, v, scale, initial_state, output_final_state, normalize, cu_seqlens
    )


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
    _check_tokens(q, k, v)
    call = Call(q, k, v, initial_state, log_decay=g_gamma if g is None else g, scale=scale)
    call = call._replace(cu_seqlens=cu_seqlens, output_final_state=output_final_state)
    out, state = _attend(call, state_v_first)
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
    _refuse_unserved(reverse, out)
    return chunk_simple_gla(
        q, k, v, g, g_gamma, scale, initial_state, output_final_state, state_v_first, cu_seqlens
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
    """Head h keeps `1 − 2 ** (−5 − h)` of its state at each token."""
    _check_tokens(q, k, v)
    heads = torch.arange(q.shape[2], dtype=state_dtype(q), device=q.device)
    g_gamma = torch.log1p(-torch.exp2(-5 - heads))
    return chunk_simple_gla(
        q, k, v, None, g_gamma, scale, initial_state, output_final_state, cu_seqlens=cu_seqlens
    )


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """With use_gate_in_kernel, the log decay is `−exp(A_log) · softplus(g + dt_bias)`."""
    if gk is not None or gv is not None:
        raise NotImplementedError("gk and gv aren't served: there is one decay for each head.")
    _check_tokens(q, k, v, grouped=True)
    wide = state_dtype(q)
    if use_gate_in_kernel:
        if g is None or A_log is None:
            raise ValueError("use_gate_in_kernel=True needs both g and A_log.")
        g = -A_log.to(wide).exp() * softplus(g.to(wide) + (0 if dt_bias is None else dt_bias))
    if allow_neg_eigval and not use_beta_sigmoid_in_kernel:
        raise ValueError("allow_neg_eigval=True needs use_beta_sigmoid_in_kernel=True.")
    beta = v.new_ones(v.shape[:3]) if beta is None else beta
    if use_beta_sigmoid_in_kernel:
        beta = beta.to(wide).sigmoid() * (2 if allow_neg_eigval else 1)
    call = Call(q, k, v, initial_state, log_decay=g, beta=beta, qk_l2norm=use_qk_l2norm_in_kernel)
    call = call._replace(scale=scale, cu_seqlens=cu_seqlens, output_final_state=output_final_state)
    out, state = _attend(call, state_v_first)
    return out.to(v.dtype), state  # fla's other operators return q's dtype


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Those of its arguments that only tune fla have no effect here."""
    if cp_context is not None or return_intermediate_states:
        raise NotImplementedError("cp_context and return_intermediate_states aren't served.")
    _check_tokens(q, k, v, grouped=True)
    wide = _promoted(Call(q, k, v))  # so that out isn't rounded to v's dtype on its way to q's
    out, state = fused_recurrent_gated_delta_rule(
        wide.q,
        wide.k,
        wide.v,
        g=g,
        beta=beta,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_gate_in_kernel=use_gate_in_kernel,
        A_log=A_log,
        dt_bias=dt_bias,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        state_v_first=state_v_first,
        cu_seqlens=cu_seqlens,
    )
    return out.to(q.dtype), state
