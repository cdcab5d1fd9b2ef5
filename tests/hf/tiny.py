"""A tiny random model of any causal type in transformers, with the features of its type in use.

Settings are chosen by the names of a config's fields, and know nothing of safeops' table. So a
spec that misses a window or a multiplier gives other logits than the model.
"""

import copy
import dataclasses
import re

import torch

from tests.helpers import DEVICE

VOCAB, WINDOW, MAX_POSITIONS = 97, 5, 256
LAYERS, HIDDEN, HEADS, KV_HEADS, HEAD_DIM = 4, 64, 4, 2, 16
MAX_PARAMETERS = 5_000_000

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"

# A field takes the value of the first pattern that matches its whole name.
SIZES = {
    r"vocab_size(_per_layer_input)?|\w+_(group_vocab|vocab_size)": VOCAB,
    r"hidden_size|d_model|n_embd|emb(edding)?_dim|(\w+_)?embedding_size": HIDDEN,
    r"lru_width|embed_dim|out_hidden_size": HIDDEN,
    r"(adapter|projector|vision)_(in|out)(put)?_(dim|size)": HIDDEN,
    r"(num_hidden|num|n|(num_)?(en|de)coder)_layers|n_layer|num_blocks|depth": LAYERS,
    r"(swa_)?num_key_value_heads|num_kv_heads|kv_n_heads|linear_num_key_heads": KV_HEADS,
    r"(\w+_)?attention_heads|n_heads?|num_heads|linear_num_(value_)?heads": HEADS,
    r"qk_rope_head_dim|linear_value_head_dim|rotary_dim": 8,
    r"(\w+_)?head_dim|kv_channels|d_head|dim_head": HEAD_DIM,
    r"\w*intermediate_size\w*|\w*ffn_(dim|hidden_size)|dff|dim_ff|d_inner": 48,
    r"(kv|q|o)_lora_rank": 24,
    r"\w+_rank|hc_lowrank|hidden_size_per_layer_input|router_hidden_size": 8,
    r"max_(target_positions|position_embeddings|seq_len)|n_positions|model_max_length": (
        MAX_POSITIONS
    ),
    r"pad_token_id": 0,
    r"(bos|decoder_start)_token_id": 1,
    r"eos_token_id": 2,
    r"is_decoder": True,
    # Sparse attention
    r"index(er)?_(n|num)_heads": 2,
    r"index_topk|indexer_budget": MAX_POSITIONS,  # Up to here, an indexer chooses every key.
    r"index_kpool": 4,
    # Experts
    r"(moe_)?num_experts|num_local_experts|n_routed_experts": 4,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts|zero_expert_num": 2,
    r"n_group|num_expert_group": 2,
    r"topk_group|(n|num|moe_num)_shared_experts|first_k_dense_replace|num_dense_layers": 1,
    # Mamba
    r"(ssm_)?state_size|mamba_d_state": 16,
    r"mamba_(n|num)_heads|n_mamba_heads": 2 * HIDDEN // HEAD_DIM,
    r"mamba_d_head": HEAD_DIM,
    r"mamba_d_ssm": 2 * HIDDEN,
    r"(mamba_)?n_?groups": 2,
    r"(mamba_)?chunk_size": 8,
}
FEATURES = {
    r"(sliding|attention)_window(_size)?|window_size|attention_chunk_size": WINDOW,
    r"use_sliding_window|use_qk_norm|qk_layernorm": True,
    r"local_attention": 2 * WINDOW,
    r"max_window_layers|no_rope_layer_interval": 2,
    r"attn_logit_softcapping|clip_qkv": 1.5,
    r"final_logit_softcapping|logits_soft_cap": 2.0,
    r"query_pre_attn_scalar": 9,
    r"(?!channel|depthwise)\w+_multiplier|logit_scale|\w+_(alpha|beta)_factor": 0.7,
    r"logits_scaling|route_scale|\w*routed_scaling_factor": 1.5,
    r"(attention|attention_out|mlp|qkv|use_qkv|use|conv|mamba_proj|lm_head|projectors)_bias": True,
    r"scale_embedding|scale_attn_by_inverse_layer_idx|mup_enabled": True,
}

