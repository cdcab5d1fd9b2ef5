"""The delta rule's forward and backward passes. Their kernels run in this order:

    varlen.cut, rows     as for the additive variants: offsets, and l2norm
    solve                  each chunk's triangular system, all at once, unless it was kept
    sweep_forward          the pass itself; or in the backward pass, each chunk's state
    sweep_backward         each chunk's state's gradient, and dv
    differentiate          the other gradients, all at once
    sum_shares             completes those of log_decay and beta
    rows                   sums dq and dk over grouped heads, and goes back through l2norm

No kernel uses atomics: every run gives the same bits.
"""

import torch
import triton
from torch import Tensor

from safeops_kernels.args import LinearGradients, LinearInputs, LinearOutputs
from safeops_kernels.common import hardware, varlen
from safeops_kernels.common.hardware import cdiv
from safeops_kernels.common.primitives import LAUNCH_OPTIONS, launching_on, or_absent
from safeops_kernels.delta import sweeps, systems, tiles
from safeops_kernels.delta.chunks import Numbering
from safeops_kernels.delta.gradients import SHARES, differentiate, sum_shares
from safeops_kernels.delta.solve import solve
from safeops_kernels.linear import recurrent, rows, tokens
from safeops_kernels.linear.tokens import Tokens


class _Solved:
    """A problem whose chunks are ready to be swept."""

    def __init__(self, problem: LinearInputs, *, backward: bool = False) -> None:
        (batch, length, heads, value_dim), key_dim = problem.v.shape, problem.q.shape[3]
        self.problem, self.gpu = problem, hardware.describe(problem.v.device)
        count, dtype = problem.packed or batch, problem.v.dtype
        self.tiles = tiles.choose(self.gpu, dtype, key_dim, value_dim, count * heads)
        self.block_k, chunk = tiles.block_k_for(key_dim), self.tiles.chunk
        self.blocks = cdiv(value_dim, self.tiles.sweep.block_v)
        self.cuts = varlen.cut(problem.v, problem.cu_seqlens, length)
        chunks = systems.count_chunks(batch, length, problem.packed, chunk)
        group, self.slots = heads // problem.q.shape[2], heads * chunks
        self.numbering = Numbering(self.cuts.plan, length, count, heads, chunks, group)

        self.q, self.k, self.v = self.given = tuple(map(tokens.readable, problem[:3]))
        if problem.qk_l2norm:
            self.q, self.k = rows.l2norm(self.q), rows.l2norm(self.k)
        kept, size = problem.systems, systems.count_bytes(self.slots, chunk, dtype)
        room = problem.v.new_empty(size, dtype=torch.uint8) if kept is None else kept
        self.gates, self.matrices = systems.unpack(room, self.slots, chunk, dtype)
        if kept is None or not backward:
            self._solve()
            if size < len(room):
                room[size:].zero_()  # an op's result must be the same on every run

    def _solve(self) -> None:
        problem = self.problem
        assert problem.beta is not None
        decay_strides = (0, 0, 0) if problem.log_decay is None else problem.log_decay.stride()
        solve[(self.slots,)](
            *(*self.numbering, self.q, self.k, or_absent(problem.log_decay), *decay_strides),
            *(problem.beta, *problem.beta.stride(), self.gates, self.matrices, problem.scale),
            K=problem.q.shape[3],
            C=self.tiles.chunk,
            BLOCK_K=self.block_k,
            maxnreg=self.tiles.solving_registers,
            **LAUNCH_OPTIONS,
        )

    def new_history(self) -> Tensor:
        value_rows = self.blocks * self.tiles.sweep.block_v
        return self.problem.v.new_empty(self.slots, value_rows, self.block_k)

    def sweep(
        self,
        kernel: triton.JITFunction,
        source: Tokens,
        target: Tokens,
        states: tuple[Tensor | None, Tensor | None],
        history: Tensor | None,
    ) -> None:
        homes = self.problem.rows if kernel is sweeps.sweep_forward else ()
        chosen, numbering = self.tiles.sweep, self.numbering
        kernel[(numbering.sequences * numbering.heads * self.blocks,)](
            *(*numbering, self.q, self.k, source, target, self.gates, self.matrices),
            *(*map(or_absent, states), *homes, history, self.problem.scale),
            SHAPE=self.problem.state_shape,
            C=self.tiles.chunk,
            BLOCK_K=self.block_k,
            BLOCK_V=chosen.block_v,
            STAGES=chosen.stages,
            TMA=self.gpu.uses_tma and self.matrices.itemsize == 2,
            num_warps=chosen.warps,
            **LAUNCH_OPTIONS,
        )

    def fill(self, token_results: list[Tensor], states: Tensor | None) -> None:
        """For packed sequences, write what no chunk does."""
        if self.problem.packed:
            for x in token_results:
                varlen.fill_tokens(self.cuts, x)
            if states is not None:
                varlen.fill_if_bad(self.cuts, states.flatten(2))


