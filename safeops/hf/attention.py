"""Brings each layer of a view to its cache: attention comes through `AttentionInterface`.

A call carries a `ForwardContext` down to the decoder layers. Each layer hands its token mixer a
`LayerContext`, which doesn't say which layer it is. So one compiled layer serves all of its kind.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from safeops.cache import CacheIndex
from safeops.hf.subclass import Mixin

IMPLEMENTATION = "safeops"


@dataclass
class LayerContext:
    """Reaches a layer's mixer as the keyword argument `safeops_layer`."""

    cache: Any
    index: CacheIndex | Tensor
    uses: int = 0

    def take(self) -> tuple[Any, CacheIndex | Tensor]:
        self.uses += 1
        return self.cache, self.index


def run_layer(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return layer.safeops_stock_forward(*args, **kwargs)


@dataclass
class ForwardContext:
    """Reaches every decoder layer of one call, as the keyword argument `safeops_context`."""

    caches: Sequence[Any]
    indices: Sequence[CacheIndex | Tensor]
    run: Callable[..., Any] = run_layer  # or a compiled one
    layer_inputs: list[Tensor] | None = None  # A list here collects them.
    served: list[int] = field(default_factory=list)  # These layers have used their cache so far.


class LayerMixin(Mixin):
    """A decoder layer of a view."""

    safeops_number: int

    def forward(self, *args: Any, safeops_context: ForwardContext, **kwargs: Any) -> Any:
        context, number = safeops_context, self.safeops_number
        if context.layer_inputs is not None:
            context.layer_inputs.append(args[0])
        own = kwargs["safeops_layer"] = LayerContext(
            context.caches[number], context.indices[number]
        )
        output = context.run(self, args, kwargs)
        context.served.extend([number] * own.uses)
        return output

    def safeops_stock_forward(self, *args: Any, **kwargs: Any) -> Any:
        return super().forward(*args, **kwargs)  # type: ignore[misc]


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float,
    safeops_layer: LayerContext,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **ignored: object,
) -> tuple[Tensor, None]:
    cache, index = safeops_layer.take()
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    return cache(q, k, v, index, scale=scaling, softcap=softcap, sinks=s_aux), None


def register() -> None:
    """Register our attention function. It has no mask function, so transformers builds no mask."""
    from transformers import AttentionInterface

    AttentionInterface.register(IMPLEMENTATION, _attend)
