"""The shapes of steps. A compiled engine pads each step to one of a few, which it records once."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple


class Shape(NamedTuple):
    """As `PageAllocator.reserve` takes it. A decode step is `[batch_size, 1]`, and not packed."""

    batch_size: int
    length: int
    packed: bool


@dataclass(frozen=True)
class Shapes:
    max_batch_size: int
    max_batch_tokens: int
    fixed: bool

    @cached_property
    def batch_sizes(self) -> list[int]:
        """A small batch waits for the weights to be read, so padding it costs little."""
        most = self.max_batch_size
        return sorted({1, *_ladder(8, min(most, 64), steps=(2,)), *_ladder(64, most, steps=(2, 3))})

    @cached_property
    def lengths(self) -> list[int]:
        """A prefill waits for arithmetic, so these are closer together."""
        return _ladder(128, self.max_batch_tokens, steps=(2, 3))

    def all(self) -> list[Shape]:
        """The largest first."""
        packed = [Shape(self.max_batch_size, length, True) for length in reversed(self.lengths)]
        return packed + [Shape(size, 1, False) for size in reversed(self.batch_sizes)]

    def fit(self, sequences: int, tokens: int) -> Shape:
        if tokens == sequences:
            return Shape(self.fit_batch(sequences), 1, False)
        if not self.fixed:
            return Shape(sequences, tokens, True)
        return Shape(self.max_batch_size, next(n for n in self.lengths if n >= tokens), True)

    def fit_batch(self, size: int) -> int:
        return next(n for n in self.batch_sizes if n >= size) if self.fixed else size


def _ladder(least: int, most: int, steps: tuple[int, ...]) -> list[int]:
    """`least`, then each step times `least` times the powers of two, and at the end `most`."""
    sizes = {least * step << power for step in steps for power in range(most.bit_length())}
    return [*sorted(size for size in {least, *sizes} if size < most), most]
