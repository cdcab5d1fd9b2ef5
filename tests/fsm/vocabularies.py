"""Small tokenizers of each kind that constraints serve, and random walks through a machine."""

from functools import cache

import numpy as np
import pytest

CORPUS = ['{"name": "Zoë", "age": 12, "tags": ["a", "b"]}', "ab ab aab 你好 -0.5 true null"] * 9
KINDS = ["bytes", "pieces", "pieces without bytes"]


@cache
def small_tokenizer(kind="bytes"):
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer, special = (
        Tokenizer(models.BPE(byte_fallback=kind == "pieces")),
        ["<pad>", "<s>", "</s>"],
    )
    if kind == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
        tokenizer.decoder, alphabet = decoders.Metaspace(), list(map(chr, range(33, 127)))
    trainer = trainers.BpeTrainer(
        special_tokens=special, initial_alphabet=alphabet, show_progress=False, max_token_length=7
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    if kind == "pieces":  # as Llama 2 and Mistral have it
        tokenizer.add_tokens([f"<0x{byte:02X}>" for byte in range(256)])
        steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
        tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


def spell(tokenizer, ids):
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def accepts(fsm, ids):
    state, table, classes = fsm.start, fsm.transitions.numpy(), fsm.token_classes.numpy()
    for id in [*ids, fsm.eos_token_ids[0]]:
        state = table[state, classes[id]]
    return state != fsm.dead


def random_texts(fsm, tokenizer, count=30):
    """Each step takes a random class of allowed tokens. After a while it heads for the end."""
    random, table, classes = (
        np.random.default_rng(0),
        fsm.transitions.numpy(),
        fsm.token_classes.numpy(),
    )
    end = classes[fsm.eos_token_ids[0]]
    distances = np.where(table[:, end] != fsm.dead, 0, 10**6)
    while not np.array_equal(
        distances, distances := np.minimum(distances, distances[table].min(1) + 1)
    ):
        pass
    for _ in range(count):
        state, ids, patience = fsm.start, [], random.integers(60)
        while True:
            choices = np.flatnonzero(table[state] != fsm.dead)
            assert len(choices), f"no way on after {ids}"
            if len(ids) > patience:
                nearer = distances[table[state, choices]] < distances[state]
                choices = choices[nearer] if distances[state] else [end]
            if (choice := random.choice(choices)) == end:
                break
            ids.append(int(random.choice(np.flatnonzero(classes == choice))))
            state = table[state, choice]
        yield spell(tokenizer, ids)
