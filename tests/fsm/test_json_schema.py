"""Whatever a machine from a schema allows is valid, and it allows what people would write."""

import datetime
import ipaddress
import json
import re
import uuid
from contextlib import suppress

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from safeops import TokenFSM
from tests.fsm.vocabularies import KINDS, accepts, random_texts, small_tokenizer

pytest.importorskip("outlines_core")
jsonschema = pytest.importorskip("jsonschema")

from safeops.fsm.constraints.json_schema import schema_regex  # noqa: E402

INT, TEXT, NULL = {"type": "integer"}, {"type": "string"}, {"type": "null"}
sizes = st.integers(0, 3)
bounds = st.integers(-120, 120) | st.sampled_from([0, 0.1, -2.55, 1e-9, 99.5, 1e22, 2**53 + 1])
ranges = st.dictionaries(
    st.sampled_from(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]),
    bounds,
    max_size=2,
)
names = st.sampled_from(["a", "b", 'c"|', "é"])


def typed(name, always=None, **optional):
    return st.fixed_dictionaries({"type": st.just(name), **(always or {})}, optional=optional)


leaves = st.one_of(
    st.builds(dict.__or__, st.sampled_from([INT, {"type": "number"}]), ranges),
    typed("string", minLength=sizes, maxLength=sizes),
    typed(
        "string",
        {"pattern": st.sampled_from(["^a+$", r"^b\d*c$"])},
        minLength=sizes,
        maxLength=sizes,
    ),
    typed("string", pattern=st.sampled_from(["^a.$", r"\W", '^["\\\\]+$', r"^\S\s$|b$"])),
    st.sampled_from([NULL, {"type": ["boolean", "string"]}, {"const": {"a": [1.5, None]}}, False]),
    st.just({"enum": [1, "a.b", "\n", None, [2]], "type": ["string", "integer", "array"]}),
)
schemas = st.recursive(
    leaves,
    lambda x: st.one_of(
        typed(
            "array",
            {"items": x},
            minItems=sizes,
            maxItems=sizes,
            prefixItems=st.lists(x, min_size=1, max_size=2),
        ),
        typed(
            "object",
            {"additionalProperties": x},
            properties=st.dictionaries(names, x, max_size=3),
            required=st.lists(names, unique=True, max_size=2),
        ),
        st.dictionaries(
            st.sampled_from(["anyOf", "allOf", "oneOf"]),
            st.lists(x, min_size=1, max_size=2),
            min_size=1,
        ),
    ),
    max_leaves=6,
)


def assert_valid(schema, kind="bytes", count=30):
    fsm = TokenFSM.from_json_schema(schema, tokenizer := small_tokenizer(kind))
    validator = jsonschema.Draft202012Validator(schema)
    values = [json.loads(text) for text in random_texts(fsm, tokenizer, count)]
    for value in values:
        validator.validate(value)
    return fsm, values


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.quick_cases("bytes")
def test_every_completion_is_valid(kind):
    built = []

    @settings(max_examples=60)
    @given(schemas.filter(bool))
    def check(schema):
        try:
            built.append(assert_valid(schema, kind, 8))
        except ValueError as error:
            assert re.search("No text|two branches|can't combine", str(error))  # noqa: PT017

    check()
    assert len(built) > 25


def regex_or_nothing(schema):
    with suppress(ValueError):
        return schema_regex(schema)
    return "(?!)"


@settings(max_examples=300)
@given(ranges, st.booleans(), bounds, st.sampled_from([0, 1, -1, 0.001, -0.001, 0.5]))
@example({"minimum": -1}, False, 1e-9, -0.001)
def test_a_range_has_all_its_numbers_and_no_others(limits, is_whole, near, offset):
    schema = limits | {"type": "integer" if is_whole else "number"}
    for centre in [near, *limits.values()]:
        if "e" not in (text := json.dumps(value := centre + offset)) and abs(value) < 2**53:
            if is_whole and isinstance(value, float):
                continue
            found = re.fullmatch(regex_or_nothing(schema), text)
            assert bool(found) == jsonschema.Draft202012Validator(schema).is_valid(value), text


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=20))
def test_optional_properties(members):
    schema = {"properties": {f"p{n}": NULL for n in range(len(members))}}
    schema["required"] = [f"p{n}" for n, (is_required, _) in enumerate(members) if is_required]
    value = {f"p{n}": None for n, (_, is_present) in enumerate(members) if is_present}
    pattern, whole = schema_regex(schema), dict.fromkeys(schema["properties"])
    assert bool(re.fullmatch(pattern, json.dumps(value))) == (set(schema["required"]) <= set(value))
    assert re.fullmatch(
        pattern, json.dumps({x: None for x in whole if x in [*value, *schema["required"]]})
    )


