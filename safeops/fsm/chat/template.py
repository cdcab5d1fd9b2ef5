"""Reads a transformers tokenizer's vocabulary and chat template, and checks our labels on it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from safeops._tokenizers import decode, token_texts
from safeops.fsm.chat.formats import KNOWN_FORMATS, STANDARD_ROLES, ChatFormat
from safeops.fsm.chat.machine import ChatPart
from safeops.fsm.chat.segments import ChatSegments

SYSTEM = [{"role": "system", "content": "Amber rules"}]
CHAT = [
    {"role": "user", "content": "Birch asks"},
    {"role": "assistant", "content": "Cedar answers\nat length"},
    {"role": "user", "content": "Dune asks"},
    {"role": "assistant", "content": "Elm answers"},
]
BY_HAND = (
    "Describe the format by hand, with the text of its tokens: ChatSegmenter.from_tokenizer("
    'tokenizer, ChatFormat(start="<turn>", end="</turn>", roles={"bot": "assistant"})). If a '
    "header doesn't end at its first newline, see header_end and tokens_after_header."
)


def read_texts(tokenizer: Any, chat_format: ChatFormat) -> list[str]:
    """List each id's text, as it reads in the middle of a line."""
    vocabulary = tokenizer.get_vocab()
    texts = token_texts(tokenizer, vocabulary)
    for marker in chat_format.markers:
        if marker in vocabulary:
            texts[vocabulary[marker]] = marker
    return texts


def find_pad(tokenizer: Any, texts: Sequence[str], chat_format: ChatFormat) -> int | None:
    """Return the pad id, unless a chat may hold it too, as a marker or as ordinary text."""
    pad: int | None = tokenizer.pad_token_id
    if pad is None or pad not in tokenizer.added_tokens_decoder:
        return None
    return None if texts[pad] in chat_format.markers else pad


def has_template(tokenizer: Any) -> bool:
    if not all(hasattr(tokenizer, name) for name in ("apply_chat_template", "get_vocab")):
        raise TypeError(
            f"tokenizer must be a transformers tokenizer, got {type(tokenizer).__name__}. "
            "For another kind, pass its tokens' texts to ChatSegmenter(texts, format)."
        )
    return bool(tokenizer.chat_template)


def find_format(tokenizer: Any) -> ChatFormat:
    if not has_template(tokenizer):
        raise ValueError(f"The tokenizer has no chat template to find a format in. {BY_HAND}")
    text = tokenizer.apply_chat_template(CHAT, tokenize=False)
    for known in KNOWN_FORMATS:
        if known.starts[0] in text and known.ends[0] in text:
            spare = (end for end in known.ends[1:] if end in tokenizer.get_vocab())
            return replace(known, end=(known.ends[0], *spare))
    names = ", ".join(known.name for known in KNOWN_FORMATS)
    raise ValueError(f"The chat template is none of {names}: it gives {text[-200:]!r}. {BY_HAND}")


def _find_turns(tokenizer: Any, tokens: Tensor, found: ChatSegments) -> list[tuple[int, str]]:
    """List the role and body of each turn that ends."""
    turns = []
    for end in (found.part == ChatPart.END).nonzero()[:, 0]:
        body = tokens[(found.turn == found.turn[end]) & (found.part == ChatPart.BODY)]
        turns.append((int(found.role[end]), decode(tokenizer, body.tolist())))
    return turns


def _is_found(message: dict[str, str], turns: list[tuple[int, str]]) -> bool:
    holders = [(role, body) for role, body in turns if message["content"] in body]
    roles = [role for role, _ in holders]
    if message["role"] == "system":  # templates drop it, or put it in the user's turn
        return STANDARD_ROLES.index("assistant") not in roles
    # A newline at the start of a body would be the rest of its header.
    holds_header = any(body.startswith("\n") for _, body in holders)
    return roles == [STANDARD_ROLES.index(message["role"])] and not holds_header


def verify(
    tokenizer: Any, chat_format: ChatFormat, label: Callable[[Tensor], ChatSegments]
) -> None:
    """Each message of a rendered chat must come back once, whole, in a turn of its role."""
    from jinja2 import TemplateError

    for messages in (CHAT, SYSTEM + CHAT):
        try:
            text = tokenizer.apply_chat_template(messages, tokenize=False)
        except TemplateError:
            if messages is CHAT:
                raise
            continue  # it takes no system message
        tokens = torch.tensor(tokenizer.encode(text, add_special_tokens=False), device="cpu")
        turns = _find_turns(tokenizer, tokens, label(tokens))
        for message in messages:
            if not _is_found(message, turns):
                named = [(chat_format.role_names[role], body[:40]) for role, body in turns]
                raise ValueError(
                    f"The {chat_format.name} format doesn't fit this chat template: the "
                    f"{message['role']}'s message {message['content']!r} must be the body of "
                    f"one such turn. In {text[-300:]!r} it found the turns {named}. {BY_HAND}"
                )
