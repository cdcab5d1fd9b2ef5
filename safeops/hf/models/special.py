"""Decoders whose attention needs more of us, and multimodal wrappers."""

from typing import Any

from torch import Tensor

from safeops.hf.models.spec import ModelSpec


def _llama4_temperature(attention: Any, positions: Tensor) -> Tensor:
    scale: Tensor = ((positions + 1) // attention.floor_scale).log1p() * attention.attn_scale + 1
    return scale


def _adapt_llama4(view: Any) -> None:
    """Its layers without rotary embeddings scale each query by its column, and not its position."""
    for layer in view.layers:
        if (attention := layer.self_attn).attn_temperature_tuning and not attention.use_rope:
            attention.attn_temperature_tuning = False
            attention.safeops_query_scale = _llama4_temperature


MODELS = {
    "gemma3_text": ModelSpec(),
    "gemma3n_text": ModelSpec(),
    "gemma4_text": ModelSpec(),
    "gemma4_unified_text": ModelSpec(),
    "llama4_text": ModelSpec(adapt=_adapt_llama4),
    "minimax_m2": ModelSpec(),
    "phi3": ModelSpec(recomputes=True),
}

# Each multimodal wrapper, and the argument that tells its text model of the images in a call.
WRAPPERS: dict[str, str | None] = {
    "gemma3": "token_type_ids",
    "gemma3n": None,
    "gemma4": "mm_token_type_ids",
    "gemma4_unified": "mm_token_type_ids",
    "llama4": None,
    "llava": None,
    "mistral3": None,
    "qwen3_5": "position_ids",
    "qwen3_5_moe": "position_ids",
}
