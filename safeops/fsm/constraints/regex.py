"""Rewrites a Python regex in a plain form, which Python and outlines-core read alike.

That form has only sets of code points, groups, alternatives and repeats. So neither library's own
meaning of `\\w`, of a flag or of an anchor matters, and what we can't follow is refused here.
"""

import re
import sys
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from safeops._compat.regex import UNBOUNDED, items, parse, set_counts

JSON_ESCAPES = dict(zip('"\\\b\f\n\r\t', '"\\bfnrt', strict=True))
REPEATS = ("MAX_REPEAT", "MIN_REPEAT")
LACKING = {
    "ASSERT": "a look-ahead or a look-behind",
    "ASSERT_NOT": "a look-ahead or a look-behind",
    "FAILURE": "a look-ahead or a look-behind",
    "GROUPREF": "a back-reference",
    "GROUPREF_EXISTS": "a conditional group",
    "ATOMIC_GROUP": "an atomic group",
    "POSSESSIVE_REPEAT": "a possessive repeat",
    "AT": r"\b, \B, or an anchor that isn't at its start or end",
}


def literal(text: str) -> str:
    return "".join(x if x.isascii() and x.isalnum() else rf"\U{ord(x):08x}" for x in text)


def union(options: Iterable[str | None]) -> str | None:
    """None stands for a pattern that nothing matches."""
    found = list(dict.fromkeys(x for x in options if x is not None))
    return None if not found else found[0] if len(found) == 1 else f"(?:{'|'.join(found)})"


def repeat(body: str, least: int, most: int | None) -> str:
    return f"(?:{body}){{{least},{'' if most is None else most}}}"


def whole_text(pattern: str) -> str | None:
    """The texts that `re.fullmatch(pattern, text, re.ASCII)` accepts."""
    tree, flags = _parse(pattern)
    return _sequence(tree, _Context(flags, False, "", ""))


def json_string(pattern: str, least: int, most: int | None) -> str | None:
    """What stands between the quotes of the strings of these lengths that hold `pattern`."""
    tree, flags = _parse(pattern)
    has_margins = "\0" in (_sequence(tree, _Context(flags, False, "\0", "\0")) or "")
    if not has_margins:
        _narrow_repeat(tree, least, most)
    shortest, longest = tree.getwidth()
    if least > shortest or (most is not None and (has_margins or longest > most)):
        raise ValueError(
            "A constraint can't combine this pattern or format with minLength or maxLength. Put "
            "them into one pattern, such as '^[a-z]{2,8}$'."
        )
    margin = repeat(json_character(), 0, None)
    return _sequence(tree, _Context(flags, True, margin, margin))


def _narrow_repeat(tree: Any, least: int, most: int | None) -> None:
    """In a pattern such as `[a-z][0-9]*`, one repeat of one character sets the length."""
    repeats = {n: x for n, (name, x) in enumerate(items(tree)) if name in REPEATS and x[0] < x[1]}
    if len(repeats) != 1:
        return
    index, (low, high, body) = repeats.popitem()
    if body.getwidth() == (1, 1):
        rest = tree.getwidth()[0] - low
        low, high = max(low, least - rest), high if most is None else min(high, most - rest)
        if low <= high:
            set_counts(tree, index, low, high)


def json_character() -> str:
    return _spell([(0, sys.maxunicode)], in_json=True) or ""


class _Context(NamedTuple):
    flags: int
    in_json: bool
    # At an edge of the pattern, what may stand beyond it unless it is anchored. Elsewhere, None.
    before: str | None
    after: str | None


def _parse(pattern: str) -> tuple[Any, int]:
    try:
        return parse(pattern)
    except (re.error, OverflowError) as error:
        raise ValueError(f"{pattern!r:.200} is not a Python regex: {error}.") from None
    except ValueError:
        raise ValueError("A constraint's regex can't have (?u). Write (?u:...) instead.") from None


def _sequence(tree: Any, context: _Context) -> str | None:
    found, before, after = items(tree), context.before, context.after
    while before is not None and found and _is_anchor(*found[0], "AT_BEGINNING"):
        found, before = found[1:], ""
    while after is not None and found and _is_anchor(*found[-1], "AT_END"):
        found, after = found[:-1], ""
    last = len(found) - 1
    edges = [(before if n == 0 else None, after if n == last else None) for n in range(last + 1)]
    parts = [
        _item(*item, context._replace(before=start, after=end))
        for item, (start, end) in zip(found, edges, strict=True)
    ]
    if not parts:  # An empty match is anywhere, unless both ends are anchored.
        return before or after or ""
    return None if None in parts else "".join(map(str, parts))


