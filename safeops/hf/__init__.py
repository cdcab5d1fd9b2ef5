"""Adapters for transformers. They import it only when used, so safeops imports without it."""

from safeops.hf.collator import ChatCollator
from safeops.hf.decoder import Decoder
from safeops.hf.gated_delta import use_linear_attention
from safeops.hf.generate import make_cache

__all__ = ["ChatCollator", "Decoder", "make_cache", "use_linear_attention"]
