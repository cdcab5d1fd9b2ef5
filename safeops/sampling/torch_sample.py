"""Sampling in PyTorch. On CUDA it never syncs.

    weights = exp((logits − max) / temperature), and 0 for what a filter removes
    token   = argmax(weights / E), with each E ~ Exponential(1)

That is the Gumbel-max trick. We run it twice, to pick a block of the vocabulary and then a token
in that block, so a row needs only some hundreds of random numbers. Unlike a search of the CDF, it
rarely changes its pick when rounding changes the logits a little.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from safeops_kernels.args import (
    SAMPLE_BLOCK,
    SPLITMIX_ROUNDS,
    SPLITMIX_STEP,
    Choice,
    SampleInputs,
    SampleSettings,
)


def draw(inputs: SampleInputs) -> Choice:
    logits = inputs.logits.to(torch.promote_types(inputs.logits.dtype, torch.float32))
    scores = _as_scores(logits, inputs)
    largest, tokens = scores.max(1)
    sampled_logprobs = torch.zeros_like(largest)
    if inputs.settings.seeds is not None:
        tokens, sampled_logprobs = _draw_unless_greedy(scores, largest, tokens, inputs.settings)
    logprobs = logits.log_softmax(1).gather(1, tokens[:, None])[:, 0]
    return Choice(tokens.masked_fill(~largest.isfinite(), -1), logprobs, sampled_logprobs)


def _as_scores(scores: Tensor, inputs: SampleInputs) -> Tensor:
    """The logits after the repetition penalty, and −inf where not allowed."""
    if (penalty := inputs.penalty) is not None:
        factors = penalty.factors[:, None].where(penalty.seen[penalty.slots], 1)
        scores = torch.where(scores < 0, scores * factors, scores / factors)
    if (allowed := inputs.settings.allowed) is not None:
        scores = scores.masked_fill(~allowed, -torch.inf)
    if (mask := inputs.class_mask) is not None:
        # One machine needs no copy of its classes for each row.
        classes = mask.classes if len(mask.classes) == 1 else mask.classes[mask.machines]
        following = mask.table[
            mask.starts[:, None] + torch.arange(mask.width, device=scores.device)
        ]
        is_dead = (following < 0).gather(1, classes.long().expand(scores.shape))
        scores = scores.masked_fill(is_dead, -torch.inf)
    return scores


def _draw_unless_greedy(
    scores: Tensor, largest: Tensor, best: Tensor, settings: SampleSettings
) -> tuple[Tensor, Tensor]:
    """Each row's token, and its log-probability under the distribution that was sampled."""
    shifted, is_greedy = scores - largest[:, None], torch.zeros_like(best, dtype=torch.bool)
    if settings.temperature is not None:
        temperature = settings.temperature.to(scores.dtype).clamp(max=torch.finfo(scores.dtype).max)
        is_greedy = temperature == 0
        shifted /= temperature.masked_fill(is_greedy, 1)[:, None]
    weights = apply_filters(scores, shifted.exp_(), settings)

    rows, vocab = weights.shape
    weights = pad(weights, (0, -vocab % SAMPLE_BLOCK)) if vocab % SAMPLE_BLOCK else weights
    blocks = weights.reshape(rows, -1, SAMPLE_BLOCK)
    masses = blocks.sum(2)
    noise = _exponential_noise(settings, SAMPLE_BLOCK + masses.shape[1])
    block = (masses / noise[:, SAMPLE_BLOCK:]).argmax(1, keepdim=True)
    inside = blocks.take_along_dim(block[..., None], 1)[:, 0]
    offset = (inside / noise[:, :SAMPLE_BLOCK]).argmax(1, keepdim=True)
    logprobs = (inside.gather(1, offset)[:, 0] / masses.sum(1)).log()
    tokens = torch.where(is_greedy, best, (block * SAMPLE_BLOCK + offset)[:, 0])
    return tokens, logprobs.masked_fill(is_greedy, 0)


def apply_filters(logits: Tensor, weights: Tensor, settings: SampleSettings) -> Tensor:
    """Zero the weights that top-k, top-p and min-p remove. Each row's largest weight must be 1."""
    top_k, top_p, vocab = settings.top_k, settings.top_p, logits.shape[1]
    # The host can see how few tokens matter, and rank only those. CUDA sorts them all, once.
    ranked = None
    if _sorts_all(logits) and (top_k is not None or top_p is not None):
        ranked = _rank(logits, vocab)
    if top_k is not None:
        top_k = top_k.long().masked_fill((top_k < 0) | (top_k >= vocab), 0)[:, None]
        values, _ = ranked or _rank(logits, int(top_k.max()))
        least = values.gather(1, values.shape[1] - top_k.clamp(min=1))
        weights = weights.masked_fill_(logits < least.masked_fill(top_k == 0, -torch.inf), 0)
    if top_p is not None:
        weights = _nucleus(logits, weights, top_p.to(weights.dtype)[:, None], ranked)
    if settings.min_p is not None:
        weights = weights.masked_fill_(weights < settings.min_p[:, None], 0)
    return weights


def _sorts_all(logits: Tensor) -> bool:
    return logits.is_cuda


def _rank(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """At least this many of the largest logits, rising, and their ids. Ties go by id."""
    if 2 * count > logits.shape[1]:
        values, ids = logits.sort(dim=1, stable=True)
        return values, ids
    ids = logits.topk(max(count, 1), sorted=False).indices.sort().values
    values, order = logits.gather(1, ids).sort(dim=1, stable=True)
    return values, ids.gather(1, order)


def _nucleus(
    logits: Tensor, weights: Tensor, top_p: Tensor, ranked: tuple[Tensor, Tensor] | None
) -> Tensor:
    """Remove the least likely tokens, for as long as their share is at most 1 − top_p."""
    total, applies = weights.sum(1, keepdim=True), top_p < 1
    removable = (1 - top_p) * total
    if ranked is None:  # Tokens below this floor can't add up to more than is removable.
        floor = (removable / logits.shape[1]).masked_fill(~applies, torch.inf)
        ranked = _rank(logits, int((weights >= floor).count_nonzero(1).max()))
    _, ids = ranked
    rising = weights.gather(1, ids)
    so_far = rising.cumsum(1)
    removed = so_far + (total - so_far[:, -1:]) <= removable
    removed[:, -1].fill_(False)
    kept = torch.zeros_like(weights).scatter_(1, ids, rising.masked_fill_(removed, 0))
    return torch.where(applies, kept, weights)


def _mix(x: Tensor) -> Tensor:
    """SplitMix64's output function, in int64 arithmetic that wraps."""
    for shift, factor in SPLITMIX_ROUNDS:
        x = (x ^ ((x >> shift) & (2 ** (64 - shift) - 1))) * factor
    return x


def _exponential_noise(settings: SampleSettings, count: int) -> Tensor:
    """`[N, count]` numbers that are above 0 and finite, from each row's seed and position."""
    assert settings.seeds is not None
    state = _mix(settings.seeds.long() + SPLITMIX_STEP)
    state = _mix(state if settings.positions is None else state + settings.positions.long())
    bits = _mix(state[:, None] + torch.arange(1, count + 1, device=state.device) * SPLITMIX_STEP)
    # A float is finest near 0, and it is the small numbers that let an unlikely token win.
    uniform = ((bits & (2**62 - 1)).float() * 2.0**-62).clamp_(2.0**-63, 1 - 2.0**-24)
    return -torch.log1p(-uniform)
