"""A labelled chat in colour. Nothing in its text is read as markup or as a terminal command."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from rich.text import Text
from torch import Tensor

from safeops.fsm.chat.machine import ChatPart
from safeops.fsm.chat.segments import ChatSegments
from safeops.fsm.chat.template import decode

COLOURS = ("yellow", "cyan", "green", "magenta", "red", "blue")


def _visible(text: str) -> str:
    shown = (x if x.isprintable() or x in "\n\t" else repr(x)[1:-1] for x in text)
    return "".join(shown).replace("\n", "↵\n")


def _style(role: int, part: int, trained: bool) -> str:
    if part in (ChatPart.OUTSIDE, ChatPart.HEADER):
        return "dim"
    return COLOURS[role % len(COLOURS)] + " underline" * trained


def render(
    tokenizer: Any, names: Sequence[str], tokens: Tensor, found: ChatSegments, trained: Tensor
) -> Text:
    """For tensors `[batch, time]`."""
    out = Text()
    for role, name in enumerate(names):
        out.append(_visible(name), _style(role, ChatPart.BODY, False)).append(" ")
    out.append("trained", "underline")
    fields = (x.tolist() for x in (tokens, found.document, found.role, found.part, trained))
    for number, row in enumerate(zip(*fields, strict=True)):
        out.append(
            f"\n── row {number}: {sum(row[-1])} of {len(row[0])} tokens trained ──\n", "bold"
        )
        latest = 0
        # A run is decoded whole, because one character may take several tokens.
        runs = groupby(zip(*row, strict=True), lambda token: (token[1], _style(*token[2:])))
        for (document, style), run in runs:
            ids = [token[0] for token in run]
            if document > latest:
                out.append(f"\n── document {(latest := document)} ──\n", "bold")
            if document < 0:
                out.append(f"[padding × {len(ids)}]", "dim italic")
            else:
                out.append(_visible(decode(tokenizer, ids)), style)
    return out
