"""Shows a labelled chat in colour. None of its text is read as markup or as a terminal command."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from rich.text import Text
from torch import Tensor

from safeops._tokenizers import decode
from safeops.fsm.chat.machine import ChatPart
from safeops.fsm.chat.segments import ChatSegments

COLOURS = ("yellow", "cyan", "green", "magenta", "red", "blue")


def _style(role: int, part: int = ChatPart.BODY, trained: bool = False) -> str:
    if part in (ChatPart.OUTSIDE, ChatPart.HEADER):
        return "dim"
    return COLOURS[role % len(COLOURS)] + " underline" * trained


def _visible(text: str) -> str:
    shown = (x if x.isprintable() or x in "\n\t" else repr(x)[1:-1] for x in text)
    return "".join(shown).replace("\n", "↵\n")


def render(
    tokenizer: Any, names: Sequence[str], tokens: Tensor, found: ChatSegments, trained: Tensor
) -> Text:
    out = Text()
    for role, name in enumerate(names):
        out.append(_visible(name), _style(role)).append(" ")
    out.append("trained", "underline")
    fields = tokens, found.document, found.role, found.part, trained
    rows = zip(*(torch.atleast_2d(field).tolist() for field in fields), strict=True)
    for number, (row, documents, roles, parts, flags) in enumerate(rows):
        out.append(f"\n── row {number}: {sum(flags)} of {len(row)} tokens trained ──\n", "bold")
        labels = list(zip(documents, map(_style, roles, parts, flags), strict=True))
        latest = 0
        # A run is decoded whole, because one character may take several tokens.
        for (document, style), run in groupby(range(len(row)), labels.__getitem__):
            ids = [row[t] for t in run]
            if document > latest:
                out.append(f"\n── document {(latest := document)} ──\n", "bold")
            if document < 0:
                out.append(f"[padding × {len(ids)}]", "dim italic")
            else:
                out.append(_visible(decode(tokenizer, ids)), style)
    return out
