"""The model families that we serve. Only this package names a `model_type`."""

from typing import Any

from safeops.hf.models import decoders, hybrids, latent, special
from safeops.hf.models.refused import REFUSED
from safeops.hf.models.spec import ModelSpec

__all__ = ["MODELS", "REFUSED", "ModelSpec", "spec_of"]

MODELS = decoders.MODELS | special.MODELS | latent.MODELS | hybrids.MODELS


def spec_of(model: Any) -> ModelSpec:
    return MODELS[model.config.model_type]
