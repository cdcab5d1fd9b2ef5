"""Finds a difference between two runs that rounding doesn't explain.

A difference is a fault only if eager runs with a rounding's worth of noise don't differ as much.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from safeops._compat.dispatch import is_dtensor
from safeops.diagnostics.compare.modes import Noise, rounding
from safeops.diagnostics.tensors import is_plain, overlap, pieces, plain_tensors

K = TypeVar("K", bound=Hashable)

# The noise of each try, in roundings. An argmax flips only by chance, so integers get more.
_INTEGER_NOISES = (1, 2, 4, *[8] * 13)
_FLOAT_TRIES = 12  # noise can cancel too, and a scalar's may do so several times running
_LOCKSTEP_TRIES = 4
_MARGIN = 4  # a fault differs from eager by more than this many times what noise does


class Difference(NamedTuple, Generic[K]):
    key: K
    text: str  # what to say after the name of that result
    size: float = 0  # the largest absolute difference
    other: K | None = None  # the tensor that it shares memory with, on one side only


def _unwritten(dtype: torch.dtype) -> float:
    """The value that fills a replay's torch.empty, which marks the entries that nothing wrote."""
    return 5 * torch.finfo(dtype).tiny


def mark_unwritten(function: str, result: Any) -> None:
    """Fill the result, if the function of this name leaves it empty."""
    if function in ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"):
        for x in filter(torch.is_floating_point, plain_tensors(result)):
            x.data.fill_(_unwritten(x.dtype))


def _values(result: Any) -> Tensor:
    x = torch.as_tensor(result).detach()
    x = x.to_local() if is_dtensor(x) else x  # type: ignore[attr-defined]
    x = x.values() if x.is_nested else x
    x = x.to_dense() if x.is_sparse else x
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    return x.float() if x.is_floating_point() and x.itemsize < 4 else x


def _differences(result: Any, expected: Any) -> Tensor:
    """The absolute difference at each entry. It is infinite where only one side is a number."""
    a, b = _values(result), _values(expected)
    if not b.is_floating_point():
        return (a != b).float()
    same = (a == b) | (a.isnan() & b.isnan())
    if isinstance(expected, Tensor):
        same |= b == _unwritten(expected.dtype.to_real())
    return (a - b).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)


def _distance(result: Any, expected: Any, roundings: int = 2) -> float:
    """The largest difference beyond a few roundings; for integers, how many entries differ."""
    if not (is_plain(result) and is_plain(expected)):
        return _piece_distance(result, expected, roundings)
    if torch.equal(result, expected):
        return 0
    pairs = zip(pieces(result), pieces(expected), strict=True)
    distances = [_piece_distance(a, b, roundings) for a, b in pairs]
    return max(distances) if _is_float(expected) else sum(distances)


def _piece_distance(result: Any, expected: Any, roundings: int) -> float:
    b = _values(expected)
    if b.numel() == 0 or b.is_meta:
        return 0
    differences = _differences(result, expected)
    if not b.is_floating_point():
        return differences.sum().item()
    sizes = b.abs().nan_to_num(0, 0)
    typical = sizes.flatten()[:: 1 + sizes.numel() // 2**16].median()
    dtype = expected.dtype.to_real() if isinstance(expected, Tensor) else torch.float32
    return max(0, (differences - roundings * rounding(dtype) * (sizes + typical)).max().item())


def _is_float(x: Any) -> bool:
    return (x.is_floating_point() or x.is_complex()) if isinstance(x, Tensor) else type(x) is float


def outline(x: Any) -> str:
    if not isinstance(x, Tensor):
        return "a number"
    return f"{list((x.values() if x.is_nested else x).shape)} of {x.dtype}"


def _describe(key: K, result: Any, expected: Any) -> Difference[K]:
    differences = _differences(result, expected)
    worst = differences.argmax()
    ours, theirs = (_values(x).flatten()[worst].item() for x in (result, expected))
    place = [int(i) for i in torch.unravel_index(worst, _values(expected).shape or (1,))]
    where = f", at {place}" * (_values(expected).numel() > 1)
    text = f"is {ours:.6g} compiled, and {theirs:.6g} in eager{where}"
    return Difference(key, text, differences.max().item())


def _sharing(values: Mapping[K, Any]) -> list[tuple[K, K]]:
    groups = defaultdict(list)
    for key, x in values.items():
        if is_plain(x):
            groups[x.untyped_storage()].append(key)
    pairs = (pair for keys in groups.values() for pair in itertools.combinations(keys, 2))
    return [(a, b) for a, b in pairs if overlap(values[a], values[b])]


def find_aliasing(
    found: Mapping[K, Any], expected: Mapping[K, Any], matters: Callable[[K], bool]
) -> Difference[K] | None:
    """Two tensors that share memory on one side only, of which the first `matters`."""
    for one, other, text in (
        (found, expected, "compiled, but not in eager"),
        (expected, found, "in eager, but not compiled"),
    ):
        for a, b in _sharing(one):
            if matters(a) and not overlap(other.get(a), other.get(b)):
                return Difference(a, text, other=b)
    return None


def find_difference(
    found: Mapping[K, Any],
    expected: Mapping[K, Any],
    rerun: Callable[[Noise], Mapping[K, Any]],
    *,
    lockstep: bool = False,
) -> Difference[K] | None:
    """The first of `expected` that differs. With `lockstep`, it always reruns equally often."""
    ready = [rerun(Noise(1, seed)) for seed in range(_LOCKSTEP_TRIES)] if lockstep else None
    distances = {}
    for key, wanted in expected.items():
        if isinstance(wanted, (Tensor, int, float)):
            if (shape := outline(found[key])) != outline(wanted):
                return Difference(key, f"is {shape} compiled, and {outline(wanted)} in eager")
            if distance := _distance(found[key], wanted):
                distances[key] = distance

    def floats() -> list[K]:
        return [key for key in distances if _is_float(expected[key])]

    def noisy_runs() -> Iterator[Mapping[K, Any]]:
        for seed, size in enumerate(_INTEGER_NOISES):
            if not distances or (floats() and seed == _FLOAT_TRIES):
                return
            yield rerun(Noise(1 if floats() else size, seed))

    for noisy in ready or noisy_runs():  # drop each difference that a noisy run explains
        for key, distance in list(distances.items()):
            is_alike = key in noisy and outline(noisy[key]) == outline(expected[key])
            if not is_alike or distance <= _MARGIN * _distance(noisy[key], expected[key], 1):
                del distances[key]
    faults = floats() if lockstep else floats() or list(distances)  # integers need every try
    return next((_describe(key, found[key], expected[key]) for key in faults), None)
