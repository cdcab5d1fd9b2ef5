"""The families that have recurrent or convolution layers."""

from functools import partial
from typing import Any

from safeops.hf import recurrent
from safeops.hf.latent import LATENT
from safeops.hf.models.spec import ModelSpec
from safeops.hf.packing import Packing


def _spec(*mixers: Any) -> ModelSpec:
    return ModelSpec(mixers=mixers)


def _reason(reason: str, config: Any) -> str:
    return reason


def _indexed(kind: type[recurrent.RecurrentKind], layer_class: str) -> ModelSpec:
    """A family that only `use_linear_attention` serves."""
    reason = "its sparse attention has an indexer, which pools earlier tokens and picks among them"
    mixers = (kind(layer_class, Packing(obstacle=reason)),)
    return ModelSpec(mixers=mixers, refusal=partial(_reason, reason))


MODELS = {
    # The gated delta rule
    "lara_mini": _spec(recurrent.GatedDelta("LaraMiniGatedDeltaNet")),
    "olmo_hybrid": _spec(recurrent.OlmoGatedDelta("OlmoHybridGatedDeltaNet")),
    "qwen3_5_moe_text": _spec(recurrent.GatedDelta("Qwen3_5MoeGatedDeltaNet")),
    "qwen3_5_text": _spec(recurrent.GatedDelta("Qwen3_5GatedDeltaNet")),
    "qwen3_next": _spec(recurrent.Qwen3NextGatedDelta("Qwen3NextGatedDeltaNet")),
    "qwen4_exp_text": _indexed(recurrent.GatedDelta, "Qwen4ExpTextGatedDeltaNet"),
    "qwen4_moe_text": _indexed(recurrent.GatedDelta, "Qwen4MoeTextGatedDeltaNet"),
    "qwen4_text": _indexed(recurrent.GatedDelta, "Qwen4TextGatedDeltaNet"),
    # KDA
    "bailing_hybrid": _spec(recurrent.BailingKDA("BailingHybridDeltaAttention"), LATENT),
    "glm5_next_text": _indexed(recurrent.GlmKDA, "Glm5NextTextLinearAttention"),
    "kimi_linear": _spec(recurrent.KDA("KimiLinearDeltaAttention"), LATENT),
    # Mamba-2
    "bamba": _spec(recurrent.Mamba2("BambaMixer")),
    "falcon_h1": _spec(recurrent.FalconMamba2("FalconH1Mixer")),
    "granitemoehybrid": _spec(recurrent.Mamba2("GraniteMoeHybridMambaLayer")),
    "mamba2": _spec(recurrent.Mamba2("Mamba2Mixer", Packing("keywords"))),
    "nemotron_h": _spec(recurrent.Mamba2("NemotronHMamba2Mixer")),
    "zamba2": _spec(recurrent.Mamba2("Zamba2MambaMixer")),
    # Mamba-1
    "falcon_mamba": _spec(recurrent.NormedMamba("FalconMambaMixer", Packing("mask"))),
    "jamba": _spec(recurrent.NormedMamba("JambaMambaMixer")),
    "mamba": _spec(recurrent.Mamba("MambaMixer", Packing("mask"))),
    "zamba": _spec(recurrent.ZambaMamba("ZambaMambaMixer")),
    # Others
    "lfm2": _spec(recurrent.ShortConv("Lfm2ShortConv")),
    "lfm2_moe": _spec(recurrent.ShortConv("Lfm2MoeShortConv")),
    "lfm3": _spec(recurrent.ShortConv("Lfm3ShortConv")),
    "minimax": _spec(recurrent.Lightning("MiniMaxLightningAttention", Packing(always_slides=True))),
}
