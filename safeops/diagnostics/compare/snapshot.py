"""Copies of a call's inputs, on which it can run again and leave no trace in the user's program."""

import random
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from safeops._compat.eager import base_of, unobserved
from safeops.diagnostics.tensors import bytes_of, bytes_spanned, is_plain

_ALIGNMENT = 64  # in bytes; a copy keeps its original's alignment, so that the same kernels run
_DEVICES = ("cpu", "cuda")


def copy_inputs(inputs: Sequence[Any]) -> list[Any]:
    """Detached copies that have the originals' strides, and share memory where the originals do."""
    copies, groups = list(inputs), defaultdict(list)
    for n, x in enumerate(inputs):
        if is_plain(x) and x.numel() and not (x.is_conj() or x.is_neg()):
            groups[x.untyped_storage()].append(n)
        elif isinstance(x, Tensor):
            copies[n] = x.detach().clone()
        elif isinstance(x, torch.Generator):
            copies[n] = x.clone_state()
        elif isinstance(x, torch.ScriptObject):
            raise TypeError("a TorchBind object can't be copied")
    for members in groups.values():
        spans = [bytes_spanned(inputs[n]) for n in members]
        start = min(span.start for span in spans) // _ALIGNMENT * _ALIGNMENT
        whole = bytes_of(inputs[members[0]])
        copied = whole[start : max(span.stop for span in spans)].clone().untyped_storage()
        base = _as_one_base([inputs[n] for n in members], copied)
        for n in members:
            x = inputs[n]
            layout = x.shape, x.stride()
            offset = x.storage_offset() - start // x.itemsize
            if base is None:
                copies[n] = x.detach().new_empty(0).set_(copied, offset, *layout)
            else:
                copies[n] = base.as_strided(*layout, offset)
    return copies


def _as_one_base(originals: list[Tensor], storage: torch.UntypedStorage) -> Tensor | None:
    """AOTAutograd needs inputs that are views of one tensor to stay so, if it writes to one."""
    kinds = {(id(x if (y := base_of(x)) is None else y), x.dtype) for x in originals}
    if len(originals) == 1 or len(kinds) > 1 or any(x.requires_grad for x in originals):
        return None
    return originals[0].new_empty(0).set_(storage)


def attach(copy: Tensor, *, as_leaf: bool) -> Tensor:
    """Make a copy require gradients, and return the leaf at which they arrive."""
    if as_leaf or 0 in copy.stride():  # an expanded tensor is never written to
        return copy.requires_grad_()
    leaf = copy.data.requires_grad_()
    with torch.enable_grad():
        copy.copy_(leaf)
    return leaf


class Modes(NamedTuple):
    """The state of a thread that decides what a graph computes."""

    grad: bool
    autocast: dict[str, tuple[bool, torch.dtype]]

    @classmethod
    def current(cls) -> "Modes":
        autocast = {
            x: (torch.is_autocast_enabled(x), torch.get_autocast_dtype(x)) for x in _DEVICES
        }
        return cls(torch.is_grad_enabled(), autocast)

    def set(self) -> None:
        torch.set_grad_enabled(self.grad)
        for device, (enabled, dtype) in self.autocast.items():
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)

    @contextmanager
    def entered(self) -> Iterator[None]:
        earlier = Modes.current()
        self.set()
        try:
            yield
        finally:
            earlier.set()


def gpus_of(values: Sequence[Any]) -> list[int]:
    return sorted({x.device.index or 0 for x in values if isinstance(x, Tensor) and x.is_cuda})


@contextmanager
def isolated(gpus: list[int]) -> Iterator[None]:
    """Restore what a graph may change: the random generators, grad mode and autocast."""
    with ExitStack() as stack:
        stack.enter_context(unobserved())
        stack.enter_context(torch.random.fork_rng(gpus))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(Modes.current().entered())
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)  # it would keep our copies of the weights
        yield


class Weights:
    """One copy of each weight, for all the calls that await their backward pass."""

    def __init__(self) -> None:
        self.copies = WeakIdKeyDictionary()

    def copy(self, weight: Tensor) -> Tensor:
        known = self.copies.get(weight)
        copy: Tensor | None = known and known()
        if copy is None or _layout(copy) != _layout(weight) or not torch.equal(copy, weight):
            (copy,) = copy_inputs([weight])
            self.copies[weight] = weakref.ref(copy)
        return copy

    def changed(self, snapshot: "Snapshot") -> bool:
        """Whether one of its weights has been written to since, as through `.data`."""
        copies = set(map(id, snapshot.shared.values()))
        pairs = [(x, y()) for x, y in self.copies.items() if id(y()) in copies]
        is_current = len(pairs) == len(copies)
        return not is_current or any(
            x.untyped_storage().size() and not torch.equal(x, y) for x, y in pairs
        )


def _layout(x: Tensor) -> object:
    return x.stride(), x.dtype, x.device


class Inputs(NamedTuple):
    values: list[Any]
    leaves: dict[int, Tensor]  # where the gradient of each one arrives


class Snapshot:
    """A call's inputs and modes as they were before it."""

    def __init__(
        self,
        arguments: Sequence[Any],
        written: Collection[int] = (),
        weights: Weights | None = None,
    ) -> None:
        self.modes, self.written = Modes.current(), written
        self.is_leaf = {
            n: x.is_leaf for n, x in enumerate(arguments) if getattr(x, "requires_grad", False)
        }
        # One copy of a weight that the graph doesn't write to serves every run.
        changing = {arguments[n].untyped_storage() for n in written if is_plain(arguments[n])}
        self.shared = {
            n: weights.copy(x)
            for n, x in enumerate(arguments)
            if weights and isinstance(x, nn.Parameter) and is_plain(x)
            if x.untyped_storage() not in changing
        }
        self.values = self._copy(arguments)

    def restore(self) -> Inputs:
        values = self._copy(self.values)
        leaves = {}
        for n, is_leaf in self.is_leaf.items():
            if n in self.shared:
                values[n] = values[n].detach()
            leaves[n] = attach(values[n], as_leaf=is_leaf or n not in self.written)
        return Inputs(values, leaves)

    def _copy(self, values: Sequence[Any]) -> list[Any]:
        copies = copy_inputs([None if n in self.shared else x for n, x in enumerate(values)])
        return [self.shared.get(n, copy) for n, copy in enumerate(copies)]
