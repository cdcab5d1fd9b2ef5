"""Kimi Delta Attention: the delta rule with a decay for each key channel."""

import math

from torch import Tensor

from safeops._checks import FLOAT_DTYPES, check_device, check_tensor
from safeops.fla.common import check_channel_gate, check_tokens, promoted, refuse
from safeops.fla.delta_rule import fused_recurrent_gated_delta_rule
from safeops.fused import compute_gates
from safeops.linear.ops import Call
from safeops_kernels.args import Gates


def _parameter(name: str, x: Tensor | None, g: Tensor, *shape: int) -> Tensor:
    """fla reads it flat, whatever its axes. It defaults to zeros."""
    if x is None:
        return g.new_zeros(shape)
    check_tensor(name, x, FLOAT_DTYPES)
    check_device(name, x, "g", g.device)
    if x.numel() != math.prod(shape):
        raise ValueError(f"{name} must be [{math.prod(shape)}] for this g, got {list(x.shape)}.")
    return x.reshape(shape)


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """With use_gate_in_kernel, the log decay is `−exp(A_log) · softplus(g + dt_bias)`.

    With lower_bound too, it is `lower_bound · sigmoid(exp(A_log) · (g + dt_bias))`.
    """
    check_tokens(q, k, v, grouped=True)
    check_channel_gate("g", g, q, v)
    if use_gate_in_kernel:
        if lower_bound is not None and not lower_bound <= 0:
            raise ValueError(f"lower_bound is a log decay, so at most 0, got {lower_bound}.")
        log_rate = _parameter("A_log", A_log, g, g.shape[2])
        bias = _parameter("dt_bias", dt_bias, g, *g.shape[2:])
        g, _ = compute_gates(Gates(g, log_rate, bias, floor=lower_bound), "auto")
    return fused_recurrent_gated_delta_rule(
        q,
        k,
        v,
        gk=g,
        beta=beta,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        cu_seqlens=cu_seqlens,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        state_v_first=state_v_first,
    )


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: object = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Those of its arguments that only tune fla have no effect here."""
    refuse(cp_context=cp_context is not None, return_intermediate_states=return_intermediate_states)
    if safe_gate and use_gate_in_kernel and lower_bound is None:
        raise ValueError("safe_gate=True with use_gate_in_kernel=True needs a lower_bound.")
    check_tokens(q, k, v, grouped=True)
    wide = promoted(Call(q, k, v))  # as in `chunk_gated_delta_rule`
    out, state = fused_recurrent_kda(
        wide.q,
        wide.k,
        wide.v,
        g,
        beta,
        A_log,
        dt_bias,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        cu_seqlens=cu_seqlens,
        use_gate_in_kernel=use_gate_in_kernel,
        lower_bound=lower_bound,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        state_v_first=state_v_first,
    )
    return out.to(q.dtype), state
