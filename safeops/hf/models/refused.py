"""The families that we know and refuse, each with the reason."""

_BY_REASON = {
    "its attention doesn't go through transformers' attention interface": """
        big_bird cpmant git gpt_neo gpt_neox_japanese megatron-bert openai-gpt reformer rembert
        roformer xglm xlm xlnet
    """,
    "it adds ALiBi biases to its attention scores": "bloom mpt",
    "it adds biases, computed from its values, to its attention scores": "doge",
    "it adds learned relative-position biases to its attention scores": """
        inkling_text inkling2_text inkling2_loop_text
    """,
    "it is the decoder of an encoder-decoder model, and takes no position_ids": """
        bart bigbird_pegasus blenderbot blenderbot-small marian mbart mvp pegasus plbart prophetnet
        trocr whisper
    """,
    "it counts positions from its padding token's id, and skips that token": """
        camembert data2vec-text roberta roberta-prelayernorm xlm-roberta xlm-roberta-xl xmod
    """,
    "an indexer with a cache of its own chooses the keys that each query sees": "kolibri1_1",
    "it attends to keys that are compressed from several tokens": "deepseek_v4",
    "its attention mixes each token with earlier ones by a convolution of its own": "zaya",
    "it cycles through two stacks of layers": "hrm_text",
    "it has a recurrence of its own, which our kernels don't compute": "rwkv xlstm",
    "it attends to patches of bytes, whose bounds depend on the text": "blt",
    "it predicts several audio codebooks at once": "musicgen_decoder musicgen_melody_decoder",
    "it drafts tokens from another model's keys and values": """
        gemma4_assistant gemma4_unified_assistant
    """,
}

REFUSED = {name: reason for reason, names in _BY_REASON.items() for name in names.split()}
