"""Ordinary decoders, with softmax attention in every layer."""

from safeops.hf.models.spec import ModelSpec

MODELS = {
    "llama": ModelSpec(),
    "gemma": ModelSpec(),
    "olmo2": ModelSpec(),
    "gpt2": ModelSpec(learned_positions=True),
    "mistral": ModelSpec(),
    "mixtral": ModelSpec(),
    "qwen3_moe": ModelSpec(),
    "qwen2": ModelSpec(),
    "qwen3": ModelSpec(),
    "gemma2": ModelSpec(),
    "olmo3": ModelSpec(),
    "smollm3": ModelSpec(),
    "gpt_oss": ModelSpec(),
}
