"""The families with latent attention."""

from safeops.hf.models.spec import ModelSpec

MODELS: dict[str, ModelSpec] = {}