_SHARED_KV = {"num_hidden_layers": 6, "layer_types": [SLIDING, FULL] * 3, "num_kv_shared_layers": 2}
_GEMMA4 = _SHARED_KV | {
    "global_head_dim": 2 * HEAD_DIM,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "use_double_wide_mlp": True,
}
_ASSISTANT = {
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "enable_moe_block": False,
    "use_double_wide_mlp": False,
}
_SCALED_QUERIES = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": MAX_POSITIONS / 4,
    "original_max_position_embeddings": 4,
    "llama_4_scaling_beta": 0.5,
}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
_MAMBA_AND_ATTENTION = {"layers_block_type": [LINEAR, "hybrid"] * 2}

# What the rules can't know, by the `model_type` of a config or of a part of one.
EXCEPTIONS = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {"rope_parameters": {SLIDING: _MROPE, FULL: None}},
    "dbrx": {"attn_config": {"kv_n_heads": KV_HEADS, "clip_qkv": 1.5, "rope_theta": 1e4}},
    "dory": {"n_input_layers": 1, "n_output_layers": 1, "initializer_range": 1.0},
    "dots3_note_text": {"head_dim": 24, "per_layer_config": {}},
    "dots3_note_vision_encoder": {"per_layer_config": {}, "mlp_bias": False},
    "falcon_h1": {
        "mlp_multipliers": [0.8, 1.3],
        "ssm_multipliers": [0.6, 0.8, 1.2, 1.4, 0.9],
        "mamba_rms_norm": True,
    },
    "gemma3n_text": _SHARED_KV | {"activation_sparsity_pattern": [0.5] * 2 + [0.0] * 4},
    "gemma4_text": _GEMMA4 | {"enable_moe_block": True},
    "gemma4_unified_text": _GEMMA4,
    "glm5_next_text": {"qk_rope_head_dim": 0},
    "gpt2": {"reorder_and_upcast_attn": True},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": [LINEAR, FULL] * 2, "position_embedding_type": "rope"},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", FULL] * 2, "block_multiple_of": 16},
    "lfm2_moe": {"layer_types": ["conv", FULL] * 2},
    "llama4_text": {"interleave_moe_layer_step": 2, "floor_scale": 4, "attn_scale": 0.5},
    "longcat_flash": {"num_layers": 2, "head_dim": 8, "qk_head_dim": None},
    "mamba2": {"num_heads": 2 * HIDDEN // HEAD_DIM},
    "minimax_m3_vl_text": {"layer_types": [FULL, "minimax_m3_sparse"] * 2, "index_block_size": 4},
    "ministral3": {"rope_parameters": _SCALED_QUERIES},
    "minimax": {"block_size": 8},
    "moshi": {"sliding_window": MAX_POSITIONS},  # Only its own cache follows it.
    "opt": {"word_embed_proj_dim": HIDDEN // 2},
    "phi3": {"partial_rotary_factor": 0.5},
    "qwen2_5_vl_text": {"rope_parameters": _MROPE},
    "qwen2_vl_text": {"rope_parameters": _MROPE},
    "qwen4_exp_text": {"indexer_kv_heads": 1, "indexer_compress_ratio": 4},
    "reformer": {"axial_pos_embds_dim": [HIDDEN // 2] * 2, "attn_layers": ["local"] * 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": _MAMBA_AND_ATTENTION | {"n_mamba_heads": 2, "attention_head_dim": None},
    "zamba2": _MAMBA_AND_ATTENTION
    | {"use_mem_rope": True, "use_shared_attention_adapter": True, "num_key_value_heads": HEADS},
    "zaya": {"num_experts_per_tok": 1},
}


def causal_types():
    """The name of the class for each `model_type` that `AutoModelForCausalLM` loads."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return dict(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def tiny_config(model_type, *, features=True, **overrides):
    """Without `features`, it keeps its default windows, multipliers and pattern of layers.

    For a multimodal wrapper, `overrides` are for its text model.
    """
    import transformers
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    # Not by AutoConfig, where fla's models replace bitnet, mamba and mamba2.
    config_class = getattr(transformers, CONFIG_MAPPING_NAMES[model_type])
    if model_type.endswith("_assistant"):  # Its default text config fails its own checks.
        text = tiny_config(model_type.replace("_assistant", "_text"), **_ASSISTANT)
        return config_class(text_config=text)
    config = _shrink(config_class(), overrides, features)
    if model_type == "gemma3n":  # Its own vision tower needs timm.
        ids = {name: getattr(config.vision_config, name) for name in ("vocab_size", "vocab_offset")}
        tower = _shrink(transformers.SiglipVisionConfig(), ids | {"rms_norm_eps": 1e-6})
        vars(config)["vision_config"] = tower
    return config


def tiny(model_type, *, device=DEVICE, auto_class="AutoModelForCausalLM", **overrides):
    """The model in evaluation mode, with eager attention. The same call gives the same weights."""
    import transformers

    if model_type.startswith("musicgen"):  # The auto class hands its decoder the wrong config.
        name = causal_types()[model_type]
        default = getattr(transformers, name.replace("ForCausalLM", "DecoderConfig"))()
        config, build = _shrink(default, {}), getattr(transformers, name)._from_config
    else:
        config = tiny_config(model_type, **overrides)
        build = getattr(transformers, auto_class).from_config
    with torch.device("meta"):
        size = build(copy.deepcopy(config), attn_implementation="eager").num_parameters()
    assert size <= MAX_PARAMETERS, f"{model_type} has {size:,} parameters; add a rule for its sizes"
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        model = build(config, attn_implementation="eager")
        _randomize(model)
    return model.to(device).eval()


def _shrink(default, overrides, features=True):
    """A tiny config of the same class as this default one."""
    settings, rules = {}, SIZES | FEATURES if features else SIZES
    for field in dataclasses.fields(default):
        if field.name in default.sub_configs:
            if (part := getattr(default, field.name)) is not None:
                is_text = field.name == "text_config"
                settings[field.name] = _shrink(part, overrides if is_text else {}, features)
        elif rule := next((x for x in rules if re.fullmatch(x, field.name)), None):
            settings[field.name] = rules[rule]
    if "kv_lora_rank" in settings:  # Latent attention has no grouped heads.
        settings["num_key_value_heads"] = HEADS
    exceptions = EXCEPTIONS.get(default.model_type, {})
    changes = exceptions | ({} if "text_config" in settings else overrides)
    if features and (kinds := _layer_kinds(default)):
        count = changes.get("num_hidden_layers", LAYERS)
        settings["layer_types"] = [kinds[i % len(kinds)] for i in range(count)]
    return type(default)(**copy.deepcopy(settings | changes))


def _layer_kinds(default):
    """Each kind of layer that the default has, and both kinds of attention if it has a window."""
    if not any(field.name == "layer_types" for field in dataclasses.fields(default)):
        return []
    kinds = list(dict.fromkeys(default.layer_types or []))
    if hasattr(default, "sliding_window") and set(kinds) <= {FULL, SLIDING}:
        return [SLIDING, FULL]
    return kinds


@torch.no_grad()
def _randomize(model):
    """Give each matrix outputs about as large as its inputs, and move every other weight."""
    embeddings = {x.weight for x in model.modules() if isinstance(x, torch.nn.Embedding)}
    for name, weight in model.state_dict(keep_vars=True).items():
        if not weight.is_floating_point() or name.endswith(("slope_rate", "_decay")):
            continue
        if weight.squeeze().ndim < 2 or name.endswith("A_log"):
            weight.add_(torch.randn_like(weight), alpha=0.2)
        else:
            weight.normal_(std=0.3 if weight in embeddings else weight.shape[-1] ** -0.5)
        if name.endswith(("dt_bias", "dt_proj.bias", "A_log")):  # States must last a few tokens.
            weight.uniform_(-2, 0)
