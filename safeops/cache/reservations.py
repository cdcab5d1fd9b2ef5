"""Checks what `PageAllocator.reserve` is given, and builds the index that it returns."""

import secrets
from collections.abc import Hashable, Iterable, Mapping, Set
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from safeops._checks import check_size, check_tensor
from safeops.cache.index import CacheIndex, check_indices
from safeops_kernels.cache.formats import ALLOCATOR_STAMPS
from safeops_kernels.limits import MAX_TOKENS

MOST_COUNT = 2**62  # so that a length stays within int64

T = TypeVar("T")
Arrays = dict[str, NDArray[np.integer]]  # by the name of an index's field


def check_id(id: Hashable) -> None:
    if isinstance(id, Tensor):  # equal tensors would name different sequences
        raise TypeError("An id can't be a tensor. Convert it with .item().")


def _one_of_each_type(values: list[T]) -> Iterable[T]:
    """A check of types takes microseconds, and a decode step may have hundreds of sequences."""
    return dict(zip(map(type, values), values, strict=True)).values()


def check_request(
    ids: Iterable[Hashable], counts: Iterable[int] | int
) -> tuple[list[Hashable], list[int], int]:
    """Also the longest count. One for all is that even with no ids, so idle steps keep a shape."""
    if isinstance(ids, (str, bytes, Tensor)) or not isinstance(ids, Iterable):
        raise TypeError(f"ids must be a list of ids, got {type(ids).__name__}.")
    ids = list(ids)
    for id in _one_of_each_type(ids):
        check_id(id)
    if len(set(ids)) != len(ids):
        raise ValueError("ids must be distinct: a sequence appears once in a call.")
    if isinstance(counts, (Mapping, Set, str, bytes)):
        raise TypeError(f"counts must be an int or a list in ids' order, got {counts!r}.")
    if isinstance(counts, (Tensor, np.ndarray)):
        counts = counts.tolist()
    if not isinstance(counts, Iterable):
        check_size("counts", counts, least=0, most=MOST_COUNT)
        return ids, [int(counts)] * len(ids), int(counts)
    counts = list(counts)
    if len(counts) != len(ids):
        raise ValueError(f"counts must be one int or {len(ids)} like ids, got {len(counts)}.")
    for count in _one_of_each_type(counts):
        check_size("A count", count, least=0)
    for count in (min(counts), max(counts)) if counts else ():
        check_size("A count", count, least=0, most=MOST_COUNT)
    return ids, list(map(int, counts)), int(max(counts, default=0))


def check_out(
    out: CacheIndex,
    batch_size: int | None,
    length: int | None,
    packed: bool,
    width: int,
    device: torch.device,
) -> tuple[int, int, bool]:
    """The (batch_size, length, packed) that `out` was made with, for tables of this width."""
    if not isinstance(out, CacheIndex) or out.rows is None or out.stamps is None:
        raise TypeError("out must be a CacheIndex that reserve returned.")
    fields = {name: x for name, x in vars(out).items() if x is not None}
    for name, x in fields.items():
        check_indices(f"out.{name}", x, device)
    check_tensor("out.stamps", out.stamps, [torch.int64])
    packed = packed or out.cu_seqlens is not None
    batch_size = out.rows.numel() if batch_size is None else batch_size
    length = [0, *out.positions.shape][-1] if length is None else length
    expected = {
        "positions": [1 if packed else batch_size, length],
        "rows": [batch_size],
        "page_table": [batch_size, width],
        "stamps": [batch_size, 2],
        **({"cu_seqlens": [batch_size + 1]} if packed else {}),
    }
    if (shapes := {name: list(x.shape) for name, x in fields.items()}) != expected:
        raise ValueError(f"out must have the shapes {expected}, got {shapes}.")
    return batch_size, length, packed


def padded_size(name: str, size: int | None, needed: int) -> int:
    size = needed if size is None else size
    check_size(name, size, least=needed, most=MAX_TOKENS)
    return size


def lay_out(
    starts: NDArray[np.int64], counts: list[int], batch_size: int, length: int, packed: bool
) -> NDArray[np.int64]:
    """The new tokens' positions, with −1 for padding."""
    positions = np.full((1 if packed else batch_size, length), -1, np.int64)
    sizes = np.array(counts, np.int64)
    owner = np.repeat(np.arange(len(sizes)), sizes)
    token = np.arange(len(owner))
    step = token - (np.cumsum(sizes) - sizes)[owner]
    positions[(0, token) if packed else (owner, step)] = starts[owner] + step
    return positions


def new_stamp_bases(count: int) -> range:
    """Random, so that they differ from those of any other allocator, copies of this one included.

    They lie so far apart that no two sequences share a stamp. No seeded generator is touched.
    """
    first = ALLOCATOR_STAMPS + secrets.randbits(61)
    return range(first, first + count * MAX_TOKENS, MAX_TOKENS)


def send(fields: Arrays, out: CacheIndex | None, device: torch.device) -> CacheIndex:
    """The arrays are new and not pinned, so CUDA has read them by the time a copy returns."""
    tensors: dict[str, Tensor] = {name: torch.from_numpy(x) for name, x in fields.items()}
    if out is None:
        return CacheIndex(**{n: x.to(device, non_blocking=True) for n, x in tensors.items()})
    with torch.inference_mode():  # in which out may have been made
        for name, x in tensors.items():
            getattr(out, name).copy_(x, non_blocking=True)
    return out