def pet(kind, **more):
    return {"properties": {"kind": {"const": kind}, **more}, "required": ["kind"], "type": "object"}


ORDER = {  # as pydantic writes one
    "title": "Order",
    "$defs": {"Cat": pet("cat", lives=INT), "Dog": pet("dog"), "a/b": {"enum": ["s", "m"]}},
    "type": "object",
    "properties": {
        "note": {"anyOf": [TEXT, NULL], "default": None, "description": "Any text"},
        "pet": {
            "oneOf": [{"$ref": "#/$defs/Cat"}, {"$ref": "#/$defs/Dog"}],
            "discriminator": {"propertyName": "kind"},
        },
        "size": {"$ref": "#/$defs/a~1b", "x-note": 1},
        "point": {"type": "array", "prefixItems": [INT, {"type": "number"}], "minItems": 2},
        "counts": {"type": "object", "additionalProperties": INT},
        "code": {"type": "string", "pattern": "^[A-Z]{2,3}$", "maxLength": 3},
    },
    "required": ["pet"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.parametrize(
    "style", [{}, {"separators": (",", ":"), "ensure_ascii": False}], ids=["dumps", "compact"]
)
def test_what_people_write_is_allowed(kind, style):
    fsm, _ = assert_valid(ORDER, kind, 10)
    value = {"note": 'a "Zoë"\n\\ 你好\x01', "pet": {"kind": "cat", "lives": -9}, "size": "m"}
    value |= {"point": [0, 1.5e-7], "counts": {"x": 1, "": 2}, "code": "AB"}
    for each in value, {"pet": {"kind": "dog"}}:
        assert accepts(fsm, small_tokenizer(kind).encode(json.dumps(each, **style)))


@pytest.mark.parametrize(
    ("name", "read", "example"),
    [
        ("date", datetime.date.fromisoformat, "2000-02-29"),
        ("time", datetime.time.fromisoformat, "23:59:01.5+02:00"),
        ("date-time", datetime.datetime.fromisoformat, "2024-12-31T08:00:00Z"),
        ("uuid", uuid.UUID, str(uuid.UUID(int=2**127 + 11))),
        ("uuid4", lambda x: [4].index(uuid.UUID(x).version), str(uuid.UUID(int=9, version=4))),
        ("ipv4", ipaddress.IPv4Address, "10.0.255.9"),
        ("hostname", lambda x: x.encode("idna"), "my-host.example.org"),
        ("email", lambda x: x.index("@"), "first.last@example.org"),
        ("uri", lambda x: x.index("://"), "https://example.org:80/a%20b?c=d#e"),
    ],
)
def test_formats(name, read, example):
    fsm, values = assert_valid({"type": "string", "format": name})
    for value in values:
        read(value)
    assert accepts(fsm, small_tokenizer().encode(json.dumps(example)))


@pytest.mark.parametrize(
    ("schema", "yes", "no"),
    [
        (INT | {"format": "int8"}, ["-128", "127"], ["-129", "128"]),
        ({"format": "uint64", "minimum": 1}, [str(2**64 - 1)], ["0", "1.5", str(2**64)]),
        ({"type": "number", "format": "double"}, ["1.5e9"], ['"a"']),
        ({"enum": [1, 300], "format": "uint8"}, ["1"], ["300"]),
        ({"enum": ["a", "09:00:00Z"], "format": "time"}, ['"09:00:00Z"'], ['"a"']),
        (
            {"pattern": "^a[0-9]*$", "minLength": 2, "maxLength": 3},
            ['"a1"', '"a12"'],
            ['"a"', '"a123"'],
        ),
        ({"minimum": -1.79e308, "maximum": 10**400}, ["-1.5", "9" * 29], []),
        ({"minimum": 1e-100}, ["0.001"], ["0", "0.0"]),
        ({"enum": list(range(10_000)), "maximum": 9_998}, ["9998"], ["9999"]),
        ({"oneOf": [{"const": n % 299} for n in range(300)]}, ["1", "298"], ["0"]),
    ],
)
def test_by_hand(schema, yes, no):
    pattern = re.compile(schema_regex(schema))
    assert [x for x in yes + no if pattern.fullmatch(x)] == yes


@pytest.mark.parametrize("most", [160, 2083])
def test_a_url_as_pydantic_writes_it(most):
    schema = {"type": "string", "format": "uri", "minLength": 1, "maxLength": most}
    fsm, _ = assert_valid(schema, count=3)
    assert accepts(fsm, small_tokenizer().encode('"https://example.org/ab"'))
    assert not accepts(fsm, small_tokenizer().encode(f'"https://example.org/{"a" * most}"'))


def test_a_discriminator_with_a_default_is_always_written():
    branches = [pet(kind, age=INT) | {"required": []} for kind in ("cat", "dog")]
    _, values = assert_valid({"oneOf": branches, "discriminator": {"propertyName": "kind"}})
    assert {x["kind"] for x in values} == {"cat", "dog"}


def test_dates_are_those_of_the_calendar():
    pattern = re.compile(schema_regex({"format": "date"}))
    for year in (1900, 2000, 2023, 2024, 2100):
        days = [datetime.date(year, 1, 1) + datetime.timedelta(n) for n in range(366)]
        texts = [f"{year}-{month:02}-{day:02}" for month in range(14) for day in range(33)]
        assert [x for x in texts if pattern.fullmatch(f'"{x}"')] == [
            str(x) for x in days if x.year == year
        ]


def test_a_pattern_is_searched_for():
    pattern = schema_regex({"pattern": "ab|^c"})
    assert [x for x in ("xaby", "cx", "xc") if re.fullmatch(pattern, f'"{x}"')] == ["xaby", "cx"]


def test_many_optional_properties():
    assert_valid({"properties": {f"p{n}": NULL for n in range(150)}}, count=3)


@pytest.mark.parametrize("encoding", [None, "utf-8", "utf-8-sig", "utf-16"])
def test_a_schema_as_json(encoding):
    text = json.dumps({"const": "é"}, ensure_ascii=False, indent=2).replace("\n", "\r\n")
    assert schema_regex(text.encode(encoding) if encoding else text) == schema_regex({"const": "é"})


def doubling(levels):
    twice = [{"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(levels)]
    return {"$defs": {str(n): x for n, x in enumerate([*twice, NULL])}, "$ref": "#/$defs/0"}


def nested(levels):
    return {"type": "array", "items": nested(levels - 1)} if levels else TEXT


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"properties": {"a": INT | {"multipleOf": 2}}}, "'multipleOf', at #/properties/a"),
        ({"type": "array", "items": INT, "uniqueItems": True}, "'uniqueItems'"),
        (TEXT | {"maxlength": 3}, "'maxlength'"),
        (TEXT | {"not": NULL}, "'not'"),
        (TEXT | {"format": "duration"}, "format 'duration'"),
        (INT | {"format": "int128"}, "format 'int128'"),
        ({"enum": ["P1D"], "format": "duration"}, "format 'duration'"),
        (TEXT | {"pattern": "^a+b+$", "maxLength": 3}, "can't combine"),
        (TEXT | {"pattern": "^a+(b|cd)$", "maxLength": 3}, "can't combine"),
        ({"items": TEXT | {"maxLength": 10**9}}, "maxLength of 1,000,000,000 .* #/items"),
        ({"items": INT, "minItems": 10**6}, "minItems of 1,000,000"),
        ({"minimum": 10**400}, "30 digits"),
        ({"minimum": 1e-100, "maximum": 2e-100}, "30 digits"),
        ({"oneOf": [True] * 2001}, "can have 2,000 branches"),
        ({"name": "f", "parameters": TEXT}, r"Pass its \['parameters'\]"),
        ("person.json", "not JSON.*person.json"),
        (
            {"properties": {"a": False, "b": {"minimum": 1, "maximum": 0}}, "required": ["b"]},
            "no value is valid at #/properties/b",
        ),
        (TEXT | {"pattern": "^a", "maxLength": 3}, "can't combine"),
        (TEXT | {"pattern": "a", "format": "date"}, "can't combine"),
        ({"properties": {"a": {"pattern": "(?!a)"}}}, "look-ahead.*#/properties/a"),
        ({"properties": {"next": {"$ref": "#"}}}, "recursive"),
        ({"$ref": "other.json#/a"}, "must point into its own schema"),
        ({"$ref": "#/$defs/missing"}, "must point into its own schema"),
        ({"enum": [[1]], "items": {"$ref": "other.json"}}, "must point into its own schema"),
        ({}, "any JSON value at #"),
        ({"type": "object"}, "any JSON value at #/additionalProperties"),
        ({"type": "array"}, "any JSON value at #/items"),
        ({"required": ["a"]}, "any JSON value at #/properties/a"),
        ({"oneOf": [INT, {"type": "number"}]}, "two branches of a oneOf"),
        (INT | {"minimum": 2, "maximum": 1}, "No text meets"),
        ({"type": "text"}, "isn't valid JSON Schema 2020-12, at #/type"),
        ("{'type': 'string'}", "not JSON"),
        ({"const": float("nan")}, "not JSON"),
        (doubling(40), "too large"),
        (nested(40), "too large"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_refusals(schema, message):
    with pytest.raises(ValueError, match=message):
        TokenFSM.from_json_schema(schema, small_tokenizer())
