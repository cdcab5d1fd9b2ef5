"""Layers that train on whole or packed sequences, and decode from a cache."""

from safeops.nn.attention import Attention
from safeops.nn.delta import GatedDeltaNet
from safeops.nn.linear import LinearAttention
from safeops.nn.mamba2 import Mamba2
from safeops.nn.scalar import Scalar

__all__ = ["Attention", "GatedDeltaNet", "LinearAttention", "Mamba2", "Scalar"]
