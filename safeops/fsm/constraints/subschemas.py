"""Reads a JSON schema's logic: `$ref`, `allOf`, `anyOf` and `oneOf`, and which keywords we serve.

It turns a schema into alternatives. Each is a list of plain schemas that must all hold.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

from jsonschema import Draft202012Validator, SchemaError
from referencing import Registry
from referencing.exceptions import Unresolvable

from safeops.fsm.constraints.formats import FORMATS, STRING_FORMATS, format_checker

KEYWORDS_OF_TYPE = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "string": {"pattern", "format", "minLength", "maxLength"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"},
}
LOGIC = {"$ref", "allOf", "anyOf", "oneOf"}
SERVED = LOGIC.union({"type", "enum", "const", "discriminator"}, *KEYWORDS_OF_TYPE.values())
# These say nothing about which values are valid.
ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
ANNOTATIONS |= {"$schema", "$comment", "$defs", "definitions"}
TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
MAX_VISITS = 50_000  # to subschemas. A few references that each use the next twice can exceed it.
MAX_BRANCHES = 2_000  # of a oneOf, each of which is compared with every other


class Subschema(NamedTuple):
    schema: Any  # a dict, True or False
    path: str = "#"
    references: tuple[str, ...] = ()  # those that were followed to reach it

    def child(self, *keys: str | int) -> "Subschema":
        schema = self.schema
        for key in keys:
            schema = schema[key]
        return Subschema(schema, "/".join([self.path, *map(str, keys)]), self.references)

    def children(self, keyword: str) -> list["Subschema"]:
        return [self.child(keyword, n) for n in range(len(self.schema.get(keyword, ())))]


class Alternative(NamedTuple):
    parts: list[Subschema]  # A value must meet all of these,
    rivals: list[Subschema]  # and none of these other branches of a oneOf.

    def values(self, keyword: str) -> list[Any]:
        return [part.schema[keyword] for part in self.parts if keyword in part.schema]

    @property
    def listed(self) -> list[Any] | None:
        """If a part lists the values, those."""
        return next(iter(self.values("enum") + [[x] for x in self.values("const")]), None)

    @property
    def declared_types(self) -> list[str]:
        found = list(TYPES)
        for names in ([x] if isinstance(x, str) else x for x in self.values("type")):
            found = [x for x in found if x in names or (x == "integer" and "number" in names)]
        return found

    @property
    def written_types(self) -> list[str]:
        """Without a `type`, those that its other keywords are about."""
        if self.values("type"):
            return self.declared_types
        if any(x not in STRING_FORMATS for x in self.values("format")):
            return ["number"]
        return [name for name, keys in KEYWORDS_OF_TYPE.items() if any(map(self.values, keys))]

    @property
    def required(self) -> list[str]:
        return [name for names in self.values("required") for name in names]

    @property
    def always_written(self) -> list[str]:
        """A discriminator tells branches apart, though one with a default isn't required."""
        tags = [x.get("propertyName") for x in self.values("discriminator") if isinstance(x, dict)]
        return self.required + [name for name in self.names if name in tags]

    @property
    def names(self) -> list[str]:
        listed = [name for names in self.values("properties") for name in names]
        return list(dict.fromkeys(listed + self.required))

    def member(self, name: str | None) -> list[Subschema]:
        """What a property's value must meet. None stands for a name that no part lists."""
        return [
            x.child("properties", name or "") if is_listed else x.child("additionalProperties")
            for x in self.parts
            if (is_listed := name in x.schema.get("properties", ()))
            or "additionalProperties" in x.schema
        ]

    def item(self, n: int) -> list[Subschema]:
        return [
            x.child("prefixItems", n) if is_listed else x.child("items")
            for x in self.parts
            if (is_listed := n < len(x.schema.get("prefixItems", ()))) or "items" in x.schema
        ]


