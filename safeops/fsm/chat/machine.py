"""Turns a chat format into a state machine.

It reads a header's characters rather than its ids, so it finds a role however that is tokenised.
"""

import re
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from safeops.fsm.chat.formats import OTHER_ROLE, ChatFormat
from safeops.fsm.tabulate import Table, tabulate


class ChatPart(IntEnum):
    OUTSIDE = 0
    HEADER = 1
    BODY = 2
    END = 3


class State(NamedTuple):
    """Where in the chat the last token was."""

    part: ChatPart
    role: str | None = None  # once the header's first word is over
    word: str = ""  # that word so far
    left: int | None = None  # tokens still to come in a header that has been closed
    opens: bool = False  # it was a start token


class Symbol(NamedTuple):
    """All that the machine needs to know of a token. Most of a vocabulary shares a few symbols."""

    text: str
    is_marker: bool = False


FOREIGN = "\0"  # stands for any word that is no part of a role's name
_FIRST_WORD = re.compile(r"(\s*)(\S*)(\s?)")


class _Grammar:
    def __init__(self, chat_format: ChatFormat) -> None:
        self.format, self.starts, self.ends = chat_format, chat_format.starts, chat_format.ends
        self.markers, self.headers = chat_format.markers, chat_format.headers
        self.words = [header for header in self.headers if header not in self.markers]

    def symbol(self, text: str) -> Symbol:
        if text in self.markers:
            return Symbol(text, is_marker=True)
        line, newline = text, ""
        if self.format.header_end is None:
            line, newline, _ = text.partition("\n")
        before, word, after = _FIRST_WORD.findall(line)[0]
        word = word if any(word in header for header in self.words) else FOREIGN
        return Symbol(" " * bool(before) + word + " " * bool(after) + newline)

    def step(self, state: State, symbol: Symbol) -> State:
        text, is_marker = symbol
        if is_marker and text in self.starts:
            state = State(ChatPart.HEADER, self.headers.get(text))
            closes = text in self.format.header_ends
            return (self._read(state, "\n") if closes else state)._replace(opens=True)
        if state.part in (ChatPart.OUTSIDE, ChatPart.END):
            return State(ChatPart.OUTSIDE)
        if is_marker and text in self.ends:
            return State(ChatPart.END, self._named(state).role)
        if state.part == ChatPart.BODY or state.left == 0:
            return State(ChatPart.BODY, state.role)
        state = state._replace(opens=False)
        if state.left is not None:
            return state._replace(left=state.left - 1)
        if is_marker:
            return self._read(state._replace(role=self.headers.get(text, state.role)), "\n")
        for character in text:
            state = self._read(state, character)
        return state

    def _named(self, state: State) -> State:
        """The header's first word is over, so settle which role it names."""
        return State(ChatPart.HEADER, state.role or self.headers.get(state.word, OTHER_ROLE))

    def _read(self, state: State, character: str) -> State:
        """Take one character of a header. A newline closes it."""
        if character == "\n":
            return self._named(state)._replace(left=self.format.tokens_after_header)
        if state.role is not None or (character == " " and not state.word):
            return state
        if character == " ":
            return self._named(state)
        word = state.word + character
        if any(header.startswith(word) for header in self.words):
            return state._replace(word=word)
        return State(ChatPart.HEADER, OTHER_ROLE)


def build(chat_format: ChatFormat, texts: Sequence[str]) -> Table:
    """Tabulate the machine for a vocabulary, with a class for each token."""
    grammar = _Grammar(chat_format)
    numbers = {Symbol(FOREIGN): 0}  # ids outside the vocabulary get class 0, and so this symbol
    of_tokens = [numbers.setdefault(grammar.symbol(text), len(numbers)) for text in texts]
    if missing := [text for text in grammar.markers if Symbol(text, True) not in numbers]:
        raise ValueError(
            f"Each marker of a chat format must be one token, but the vocabulary has no "
            f"{missing[0]!r}. A marker that takes several tokens can't be followed."
        )
    table = tabulate(grammar.step, State(ChatPart.OUTSIDE), list(numbers))
    return table._replace(classes=[table.classes[number] for number in of_tokens])


def role_of(state: State) -> str | None:
    """A role is given out only once its header is closed, whatever pieces its name came in."""
    return None if state.part == ChatPart.HEADER and state.left is None else state.role
