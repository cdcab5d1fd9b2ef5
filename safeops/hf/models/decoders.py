"""Ordinary decoders, with softmax attention in every layer."""

import sys
from typing import Any

from safeops._compat import detach_buffers
from safeops.hf.models.spec import ModelSpec

# These need nothing that running them doesn't show.
_LIKE_LLAMA = """
    afmoe apertus apertus1p5_text arcee beam bitnet cohere cohere2 cohere2_moe
    cohere_compass_text cwm diffllama dots1 emu3_text_model ergo ernie4_5 ernie4_5_moe exaone
    exaone4 exaone_moe falcon flex_olmo flint gemma gemma2 glm glm4 glm4_moe gpt_neox gpt_oss
    granite granite_swa granitemoe granitemoe_swa granitemoeshared helium hunyuan_v1_dense
    hunyuan_v1_moe hy_v3 hyperclovax internlm3 iquestcoder jais2 kolibri1 laguna llama mellum
    mimo_v2_flash minicpm5_moe ministral ministral3 mistral mixtral mllama_text_model
    modernbert-decoder moshi nanochat nemotron olmo olmo2 olmo3 olmoe param2moe persimmon phi qwen2
    qwen2_moe qwen3 qwen3_moe sarvam_moe seed_oss smollm3 solar_open stablelm starcoder2 vaultgemma
"""
# These look each position up in a table.
_LIKE_GPT2 = """
    bert bert-generation biogpt codegen electra ernie gpt2 gpt_bigcode gptj opt roc_bert
"""


def _adapt_ctrl(view: Any) -> None:
    """Its forward assigns to this buffer, which torch.compile can't trace."""
    vars(view)["pos_encoding"] = detach_buffers(view)._buffers.pop("pos_encoding").detach()


def _dory_refusal(config: Any) -> str:
    if config.recurrent_kv_cache_mode == "last_loop":
        return "each of its loops decodes from the keys and values of the last one"
    return ""


def _minimax_m3_limit(config: Any) -> tuple[int, str]:
    is_dense = set(config.layer_types) == {"full_attention"}
    length = sys.maxsize if is_dense else config.index_topk_blocks * config.index_block_size
    return length, "its indexer, which we don't run, leaves some keys out"


def _drop_indexers(view: Any) -> None:
    """Within that limit, they choose every key."""
    view.config.layer_types = ["full_attention"] * len(view.layers)
    for layer in view.layers:
        vars(layer.self_attn)["indexer"] = None


def _phimoe_limit(config: Any) -> tuple[int, str]:
    length = config.rope_parameters.get("original_max_position_embeddings", sys.maxsize)
    return length, "it rescales every row's rotary embeddings once one row is"


MODELS = {
    **dict.fromkeys(_LIKE_LLAMA.split(), ModelSpec()),
    **dict.fromkeys(_LIKE_GPT2.split(), ModelSpec(learned_positions=True)),
    "aria_text": ModelSpec(needs_host=True),  # In transformers 5.17, it counts experts' tokens.
    "ctrl": ModelSpec(learned_positions=True, adapt=_adapt_ctrl),
    "dbrx": ModelSpec(needs_host=True),  # It loops over the experts that were chosen.
    "dory": ModelSpec(refusal=_dory_refusal),
    "jetmoe": ModelSpec(needs_host=True),  # It counts each expert's tokens.
    "minimax_m3_vl_text": ModelSpec(limit=_minimax_m3_limit, adapt=_drop_indexers),
    "phi4_multimodal": ModelSpec(recomputes=True),
    # It makes its rotary frequencies on the host, in every call.
    "phimoe": ModelSpec(needs_host=True, limit=_phimoe_limit),
}