def _is_anchor(operation: str, argument: Any, kind: str) -> bool:
    return operation == "AT" and str(argument).startswith(kind)


def _item(operation: str, argument: Any, context: _Context) -> str | None:
    body: str | None
    if operation == "BRANCH":
        return union(_sequence(option, context) for option in argument[1])
    if operation == "SUBPATTERN":
        _, added, removed, tree = argument
        flags = context.flags & ~(re.ASCII if added & re.UNICODE else 0) & ~removed
        return _sequence(tree, context._replace(flags=flags | added & ~re.UNICODE))
    if operation in REPEATS:
        least, most, tree = argument
        inside = _sequence(tree, context._replace(before=None, after=None))
        body = None if least else ""
        if inside is not None:
            body = repeat(inside, least, None if most == UNBOUNDED else most)
    elif operation == "LITERAL" and not _has_other_cases(argument, context.flags):
        body = _spell([(argument, argument)], context.in_json)
    elif operation in ("LITERAL", "NOT_LITERAL", "IN", "ANY"):
        body = _characters(_source(operation, argument), context.flags, context.in_json)
    else:
        raise ValueError(f"A constraint's regex can't have {LACKING.get(operation, operation)}.")
    return None if body is None else (context.before or "") + body + (context.after or "")


def _has_other_cases(code: int, flags: int) -> bool:
    return bool(flags & re.IGNORECASE) and (code < 128 or not flags & re.ASCII)


def _source(operation: str, argument: Any) -> str:
    """Write an item that matches one character back as a regex."""
    match operation:
        case "IN":
            return f"[{''.join(_source(*member) for member in items(argument))}]"
        case "NOT_LITERAL":
            return f"[^{literal(chr(argument))}]"
        case "RANGE":
            return "-".join(literal(chr(end)) for end in argument)
        case "CATEGORY":  # such as CATEGORY_NOT_DIGIT, which is \D
            letter = str(argument).rpartition("_")[2][0]
            return "\\" + (letter if "NOT" in str(argument) else letter.lower())
    return {"ANY": ".", "NEGATE": "^"}.get(operation) or literal(chr(argument))


@cache
def _every_character() -> str:
    codes = np.arange(sys.maxunicode + 1, dtype="<u4")
    return codes.tobytes().decode("utf-32-le", "surrogatepass")


@lru_cache(maxsize=1024)
def _characters(source: str, flags: int, in_json: bool) -> str | None:
    """Python itself says which code points match."""
    readings = [(source, flags)]
    if in_json:  # Validators differ, so a character must match in JavaScript's way and Python's.
        is_dot = source == "." and not flags & re.DOTALL
        readings.append(("[^\r\u2028\u2029]" if is_dot else source, flags & ~re.ASCII))
    votes = np.zeros(sys.maxunicode + 2, np.int8)
    for reading, own_flags in readings:
        for run in re.finditer(f"{reading}+", _every_character(), own_flags):
            votes[run.start() : run.end()] += 1
    edges = np.flatnonzero(np.diff(votes == len(readings), prepend=False)).reshape(-1, 2)
    return _spell([(start, end - 1) for start, end in edges.tolist()], in_json)


def _spell(ranges: list[tuple[int, int]], in_json: bool) -> str | None:
    """Surrogates have no UTF-8, and the automaton keeps NUL for itself."""
    usable = [(0x20, 0x21), (0x23, 0x5B), (0x5D, 0xD7FF)] if in_json else [(1, 0xD7FF)]
    plain = "".join(
        f"{literal(chr(first))}-{literal(chr(last))}"
        for start, end in ranges
        for least, most in [*usable, (0xE000, sys.maxunicode)]
        if (first := max(start, least)) <= (last := min(end, most))
    )
    escapes = "".join(
        literal(letter)
        for character, letter in (JSON_ESCAPES.items() if in_json else ())
        if any(start <= ord(character) <= end for start, end in ranges)
    )
    return union([f"[{plain}]" if plain else None, rf"\\[{escapes}]" if escapes else None])
