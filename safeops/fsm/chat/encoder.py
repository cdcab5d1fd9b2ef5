"""Tokenizes strings and chats so that text which spells a marker stays text."""

import re
import secrets
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import pairwise
from typing import Any

from safeops._tokenizers import decode, special_tokens
from safeops.fsm.chat.infer import infer_format
from safeops.fsm.chat.messages import check_messages, with_content
from safeops.fsm.chat.probes import Template


def _finder(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class Encoder:
    """Only a chat's template makes markers and special tokens.

    Args:
        markers: Those of the chat's format. By default they are inferred from the template.
    """

    def __init__(self, tokenizer: Any, markers: Iterable[str] | None = None) -> None:
        self.tokenizer, self._markers = tokenizer, markers
        self.quoted = ""  # a special token that a string held

    @cached_property
    def template(self) -> Template:
        return Template(self.tokenizer)

    @cached_property
    def _special(self) -> re.Pattern[str]:
        return _finder(special_tokens(self.tokenizer))

    @cached_property
    def _reserved(self) -> re.Pattern[str]:
        """Not every marker is a special token. DeepSeek's aren't, and [INST] is several tokens."""
        markers = self._markers
        if markers is None:
            chat_format = infer_format(self.tokenizer)
            added = {x.content for x in self.tokenizer.added_tokens_decoder.values()}
            markers = added.intersection(() if chat_format is None else chat_format.markers)
        return _finder(x for x in {*special_tokens(self.tokenizer), *markers} if len(x) > 1)

    def string(self, text: str) -> list[int]:
        if found := self._special.search(text):
            self.quoted = found[0]
        ids: list[int] = self.tokenizer.encode(text, split_special_tokens=bool(found))
        if found:  # Its back end keeps that setting until the next call.
            self.tokenizer.encode("")
        return ids

    def chat(self, messages: Any, **options: Any) -> list[list[int]]:
        """The ids in runs. Each marker that was typed in a message is cut in two between runs."""
        check_messages(messages)
        messages = [with_content(x, in_parts=self.template.takes_parts) for x in messages]
        hidden: dict[str, str] = {}  # The template sees a stand-in for each typed marker.

        def hide(x: Any) -> Any:
            if isinstance(x, str):
                return self._reserved.sub(lambda m: hidden.setdefault(m[0], secrets.token_hex()), x)
            if isinstance(x, Mapping):
                return {hide(key): hide(value) for key, value in x.items()}
            return [hide(part) for part in x] if isinstance(x, (list, tuple)) else x

        text = self.tokenizer.apply_chat_template(hide(messages), tokenize=False, **hide(options))
        typed = {stand_in: marker for marker, stand_in in hidden.items()}
        parts = re.split(f"({'|'.join(typed) or '(?!)'})", text)
        markers = ["", *(typed[x] for x in parts[1::2]), ""]
        runs = [a[1:] + x + b[:1] for (a, b), x in zip(pairwise(markers), parts[::2], strict=True)]
        return [self.continued(run) if n else self._encode(run) for n, run in enumerate(runs)]

    def _encode(self, text: str) -> list[int]:
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False)
        return ids

    def continued(self, text: str) -> list[int]:
        """The ids of a text that follows another."""
        return self._encode(self._lead + text)[len(self._encode(self._lead)) :]

    @cached_property
    def _lead(self) -> str:
        """SentencePiece puts a space before a text's start. This line break takes it instead."""
        return "" if decode(self.tokenizer, self._encode("a") * 2) == "aa" else "\n"
