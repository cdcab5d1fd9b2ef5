"""The model families that we serve. Only this package names a `model_type`."""

from typing import Any

from safeops.hf.models import decoders, hybrids, latent, special
from safeops.hf.models.refused import REFUSED
from safeops.hf.models.spec import ModelSpec
from safeops.hf.models.special import WRAPPERS
from safeops.hf.subclass import stock_class

__all__ = ["MODELS", "REFUSED", "REGISTERED", "WRAPPERS", "ModelSpec", "find_spec", "spec_of"]

MODELS = decoders.MODELS | special.MODELS | latent.MODELS | hybrids.MODELS
# What `register` has checked, by `model_type` and the class of the model or of its body.
REGISTERED: dict[tuple[str, type], ModelSpec] = {}


def find_spec(config: Any) -> ModelSpec | None:
    """From our own tables. A multimodal wrapper has the spec of its text model."""
    return MODELS.get((config.text_config if config.model_type in WRAPPERS else config).model_type)


def registry_key(module: Any) -> tuple[str, type]:
    return module.config.model_type, stock_class(module)


def spec_of(module: Any) -> ModelSpec:
    """The spec of a model that is known to be served, or of its body."""
    spec = REGISTERED.get(registry_key(module)) or find_spec(module.config)
    assert spec is not None
    return spec
