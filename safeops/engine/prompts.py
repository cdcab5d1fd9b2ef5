"""Turns strings, chats and lists of ids into checked arrays of ids."""

import re
import secrets
import warnings
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from safeops._tokenizers import special_tokens
from safeops.engine.requests import Ids


def encode_prompts(prompts: Any, tokenizer: Any, vocab_size: int) -> list[Ids]:
    if not isinstance(prompts, (list, tuple)):
        raise TypeError(
            f"prompts must be a list, got {type(prompts).__name__}. Put a single prompt in one. "
            "For a padded batch, pass each row's ids without the padding."
        )
    encoder, encoded = _Encoder(tokenizer), []
    for i, prompt in enumerate(prompts):
        if isinstance(prompt, (Tensor, np.ndarray)):
            prompt = prompt.tolist()
        if not isinstance(prompt, (str, list, tuple)):
            raise TypeError(
                f"Prompt {i} must be a string, a list of messages or a list of ids, got "
                f"{type(prompt).__name__}. Put a single prompt in a list of its own. Of what a "
                "tokenizer returns, pass .input_ids."
            )
        if len(prompt) and (isinstance(prompt, str) or isinstance(prompt[0], Mapping)):
            if tokenizer is None:
                raise ValueError(f"Prompt {i} is text, which needs Engine(model, tokenizer).")
            try:
                prompt = encoder.string(prompt) if isinstance(prompt, str) else encoder.chat(prompt)
            except Exception as error:
                raise ValueError(f"Prompt {i} can't be tokenized: {error}") from error
        encoded.append(_checked_ids(i, prompt, vocab_size))
    if encoder.quoted:
        warnings.warn(
            f"A string prompt holds {encoder.quoted!r}, which is read as plain text and not as a "
            "special token. If it is a rendered chat, pass its messages or its ids instead.",
            stacklevel=4,
        )
    return encoded


def _checked_ids(i: int, ids: Any, vocab_size: int) -> Ids:
    if len(ids) == 0:
        raise ValueError(f"Prompt {i} is empty. It needs at least one token.")
    for kind in set(map(type, ids)):
        if kind is bool or not issubclass(kind, (int, np.integer)):
            raise TypeError(f"Prompt {i} must hold int ids, got {kind.__name__}.")
    if (id := min(ids)) < 0 or (id := max(ids)) >= vocab_size:
        raise ValueError(f"Prompt {i} has the id {id}, but the model's are 0 to {vocab_size - 1}.")
    return np.array(ids, np.int64)


class _Encoder:
    """Text that spells a special token stays text. Only a chat's template makes such tokens."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.quoted = tokenizer, ""

    @cached_property
    def _ids(self) -> dict[str, int]:
        return special_tokens(self.tokenizer)

    @cached_property
    def _special(self) -> re.Pattern[str]:
        longest_first = sorted(self._ids, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def _encode(self, text: str, **options: bool) -> list[int]:
        ids: list[int] = self.tokenizer.encode(text, **options)
        if options.get("split_special_tokens"):  # Its back end keeps that until the next call.
            self.tokenizer.encode("")
        return ids

    def string(self, text: str) -> list[int]:
        if found := self._special.search(text):
            self.quoted = found[0]
        return self._encode(text, split_special_tokens=bool(found))

    def chat(self, messages: Any) -> list[int]:
        for message in messages:
            if not isinstance(message, Mapping) or "role" not in message:
                raise ValueError(f"each message must be a dict with a role, got {message!r:.80}.")
        hidden: dict[str, str] = {}  # The template sees a stand-in for each quoted special token.

        def hide(x: Any) -> Any:
            if isinstance(x, str):
                return self._special.sub(lambda m: hidden.setdefault(m[0], secrets.token_hex()), x)
            if isinstance(x, Mapping):
                return {hide(key): hide(value) for key, value in x.items()}
            return [hide(part) for part in x] if isinstance(x, (list, tuple)) else x

        render = self.tokenizer.apply_chat_template
        text = render(hide(messages), add_generation_prompt=True, tokenize=False)
        if not hidden:
            return self._encode(text, add_special_tokens=False)
        ids: list[int] = []
        for part in self._special.split(text):
            if part in self._ids:
                ids.append(self._ids[part])
                continue
            for quoted, stand_in in hidden.items():
                part = part.replace(stand_in, quoted)
            lead = self._lead if ids else ""
            skipped = len(self._encode(lead, add_special_tokens=False))
            ids += self._encode(lead + part, add_special_tokens=False, split_special_tokens=True)[
                skipped:
            ]
        return ids

    @cached_property
    def _lead(self) -> str:
        """SentencePiece puts a space before a text's start. This line break takes it instead."""
        token = next(iter(self._ids))
        inside, alone = (self._encode(x + "a", add_special_tokens=False) for x in (token, ""))
        return "" if inside[1:] == alone else "\n"
