"""Opens what version 0.1.0 pickled. Nothing else in safeops knows its names or its layout.

Pickle finds a class by importing its module and asking for its name. Importing any module of ours
imports safeops first, which makes each old module answer for the names in `MOVED_NAMES`.
"""

import gc
import sys
from functools import partial
from importlib import import_module
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from safeops.hf.generate import BaseModelMixin, adapt_for_generate
from safeops.hf.hybrids import find_kind
from safeops.hf.packing import PackingMixin
from safeops.hf.subclass import adapt

# An old module must be gone, or be one that `import safeops` loads.
MOVED_NAMES = {
    "safeops.cache.state.module:StateCache": "safeops.cache.state:StateCache",
    "safeops.hf.attention:LayerMixin": "safeops.hf.context:LayerMixin",
    "safeops.hf.attention:Route": "safeops._migration:OldMethod",
    "safeops.hf.delta:use_linear_attention": "safeops.hf:use_linear_attention",
    "safeops.hf.gated_delta:GatedDeltaMixin": "safeops._migration:OldGatedDeltaLayer",
    "safeops.hf.gated_delta:use_linear_attention": "safeops.hf:use_linear_attention",
    "safeops.hf.generation:GenerationCache": "safeops.hf.generation_cache:GenerationCache",
    "safeops.hf.generation:MaskMaker": "safeops._migration:OldMethod",
    "safeops.hf.generation:_Layer": "safeops.hf.generation_cache:_Layer",
    "safeops.hf.install:make_cache": "safeops.hf:make_cache",
    "safeops.hf.progress:Extent": "safeops.hf.cached_tokens:CachedTokens",
    "safeops.hf.progress:Progress": "safeops.hf.cached_tokens:Progress",
    "safeops.linear.attention:linear_attention": "safeops:linear_attention",
    "safeops.loops.functions:scan": "safeops:scan",
    "safeops.loops.functions:while_loop": "safeops:while_loop",
}
# Each layer that was converted, with its package in transformers and its base model.
GATED_DELTA_LAYERS = {
    "OlmoHybridGatedDeltaNet": ("olmo_hybrid", "OlmoHybridModel"),
    "Qwen3NextGatedDeltaNet": ("qwen3_next", "Qwen3NextModel"),
    "Qwen3_5GatedDeltaNet": ("qwen3_5", "Qwen3_5TextModel"),
    "Qwen3_5MoeGatedDeltaNet": ("qwen3_5_moe", "Qwen3_5MoeTextModel"),
}


def alias_moved_modules() -> None:
    for name in {path.partition(":")[0] for path in MOVED_NAMES}:
        module = sys.modules.setdefault(name, ModuleType(name))
        vars(module)["__getattr__"] = partial(_find_class, name)


def _find_class(module: str, name: str) -> Any:
    if module == "safeops.hf.delta" and name in GATED_DELTA_LAYERS:  # It subclassed each one.
        return type(name, (OldGatedDeltaLayer,), {})
    if (path := MOVED_NAMES.get(f"{module}:{name}")) is None:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return resolve_name(path)


# Version 0.1.0 adapted a transformers model by changing its attributes and layers, and not its
# class. Pickle builds those parts while the model that owns them exists but is still empty. So
# each class below stands in for one such part, and adapts its owner as today's are adapted.


class OldMethod:
    """Stands in for the `forward` or `create_masks_for_generate` that `make_cache` set."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        from transformers import PreTrainedModel

        self.original = state.get("original")
        for model in _being_unpickled(PreTrainedModel):
            vars(model)["__setstate__"] = partial(_set_state_and_adapt, model)


def _set_state_and_adapt(model: Any, state: dict[str, Any]) -> None:
    del vars(model)["__setstate__"]
    model.__setstate__(state)
    if isinstance(state.get("forward"), OldMethod):
        del model.forward
        adapt(model, BaseModelMixin)
    if isinstance(old := state.get("create_masks_for_generate"), OldMethod):
        model.create_masks_for_generate = old.original
        adapt_for_generate(model)


class OldGatedDeltaLayer:
    """Stands in for a layer that `use_linear_attention` or a `Decoder` had converted."""

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        package, base_class = GATED_DELTA_LAYERS[name := type(self).__name__]
        modeling = import_module(f"transformers.models.{package}.modeling_{package}")
        self.__class__ = getattr(modeling, name)
        self.__setstate__(state)
        kind: Any = find_kind(self)
        kind.adapt(self, state.get("safeops_backend", "auto"))
        for base_model in _being_unpickled(getattr(modeling, base_class)):
            adapt(base_model, PackingMixin)


def _being_unpickled(cls: type) -> list[Any]:
    """The instances that await their state. Nothing in a pickle leads from a part to its owner."""
    return [x for x in gc.get_objects() if issubclass(type(x), cls) and not vars(x)]
