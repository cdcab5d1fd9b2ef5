"""Ordinary decoders, with softmax attention in every layer."""

from safeops.hf.models.spec import ModelSpec

MODELS = {
    "llama": ModelSpec(),
    "gemma": ModelSpec(),
    "olmo2": ModelSpec(),
    "gpt2": ModelSpec(
        learned_positions=True,
        layers="h",
        runs_extra_layers=True,
        attention="attn",
        kv_heads="num_attention_heads",
    ),
    "mistral": ModelSpec(sliding="all"),
    "mixtral": ModelSpec(sliding="all"),
    "phi3": ModelSpec(sliding="all", generate_limit="original_max_position_embeddings"),
    "qwen3_moe": ModelSpec(sliding="all"),
    "qwen2": ModelSpec(sliding="by_layer_type"),
    "qwen3": ModelSpec(sliding="by_layer_type"),
    "gemma2": ModelSpec(sliding="by_layer_type", caps_logits=True),
    "gemma3_text": ModelSpec(sliding="by_layer_type", caps_logits=True),
    "olmo3": ModelSpec(sliding="by_layer_type"),
    "smollm3": ModelSpec(sliding="by_layer_type"),
    "gpt_oss": ModelSpec(sliding="by_layer_type"),
}
