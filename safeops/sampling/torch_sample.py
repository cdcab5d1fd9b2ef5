"""Sampling in PyTorch. On CUDA it never syncs.

    weights = exp((logits − max) / temperature), and 0 for what a filter removes
    token   = argmax(weights / E), with each E ~ Exponential(1)

That is the Gumbel-max trick. We run it twice, to pick a block of the vocabulary and then a token
in that block, so a row needs only some hundreds of random numbers. Unlike a search of the CDF, it
rarely changes its pick when rounding changes the logits a little.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

BLOCK = 256


class Settings(NamedTuple):
    """`sample`'s arguments. None skips that setting's work, except that `draw` needs seeds."""

    temperature: Tensor | None = None
    top_k: Tensor | None = None
    top_p: Tensor | None = None
    min_p: Tensor | None = None
    seeds: Tensor | None = None
    positions: Tensor | None = None
    allowed: Tensor | None = None


class Choice(NamedTuple):
    tokens: Tensor  # −1 for a row whose largest logit isn't finite
    logprobs: Tensor  # under the distribution that was sampled


def setting_faults(settings: Settings) -> Iterator[tuple[str, str, Tensor]]:
    """Each setting's name, what it must be, and the rows where it isn't."""
    if (x := settings.temperature) is not None:
        yield "temperature", "finite and at least 0", ~(x.isfinite() & (x >= 0))
    if (x := settings.top_k) is not None:
        yield "top_k", "at least 0", x < 0
    for name in ("top_p", "min_p"):
        if (x := getattr(settings, name)) is not None:
            yield name, "from 0 to 1", ~((x >= 0) & (x <= 1))


def greedy(logits: Tensor) -> Choice:
    largest, tokens = logits.max(1)
    return Choice(tokens.masked_fill(~largest.isfinite(), -1), torch.zeros_like(largest))


def draw(logits: Tensor, settings: Settings) -> Choice:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if settings.allowed is not None:
        logits = logits.masked_fill(~settings.allowed, -torch.inf)
    largest, best = logits.max(1)
    scores, is_greedy = logits - largest[:, None], torch.zeros_like(best, dtype=torch.bool)
    if settings.temperature is not None:
        temperature = settings.temperature.to(logits.dtype)
        is_greedy = temperature == 0
        scores /= temperature.masked_fill(is_greedy, 1)[:, None]
    weights = apply_filters(logits, scores.exp_(), settings)

    rows, vocab = weights.shape
    weights = pad(weights, (0, -vocab % BLOCK)) if vocab % BLOCK else weights
    blocks = weights.reshape(rows, -1, BLOCK)
    masses = blocks.sum(2)
    noise = _exponential_noise(settings, BLOCK + masses.shape[1])
    block = (masses / noise[:, BLOCK:]).argmax(1, keepdim=True)
    inside = blocks.take_along_dim(block[..., None], 1)[:, 0]
    offset = (inside / noise[:, :BLOCK]).argmax(1, keepdim=True)
    logprobs = (inside.gather(1, offset)[:, 0] / masses.sum(1)).log()
    tokens = torch.where(is_greedy, best, (block * BLOCK + offset)[:, 0])
    return Choice(tokens.masked_fill(~largest.isfinite(), -1), logprobs.masked_fill(is_greedy, 0))


def apply_filters(logits: Tensor, weights: Tensor, settings: Settings) -> Tensor:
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
        ranked = _rank(logits, int((weights > floor).count_nonzero(1).max()))
    _, ids = ranked
    rising = weights.gather(1, ids)
    so_far = rising.cumsum(1)
    removed = so_far + (total - so_far[:, -1:]) <= removable
    removed[:, -1].fill_(False)
    kept = torch.zeros_like(weights).scatter_(1, ids, rising.masked_fill_(removed, 0))
    return torch.where(applies, kept, weights)


def _mix(x: Tensor) -> Tensor:
    """SplitMix64's output function, in int64 arithmetic that wraps."""
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 0):
        x = x ^ ((x >> shift) & (2 ** (64 - shift) - 1))
        x = x * (factor - 2**64) if factor else x
    return x


def _exponential_noise(settings: Settings, count: int) -> Tensor:
    """`[N, count]` numbers that are above 0 and finite, from each row's seed and position."""
    assert settings.seeds is not None
    golden = 0x9E3779B97F4A7C15 - 2**64
    state = _mix(settings.seeds.long() + golden)
    state = _mix(state if settings.positions is None else state + settings.positions.long())
    bits = _mix(state[:, None] + torch.arange(1, count + 1, device=state.device) * golden)
    # A float is finest near 0, and it is the small numbers that let an unlikely token win.
    uniform = ((bits & (2**62 - 1)).float() * 2.0**-62).clamp_(2.0**-63, 1 - 2.0**-24)
    return -torch.log1p(-uniform)
