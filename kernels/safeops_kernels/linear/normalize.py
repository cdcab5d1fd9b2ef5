"""The backward pass of normalize's division, out = numerator / denominator.

With dn and dd the gradients of the numerator and the denominator:

    dn_t = do_t / denominator_t          dd_t = −dn_t · out_t
    dq_t = scale · Σ_j decay_tj k_j (dn_t · v_j + dd_t)

The part that all values share cancels in each bracket. An error in dd doesn't, and is multiplied
by the whole sum of keys, so `out` in bfloat16 is too coarse to give it. There dd takes one step of
iterative refinement. Scaling q changes `out` only through eps, so q_t · dq_t = −eps · dd_t.
A trial scan finds how far that is missed, and the miss over the denominator is the error in dd.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels.args import LinearInputs
from safeops_kernels.common import hardware, tile_io, varlen
from safeops_kernels.common.launch import entry_point
from safeops_kernels.common.primitives import narrow, or_absent
from safeops_kernels.common.tile_io import QKV, Tokens
from safeops_kernels.linear import configs, decay
from safeops_kernels.linear.chunk_bwd import DQ, Backward, Scans, States, run_scans
from safeops_kernels.linear.state_passing import Source, pass_states


@entry_point
@triton.jit(do_not_specialize=["T", "H"])
def linear_normalize_bwd(
    T: tl.tensor,
    H: tl.tensor,
    dos: Tokens,
    os: Tokens,
    denominators: tl.tensor,
    dns: Tokens,
    dds: tl.tensor,  # [B, H, T], like denominators
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    block = tile_io.find_block(T, H, BLOCK_D)
    offset = (block.b.to(tl.int64) * H + block.h) * T + block.t
    denominator = tl.load(denominators + offset, block.live, 1.0)
    dn = tile_io.load_block(dos, block, block.h, D) / denominator[:, None]
    # The two gradients largely cancel, so the second must come from the first as it is stored.
    dn = narrow(dn, dos.data.dtype.element_ty).to(tl.float32)
    tile_io.store_block(dns, block, D, dn)
    tl.store(dds + offset, -tl.sum(dn * tile_io.load_block(os, block, block.h, D), 1), block.live)


def backward(
    inputs: LinearInputs, tokens: QKV, do: Tokens, out: Tensor, denominators: Tensor
) -> tuple[Tokens, Tensor]:
    """The gradients of the numerator and of the denominator."""
    dn, dd = tile_io.allocate(do.data), torch.empty_like(denominators)
    tile_io.launch_tokenwise(
        linear_normalize_bwd,
        do,
        dos=do,
        os=tile_io.as_input(out),
        denominators=denominators,
        dns=dn,
        dds=dd,
    )
    if inputs.v.dtype == torch.bfloat16:
        missed = torch.add(_trial_scan(inputs, tokens, dn, dd), dd, alpha=inputs.eps)
        dd.addcdiv_(missed, denominators, value=-1)
    return dn, dd


def _trial_scan(inputs: LinearInputs, tokens: QKV, dn: Tokens, dd: Tensor) -> Tensor:
    """q · dq for each token, as [B, H, T]."""
    (batch, length, heads, _), shape = inputs.v.shape, inputs.state_shape
    gpu = hardware.describe(inputs.v.device)
    widest = configs.for_scan(gpu, inputs, transposed=True, accumulators=True)
    config, step = configs.schedule(gpu, widest, batch * heads, length, shape.K, inputs.packed)
    segments = varlen.plan_segments(inputs, step)
    decays, initial = decay.cumsum(inputs, segments), or_absent(inputs.initial_state)
    source = Source(tokens.k, tokens.v, initial)
    boundaries, _ = pass_states(inputs, segments, decays, source, round_like=config)

    states, scans = States(initial, boundaries), Scans(DQ.value, 1, config)
    trial = Backward(inputs, segments, tokens, dn, dd, decays, states, d_states=states)
    residuals = dd.new_empty(scans.blocks(inputs), batch, heads, length)
    run_scans(trial, scans, tokens, residuals)  # it stores no dq
    return residuals.sum(0)
