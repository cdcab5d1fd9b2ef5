"""The chunked algorithm in PyTorch: one chunk of all heads at a time.

With the decays of `torch_decay`, from the chunk's start to each token (lead), between tokens
(pairs), and from each token to its end (tail):

    O = scale · ((lead · Q) S + (pairs · Q Kᵀ) V)        S ← total · S + (tail · K)ᵀ V

To normalize, V has an extra column of ones, so that O's last column is the denominator. For the
delta rule, V is replaced by the corrections U. They solve a triangular system, which is the UT
transform behind the WY representation:

    U = β (V − (lead · K) S − N U)                       N = pairs · K Kᵀ, below the diagonal
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from einops import reduce
from torch import Tensor
from torch.nn.functional import pad

from safeops._backend import without_autocast
from safeops.linear.torch_decay import ChannelDecay, Decay, HeadDecay, NoDecay
from safeops.linear.torch_varlen import Layout, VarlenLayout
from safeops_kernels import args
from safeops_kernels.args import LinearGradients, LinearInputs, LinearOutputs, state_dtype


def _inverse_norm(x: Tensor) -> Tensor:
    return (x.square().sum(3, keepdim=True) + args.L2NORM_EPS).rsqrt()


def _solve(matrix: Tensor, right: Tensor, *, upper: bool) -> Tensor:
    """(I + matrix)⁻¹ right, for a strictly triangular matrix."""
    found: Tensor = torch.linalg.solve_triangular(matrix, right, upper=upper, unitriangular=True)
    return found


def _with_channels(gate: Tensor) -> Tensor:
    return gate if gate.ndim == 4 else gate[..., None]


class _Chunk:
    """One step's tokens, as [B, HV, C, ·] in the state's dtype. Its methods leave scale out."""

    def __init__(self, inputs: LinearInputs, layout: Layout, step: int) -> None:
        dtype = state_dtype(inputs.v)
        tokens = inputs.q, inputs.k, inputs.v
        q, k, v = (layout.read(x, step).to(dtype).contiguous() for x in tokens)
        self.given_q, self.given_k, self.l2norm = q, k, inputs.qk_l2norm
        if self.l2norm:
            q, k = q * _inverse_norm(q), k * _inverse_norm(k)
        self.group = v.shape[1] // q.shape[1]
        if self.group > 1:
            q, k = (x.repeat_interleave(self.group, dim=1) for x in (q, k))
        self.q, self.k, self.v = q, k, pad(v, (0, 1), value=1) if inputs.normalize else v

        self.decay = NoDecay()
        if (log_decay := inputs.log_decay) is not None:
            kind = ChannelDecay if inputs.decays_by_channel else HeadDecay
            self.decay = kind(layout.read(_with_channels(log_decay), step).to(dtype))
        self.beta = None
        if inputs.beta is not None:
            self.beta = layout.read(inputs.beta[..., None], step).to(dtype)

    def correct(self, state: Tensor) -> None:
        """For the delta rule, replace v. What each token's key got wrong is kept as `errors`."""
        if self.beta is not None:
            self.overlaps = self.decay.scores(self.k, self.k).tril_(-1)
            missing = self.v - self.decay.since_start(self.k) @ state
            self.errors = _solve(self.overlaps * self.beta.mT, missing, upper=False)
            self.v = self.beta * self.errors

    def read(self, state: Tensor) -> Tensor:
        within = self.decay.scores(self.q, self.k) @ self.v
        return within.add_(self.decay.since_start(self.q) @ state)

    def advance(self, state: Tensor) -> Tensor:
        return self.decay.carry(state, self.decay.until_end(self.k).mT @ self.v)

    def d_scores(self, gradient: Tensor) -> Tensor:
        """From the gradient of what the tokens read."""
        return (gradient @ self.v.mT).tril_()

    def input_gradient(self, gradient: Tensor, x: Tensor) -> Tensor:
        """The gradient of q or k as it was given, back through GQA's copies and l2norm."""
        if self.group > 1:
            gradient = reduce(gradient, "b (h group) c d -> b h c d", "sum", group=self.group)
        if self.l2norm:
            factor = _inverse_norm(x)
            x = x * factor
            gradient = factor * (gradient - x * (x * gradient).sum(3, keepdim=True))
        return gradient


