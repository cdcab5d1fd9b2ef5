"""Brings each mixer of a view to its cache.

Not every layer passes its keyword arguments on, so the modules of a view share a `Port`. A decoder
layer leaves its slots there, and its mixers take them in the order that they run. A slot doesn't
say which layer it is for, so one compiled layer serves all of its kind.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from threading import RLock
from typing import Any, NamedTuple

from torch import Tensor

from safeops._backend import Backend
from safeops.cache import CacheIndex
from safeops.hf.subclass import Mixin

CHANGED = (
    "safeops can't serve this model: its layers no longer call their mixers as they did when it "
    "was first read, as if a forward had been replaced since."
)


class Use(NamedTuple):
    """One call of a mixer."""

    cache: int  # its number among the model's
    writes: bool = True  # It may only read the keys and values of an earlier call.
    is_chunked: bool = False  # The cache's window is the size of a chunk.


Plan = tuple[tuple[Use, ...], ...]  # for each call of a decoder layer


@dataclass
class Slot:
    """What one call of a mixer gets."""

    cache: Any
    index: CacheIndex | Tensor
    writes: bool = True
    is_chunked: bool = False

    @property
    def positions(self) -> Tensor:
        return self.index if isinstance(self.index, Tensor) else self.index.positions


def run_layer(layer: Any, slots: list[Slot], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    port = layer.safeops_port
    port.slots = list(slots)
    output = layer.safeops_stock_forward(*args, **kwargs)
    if port.slots:
        raise NotImplementedError(CHANGED)
    return output


@dataclass
class ForwardContext:
    """One call of a view.

    Attributes:
        lengths: `[batch, time]`, the length of each token's sequence as its rotary embedding
            sees it. None if no sequence is long enough for that to matter.
        run: `run_layer`, or a compiled one.
        layer_inputs: A list here collects them.
    """

    plan: Plan
    caches: Sequence[Any]
    indices: Sequence[CacheIndex | Tensor]
    lengths: Tensor | None = None
    run: Callable[..., Any] = run_layer
    layer_inputs: list[Tensor] | None = None
    layers_run: int = 0


class Port:
    """What the modules of one view share. It is empty between calls, and serves one at a time."""

    def __init__(self) -> None:
        self.context: ForwardContext | None = None
        self.slots: list[Slot] = []  # those that the running layer has yet to take
        self.has_own_masks = False
        self.backend: Backend = "torch"  # The caches', for our other kernels to follow.
        self.lock = RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Port, ()

    def call_layer(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        context = self.context
        if context is None or context.layers_run == len(context.plan):
            raise NotImplementedError(CHANGED)
        slots = [
            Slot(context.caches[use.cache], context.indices[use.cache], use.writes, use.is_chunked)
            for use in context.plan[context.layers_run]
        ]
        context.layers_run += 1
        if context.layer_inputs is not None:
            context.layer_inputs.append(args[0] if args else kwargs["hidden_states"])
        return context.run(layer, slots, args, kwargs)

    def take(self, mixer: Any, mask: Any) -> Slot:
        if not self.slots:
            raise NotImplementedError(CHANGED)
        if mask is not None and not self.has_own_masks:
            raise NotImplementedError(f"safeops can't serve the mask of {type(mixer).__name__}.")
        return self.slots.pop(0)


class LayerMixin(Mixin):
    """A decoder layer of a view."""

    safeops_port: Port

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.safeops_port.call_layer(self, args, kwargs)

    def safeops_stock_forward(self, *args: Any, **kwargs: Any) -> Any:
        return super().forward(*args, **kwargs)  # type: ignore[misc]


def in_view(module: Any) -> bool:
    """Whether this is a view's copy of a module, and not the model's own."""
    return hasattr(module, "safeops_port")


def take_cache(mixer: Any, mask: Any = None) -> tuple[Any, CacheIndex | Tensor] | None:
    """The cache and the index for this call of a mixer, or None if it is no part of a view.

    A mixer that attends passes the mask that it got, from which the probe reads its window.
    """
    if not in_view(mixer):
        return None
    slot = mixer.safeops_port.take(mixer, mask)
    return slot.cache, slot.index


def run_view(
    view: Any, context: ForwardContext, inputs: dict[str, Any], forward: Any = None
) -> Any:
    """Call a view, or a `forward` of it, and make sure that every layer came to us."""
    port = view.safeops_port
    port.context, port.backend = context, context.caches[0].backend
    try:
        outputs = (view if forward is None else forward)(**inputs, use_cache=False)
    finally:
        port.context, port.slots = None, []
    if context.layers_run != len(context.plan):
        raise NotImplementedError(CHANGED)
    return outputs
