"""Adapters for transformers. They import it when used, so safeops imports without it."""

from safeops.hf.decoder import Decoder

__all__ = ["Decoder"]
