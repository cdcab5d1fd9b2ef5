"""Turns a chat format into a state machine.

It reads a header's characters rather than its ids, so it finds a role however that is tokenised.
"""

import re
from collections.abc import Sequence
from enum import IntEnum
from functools import cache
from typing import NamedTuple

from safeops.fsm.chat.formats import ASSISTANT, OTHER_ROLE, ChatFormat
from safeops.fsm.chat.spelling import FOREIGN, Speller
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
    opens: bool = False  # it was a turn's first token
    given: (
        tuple[str, ...] | None
    ) = ()  # a prefill's tokens so far, or None in a turn with no header
    spoken: bool = False  # the model is writing this header, inside its own turn
    interim: bool = False  # the next end marker doesn't end the turn
    then: "State | None" = None  # it ended a turn, and also began this one


class Symbol(NamedTuple):
    """What the turns depend on in a token. Most of a vocabulary shares a few symbols."""

    text: str  # a marker, or what a header would need of other text
    is_marker: bool = False
    has_newline: bool = False  # after a marker of several tokens, in the last
    piece: str = ""  # the token of a prefill that it is


_FIRST_WORD = re.compile(r"(\s*)(\S*)(\s?)")


class _Grammar:
    def __init__(self, chat_format: ChatFormat, texts: Sequence[str]) -> None:
        self.format, self.starts, self.ends = chat_format, chat_format.starts, chat_format.ends
        self.markers, self.headers = chat_format.markers, chat_format.headers
        self.words = [header for header in self.headers if header not in self.markers]
        self.prefills = {tuple(x[:n]) for x in chat_format.prefills for n in range(1, len(x) + 1)}
        self.pieces = {x[-1] for x in self.prefills}
        self.speller = Speller(sorted(set(self.markers) - set(texts)))
        self.ends_at_newline = chat_format.ends_at_newline
        self._outside_answers = set(self.markers) - set(texts) - set(chat_format.interims)
        self._turn = cache(self._follow)

    def symbol(self, text: str) -> tuple[Symbol, str]:
        """With it comes what the markers of several tokens depend on."""
        spelled = self.speller.reduce(text)
        if text in self.markers:
            return Symbol(text, is_marker=True), spelled
        line, newline = text, ""
        if self.ends_at_newline:
            line, newline, _ = text.partition("\n")
        before, word, after = _FIRST_WORD.findall(line)[0]
        if not any(word in header for header in self.words):
            stems = (x[:-1] for x in self.words if x.endswith("*"))
            ends = (x[n:] for x in stems for n in range(len(x)) if word.startswith(x[n:]))
            word = next(ends, "") + FOREIGN
        reduced = " " * bool(before) + word + " " * bool(after) + newline
        return Symbol(reduced, piece=self._piece(text)), spelled

    def _piece(self, text: str) -> str:
        """A prefill's token may have merged with the white space after it."""
        if text in self.pieces:
            return text
        return max(
            (x for x in self.pieces if text.startswith(x) and text[len(x) :].isspace()), default=""
        )

    def step(self, before: tuple[State, str], token: tuple[Symbol, str]) -> tuple[State, str]:
        (state, pending), (symbol, spelled) = before, token
        pending, marker, rest = self.speller.read(pending, spelled)
        if marker is not None:
            symbol = Symbol(marker, is_marker=True, has_newline="\n" in rest)
        state = self._turn(state, symbol)
        if pending and not self._outside_answers and label(state) != (ASSISTANT, ChatPart.BODY):
            pending = ""  # It could only become an interim marker, so this spares many states.
        return state, pending

    def _follow(self, state: State, symbol: Symbol) -> State:
        if symbol.is_marker and symbol.text in self.starts:
            return self._start(state.then or state, symbol)
        following = self._inside(state.then or state, symbol)
        opens = state.then is not None
        if state.spoken and following.part == ChatPart.HEADER:
            opens = following.role not in (None, ASSISTANT)
            return following._replace(spoken=not opens, opens=opens)
        return following._replace(opens=opens)

    def _start(self, state: State, symbol: Symbol) -> State:
        header = State(ChatPart.HEADER, self.headers.get(symbol.text))
        if symbol.text in self.format.header_ends or (symbol.has_newline and self.ends_at_newline):
            header = self._read(header, "\n")
        has_begun = state.part == ChatPart.BODY or (state.left == 0 and state.given is not None)
        if not (state.role == ASSISTANT and has_begun and symbol.text in self.format.spoken_starts):
            return header._replace(opens=True)
        if header.role in (None, ASSISTANT):
            return header._replace(spoken=True)
        return State(ChatPart.END, ASSISTANT, then=header)

    def _inside(self, state: State, symbol: Symbol) -> State:
        marker = symbol.text if symbol.is_marker else None
        in_turn = state.part in (ChatPart.HEADER, ChatPart.BODY)
        if marker in self.format.resumes and not (in_turn and state.role == ASSISTANT):
            answer = State(ChatPart.HEADER, ASSISTANT, left=0, given=None)
            if not in_turn:
                return State(ChatPart.OUTSIDE, then=answer)
            return State(ChatPart.END, self._named(state).role, then=answer)
        if not in_turn:
            return State(ChatPart.OUTSIDE)
        if marker in self.ends:
            return State(ChatPart.BODY if state.interim else ChatPart.END, self._named(state).role)
        if state.part == ChatPart.HEADER and state.left != 0:
            return self._header(state, symbol)
        if state.role != ASSISTANT:
            return State(ChatPart.BODY, state.role)
        may_be_given = state.part == ChatPart.HEADER and not state.spoken
        if may_be_given and state.given is not None:
            given = *state.given, marker or symbol.piece
            if given in self.prefills:
                return state._replace(given=given)
        return State(
            ChatPart.BODY, ASSISTANT, interim=state.interim or marker in self.format.interims
        )

    def _header(self, state: State, symbol: Symbol) -> State:
        if state.left is not None:
            return state._replace(left=state.left - 1)
        if symbol.is_marker and symbol.text in self.format.header_ends:
            return self._read(state._replace(role=self.headers.get(symbol.text, state.role)), "\n")
        for character in FOREIGN if symbol.is_marker else symbol.text:
            state = self._read(state, character) if state.left is None else state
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
        if self.format.ends_at_name and self.headers.get(word) == ASSISTANT:
            return State(ChatPart.HEADER, ASSISTANT, left=0)
        if word + "*" in self.words:
            return State(ChatPart.HEADER, self.headers[word + "*"])
        if any(header.startswith(word) for header in self.words):
            return state._replace(word=word)
        return State(ChatPart.HEADER, OTHER_ROLE)


def build(chat_format: ChatFormat, texts: Sequence[str]) -> Table:
    """Tabulate the machine for a vocabulary, with a class for each token."""
    grammar = _Grammar(chat_format, texts)
    # Ids outside the vocabulary get class 0, and so this symbol.
    numbers = {grammar.symbol(FOREIGN): 0}
    of_tokens = [numbers.setdefault(grammar.symbol(text), len(numbers)) for text in texts]
    table = tabulate(grammar.step, (State(ChatPart.OUTSIDE), ""), list(numbers))
    states = [state for state, _ in table.states]
    return Table(states, table.transitions, [table.classes[number] for number in of_tokens])


def label(state: State) -> tuple[str | None, ChatPart]:
    """A role is given out only once its header is closed, whatever pieces its name came in."""
    if state.spoken:
        return ASSISTANT, ChatPart.BODY
    is_open = state.part == ChatPart.HEADER and state.left is None
    return None if is_open else state.role, state.part
