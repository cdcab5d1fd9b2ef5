"""Follows the markers that take several tokens, however those split them."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

FOREIGN = "\0"  # stands for any text that the machine has no use for


class Match(NamedTuple):
    pending: str  # the end of the text so far, if a marker starts with it
    marker: str | None = None  # one that ended in this token
    rest: str = ""  # what the token holds after that


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


class Speller:
    def __init__(self, markers: Sequence[str]) -> None:
        self._markers = sorted(markers, key=len, reverse=True)
        self._prefixes = {x[:n] for x in markers for n in range(len(x))}
        self._head = re.compile(_any_of({x[n:] for x in markers for n in range(1, len(x))}))
        self._tail = re.compile(f"(?:{_any_of(self._prefixes - {''})})\\Z")
        self.read = cache(self._read)

    def reduce(self, text: str) -> str:
        """What matters of a token's text: the parts of markers at its ends, and any newline."""
        if not self._markers or any(text in x or x in text for x in self._markers):
            return text if self._markers else ""
        head = found[0] if (found := self._head.match(text)) else ""
        tail = found[0] if (found := self._tail.search(text)) else ""
        if len(head) + len(tail) >= len(text):
            return text
        return head + FOREIGN + "\n" * (bool(head) and "\n" in text) + tail

    def _read(self, pending: str, text: str) -> Match:
        marker, rest = None, ""
        for n, character in enumerate(text, 1):
            pending += character
            if found := next((x for x in self._markers if pending.endswith(x)), None):
                marker, rest, pending = found, text[n:], ""
            while pending and pending not in self._prefixes:
                pending = pending[1:]
        return Match(pending, marker, rest)
