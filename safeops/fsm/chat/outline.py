"""Checks that a template renders one chat in a way that we label rightly.

A template may drop a message, or write no header before it, depending on those around it. To see
that, we render the chat with a word of our own in place of each text and each called function.
"""

from collections.abc import Mapping
from typing import NamedTuple

from safeops.fsm.chat.formats import ASSISTANT
from safeops.fsm.chat.probes import Message


class _Word(NamedTuple):
    meaning: str
    is_written: bool  # by the model
    may_be_dropped: bool = False


class Outline:
    def __init__(self, messages: list[Message], headers: Mapping[str, str]) -> None:
        self._words: dict[str, _Word] = {}
        self.messages = [
            self._outlined(x, f"message {n}", headers.get(x["role"]) == ASSISTANT)
            for n, x in enumerate(messages)
        ]

    def _stand_in(self, word: _Word) -> str:
        self._words[text := f"quillwort{len(self._words)}x"] = word
        return text

    def _outlined(self, message: Message, name: str, is_written: bool) -> Message:
        found, calls = dict(message), message.get("tool_calls")
        if message.get("content"):  # Many formats have no place for text beside a call.
            meaning = f"{name}, of the role {message['role']!r}"
            found["content"] = self._stand_in(_Word(meaning, is_written, bool(calls)))
        if calls:
            found["tool_calls"] = [
                self._renamed(x, _Word(f"tool call {n} of {name}", is_written))
                for n, x in enumerate(calls)
            ]
        return found

    def _renamed(self, call: Message, word: _Word) -> Message:
        if "function" in call:
            return call | {"function": self._renamed(call["function"], word)}
        return call | {"name": self._stand_in(word)}

    def check(self, text: str, answers: str) -> None:
        """Takes the rendered outline, and those of its tokens that are labelled as answers."""
        for stand_in, word in self._words.items():
            if stand_in not in text:
                if not word.may_be_dropped:
                    raise ValueError(f"the chat template leaves out {word.meaning}.")
            elif word.is_written and stand_in not in answers:
                raise ValueError(
                    f"the chat template puts {word.meaning}, outside the assistant's turns, where "
                    "it wouldn't be trained. Some do that to an answer that follows no question, "
                    "or a tool call with text beside it."
                )
            elif not word.is_written and stand_in in answers:
                raise ValueError(
                    f"the chat template puts {word.meaning}, in an assistant's turn, where it "
                    "would be trained."
                )
