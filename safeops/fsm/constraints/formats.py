"""JSON Schema's string formats. Each regex gives only valid strings, though not every one."""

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
_IN_URI = "(?:[-A-Za-z0-9._~!$&'()*+,;=:@/?]|%[0-9A-Fa-f]{2})*"
_HEX = "[0-9a-f]"

FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "ipv4": rf"{_OCTET}(?:\.{_OCTET}){{3}}",
    "hostname": _HOST,
    "email": rf"[-A-Za-z0-9_+]{{1,30}}(?:\.[-A-Za-z0-9_+]{{1,30}})?@{_HOST}",
    "uri": f"https?://{_HOST}(?::[1-9][0-9]{{0,3}})?(?:[/?]{_IN_URI})?(?:#{_IN_URI})?",
}
