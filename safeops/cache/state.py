"""The recurrent cache's module: its buffers, checks and defaults."""

from functools import partial
from operator import itemgetter
from typing import Any, Self

import torch
from torch import Tensor

from safeops._backend import Backend, Device, check_backend
from safeops._checks import (
    FLOAT_DTYPES,
    check_device,
    check_flag,
    check_local,
    check_size,
    check_switch,
    check_tensor,
    refuse_forward_mode,
)
from safeops._compat import ModuleWithPrivateState, constant
from safeops._plans import planned
from safeops.cache import ops
from safeops.cache.errors import raise_recorded
from safeops.cache.index import CacheIndex, RowIds, as_row_pairs, by_rows, unpack_index
from safeops.cache.no_backward import detached, refuse_gradients
from safeops.linear.api import prepare_tokens
from safeops_kernels.args import Index, Progress, state_dtype
from safeops_kernels.limits import MAX_CONV_SIZE

# A migrated cache has its buffers in another order.
_BUFFERS = (
    "states",
    "next_positions",
    "_last_stamps",
    "history",
    "_history_positions",
    "_history_stamps",
    "_fault",
)
_by_name = itemgetter(*_BUFFERS)


class StateCache(ModuleWithPrivateState):
    """One layer's `linear_attention` state and convolution history, in buffers that never move.

    A state can't forget tokens, so each row records its next position. A sequence starts there,
    or afresh at 0. Anything else is a bad index, which is treated as `KVCache` treats one. It is
    for inference: it keeps no autograd history, and its buffers are no part of a `state_dict`.

    >>> state = StateCache(batch_size=1, num_value_heads=1, key_dim=1, value_dim=1)
    >>> ones = torch.ones(1, 2, 1, 1)
    >>> [state(ones, ones, ones, torch.tensor(p)).flatten().tolist() for p in ([0, 1], [2, -1])]
    [[1.0, 2.0], [3.0, 0.0]]

    Args:
        num_value_heads: 0 for a layer that has only a convolution.
        normalize: As in `linear_attention`.
        conv_dim, conv_size: The channels and the width of `convolve`. Give both or neither.
        dtype: Of the buffers: float32, or float64 for float64 inputs. No cast changes it.

    Attributes:
        states: `[rows, num_value_heads, key_dim, value_dim + normalize]`.
        next_positions: `[rows]`, where each row's recurrence goes on.
        history: `[rows, conv_size - 1, conv_dim]`, the latest inputs of `convolve`, or None.
    """

    states: Tensor
    next_positions: Tensor
    history: Tensor | None
    _history_positions: Tensor | None  # `convolve` may be called before or after the recurrence
    _last_stamps: Tensor  # of each row's last token, which says whose state it is
    _history_stamps: Tensor | None
    _fault: Tensor  # the last bad index met on the GPU, or 0
    is_paged = False

    def __init__(
        self,
        batch_size: int,
        num_value_heads: int,
        key_dim: int,
        value_dim: int,
        *,
        normalize: bool = False,
        conv_dim: int = 0,
        conv_size: int = 0,
        dtype: torch.dtype = torch.float32,
        device: Device = None,
        backend: Backend = "auto",
    ) -> None:
        super().__init__()
        check_size("batch_size", batch_size)
        check_size("conv_dim", conv_dim, least=0)
        check_size("num_value_heads", num_value_heads, least=0 if conv_dim else 1)
        check_size("key_dim", key_dim, least=min(num_value_heads, 1))
        check_size("value_dim", value_dim, least=min(num_value_heads, 1))
        check_flag("normalize", normalize)
        check_size("conv_size", conv_size, least=0, most=MAX_CONV_SIZE)
        if bool(conv_dim) != bool(conv_size):
            raise ValueError(
                f"conv_dim and conv_size go together, got {conv_dim} and {conv_size}. "
                "Give both, or for no convolution neither."
            )
        if dtype not in (torch.float32, torch.float64):
            raise TypeError(
                f"dtype must be float32 or float64, got {dtype!r}. A float32 state serves "
                "16-bit inputs too."
            )
        check_backend(backend)
        self.normalize, self.backend = normalize, backend

        def zeros(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            with torch.inference_mode(False):  # or it couldn't be written outside that mode
                return torch.zeros(shape, dtype=dtype, device=device)

        shape = batch_size, num_value_heads, key_dim, value_dim + normalize
        history_shape = batch_size, conv_size - 1, conv_dim
        buffers = {
            "states": zeros(*shape, dtype=dtype),
            "next_positions": zeros(batch_size),
            "history": zeros(*history_shape, dtype=dtype) if conv_dim else None,
            "_history_positions": zeros(batch_size) if conv_dim else None,
            "_last_stamps": zeros(batch_size),
            "_history_stamps": zeros(batch_size) if conv_dim else None,
            "_fault": zeros(1),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=False)
        self.exact_buffers = tuple(buffers)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        index: CacheIndex | Tensor,
        *,
        scale: float | None = None,
        log_decay: Tensor | None = None,
        beta: Tensor | None = None,
        qk_l2norm: bool = False,
        eps: float = 1e-10,
    ) -> Tensor:
        """`linear_attention` from each row's state, which it updates. Padding gives zeros."""
        return self._recur(ops.Recurrence(q, k, v, log_decay, beta, scale, eps, qk_l2norm), index)

    @planned
    def _recur(self, given: ops.Recurrence, index: CacheIndex | Tensor) -> Tensor:
        q, k, v, log_decay, beta, scale, eps, qk_l2norm = given
        refuse_forward_mode("StateCache")
        check_switch("qk_l2norm", qk_l2norm)
        q, k, v = prepare_tokens(q, k, v, scale, log_decay, beta, self.normalize, eps, None)
        buffers = self._state_buffers()
        _check_source("q", q, states := buffers["states"])
        rows, heads, key_dim, columns = states.shape
        if heads == 0:
            raise ValueError("This cache has only a convolution. Make it with num_value_heads.")
        if q.shape[3] != key_dim or v.shape[2:] != (heads, columns - self.normalize):
            raise ValueError(
                f"q must end in key_dim={key_dim}, and v in [num_value_heads={heads}, value_dim="
                f"{columns - self.normalize}], got {list(q.shape)} and {list(v.shape)}."
            )
        found = self._select(rows, unpack_index(index, q.shape[0], q.shape[1], states.device))
        call = ops.Recurrence(
            q=detached(q),
            k=detached(k),
            v=detached(v),
            log_decay=None if log_decay is None else detached(log_decay),
            beta=None if beta is None else detached(beta),
            scale=constant(scale),
            eps=constant(eps),
            qk_l2norm=qk_l2norm,
        )
        progress = Progress(buffers["next_positions"], buffers["_last_stamps"])
        out = ops.state_recur(states, progress, buffers["_fault"], found, call, self.backend)
        return refuse_gradients(out, q, k, v, log_decay, beta)

    def convolve(self, x: Tensor, weight: Tensor, index: CacheIndex | Tensor) -> Tensor:
        """Each channel's causal convolution, with zeros before position 0.

        Args:
            x: `[batch, time, conv_dim]`. The result is like it, with zeros for padding.
            weight: `[conv_dim, conv_size]`, whose last column multiplies the token itself.
        """
        return self._convolve(x, weight, index)

    @planned
    def _convolve(self, x: Tensor, weight: Tensor, index: CacheIndex | Tensor) -> Tensor:
        buffers = self._state_buffers()
        if (history := buffers["history"]) is None:
            raise ValueError("This cache has no convolution. Make it with conv_dim and conv_size.")
        refuse_forward_mode("StateCache")
        check_tensor("x", x, FLOAT_DTYPES)
        _check_source("x", x, buffers["states"])
        check_tensor("weight", weight, FLOAT_DTYPES)
        check_device("weight", weight, "the cache", x.device)
        rows, held, channels = history.shape
        if x.ndim != 3 or x.shape[2] != channels:
            raise ValueError(f"x must be [batch, time, conv_dim={channels}], got {list(x.shape)}.")
        if weight.shape != (channels, held + 1):
            raise ValueError(
                f"weight must be [conv_dim, conv_size] = {[channels, held + 1]}, got "
                f"{list(weight.shape)}. For a Conv1d's weight pass weight.squeeze(1)."
            )
        found = self._select(rows, unpack_index(index, x.shape[0], x.shape[1], x.device))
        progress = Progress(buffers["_history_positions"], buffers["_history_stamps"])
        y = ops.state_convolve(
            history, progress, buffers["_fault"], found, detached(x), detached(weight), self.backend
        )
        return refuse_gradients(y, x, weight)

    def _step_buffers(
        self, index: CacheIndex | Tensor, batch: int, length: int = 1
    ) -> tuple[Index, list[Any]]:
        """For the ops of `fused`: a call's checked index, and all of the buffers."""
        found = self._state_buffers()
        buffers = [found[name] for name in _BUFFERS]  # dynamo can't trace an itemgetter
        rows, device = buffers[0].shape[0], buffers[0].device
        return self._select(rows, unpack_index(index, batch, length, device)), buffers

    def copy_rows(self, source: RowIds, target: RowIds) -> None:
        """Copy rows, with their history and positions. All are read before any is written.

        Args:
            source, target: One int each, or as many in a list or tensor. Targets are distinct.
        """
        found = self._state_buffers()
        buffers = ops.StateBuffers(
            states=found["states"],
            next_positions=found["next_positions"],
            last_stamps=found["_last_stamps"],
            history=found["history"],
            history_positions=found["_history_positions"],
            history_stamps=found["_history_stamps"],
        )
        source, target = as_row_pairs(source, target, buffers.states.device)
        ops.state_copy_rows(buffers, found["_fault"], source, target)

    def check(self) -> None:
        """Raise IndexError if the GPU has met a bad index since the last check. Syncs."""
        raise_recorded(ops.state_pool(len(self.states), self._fault), paged=False)

    def extra_repr(self) -> str:
        *sizes, columns = self.states.shape
        options = ["normalize=True"] * self.normalize
        if self.history is not None:
            options += [f"conv_dim={self.history.shape[2]}, conv_size={self.history.shape[1] + 1}"]
        return ", ".join([*map(str, [*sizes, columns - self.normalize]), *options])

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "_last_stamps"):  # format 1
            zeros = partial(torch.zeros_like, self.next_positions)
            self._add_exact_buffer("_last_stamps", zeros)
            self._add_exact_buffer(
                "_history_stamps", lambda: None if self.history is None else zeros()
            )

    def _plan_parts(self) -> tuple[object, ...]:
        return *_by_name(self._buffers), self.normalize, self.backend

    def _select(self, rows: int, index: Index) -> Index:
        """The index without its page table, which a state has no use for."""
        if index.rows is None and index.page_table is not None:
            raise ValueError(
                "The index has a page_table and no rows, but a StateCache keeps each sequence in "
                "a row. Give it rows too, as PageAllocator.reserve does."
            )
        return by_rows(index, rows)

    def _kind(self, unique: int) -> tuple[Any, ...]:
        """`screen_index` checks caches of one kind together."""
        return (self._state_buffers()["states"].shape[0],)

    def _refusals(self, alike: list[Self], index: Index) -> Tensor:
        """`[sequences, states and histories]` for `screen_index`. This cache gets the fault."""
        positions, stamps = [], []
        for found in [cache._state_buffers() for cache in alike]:
            if found["states"].shape[1] > 0:
                positions.append(found["next_positions"])
                stamps.append(found["_last_stamps"])
            if found["history"] is not None:
                positions.append(found["_history_positions"])
                stamps.append(found["_history_stamps"])
        index = self._select(positions[0].shape[0], index)
        return ops.state_refusals(self._fault, index, positions, stamps, self.backend)


def _check_source(name: str, x: Tensor, states: Tensor) -> None:
    check_local(name, x)
    check_device(name, x, "the cache", states.device)
    if state_dtype(x) != states.dtype:
        raise TypeError(
            f"{name} is {x.dtype}, which needs a cache made with dtype={state_dtype(x)}, got "
            f"one of {states.dtype}."
        )
