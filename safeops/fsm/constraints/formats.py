"""The values of `format`. Each regex gives only valid strings, though not every one."""

import re
from functools import partial
from typing import Any

from jsonschema import Draft202012Validator, FormatChecker

_DAY = "(?:0[1-9]|1[0-9]|2[0-8])"
_YEAR = "[1-9][0-9]{3}"
_FOURTH = "(?:[2468][048]|[13579][26])"  # the multiples of 4 from 12 to 96
_LEAP_YEAR = f"(?:[1-9][0-9](?:0[48]|{_FOURTH})|{_FOURTH}00)"
_DATE = (
    f"(?:{_YEAR}-(?:(?:0[1-9]|1[0-2])-{_DAY}|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
    f"|{_LEAP_YEAR}-02-29)"
)
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]{{1,6}})?(?:Z|[+-]{_CLOCK})"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_LABEL = "[a-z0-9]{1,20}(?:-[a-z0-9]{1,20})?"
_HOST = rf"(?:{_LABEL}\.){{1,3}}[a-z]{{2,12}}"
_IN_URI = "(?:[-A-Za-z0-9._~!$&'()*+,;=:@/?]|%[0-9A-Fa-f]{2})"
_ORIGIN = f"https?://{_HOST}(?::[1-9][0-9]{{0,3}})?"
_LONGEST_ORIGIN = 151
_HEX = "[0-9a-f]"

STRING_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    **{
        f"uuid{n}": f"{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89ab]{_HEX}{{3}}-{_HEX}{{12}}"
        for n in (1, 3, 4, 5, 6, 7, 8)  # as pydantic names them
    },
    "ipv4": rf"{_OCTET}(?:\.{_OCTET}){{3}}",
    "hostname": _HOST,
    "email": rf"[-A-Za-z0-9_+]{{1,30}}(?:\.[-A-Za-z0-9_+]{{1,30}})?@{_HOST}",
    "uri": f"{_ORIGIN}(?:[/?]{_IN_URI}*)?(?:#{_IN_URI}*)?",
}
# OpenAPI's, with the least and the greatest value of each.
INTEGER_FORMATS = {f"int{n}": (-(2 ** (n - 1)), 2 ** (n - 1) - 1) for n in (8, 16, 32, 64)}
INTEGER_FORMATS |= {f"uint{n}": (0, 2**n - 1) for n in (8, 16, 32, 64)}
FORMATS = (*STRING_FORMATS, *INTEGER_FORMATS, "float", "double")  # The last two limit nothing.


def format_pattern(name: str, max_length: int | None) -> str:
    """pydantic gives every URL a `maxLength`, which a path of limited length keeps to."""
    if name == "uri" and max_length is not None and max_length > _LONGEST_ORIGIN:
        count = min((max_length - _LONGEST_ORIGIN - 1) // len("%20"), 256)
        return f"^{_ORIGIN}(?:[/?]{_IN_URI}{{0,{count}}})?$"
    return f"^{STRING_FORMATS[name]}$"


def format_checker() -> FormatChecker:
    """For the values that a schema lists. jsonschema itself passes any format that it lacks."""
    checker = FormatChecker(formats=())
    for name, pattern in STRING_FORMATS.items():
        checker.checks(name)(partial(_matches, pattern))
    for name, limits in INTEGER_FORMATS.items():
        checker.checks(name)(partial(_is_within, *limits))
    checker.checkers |= Draft202012Validator.FORMAT_CHECKER.checkers
    return checker


def _matches(pattern: str, value: Any) -> bool:
    return not isinstance(value, str) or bool(re.fullmatch(pattern, value, re.IGNORECASE))


def _is_within(least: int, most: int, value: Any) -> bool:
    return type(value) not in (int, float) or (least <= value <= most and value % 1 == 0)
