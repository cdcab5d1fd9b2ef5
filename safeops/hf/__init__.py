"""Adapters for transformers. They import it only when used, so safeops imports without it."""

from safeops.hf.collator import ChatCollator
from safeops.hf.decoder import Decoder
from safeops.hf.generate import make_cache
from safeops.hf.hybrids import use_linear_attention
from safeops.hf.models import ModelSpec
from safeops.hf.registration import register

__all__ = ["ChatCollator", "Decoder", "ModelSpec", "make_cache", "register", "use_linear_attention"]
