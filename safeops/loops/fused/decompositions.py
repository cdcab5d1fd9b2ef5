"""Operations in terms of the few that `lower` knows, where torch's own decompositions stop short.

One that returns NotImplemented leaves its operation in the graph, to be refused by name.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
Dims = list[int] | None

OURS: dict[Any, Callable[..., Any]] = {}
# Beyond those that torch applies on the way to Core ATen.
TORCHS = [
    *(aten._softmax, aten._log_softmax, aten.native_layer_norm, aten.native_layer_norm_backward),
    *(aten.addmm, aten.clamp, aten.clamp_min, aten.clamp_max, aten.embedding_dense_backward),
    *(aten.elu, aten.gelu, aten.hardtanh, aten.leaky_relu, aten.linalg_vector_norm),
]
# Which `lower` takes as they are.
KEPT = [aten.floor_divide, aten.index, aten.sum.default, aten.arange]


def _decomposes(*ops: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        OURS.update(dict.fromkeys(ops, function))
        return function

    return register


def _full(shape: Sequence[int], value: Any, like: Tensor, dtype: Any = None, **rest: Any) -> Tensor:
    device = rest.get("device") or like.device
    return torch.full(shape, value, dtype=dtype or like.dtype, device=device)


OURS[aten.full_like.default] = lambda x, value, **options: _full(x.shape, value, x, **options)
OURS[aten.new_full.default] = lambda x, shape, value, **options: _full(shape, value, x, **options)
for _name, _value in ("zeros", 0), ("ones", 1), ("empty", 0):
    OURS[getattr(aten, f"{_name}_like").default] = lambda x, *, value=_value, **options: _full(
        x.shape, value, x, **options
    )
    OURS[getattr(aten, f"new_{_name}").default] = lambda x, shape, *, value=_value, **options: (
        _full(shape, value, x, **options)
    )


@_decomposes(aten.scalar_tensor.default)
def _scalar_tensor(value: Any, dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
    return torch.full((), value, dtype=dtype or torch.get_default_dtype(), device=device)


@_decomposes(aten.copy.default)
def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.to(target.dtype).expand(target.shape)


OURS[aten._unsafe_view.default] = aten.view.default
OURS[aten.relu.default] = lambda x: torch.maximum(x, x.new_zeros(()))
OURS[aten.mv.default] = lambda matrix, vector: (matrix @ vector[:, None])[:, 0]
OURS[aten.dot.default] = lambda a, b: (a[None] @ b[:, None])[0, 0]


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _count(x: Tensor, dims: Dims) -> Any:
    count = 1
    for dim in (dims or range(x.ndim)) if x.ndim else ():
        count *= x.shape[dim]
    return count


@_decomposes(aten.mean.default, aten.mean.dim)
def _mean(x: Tensor, dims: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    dtype = dtype or x.dtype
    mean: Tensor = _wide(x.to(dtype)).sum(dims, keepdim) / _count(x, dims)
    return mean.to(dtype)


@_decomposes(aten.var_mean.correction)
def _var_mean(
    x: Tensor, dims: Dims = None, *, correction: Any = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    deviations = _wide(x) - _mean(_wide(x), dims, True)
    freedom = torch.sym_max(_count(x, dims) - (1 if correction is None else correction), 0)
    variance = (deviations * deviations).sum(dims, keepdim) / freedom
    return variance.to(x.dtype), _mean(x, dims, keepdim)


OURS[aten.var.correction] = lambda *args, **kwargs: _var_mean(*args, **kwargs)[0]
OURS[aten.max.default], OURS[aten.min.default] = torch.amax, torch.amin


@_decomposes(aten.any.default, aten.any.dim, aten.any.dims)
def _any(x: Tensor, dims: Any = None, keepdim: bool = False) -> Tensor:
    if dims == []:
        return NotImplemented  # type: ignore[no-any-return]
    found = (x != 0).amax([] if dims is None else dims, keepdim)
    return found.to(torch.uint8) if x.dtype == torch.uint8 else found


def _positions(x: Tensor, dim: int) -> Tensor:
    shape = [-1 if axis == dim % x.ndim else 1 for axis in range(x.ndim)]
    return torch.arange(x.shape[dim], device=x.device).view(shape)


def _with_indices(extreme: Callable[..., Tensor]) -> Callable[..., Any]:
    def find(x: Tensor, dim: int, keepdim: bool = False) -> Any:
        if x.ndim == 0:
            return NotImplemented
        found = (x == extreme(x, dim, True)) | (x != x)
        first = torch.where(found, _positions(x, dim), x.shape[dim]).amin(dim, keepdim)
        return extreme(x, dim, keepdim), first

    return find


def _indices_alone(find: Callable[..., Any]) -> Callable[..., Any]:
    def first(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
        if dim is None:
            return find(x.reshape(-1), 0)[1].view([1] * x.ndim * keepdim)
        return find(x, dim, keepdim)[1] if x.ndim else NotImplemented

    return first


OURS[aten.max.dim], OURS[aten.min.dim] = map(_with_indices, (torch.amax, torch.amin))
OURS[aten.argmax.default] = _indices_alone(OURS[aten.max.dim])
OURS[aten.argmin.default] = _indices_alone(OURS[aten.min.dim])


@_decomposes(aten.split_with_sizes.default)
def _split(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    return [aten.slice(x, dim, a, b) for a, b in pairwise([0, *accumulate(sizes)])]


@_decomposes(aten.slice_scatter.default)
def _slice_scatter(
    x: Tensor, part: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    if step != 1:
        return NotImplemented
    before = aten.slice(x, dim, 0, start or 0)
    after = aten.slice(x, dim, before.shape[dim] + part.shape[dim], None)
    return torch.cat([before, part.to(x.dtype), after], dim)


@_decomposes(aten.select_scatter.default)
def _select_scatter(x: Tensor, part: Tensor, dim: int, index: int) -> Any:
    return _slice_scatter(x, part.unsqueeze(dim % x.ndim), dim, index)


@_decomposes(aten.constant_pad_nd.default)
def _pad(x: Tensor, pad: Sequence[int], value: Any = 0) -> Tensor:
    for n, (left, right) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        dim = x.ndim - 1 - n
        x = aten.slice(x, dim, max(-left, 0), x.shape[dim] + min(right, 0))
        shapes = ([*x.shape[:dim], max(size, 0), *x.shape[dim + 1 :]] for size in (left, right))
        before, after = (x.new_full(shape, value) for shape in shapes)
        x = torch.cat([before, x, after], dim)
    return x


@_decomposes(aten.index_select.default)
def _index_select(x: Tensor, dim: int, index: Tensor) -> Any:
    if x.ndim == 0:
        return NotImplemented
    return aten.index(x, [*[None] * (dim % x.ndim), _not_from_the_end(index.reshape(-1))])


OURS[aten.embedding.default] = lambda table, index, *_: aten.index(
    table, [_not_from_the_end(index)]
)


def _not_from_the_end(index: Tensor) -> Tensor:
    """Only indexing by brackets takes a negative index."""
    return torch.where(index < 0, torch.iinfo(index.dtype).max, index)


def _scatter(combine: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Any]:
    """For one index along dim, as in the gradient of `max` or of picking one entry."""

    def scatter(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
        if x.ndim == 0 or index.shape != source.shape or index.shape != x.narrow(dim, 0, 1).shape:
            return NotImplemented
        positions = _positions(x, dim)
        checked = aten.index(positions.view(-1), [_not_from_the_end(index)])
        return torch.where(checked == positions, combine(x, source), x)

    return scatter


OURS[aten.scatter.src] = _scatter(lambda x, source: source)
OURS[aten.scatter_add.default] = _scatter(torch.add)
