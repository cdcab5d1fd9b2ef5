"""Regexes for the JSON numbers in a range."""

import math
from collections.abc import Iterable
from decimal import Decimal
from fractions import Fraction

from safeops.fsm.constraints.regex import union

INTEGER = "(?:0|-?[1-9][0-9]*)"
NUMBER = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]{1,2})?"
# A number with bounds has up to so many decimals, or more if they need them. That is the most that
# Python prints for a float: 17 digits, after three zeros.
PLACES = 20
MAX_DIGITS = 30  # on either side of its point. Some generators write a double's limits as bounds.

Bound = tuple[int | float, bool]  # its value, and whether it is exclusive


def numbers_between(lows: list[Bound], highs: list[Bound], *, whole: bool) -> str | None:
    if not lows and not highs:
        return INTEGER if whole else NUMBER
    largest = 10**MAX_DIGITS
    if any(x > largest for x, _ in lows) or any(x < -largest for x, _ in highs):
        raise _too_many_digits()
    lows = [(max(x, -largest), is_exclusive) for x, is_exclusive in lows]
    highs = [(min(x, largest), is_exclusive) for x, is_exclusive in highs]
    decimals = [1 - int(Decimal(repr(x)).as_tuple().exponent) for x, _ in lows + highs]
    places = 0 if whole else max(PLACES, *decimals)
    found = _between(lows, highs, min(places, MAX_DIGITS))
    if found is None and places > MAX_DIGITS:
        raise _too_many_digits()
    return found


def _too_many_digits() -> ValueError:
    return ValueError(
        f"A number with bounds has up to {MAX_DIGITS} digits on either side of its point, and no "
        "such number meets these."
    )


def _between(lows: list[Bound], highs: list[Bound], places: int) -> str | None:
    # From here on, a number is an int: its value times 10 to the power of `places`.
    low = _least(lows, places)
    negated_high = _least([(-x, is_exclusive) for x, is_exclusive in highs], places)
    high = None if negated_high is None else -negated_high
    positive = _magnitudes(max(low or 0, 0), high, places)
    negative = _magnitudes(max(negated_high or 1, 1), None if low is None else -low, places)
    return union([positive, negative and f"-{negative}"])


def _least(bounds: Iterable[Bound], places: int) -> int | None:
    found = []
    for x, is_exclusive in bounds:
        if places == 0:
            found.append(math.floor(x) + 1 if is_exclusive else math.ceil(x))
            continue
        # A decimal is read as the nearest float, which must meet the bound too.
        nearest = float(x)
        if nearest < x or (is_exclusive and nearest == x):
            nearest = math.nextafter(nearest, math.inf)
        least = Fraction(repr(nearest))
        found.append(
            math.ceil((max(least, Fraction(nearest)) if abs(x) >= 2**53 else least) * 10**places)
        )
    return max(found, default=None)


def _magnitudes(low: int, high: int | None, places: int) -> str | None:
    """One alternative for each count of digits before the point."""
    if high is not None and high < low:
        return None
    fewest, most = (len(str(x // 10**places)) for x in (low, low if high is None else high))
    options = []
    for whole in range(fewest, most + 1):
        size = whole + places
        first = max(low, 10 ** (size - 1) if whole > 1 else 0)
        last = 10**size - 1 if high is None else min(high, 10**size - 1)
        options.append(_digits(str(first).zfill(size), str(last).zfill(size), whole))
    if high is None:
        options.append(f"[1-9][0-9]{{{most},}}{_any_digits(places, 0)}")
    return union(options)


def _any_digits(count: int, whole: int) -> str:
    if whole < 0:
        return f"[0-9]{{0,{count}}}"
    fraction = rf"(?:\.[0-9]{{1,{count - whole}}})?" if count > whole else ""
    return f"[0-9]{{{whole}}}{fraction}"


def _digits(low: str, high: str, whole: int) -> str:
    """The digits from `low` to `high`, with a point after `whole`. Final zeros are optional."""
    if not low.strip("0") and not high.strip("9"):
        return _any_digits(len(low), whole)
    zeros, nines = "0" * (len(low) - 1), "9" * (len(low) - 1)
    spans = [(low[0], low[1:], high[1:])]
    if low[0] != high[0]:
        spans = [(low[0], low[1:], nines), (high[0], zeros, high[1:])]
        if (first := int(low[0]) + 1) <= (last := int(high[0]) - 1):
            spans.append((f"[{first}-{last}]", zeros, nines))
    body = union(digit + _digits(start, end, whole - 1) for digit, start, end in spans) or ""
    body = rf"\.{body}" if whole == 0 else body
    return f"(?:{body})?" if whole <= 0 and not low.strip("0") else body
