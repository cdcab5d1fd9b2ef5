"""Tells from a mask function of transformers' how far back a query sees."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

FAR = 2**16  # A mask that states no size must be causal up to here.


class Reach(NamedTuple):
    """What a causal mask lets a query see: all, a sliding window, or its own chunk."""

    size: int | None = None
    is_chunked: bool = False

    def allows(self, q: Tensor, k: Tensor) -> Tensor:
        if self.size is None:
            return k <= q
        return (k <= q) & (k >= q - q % self.size if self.is_chunked else k > q - self.size)


class _OneTokenForAll(TorchFunctionMode):
    """A mask may look its tokens up in a table, which here holds one. All count as that one."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__:
            places = args[1] if isinstance(args[1], tuple) else (args[1],)
            args = args[0], tuple(x * 0 if isinstance(x, Tensor) else x for x in places)
        return func(*args, **kwargs or {})


def make_mask(
    *, mask_function: Any, dtype: torch.dtype, device: Any, local_size: int | None = None, **_: Any
) -> Tensor:
    """A mask for one token, which carries its `Reach` if it is of a kind that we know."""
    size = local_size or FAR // 2
    q = torch.tensor([0, 1, size - 1, size, size + 1, 2 * size - 1], device=device)[:, None]
    k, first = torch.arange(2 * size + 1, device=device)[None], q.new_zeros(())
    mask = torch.zeros(1, 1, 1, 1, dtype=dtype, device=device)
    with _OneTokenForAll():
        seen = mask_function(first, first, q, k).expand(len(q), k.shape[1])
    for reach in Reach(size, True), Reach(size), Reach():
        if torch.equal(seen, reach.allows(q, k)):
            vars(mask)["safeops_reach"] = reach
    return mask


def reach_of(mask: Any) -> Reach | None:
    """None if the mask is of another kind, or if the model has changed it in any way."""
    if mask is None:
        return Reach()
    return getattr(mask, "safeops_reach", None) if getattr(mask, "_version", 1) == 0 else None
