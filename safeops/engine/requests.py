"""The records of one call: what is asked, how far it has got, and what comes back."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from safeops.fsm import TokenFSM

Ids = NDArray[np.int64]
FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Completion:
    """What the model wrote after a prompt.

    Attributes:
        tokens: The new ids, up to and including an end token or the last of a stop string.
        text: Those decoded, without special tokens and cut before any stop string. None without a
            tokenizer.
        logprobs: Of each token, under the model's own distribution.
        sampled_logprobs: Under the one that was sampled, after the penalty, temperature and
            filters. For a greedy token it is 0.
    """

    tokens: list[int]
    text: str | None
    finish_reason: FinishReason
    logprobs: list[float]
    sampled_logprobs: list[float]


@dataclass(frozen=True, slots=True)
class Event:
    """One new token of a stream.

    Attributes:
        index: Its completion's place in what `generate` would return.
        finish_reason: None until that completion's last token.
        text: What can be shown now. It waits for the rest of a character or of a stop string.
    """

    index: int
    token: int
    finish_reason: FinishReason | None
    text: str | None
    logprob: float
    sampled_logprob: float


class Sampling(NamedTuple):
    """A temperature of 0 is greedy. The other defaults change nothing."""

    temperature: float = 0.0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    top_k: int = 0


class RotaryChange(NamedTuple):
    """Past `length` tokens, a model's rotary frequencies depend on the length of the sequence."""

    length: int
    recomputes: bool  # They change once, and then all of the sequence is fed anew.

    def horizon(self, length: int) -> int:
        """For the tokens of a prompt of this length."""
        if length <= self.length:
            return 0
        return self.length + 1 if self.recomputes else length


@dataclass(eq=False)
class Job:
    """Tokens to feed to the model. A plain `Job` is a prefix that several others start with."""

    prompt: Ids
    parent: "Job | None" = None  # the prefix that it forks from
    key: object = field(default_factory=object)  # its id in the page allocators
    started: bool = False
    fed: int = 0  # its tokens in the caches, counting those of steps under way
    waiters: int = 0  # the jobs that have yet to fork from it
    horizon: int = 0  # Its tokens are rotated as in a sequence of at least this length.

    @property
    def length(self) -> int:
        return len(self.prompt)

    @property
    def unfed(self) -> int:
        inherited = 0 if self.parent is None else self.parent.length
        return self.length - (self.fed if self.started else inherited)


@dataclass(eq=False, kw_only=True)
class Request(Job):
    """One completion of one prompt."""

    index: int
    prompt_index: int
    max_new_tokens: int
    sampling: Sampling
    seed: int
    constraint: TokenFSM | None = None
    slot: int = -1  # its place in the batch, while it has one
    sampled: int = 0  # its new tokens, counting one that may still be on the device
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    sampled_logprobs: list[float] = field(default_factory=list)
    finish_reason: FinishReason | None = None

    @property
    def length(self) -> int:
        return len(self.prompt) + self.sampled

    @property
    def max_cached(self) -> int:
        """Its last token is never fed."""
        return len(self.prompt) + self.max_new_tokens - 1