def _start(inputs: LinearInputs) -> tuple[Layout, Tensor]:
    """The layout, and a state of zeros."""
    (batch, length, heads, _), (key_dim, _, columns) = inputs.v.shape, inputs.state_shape
    cu_seqlens = inputs.cu_seqlens
    layout = Layout(length) if cu_seqlens is None else VarlenLayout(length, cu_seqlens)
    return layout, inputs.v.new_zeros(batch, heads, key_dim, columns, dtype=state_dtype(inputs.v))


def _states(
    inputs: LinearInputs, layout: Layout, state: Tensor, steps: range, final: Tensor | None = None
) -> Iterator[tuple[int, _Chunk, Tensor]]:
    """Each step, with its chunk and the state before it."""
    for step in steps:
        chunk = _Chunk(inputs, layout, step)
        state = layout.enter(state, inputs.initial_state, step, reverse=False)
        chunk.correct(state)
        yield step, chunk, state
        state = chunk.advance(state)
        layout.leave(state, final, step, reverse=False)


def forward(inputs: LinearInputs, outputs: LinearOutputs) -> None:
    out, final_state, denominator = outputs
    denominator = None if denominator is None else denominator.mT[..., None]
    layout, zeros = _start(inputs)
    layout.prepare([out, denominator], inputs.initial_state, final_state)
    with without_autocast(out.device):
        for step, chunk, state in _states(inputs, layout, zeros, range(layout.steps), final_state):
            result = chunk.read(state).mul_(inputs.scale)
            if denominator is not None:
                layout.write(denominator, step, divisor := result[..., -1:] + inputs.eps)
                result = result[..., :-1] / divisor
            layout.write(out, step, result)
    layout.finish(outputs)


class _ResultGradient:
    """The gradient of `_Chunk.read`'s result, from that of out."""

    def __init__(
        self, inputs: LinearInputs, outputs: LinearOutputs | None, d_out: Tensor, layout: Layout
    ) -> None:
        self.scale, self.d_out, self.layout = inputs.scale, d_out, layout
        self.denominator = None
        if outputs is not None and outputs.denominator is not None:
            self.denominator = outputs.denominator.mT[..., None]
            self.d_denominator = torch.zeros_like(self.denominator)

    def __call__(self, step: int, chunk: _Chunk, state: Tensor | None = None) -> Tensor:
        """The first call for a step must pass the state before it."""
        gradient = self.layout.read(self.d_out, step).to(chunk.v.dtype) * self.scale
        if self.denominator is None:
            return gradient
        denominator = self.layout.read(self.denominator, step)
        # Tokens beyond a packed sequence read as 0 / 0.
        denominator = denominator.masked_fill((denominator == 0) & (gradient == 0).all(3, True), 1)
        gradient = gradient / denominator
        if state is not None:
            # The two gradients largely cancel, so a 16-bit out is too coarse to use here.
            out = chunk.read(state)[..., :-1] * self.scale / denominator
            self.layout.write(self.d_denominator, step, -(gradient * out).sum(3, keepdim=True))
        return torch.cat([gradient, self.layout.read(self.d_denominator, step)], dim=3)


class _Read(NamedTuple):
    """One way in which a chunk's tokens read the state: by q, or in the delta rule by k too."""

    query: Tensor
    gradient: Tensor  # of what they read
    d_scores: Tensor


def _d_log_decay(chunk: _Chunk, reads: list[_Read], state: Tensor, d_state: Tensor) -> Tensor:
    decay = chunk.decay
    assert isinstance(decay, Decay)
    passing, leaving = (state * d_state).sum(3)[:, :, None], chunk.k * (chunk.v @ d_state.mT)
    entering = (read.query * (read.gradient @ state.mT) for read in reads)
    total = decay.across(passing, sum(entering, start=next(entering)), leaving)
    return sum((decay.within(read.d_scores, read.query, chunk.k) for read in reads), start=total)


