"""transformers' recurrent and convolution mixers, computed by our blocks.

Each file has one recurrence, as a `RecurrentKind`. Its `mix` is written once, for all of the places
where a layer's earlier tokens may be: past.py has those.
"""

from safeops.hf.recurrent.gated_delta import GatedDelta, OlmoGatedDelta, Qwen3NextGatedDelta
from safeops.hf.recurrent.kda import KDA, BailingKDA, GlmKDA
from safeops.hf.recurrent.kind import RecurrentKind
from safeops.hf.recurrent.lightning import Lightning
from safeops.hf.recurrent.mamba import Mamba, NormedMamba, ZambaMamba
from safeops.hf.recurrent.mamba2 import FalconMamba2, Mamba2
from safeops.hf.recurrent.short_conv import ShortConv

__all__ = [
    "KDA",
    "BailingKDA",
    "FalconMamba2",
    "GatedDelta",
    "GlmKDA",
    "Lightning",
    "Mamba",
    "Mamba2",
    "NormedMamba",
    "OlmoGatedDelta",
    "Qwen3NextGatedDelta",
    "RecurrentKind",
    "ShortConv",
    "ZambaMamba",
]
