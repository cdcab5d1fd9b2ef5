"""Adapters for transformers. They import it only when used, so safeops imports without it."""

from safeops.hf.collator import ChatCollator
from safeops.hf.decoder import Decoder
from safeops.hf.generate import make_cache
from safeops.hf.hybrids import use_linear_attention

__all__ = ["ChatCollator", "Decoder", "make_cache", "use_linear_attention"]
