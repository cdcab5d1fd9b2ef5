"""Checks the arguments of `TokenFSM.from_regex` and `from_json_schema`, and runs the stages."""

import re
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from safeops._checks import check_size
from safeops._tokenizers import check_tokenizer, special_tokens, token_bytes, token_checksums
from safeops.fsm.constraints import regex
from safeops.fsm.constraints.automaton import byte_automaton
from safeops.fsm.constraints.tokens import Tables, text_checksum, token_tables


def from_regex(pattern: Any, tokenizer: Any, vocab_size: int | None, eos: Any) -> Tables:
    if not isinstance(pattern, str):
        hint = " Pass its .pattern, with any flags inline." * isinstance(pattern, re.Pattern)
        raise TypeError(f"pattern must be a string, got {type(pattern).__name__}.{hint}")
    return _build(regex.whole_text, pattern, tokenizer, vocab_size, eos)


def from_json_schema(schema: Any, tokenizer: Any, vocab_size: int | None, eos: Any) -> Tables:
    _require("jsonschema")
    from safeops.fsm.constraints.json_schema import schema_regex

    return _build(schema_regex, schema, tokenizer, vocab_size, eos)


def _require(module: str) -> None:
    if find_spec(module) is None:
        raise ImportError(f"This needs {module}. Install safeops with its [constraints] extra.")


def _build(
    to_regex: Callable[[Any], str | None], source: Any, tokenizer: Any, size: int | None, eos: Any
) -> Tables:
    _require("outlines_core")
    check_tokenizer(tokenizer)
    try:
        pattern = to_regex(source)
    except RecursionError:
        raise ValueError("The constraint nests too deeply.") from None
    if pattern is None:
        raise ValueError("No text meets the constraint.")
    texts = token_bytes(tokenizer)
    check_size("vocab_size", size := len(texts.later) if size is None else size, most=2**24)
    eos = tokenizer.eos_token_id if eos is None else eos
    if not (ends := [] if eos is None else list(eos) if isinstance(eos, (list, tuple)) else [eos]):
        raise ValueError("A constraint needs an end token. Pass eos_token_id.")
    for id in ends:
        check_size("eos_token_id", id, least=0, most=size - 1)
    special = set(special_tokens(tokenizer).values())
    tables = token_tables(byte_automaton(pattern), texts, special, list(map(int, ends)), int(size))
    checksum = text_checksum(token_checksums(tokenizer), tables.classes, tables.ends)
    return tables._replace(checksum=checksum)