def backward(
    inputs: LinearInputs,
    outputs: LinearOutputs | None,
    d_out: Tensor,
    d_final: Tensor | None,
    gradients: LinearGradients,
) -> None:
    """Find dq going forward in time, and the other gradients going backward.

    Only the gates' gradients need the states on the way back. They are recomputed from checkpoints,
    which are √steps apart.
    """
    dq, dk, dv, d_initial, d_log_decay, d_beta = gradients
    per_token = None
    if d_log_decay is not None and inputs.decays_by_channel:
        per_token = d_log_decay
    elif d_log_decay is not None:
        per_token = d_out.new_empty((*inputs.v.shape[:3], 1), dtype=state_dtype(d_out))
    d_beta = None if d_beta is None else d_beta[..., None]
    needs_states = per_token is not None or d_beta is not None
    layout, d_state = _start(inputs)
    layout.prepare([dq, dk, dv, per_token, d_beta], d_final, d_initial)
    d_result_of = _ResultGradient(inputs, outputs, d_out, layout)
    interval = math.isqrt(layout.steps)
    checkpoints: dict[int, Tensor] = {}

    def backward_in_time() -> Iterator[tuple[int, _Chunk, Tensor | None]]:
        for start in reversed(range(0, layout.steps, interval)):
            steps = range(start, min(start + interval, layout.steps))
            if not needs_states:
                yield from ((step, _Chunk(inputs, layout, step), None) for step in reversed(steps))
            else:
                yield from reversed(list(_states(inputs, layout, checkpoints.pop(start), steps)))

    with without_autocast(d_out.device):
        for step, chunk, state in _states(inputs, layout, d_state, range(layout.steps)):
            if needs_states and step % interval == 0:
                checkpoints[step] = state
            d_result = d_result_of(step, chunk, state)
            result = chunk.decay.since_start(d_result @ state.mT)
            result += chunk.decay.from_writers(chunk.d_scores(d_result), chunk.k)
            layout.write(dq, step, chunk.input_gradient(result, chunk.given_q))

        for step, chunk, before in backward_in_time():
            d_state = layout.enter(d_state, d_final, step, reverse=True)
            decay, d_result = chunk.decay, d_result_of(step, chunk)
            reads = [_Read(chunk.q, d_result, chunk.d_scores(d_result))]
            d_keys = decay.until_end(chunk.v @ d_state.mT)
            d_values = decay.until_end(chunk.k) @ d_state
            d_values += decay.scores(chunk.q, chunk.k).mT @ d_result
            if chunk.beta is not None and d_beta is not None and before is not None:
                adjoint = _solve((chunk.beta * chunk.overlaps).mT, d_values, upper=True)
                layout.write(d_beta, step, (adjoint * chunk.errors).sum(3, keepdim=True))
                d_values = chunk.beta * adjoint
                erasing = chunk.d_scores(-d_values).tril_(-1)
                reads.append(_Read(chunk.k, -d_values, erasing))
                d_keys += decay.from_writers(erasing, chunk.k)
                d_keys -= decay.since_start(d_values @ before.mT)
            for read in reads:
                d_keys += decay.from_readers(read.d_scores, read.query)
            layout.write(dk, step, chunk.input_gradient(d_keys, chunk.given_k))
            layout.write(dv, step, d_values[..., : dv.shape[3]])
            if per_token is not None and before is not None:
                layout.write(per_token, step, _d_log_decay(chunk, reads, before, d_state))
            updates = (decay.since_start(read.query).mT @ read.gradient for read in reads)
            d_state = decay.carry(d_state, sum(updates, start=next(updates)))
            layout.leave(d_state, d_initial, step, reverse=True)

    if d_log_decay is not None and per_token is not None and not inputs.decays_by_channel:
        d_log_decay.copy_(per_token[..., 0].sum_to_size(d_log_decay.shape))
    layout.finish(gradients)
