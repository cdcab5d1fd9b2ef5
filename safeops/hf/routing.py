"""What `make_cache` adds to a model. Any call without one of our caches goes on as before."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from transformers.masking_utils import create_masks_for_generate

from safeops.hf.attention import CACHE_ARGUMENTS, VIEW
from safeops.hf.generation import POSITIONS, GenerationCache
from safeops.hf.migration import MaskMaker, Route
from safeops.hf.subclass import Mixin, adapt, by_name

OWN_MASKS = "_safeops_own_masks"  # a create_masks_for_generate that was set on the model


def route(model: Any) -> None:
    adapt(model.base_model, RoutedBody)
    adapt(model, RoutedModel)
    _set_masks_aside(vars(model))


def _set_masks_aside(attributes: dict[str, Any]) -> None:
    own = attributes.pop("create_masks_for_generate", None)
    if (own := own.original if isinstance(own, MaskMaker) else own) is not None:
        attributes[OWN_MASKS] = own


def _our_cache(inputs: Mapping[str, Any]) -> GenerationCache | None:
    for name in CACHE_ARGUMENTS:
        if isinstance(cache := inputs.get(name), GenerationCache):
            return cache
    return None


class RoutedBody(Mixin):
    """For the base model."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs = by_name(self, args, kwargs)
        if (cache := _our_cache(inputs)) is None:
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        return cache.serve(self, {n: x for n, x in inputs.items() if n not in CACHE_ARGUMENTS})

    def __getstate__(self) -> dict[str, Any]:
        """A copy makes a view of its own modules."""
        state: Any = super().__getstate__()
        return {name: x for name, x in state.items() if name != VIEW}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if isinstance(state.get("forward"), Route):
            del state["forward"]
        super().__setstate__(state)  # type: ignore[misc]


class RoutedModel(Mixin):
    """For the model that generates."""

    base_model: Any

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        if (cache := _our_cache(kwargs)) is None:
            return super().generate(*args, **kwargs)  # type: ignore[misc]
        if not isinstance(self.base_model, RoutedBody):
            raise ValueError("This model has another base model now. Call make_cache again.")
        vars(self.base_model).pop(VIEW, None)  # its layers may have changed since the last call
        embeds = kwargs.get("inputs_embeds")
        given = embeds, *args[:1], kwargs.get("inputs"), kwargs.get("input_ids")
        count = next((x.shape[1] for x in given if isinstance(x, Tensor) and x.ndim > 1), 1)
        with cache.generating(count, kwargs.get("attention_mask"), embeds is not None):
            return super().generate(*args, **kwargs)  # type: ignore[misc]

    def _prefill(
        self, input_ids: Tensor, config: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Here the prompt is whole, repeated for its beams, and has its mask and positions."""
        if (cache := _our_cache(inputs)) is not None:
            cache.keep_matching(inputs | {"input_ids": input_ids}, config.num_beams or 1)
        return super()._prefill(input_ids, config, inputs, *args, **kwargs)  # type: ignore[misc]

    def prepare_inputs_for_generation(self, *args: Any, **kwargs: Any) -> Any:
        inputs = super().prepare_inputs_for_generation(*args, **kwargs)  # type: ignore[misc]
        mask = inputs.get("attention_mask")
        if (cache := _our_cache(inputs)) is not None and isinstance(mask, dict):  # it is planned
            cache.record(inputs)
        return inputs

    def create_masks_for_generate(self, *args: Any, **kwargs: Any) -> Any:
        if (cache := _our_cache(kwargs)) is None:
            stock = getattr(super(), "create_masks_for_generate", create_masks_for_generate)
            return vars(self).get(OWN_MASKS, stock)(*args, **kwargs)
        batch, count = kwargs["inputs_embeds"].shape[:2]
        mask = kwargs["attention_mask"]
        afresh = cache.starts_afresh(mask, count)
        return {POSITIONS: cache.plan(self.base_model, mask, batch, count, afresh)}

    def __getstate__(self) -> dict[str, Any]:
        """The step that `generate` compiled is bound to this model, and not to a copy."""
        state: Any = super().__getstate__()
        return {name: x for name, x in state.items() if name != "_compiled_call"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if isinstance(state.get("create_masks_for_generate"), MaskMaker):
            _set_masks_aside(state)
        super().__setstate__(state)  # type: ignore[misc]