class Document:
    def __init__(self, schema: Any) -> None:
        self.root, self._visits = _checked(Subschema(schema)), 0
        # With a registry of its own, the validator never fetches a reference.
        self._validator = Draft202012Validator(
            schema, registry=Registry(), format_checker=format_checker()
        )
        self._targets: dict[str, Subschema] = {}

    def alternatives(self, pending: list[Subschema]) -> Iterator[Alternative]:
        parts: list[Subschema] = []
        pending = list(pending)
        while pending:
            if (part := pending.pop(0)).schema is False:
                return
            if part.schema is not True:
                self._visit(part)
                parts.append(part)
                pending[:0] = [*self._referred(part), *part.children("allOf")]
        choices = [(x, key) for x in parts for key in ("anyOf", "oneOf") if key in x.schema]
        yield from self._choose(Alternative(parts, []), choices)

    def _choose(
        self, so_far: Alternative, choices: list[tuple[Subschema, str]]
    ) -> Iterator[Alternative]:
        if not choices:
            yield so_far
            return
        part, keyword = choices[0]
        branches = part.children(keyword)
        if keyword == "oneOf" and len(branches) > MAX_BRANCHES:
            raise ValueError(
                f"A oneOf can have {MAX_BRANCHES:,} branches, but the one at {part.path} has "
                f"{len(branches):,}. Use anyOf or enum."
            )
        for branch in branches:
            rivals = [x for x in branches if x is not branch] if keyword == "oneOf" else []
            for found in self.alternatives([branch]):
                joined = so_far.parts + found.parts, so_far.rivals + rivals + found.rivals
                yield from self._choose(Alternative(*joined), choices[1:])

    def _visit(self, part: Subschema) -> None:
        if (visits := self._visits + 1) > MAX_VISITS:
            raise ValueError(
                f"The schema is too large: written out, it has over {MAX_VISITS:,} subschemas."
            )
        self._visits = visits
        for keyword, value in part.schema.items():
            is_harmless = keyword in ANNOTATIONS or keyword.startswith("x-")
            is_harmless |= (keyword, value) == ("uniqueItems", False)
            if not (keyword in SERVED or is_harmless or (keyword, part.path) == ("$id", "#")):
                raise ValueError(
                    f"A constraint can't enforce the keyword {keyword!r}, at {part.path}. Remove "
                    "it, and check for it in the results."
                )
            if keyword == "format" and value not in FORMATS:
                raise ValueError(
                    f"A constraint can't enforce the format {value!r}, at {part.path}. It knows "
                    f"{', '.join(FORMATS)}. Give a pattern or bounds in its place."
                )

    def _referred(self, part: Subschema) -> list[Subschema]:
        if (reference := part.schema.get("$ref")) is None:
            return []
        if reference in part.references:
            raise ValueError(
                f"The schema is recursive, through {reference!r} at {part.path}. A finite machine "
                "can't follow nesting of any depth, so write out the levels that you need."
            )
        if reference not in self._targets:
            self._targets[reference] = _checked(self._look_up(reference, part.path))
        return [self._targets[reference]._replace(references=(*part.references, reference))]

    def _look_up(self, reference: str, path: str) -> Subschema:
        start, *keys = unquote(reference).split("/")
        found = self.root
        try:
            for key in (x.replace("~1", "/").replace("~0", "~") for x in keys):
                found = found.child(int(key) if isinstance(found.schema, list) else key)
        except (LookupError, TypeError, ValueError):
            start = ""
        if start != "#":
            raise _bad_reference(reference, path)
        return found

    def is_valid(self, value: Any, part: Subschema) -> bool:
        if isinstance(part.schema, dict) and part.schema.get("const", value) != value:
            return False  # The validator would take 30 times as long.
        try:
            return bool(self._validator.evolve(schema=part.schema).is_valid(value))
        except Unresolvable as error:
            raise _bad_reference(error.ref, part.path) from None

    def listed_values(self, ours: Alternative) -> list[Any]:
        """Those that meet every part. Checking one against the list or the logic is redundant."""
        listed = ours.listed or []
        parts = [
            part._replace(
                schema={k: x for k, x in part.schema.items() if k not in LOGIC and x is not listed}
            )
            for part in ours.parts
        ]
        return [value for value in listed if all(self.is_valid(value, part) for part in parts)]

    def excludes(self, ours: Alternative, rival: list[Subschema]) -> bool:
        """Whether we can show that no value that is written for `ours` meets `rival`."""
        if ours.listed is not None:
            return not any(
                all(self.is_valid(value, x) for x in rival) for value in self.listed_values(ours)
            )
        return all(self._are_apart(ours, theirs) for theirs in self.alternatives(rival))

    def _are_apart(self, ours: Alternative, theirs: Alternative) -> bool:
        if theirs.listed is not None:
            return self.excludes(theirs, ours.parts)
        shared = {*ours.written_types} & {*theirs.declared_types}
        if shared != {"object"}:
            return not shared
        if ours.names and {*theirs.required} - {*ours.names}:
            return True
        return any(
            all(self.excludes(x, theirs.member(name)) for x in self.alternatives(ours.member(name)))
            for name in ours.always_written
        )


def _bad_reference(reference: str, path: str) -> ValueError:
    return ValueError(
        f"A $ref must point into its own schema, as '#/$defs/Name' does, but {reference!r} at "
        f"{path} doesn't."
    )


def _checked(part: Subschema) -> Subschema:
    try:
        Draft202012Validator.check_schema(part.schema)
    except SchemaError as error:
        where = "/".join([part.path, *map(str, error.absolute_path)])
        raise ValueError(
            f"The schema isn't valid JSON Schema 2020-12, at {where}: {error.message:.200}."
        ) from None
    return part
