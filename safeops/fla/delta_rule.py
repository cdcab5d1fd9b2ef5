"""The delta rule: with a decay for each head, or with none."""

from torch import Tensor
from torch.nn.functional import softplus

from safeops.fla.common import check_channel_gate, check_tokens, promoted, refuse, run
from safeops.linear.ops import Call
from safeops_kernels.args import state_dtype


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
    refuse(gv=gv is not None)
    check_tokens(q, k, v, grouped=True)
    wide = state_dtype(q)
    if use_gate_in_kernel:
        if g is None or A_log is None:
            raise ValueError("use_gate_in_kernel=True needs both g and A_log.")
        g = -A_log.to(wide).exp() * softplus(g.to(wide) + (0 if dt_bias is None else dt_bias))
    if gk is not None:
        check_channel_gate("gk", gk, q, v)
        g = gk if g is None else g.to(wide)[..., None] + gk
    if allow_neg_eigval and not use_beta_sigmoid_in_kernel:
        raise ValueError("allow_neg_eigval=True needs use_beta_sigmoid_in_kernel=True.")
    beta = v.new_ones(v.shape[:3]) if beta is None else beta
    if use_beta_sigmoid_in_kernel:
        beta = beta.to(wide).sigmoid() * (2 if allow_neg_eigval else 1)
    call = Call(q, k, v, initial_state, log_decay=g, beta=beta, qk_l2norm=use_qk_l2norm_in_kernel)
    call = call._replace(scale=scale, cu_seqlens=cu_seqlens, output_final_state=output_final_state)
    out, state = run(call, state_v_first)
    return out.to(v.dtype), state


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
    refuse(cp_context=cp_context is not None, return_intermediate_states=return_intermediate_states)
    check_tokens(q, k, v, grouped=True)
    wide = promoted(Call(q, k, v))  # so that out isn't rounded to v's dtype on its way to q's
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


def fused_recurrent_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    check_tokens(q, k, v)
    beta = v.new_ones(v.shape[:3]) if beta is None else beta
    call = Call(q, k, v, initial_state, beta=beta, scale=scale, qk_l2norm=use_qk_l2norm_in_kernel)
    call = call._replace(cu_seqlens=cu_seqlens, output_final_state=output_final_state)
    out, state = run(call, False)
    return out.to(q.dtype), state


def chunk_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    *,
    chunk_size: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    return fused_recurrent_delta_rule(
        q, k, v, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens
    )
