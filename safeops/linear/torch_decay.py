"""What each kind of decay does within one chunk of the PyTorch path.

*Lead* is the decay from the chunk's start to a token, and *tail* that from a token to its end. Each
is the exponential of a sum of its own. A difference of running sums would lose small terms behind a
huge one. Tokens are [B, H, C, K], and `weights` [B, H, readers, writers], lower triangular.
"""

import math

import torch
from torch import Tensor

_FORGETS_ALL = -1e4  # It stands in for −inf, which would give NaN in a product with a mask.


def _exp(x: Tensor) -> Tensor:
    """Zero a little early: a CPU is many times slower on subnormal numbers."""
    floor = 0.8 * math.log(torch.finfo(x.dtype).tiny)
    return x.clamp(min=floor).exp_().masked_fill_(x < floor, 0)


def _sum_before(x: Tensor) -> Tensor:
    """For each token, over the earlier ones."""
    return torch.cat([torch.zeros_like(x[:, :, :1]), x[:, :, :-1]], 2).cumsum(2)


def _sum_from(x: Tensor) -> Tensor:
    """For each token, over itself and the later ones."""
    return x.flip(2).cumsum(2).flip(2)


class NoDecay:
    def since_start(self, x: Tensor) -> Tensor:
        return x

    def until_end(self, x: Tensor) -> Tensor:
        return x

    def carry(self, state: Tensor, update: Tensor) -> Tensor:
        """The state after the chunk's whole decay, plus update, in update's memory."""
        return update.add_(state)

    def scores(self, readers: Tensor, writers: Tensor) -> Tensor:
        """Each reader's dot product with each decayed writer up to itself."""
        return (readers @ writers.mT).tril_()

    def from_writers(self, weights: Tensor, writers: Tensor) -> Tensor:
        """The gradient of `scores`' readers, if `weights` is that of its result."""
        return weights @ writers

    def from_readers(self, weights: Tensor, readers: Tensor) -> Tensor:
        """The gradient of its writers."""
        return weights.mT @ readers


class Decay(NoDecay):
    """`g` is the log decay, whose last axis has one entry or one for each key channel."""

    def __init__(self, g: Tensor) -> None:
        self.g, self.log_total = g, g.sum(2)[..., None]
        self.lead, self.tail = _exp(g.cumsum(2)), _exp(_sum_before(g.flip(2)).flip(2))

    def since_start(self, x: Tensor) -> Tensor:
        return x * self.lead

    def until_end(self, x: Tensor) -> Tensor:
        return x * self.tail

    def carry(self, state: Tensor, update: Tensor) -> Tensor:
        # A factor just under 1 would round the same way in every chunk, and that adds up.
        slow = self.log_total > -1
        update.addcmul_(state, self.log_total.expm1() * slow)
        return update.addcmul_(state, _exp(self.log_total.masked_fill(slow, 0)))

    # A token's decay scales every term that was written before it and is read at or after it. So
    # its gradient is the sum of those terms, in these two parts.

    def across(self, passing: Tensor, entering: Tensor, leaving: Tensor) -> Tensor:
        """Of terms that cross an edge of the chunk, given without their decay within it."""
        passing, entering, leaving = (
            x.sum_to_size(*x.shape[:3], self.g.shape[3]) for x in (passing, entering, leaving)
        )
        passing = _exp(self.log_total.mT) * passing
        return passing + _sum_from(self.lead * entering) + _sum_before(self.tail * leaving)

    def within(self, weights: Tensor, readers: Tensor, writers: Tensor) -> Tensor:
        """Of the terms of `scores`."""
        raise NotImplementedError


class HeadDecay(Decay):
    def __init__(self, g: Tensor) -> None:
        super().__init__(g)
        self.pairs = _exp(g.expand(-1, -1, -1, g.shape[2]).tril(-1).cumsum(2)).tril_()

    def scores(self, readers: Tensor, writers: Tensor) -> Tensor:
        return (readers @ writers.mT).mul_(self.pairs).tril_()

    def from_writers(self, weights: Tensor, writers: Tensor) -> Tensor:
        return (weights * self.pairs) @ writers

    def from_readers(self, weights: Tensor, readers: Tensor) -> Tensor:
        return (weights * self.pairs).mT @ readers

    def within(self, weights: Tensor, readers: Tensor, writers: Tensor) -> Tensor:
        terms = weights * self.scores(readers, writers)
        return _sum_before(terms.mT).triu_().sum(3, keepdim=True)


class ChannelDecay(Decay):
    """The chunk is halved again and again, as the kernels' `channel.levels` explains.

    Each level has its pairs of tokens, the gates between each token and its block's middle, and
    their decay.
    """

    def __init__(self, g: Tensor) -> None:
        super().__init__(g := g.clamp(min=_FORGETS_ALL))
        column = torch.arange(g.shape[2], device=g.device)
        row, self.levels = column[:, None], []
        for level in range((len(column) - 1).bit_length()):
            pairs = ((row ^ column) >> level == 1) & (column < row)
            spans = ((column <= row) != (column < (row >> level | 1) << level)).to(g.dtype)
            self.levels.append((pairs, spans, _exp(spans @ g)))

    def scores(self, readers: Tensor, writers: Tensor) -> Tensor:
        total = (readers * writers).sum(3).diag_embed()
        for pairs, _, decay in self.levels:
            total = ((readers * decay) @ (writers * decay).mT).where(pairs, total)
        return total

    def from_writers(self, weights: Tensor, writers: Tensor) -> Tensor:
        total = weights.diagonal(0, 2, 3)[..., None] * writers
        for pairs, _, decay in self.levels:
            total.addcmul_(decay, (weights * pairs) @ (writers * decay))
        return total

    def from_readers(self, weights: Tensor, readers: Tensor) -> Tensor:
        total = weights.diagonal(0, 2, 3)[..., None] * readers
        for pairs, _, decay in self.levels:
            total.addcmul_(decay, (weights * pairs).mT @ (readers * decay))
        return total

    def within(self, weights: Tensor, readers: Tensor, writers: Tensor) -> Tensor:
        total = torch.zeros_like(self.g)
        for pairs, spans, decay in self.levels:
            own, left, right = weights * pairs, readers * decay, writers * decay
            total += spans.mT @ (left * (own @ right)).addcmul_(right, own.mT @ left)
        return total
