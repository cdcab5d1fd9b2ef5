"""Turns a JSON schema into a regex whose every match is valid under it.

outlines-core has such a function too, but it passes over keywords such as `minimum`.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from safeops.fsm.constraints import regex
from safeops.fsm.constraints.formats import INTEGER_FORMATS, STRING_FORMATS, format_pattern
from safeops.fsm.constraints.numbers import Bound, numbers_between
from safeops.fsm.constraints.regex import literal, repeat, union
from safeops.fsm.constraints.subschemas import Alternative, Document, Subschema
from safeops.fsm.tabulate import MAX_STATES

COMMA, COLON = ", ?", ": ?"
_HEX = "[0-9a-fA-F]"
UNICODE_ESCAPE = (  # A surrogate comes only in a pair.
    rf"\\u(?:[0-9a-cA-CeEfF]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}"
    rf"|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}})"
)
MAX_REGEX_LENGTH = 2**23
STATES_PER_CHARACTER = 9  # for the bytes of UTF-8, and an escape
# Where the model vendors' tool definitions and response formats keep their schema.
WRAPPERS = ("parameters", "input_schema", "schema", "function", "json_schema")


def schema_regex(schema: Mapping[str, Any] | str | bytes) -> str:
    if not isinstance(schema, (Mapping, str, bytes)):
        raise TypeError(
            f"schema must be a dict or its JSON, got {schema!r:.80}. For a pydantic model, pass "
            "Model.model_json_schema(), and for a file, its bytes."
        )
    try:
        schema = json.loads(schema) if isinstance(schema, (str, bytes)) else dict(schema)
        document = json.loads(json.dumps(schema, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise ValueError(f"The schema is not JSON: {error}. It begins {schema!r:.40}.") from None
    for key in WRAPPERS:
        if isinstance(document, dict) and isinstance(document.get(key), dict):
            raise ValueError(f"This is not a schema, but it holds one. Pass its [{key!r}].")
    writer = _Writer(Document(document))
    if (pattern := writer.value([writer.document.root], "#")) is None:
        raise ValueError(f"No text meets the schema, since no value is valid at {writer.dead_end}.")
    return pattern


class _Writer:
    """Each method returns a regex, or None if no value is valid."""

    def __init__(self, document: Document) -> None:
        self.document = document
        self.dead_end: str | None = None  # the place that left the last value without a regex

    def value(self, parts: list[Subschema], path: str) -> str | None:
        path = parts[0].path if parts else path
        earlier = self.dead_end
        pattern = union(self._alternative(x, path) for x in self.document.alternatives(parts))
        self.dead_end = earlier if pattern is not None else self.dead_end or path
        return _bounded(pattern)

    def _alternative(self, schema: Alternative, path: str) -> str | None:
        document = self.document
        if schema.listed is not None:
            values = document.listed_values(schema)
            return union(
                _constant(x)
                for x in values
                if not any(document.is_valid(x, y) for y in schema.rivals)
            )
        if not (types := schema.written_types) and not schema.values("type"):
            raise ValueError(
                f"The schema allows any JSON value at {path}. A finite machine can't follow "
                "nesting of any depth, so give it a type."
            )
        if rival := next((x for x in schema.rivals if not document.excludes(schema, [x])), None):
            raise ValueError(
                f"A value might meet two branches of a oneOf, one of them {rival.path}. Use anyOf, "
                "or give each a type of its own or a required const."
            )
        types = [x for x in types if x != "integer" or "number" not in types]
        return union(self._typed(name, schema, path) for name in types)

    def _typed(self, name: str, schema: Alternative, path: str) -> str | None:
        if name == "object":
            return self._object(schema, path) if schema.names else self._mapping(schema, path)
        if name == "array":
            return self._array(schema, path)
        if name == "string":
            with _located(path):
                return _string(schema)
        if name in ("number", "integer"):
            with _located(path):
                return _number(schema, whole=name == "integer")
        return "null" if name == "null" else "(?:true|false)"

    def _object(self, schema: Alternative, path: str) -> str | None:
        """The properties that it names, in their order."""
        members, required = [], set(schema.always_written)
        for name in schema.names:
            if (value := self.value(schema.member(name), f"{path}/properties/{name}")) is not None:
                members.append((_constant(name) + COLON + value, name in required))
            elif name in required:
                return None
            else:
                self.dead_end = None
        if not members:
            return r"\{\}"
        return rf"\{{(?:{_some_members(members)}){'' if required else '?'}\}}"

    def _mapping(self, schema: Alternative, path: str) -> str:
        is_empty = schema.values("properties") and not schema.values("additionalProperties")
        value = (
            None if is_empty else self.value(schema.member(None), f"{path}/additionalProperties")
        )
        if value is None:
            return r"\{\}"
        member = _any_string() + COLON + value
        return rf"\{{(?:{member}(?:{COMMA}{member})*)?\}}"

    def _array(self, schema: Alternative, path: str) -> str | None:
        least, most = _lengths(schema, "Items")
        prefix = max(map(len, schema.values("prefixItems")), default=0)
        if prefix >= max(least, 1) and not schema.values("items"):  # a tuple
            most = prefix if most is None else min(most, prefix)
        items: list[str] = []  # The last stands for all after the prefix.
        while len(items) <= prefix and (most is None or len(items) < most):
            if (item := self.value(schema.item(len(items)), f"{path}/items")) is None:
                most = len(items)
            else:
                items.append(item)
        if most is not None and least > most:
            return None
        rest, count = "", len(items)
        if count > prefix:
            with _located(path):
                _check_count("Items", least, most, len(",0"))
            more = None if most is None else most - count
            rest = repeat(COMMA + items[-1], max(least - count, 0), more)
        for n in reversed(range(count)):
            rest = (COMMA if n else "") + items[n] + rest
            rest = rest if n < least else f"(?:{rest})?"
        return rf"\[{rest}\]"


def _some_members(members: list[tuple[str, bool]]) -> str:
    """One or more of them, in order, with all that are required."""
    first_required = next((n for n, (_, is_required) in enumerate(members) if is_required), None)
    if len(members) == 1 or first_required == 0:
        cut = 1
    else:  # Cutting near the end repeats the least, and cutting further back nests the least.
        cut = first_required or len(members) - max(len(members) // 8, 1)
    head = members[0][0] if cut == 1 else _some_members(members[:cut])
    if first_required:
        return f"(?:{head}{COMMA})?{_some_members(members[cut:])}"
    tail = "".join(COMMA + x if needed else f"(?:{COMMA}{x})?" for x, needed in members[cut:])
    if first_required == 0 or len(members) == 1:
        return head + tail
    return f"(?:{head}{tail}|{_some_members(members[cut:])})"


@contextmanager
def _located(path: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{error} It is at {path}.") from None


def _check_count(kind: str, least: int, most: int | None, states_each: int) -> None:
    """This spares the seconds that outlines-core would take to reach the limit."""
    if (count := most or least) * states_each > MAX_STATES:
        raise ValueError(
            f"A machine can have {MAX_STATES:,} states, but {'max' if most else 'min'}{kind} of "
            f"{count:,} takes at least {states_each} for each. Lower it or drop it."
        )


def _string(schema: Alternative) -> str | None:
    least, most = _lengths(schema, "Length")
    if most is not None and least > most:
        return None
    formats = [format_pattern(x, most) for x in schema.values("format") if x in STRING_FORMATS]
    if len(patterns := {*schema.values("pattern"), *formats}) > 1:
        raise ValueError("A constraint can't combine a pattern or a format with another.")
    if patterns:
        body = regex.json_string(patterns.pop(), least, most)
        return None if body is None else f'"{body}"'
    if (least, most) == (0, None):
        return _any_string()
    _check_count("Length", least, most, STATES_PER_CHARACTER)
    return f'"{repeat(regex.json_character(), least, most)}"'


def _number(schema: Alternative, *, whole: bool) -> str | None:
    ranges = [INTEGER_FORMATS[x] for x in schema.values("format") if x in INTEGER_FORMATS]
    lows = _bounds(schema, "Minimum") + [(least, False) for least, _ in ranges]
    highs = _bounds(schema, "Maximum") + [(most, False) for _, most in ranges]
    return numbers_between(lows, highs, whole=whole or bool(ranges))


def _any_string() -> str:
    return f'"(?:{regex.json_character()}|{UNICODE_ESCAPE})*"'


def _constant(value: Any) -> str:
    if isinstance(value, dict):
        members = (_constant(name) + COLON + _constant(x) for name, x in value.items())
        return rf"\{{{COMMA.join(members)}\}}"
    if isinstance(value, list):
        return rf"\[{COMMA.join(map(_constant, value))}\]"
    return literal(json.dumps(value, ensure_ascii=False))


def _lengths(schema: Alternative, kind: str) -> tuple[int, int | None]:
    least, most = (list(map(int, schema.values(end + kind))) for end in ("min", "max"))
    return max(least, default=0), min(most, default=None)


def _bounds(schema: Alternative, end: str) -> list[Bound]:
    inclusive = [(x, False) for x in schema.values(end.lower())]
    return inclusive + [(x, True) for x in schema.values(f"exclusive{end}")]


def _bounded(pattern: str | None) -> str | None:
    if pattern is not None and len(pattern) > MAX_REGEX_LENGTH:
        raise ValueError("The schema is too large, or nests its arrays and objects too deeply.")
    return pattern
