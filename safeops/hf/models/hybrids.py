"""The families that have recurrent or convolution layers."""

from functools import partial
from typing import Any

from safeops.hf import recurrent
from safeops.hf.latent import LATENT
from safeops.hf.models.spec import ModelSpec
from safeops.hf.packing import Packing
from safeops.hf.recurrent import qwen4, rg_lru


def _spec(*mixers: Any) -> ModelSpec:
    return ModelSpec(mixers=mixers)


def _within(setting: str, config: Any) -> tuple[int, str]:
    return getattr(config, setting), "its indexer, which we don't run, leaves some keys out"


_INDEXED = Packing(obstacle="its sparse attention has an indexer, which pools neighbouring tokens")


def _qwen4(layer_class: str) -> ModelSpec:
    mixers = recurrent.GatedDelta(layer_class, _INDEXED), *qwen4.MIXERS
    return ModelSpec(mixers=mixers, limit=partial(_within, "indexer_budget"))


MODELS = {
    # The gated delta rule
    "lara_mini": _spec(recurrent.GatedDelta("LaraMiniGatedDeltaNet")),
    "olmo_hybrid": _spec(recurrent.OlmoGatedDelta("OlmoHybridGatedDeltaNet")),
    "qwen3_5_moe_text": _spec(recurrent.GatedDelta("Qwen3_5MoeGatedDeltaNet")),
    "qwen3_5_text": _spec(recurrent.GatedDelta("Qwen3_5GatedDeltaNet")),
    "qwen3_next": _spec(recurrent.Qwen3NextGatedDelta("Qwen3NextGatedDeltaNet")),
    "qwen4_exp_text": _qwen4("Qwen4ExpTextGatedDeltaNet"),
    "qwen4_moe_text": _qwen4("Qwen4MoeTextGatedDeltaNet"),
    "qwen4_text": _qwen4("Qwen4TextGatedDeltaNet"),
    # KDA
    "bailing_hybrid": _spec(recurrent.BailingKDA("BailingHybridDeltaAttention"), LATENT),
    "glm5_next_text": ModelSpec(
        mixers=(recurrent.GlmKDA("Glm5NextTextLinearAttention", _INDEXED), LATENT),
        limit=partial(_within, "index_topk"),
    ),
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
    "recurrent_gemma": _spec(*rg_lru.MIXERS),  # but not `use_linear_attention`
}