def forward(problem: LinearInputs, outputs: LinearOutputs) -> None:
    launching_on(problem.v, _forward, problem, outputs)


def _forward(problem: LinearInputs, outputs: LinearOutputs) -> None:
    if recurrent.suits(problem):
        recurrent.forward(problem, outputs)
        if problem.systems is not None:
            _Solved(problem)  # for the backward pass, which always goes by chunks
        return
    solved, out = _Solved(problem), tokens.writable(outputs.out)
    states = problem.initial_state, outputs.final_state
    solved.sweep(sweeps.sweep_forward, solved.v, out, states, None)
    solved.fill([out.data[0]], outputs.final_state if problem.state_rows is None else None)
    tokens.deliver(out, outputs.out)


def backward(
    problem: LinearInputs,
    _: None,
    d_out: Tensor,
    d_final: Tensor | None,
    gradients: LinearGradients,
) -> None:
    launching_on(problem.v, _backward, problem, d_out, d_final, gradients)


def _backward(
    problem: LinearInputs, d_out: Tensor, d_final: Tensor | None, gradients: LinearGradients
) -> None:
    solved, do = _Solved(problem, backward=True), tokens.readable(d_out)
    batch, length, heads, _ = d_out.shape
    dq, dk, dv = results = tuple(map(tokens.writable, gradients[:3]))
    errors, states, d_states = tokens.allocate(d_out), solved.new_history(), solved.new_history()
    solved.sweep(sweeps.sweep_forward, solved.v, errors, (problem.initial_state, None), states)
    solved.sweep(sweeps.sweep_backward, do, dv, (d_final, gradients.initial_state), d_states)

    if solved.numbering.group > 1:
        dq, dk = (tokens.allocate(x, heads) for x in gradients[:2])
    blocks = solved.tiles.gradients
    parts, chunk = cdiv(problem.q.shape[3], blocks.block_k), solved.tiles.chunk
    shares = d_out.new_empty(solved.slots, parts, SHARES.value, chunk, dtype=torch.float32)
    differentiate[(solved.slots * parts,)](
        *(*solved.numbering, solved.q, solved.k, do, errors, dv, solved.gates, states, d_states),
        *(dq, dk, shares, problem.scale),
        HISTORY=tuple(states.shape[1:]),
        SHAPE=problem.state_shape,
        C=chunk,
        BLOCK_K=blocks.block_k,
        BLOCK_V=blocks.block_v,
        **LAUNCH_OPTIONS,
    )
    d_gates = [shares.new_empty(batch, heads, length) for _ in range(2)]
    sum_shares[(solved.slots,)](
        *solved.numbering, shares, *d_gates, chunk, parts, num_warps=1, **LAUNCH_OPTIONS
    )

    swept = [x.data[0] for x in (dq, dk, dv)] + [x.permute(2, 1, 0) for x in d_gates]
    solved.fill(swept, gradients.initial_state)
    for target, found in zip((gradients.log_decay, gradients.beta), d_gates, strict=True):
        if target is not None:
            target.copy_(found.mT.sum_to_size(target.shape))
    rows.deliver_gradients(problem, solved.given, (dq, dk), results, gradients)
