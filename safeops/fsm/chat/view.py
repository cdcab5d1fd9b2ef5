"""Shows a labelled chat in colour. None of its text is read as markup or as a terminal command."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from rich.text import Text
from torch import Tensor

from safeops.fsm.chat.machine import ChatPart
from safeops.fsm.chat.segments import ChatSegments
from safeops.fsm.chat.template import decode

COLOURS = ("yellow", "cyan", "green", "magenta", "red", "blue")


class _Token(NamedTuple):
    id: int
    document: int
    role: int
    part: int
    trained: bool

    @property
    def style(self) -> str:
        if self.part in (ChatPart.OUTSIDE, ChatPart.HEADER):
            return "dim"
        return _colour(self.role) + " underline" * self.trained


def _colour(role: int) -> str:
    return COLOURS[role % len(COLOURS)]


def _visible(text: str) -> str:
    shown = (x if x.isprintable() or x in "\n\t" else repr(x)[1:-1] for x in text)
    return "".join(shown).replace("\n", "↵\n")


def render(
    tokenizer: Any, names: Sequence[str], tokens: Tensor, found: ChatSegments, trained: Tensor
) -> Text:
    out = Text()
    for role, name in enumerate(names):
        out.append(_visible(name), _colour(role)).append(" ")
    out.append("trained", "underline")
    fields = tokens, found.document, found.role, found.part, trained
    columns = [torch.atleast_2d(field).tolist() for field in fields]
    for number, values in enumerate(zip(*columns, strict=True)):
        row = [_Token._make(token) for token in zip(*values, strict=True)]
        count = sum(token.trained for token in row)
        out.append(f"\n── row {number}: {count} of {len(row)} tokens trained ──\n", "bold")
        latest = 0
        # A run is decoded whole, because one character may take several tokens.
        for (document, style), run in groupby(row, lambda token: (token.document, token.style)):
            ids = [token.id for token in run]
            if document > latest:
                out.append(f"\n── document {(latest := document)} ──\n", "bold")
            if document < 0:
                out.append(f"[padding × {len(ids)}]", "dim italic")
            else:
                out.append(_visible(decode(tokenizer, ids)), style)
    return out
