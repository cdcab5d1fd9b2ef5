"""Decoders whose attention needs more of us, and multimodal wrappers."""

from safeops.hf.models.spec import ModelSpec

MODELS: dict[str, ModelSpec] = {}
