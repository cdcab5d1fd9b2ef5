"""Top-k and top-p without a sort. Each keeps the scores from some cutoff up.

The blocks' maxima give a floor that no kept score is below. The scores from there up are the
candidates, usually a few hundred, and the cutoff is found among them by bisection.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from safeops_kernels.sampling.scores import BLOCK, Rows, ids_in, load_scores, weigh

BLOCKS_AT_ONCE = tl.constexpr(16)
CANDIDATES_AT_ONCE = tl.constexpr(4096)
# What a bisection ranks, and what it adds up: scores and their count, scores and their weights, or
# the ids that have one score and their count.
COUNT, MASS, TIES = map(tl.constexpr, range(3))


class Cutoff(NamedTuple):
    """A token is kept if its score is above this one, or equals it and its id isn't lower."""

    score: Any
    id: Any


class Candidates(NamedTuple):
    scores: Any  # a pointer, like ids
    ids: Any
    count: Any
    largest: Any
    temperature: Any


@triton.jit
def kth_largest_or_less(peaks: tl.tensor, k: tl.tensor, largest: tl.tensor) -> tl.tensor:
    """A value that k of the blocks' maxima reach, so k of the scores do too. It may be −inf."""
    finite = peaks > float("-inf")
    low, high = tl.min(tl.where(finite, peaks, largest)), largest
    for _ in range(12):  # It needn't be exact.
        middle = low / 2 + high / 2
        enough = tl.sum((peaks >= middle).to(tl.int32)) >= k
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle)
    return tl.where(tl.sum(finite.to(tl.int32)) >= k, low, float("-inf"))


@triton.jit
def list_blocks(listed: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    """Store the numbers of the chosen blocks, and return how many there are."""
    places = tl.cumsum(chosen.to(tl.int32), 0)
    tl.store(listed + places - 1, tl.arange(0, chosen.shape[0]), chosen)
    tl.debug_barrier()
    return tl.max(places)


@triton.jit
def next_blocks(
    listed: tl.tensor, first: tl.tensor, count: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """Past the end of the list, they are past the end of the vocabulary."""
    places = first + tl.arange(0, BLOCKS_AT_ONCE)
    return tl.load(listed + places, places < count, tl.cdiv(V, BLOCK))


# fmt: off
@triton.jit
def gather_candidates(
    rows: Rows, n: tl.tensor, listed: tl.tensor, blocks: tl.tensor, floor: tl.tensor,
    score_ptr: tl.tensor, id_ptr: tl.tensor, V: tl.constexpr,
) -> tl.tensor:
    # fmt: on
    """Store the listed blocks' finite scores from the floor up, and return how many there are."""
    count = 0
    for first in range(0, blocks, BLOCKS_AT_ONCE):
        ids = ids_in(next_blocks(listed, first, blocks, V))
        scores = load_scores(rows, n, ids, V)
        chosen = (scores >= floor) & (scores > float("-inf"))
        sizes = tl.sum(chosen.to(tl.int32), 1)
        starts = count + tl.cumsum(sizes, 0) - sizes
        places = starts[:, None] + tl.cumsum(chosen.to(tl.int32), 1) - 1
        tl.store(score_ptr + places, scores, chosen)
        tl.store(id_ptr + places, ids, chosen)
        count += tl.sum(sizes)
    tl.debug_barrier()
    return count


@triton.jit
def _split(x: Candidates, pivot: tl.tensor, tied: tl.tensor, MODE: tl.constexpr) -> tl.tuple:
    """What the values from the pivot up add up to, the least of them, and the largest below."""
    amount = tl.zeros([CANDIDATES_AT_ONCE], tl.float32)
    above, below = amount + float("inf"), amount - float("inf")
    for first in range(0, x.count, CANDIDATES_AT_ONCE):
        places = first + tl.arange(0, CANDIDATES_AT_ONCE)
        values = tl.load(x.scores + places, places < x.count, float("-inf"))
        if MODE == TIES:
            values = tl.load(x.ids + places, values == tied, -1).to(tl.float32)
            values = tl.where(values >= 0, values, float("-inf"))
        reaches = (values >= pivot) & (values > float("-inf"))
        each = weigh(values, x.largest, x.temperature) if MODE == MASS else 1.0
        amount += tl.where(reaches, each, 0.0)
        above = tl.where(reaches, tl.minimum(above, values), above)
        below = tl.where(reaches, below, tl.maximum(below, values))
    return tl.sum(amount), tl.min(above), tl.max(below)


# fmt: off
@triton.jit
def _bisect(
    x: Candidates, low: tl.tensor, high: tl.tensor, target: tl.tensor, tied: tl.tensor,
    MODE: tl.constexpr,
) -> tl.tuple:
    # fmt: on
    """The largest value from which they add up to the target, or else `low`. Also the sum above it.

    Both ends move to values that occur, so logits of 16 bits take few rounds.
    """
    beyond = 0.0
    while low < high:
        middle = low / 2 + high / 2
        amount, above, below = _split(x, tl.where(middle > low, middle, high), tied, MODE)
        enough = amount >= target
        low, high = tl.where(enough, above, low), tl.where(enough, high, below)
        beyond = tl.where(enough, beyond, amount)
    return low, beyond


@triton.jit
def find_cutoff(
    x: Candidates, top_k: tl.tensor, top_p: tl.tensor, total: tl.tensor, V: tl.constexpr
) -> Cutoff:
    """`total` is the weight of the whole row. A `top_k` of 0 and a `top_p` of 1 don't apply."""
    _, score, _ = _split(x, float("-inf"), 0.0, COUNT)
    id = 0.0
    if top_k > 0:
        score, _ = _bisect(x, score, x.largest, top_k.to(tl.float32), 0.0, COUNT)
        total, _, _ = _split(x, score, 0.0, MASS)
    if top_p < 1:
        target = top_p * total
        score, beyond = _bisect(x, score, x.largest, target, 0.0, MASS)
        needed = tl.maximum((target - beyond) / weigh(score, x.largest, x.temperature), 1.0)
        ties, first, _ = _split(x, float("-inf"), score, TIES)
        if needed <= ties - 1:
            id, _ = _bisect(x, first, tl.full([], V, tl.float32), needed, score, TIES)
    return Cutoff(score, id)
