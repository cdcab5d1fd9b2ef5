"""What we read from a transformers tokenizer: its special tokens, and each token's text."""

import re
import weakref
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

UNFINISHED = "\ufffd"  # what a part of a character decodes to
_SAMPLE = 'Unbelievably, {"a": [1, 2]} isn\'t  here .\n'

# A byte-level vocabulary writes a printable byte as itself, and the others from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(256 + n): byte for n, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}


def check_tokenizer(tokenizer: Any) -> None:
    if not hasattr(tokenizer, "added_tokens_decoder"):
        raise TypeError(
            f"tokenizer must be one of transformers', got {type(tokenizer).__name__}. "
            "For a processor, pass processor.tokenizer."
        )


def special_tokens(tokenizer: Any) -> dict[str, int]:
    """Their ids, by their text."""
    added = {x.content: id for id, x in tokenizer.added_tokens_decoder.items() if x.special}
    return added | dict(zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=True))


def decode(tokenizer: Any, ids: Sequence[int] | Sequence[Sequence[int]]) -> Any:
    return tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)


def token_texts(tokenizer: Any, vocabulary: dict[str, int], *, first: bool = False) -> list[str]:
    """Each id's text as it reads after another token, or with `first`, at the start of a text.

    They differ in SentencePiece, whose first token loses its leading space.
    """
    before = [] if first else tokenizer.encode("a", add_special_tokens=False)[-1:]
    ids, skip = sorted(set(vocabulary.values())), len(decode(tokenizer, before))
    texts = [""] * (ids[-1] + 1)
    for id, text in zip(ids, decode(tokenizer, [[*before, id] for id in ids]), strict=True):
        texts[id] = text[skip:]
    return texts


class TokenBytes(NamedTuple):
    """The UTF-8 bytes that each id adds to a text. A token may hold a part of a character."""

    later: list[bytes]
    first: list[bytes] | None  # as a text's first token, if that changes any
    checksums: NDArray[np.int64]  # of each id with its bytes


_read: weakref.WeakKeyDictionary[Any, tuple[int, TokenBytes]] = weakref.WeakKeyDictionary()


def token_bytes(tokenizer: Any) -> TokenBytes:
    """They are read once for each tokenizer, and again if it has gained tokens."""
    size, found = _read.get(tokenizer, (None, None))
    if found is None or size != len(tokenizer):
        _read[tokenizer] = len(tokenizer), (found := _read_bytes(tokenizer))
    return found


def token_checksums(tokenizer: Any) -> NDArray[np.int64]:
    """One for each id, of the text that it adds. A special token adds none, and has 0."""
    checksums = token_bytes(tokenizer).checksums.copy()
    checksums[list(special_tokens(tokenizer).values())] = 0
    return checksums


def _read_bytes(tokenizer: Any) -> TokenBytes:
    vocabulary, added = tokenizer.get_vocab(), tokenizer.added_tokens_decoder
    is_byte_level = "Ġ" in vocabulary and decode(tokenizer, [vocabulary["Ġ"]]) == " "
    if is_byte_level:
        later, first = [b""] * (max(vocabulary.values()) + 1), None
        for name, id in vocabulary.items():
            later[id] = _byte_level(name) or (name.encode() if id in added else b"")
    else:
        later, first = (
            [text.encode() for text in token_texts(tokenizer, vocabulary, first=is_first)]
            for is_first in (False, True)
        )
        for name, id in vocabulary.items():
            if later[id] == UNFINISHED.encode() and re.fullmatch("<0x[0-9A-F]{2}>", name):
                later[id] = first[id] = bytes.fromhex(name[3:5])

    ids = tokenizer.encode(_SAMPLE, add_special_tokens=False)
    joined = (first or later)[ids[0]] + b"".join(later[id] for id in ids[1:])
    if joined != (text := decode(tokenizer, ids)).encode():
        raise ValueError(
            "The tokenizer must be byte-level or SentencePiece, whose text is that of its tokens "
            f"joined. This one decodes to {text!r} where its tokens spell {joined!r}."
        )
    checksums = np.fromiter(map(zlib.crc32, later, range(len(later))), np.int64)
    return TokenBytes(later, None if first == later else first, checksums)


def _byte_level(name: str) -> bytes | None:
    try:
        return bytes(map(_BYTE_OF.__getitem__, name))
    except KeyError:
        return None
