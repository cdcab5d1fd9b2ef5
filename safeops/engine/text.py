"""Decodes completions, whole or token by token, and finds their stop strings."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from safeops._tokenizers import UNFINISHED, special_tokens, token_checksums

MAX_UNFINISHED = 256  # tokens that may wait for the rest of a character


class Detokenizer:
    """One call's tokenizer and stop strings. A stop string that is a special token is an end token.

    It leaves out special tokens, and ids that the model has and the tokenizer lacks.
    """

    def __init__(self, tokenizer: Any, stops: list[str]) -> None:
        special = special_tokens(tokenizer)
        self._tokenizer, self._size, self._special = tokenizer, len(tokenizer), {*special.values()}
        self.end_tokens = [special[stop] for stop in stops if stop in special]
        self.stops = [stop for stop in stops if stop not in special]
        for stop in self.stops:
            if name := next((name for name in special if name in stop), None):
                raise ValueError(
                    f"The stop string {stop!r} holds the special token {name!r}, which is never "
                    "part of the text. Stop at that token alone."
                )

    @cached_property
    def checksums(self) -> NDArray[np.int64]:
        return token_checksums(self._tokenizer)

    def is_text(self, token: int) -> bool:
        return token < self._size and token not in self._special

    def decode(self, tokens: list[int]) -> str:
        ids = list(filter(self.is_text, tokens))
        text: str = self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return text


def read_stops(given: Any, config: Any, tokenizer: Any) -> list[str]:
    stops = getattr(config, "stop_strings", None) if given is None else given
    stops = [] if stops is None else [stops] if isinstance(stops, str) else stops
    if not isinstance(stops, (list, tuple)) or not all(isinstance(stop, str) for stop in stops):
        raise TypeError(f"stop must be a string or a list of strings, got {stops!r:.80}.")
    if "" in stops:
        raise ValueError("A stop string can't be empty.")
    if stops and tokenizer is None:
        raise ValueError("Stop strings need Engine(model, tokenizer).")
    return list(stops)


class TextStream:
    """One completion's text, as its tokens arrive."""

    def __init__(self, detokenizer: Detokenizer) -> None:
        self._detokenizer = detokenizer
        # A token's text can depend on those before it, so it is decoded in a window with them.
        self._window: list[int] = []
        self._taken = 0  # characters of the window's text
        self._context = 0  # tokens of the window that were wholly taken when it last moved
        self._held = ""  # It may be the start of a stop string.
        self.pieces: list[str] = []
        self.stopped = False

    def push(self, token: int | None, is_last: bool) -> str:
        """The text that can be shown now. None is a token that has no text."""
        text, stops = self._held + self._decode(token, is_last), self._detokenizer.stops
        if starts := [start for stop in stops if (start := text.find(stop)) >= 0]:
            end, self.stopped = min(starts), True
        else:
            first = len(text) if is_last else max(len(text) - max(map(len, stops), default=0), 0)
            tails = (
                n for n in range(first, len(text)) if any(x.startswith(text[n:]) for x in stops)
            )
            end = next(tails, len(text))
        self.pieces.append(text[:end])
        self._held = text[end:]
        return text[:end]

    def _decode(self, token: int | None, is_last: bool) -> str:
        """The new whole characters."""
        if token is not None and self._detokenizer.is_text(token):
            self._window.append(token)
        elif not is_last:
            return ""
        text = self._detokenizer.decode(self._window)
        gives_up = is_last or len(self._window) - self._context > MAX_UNFINISHED
        whole = text if gives_up else text.rstrip(UNFINISHED)
        new, self._taken = whole[self._taken :], max(self._taken, len(whole))
        if len(whole) == len(text):
            self._window = self._window[self._context :]
            self._context, self._taken = (
                len(self._window),
                len(self._detokenizer.decode(self._window)),
            )
        return new
