"""Tokenizers for each chat format, and labels worked out from character offsets."""

import re
from functools import cache
from typing import NamedTuple

import pytest

from safeops import ChatPart

ROLES = {"system": 0, "user": 1, "assistant": 2, "model": 2, "tool": 3, "ipython": 3}
CORPUS = ["user system tool model", "the answer\n    is here\n", "assist ant\n  ", "\n\n"] * 9


class Style(NamedTuple):
    template: str
    special: tuple[str, ...]
    turn: str  # a pattern whose groups are the header, its role, the body and the end
    sentencepiece: bool = False


def each_message(text):
    return "{% for m in messages %}" + text + "{% endfor %}"


STYLES = {
    "ChatML": Style(
        each_message("{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}"),
        ("<|im_start|>", "<|im_end|>"),
        r"(<\|im_start\|>(\w+)\n)(.*?)(<\|im_end\|>|$)",
    ),
    "Llama 3": Style(
        "<|begin_of_text|>"
        + each_message(
            "{{ '<|start_header_id|>' + m.role.replace('tool', 'ipython') + '<|end_header_id|>\n\n'"
            " + m.content | trim + ('<|eom_id|>' if 'call(' in m.content else '<|eot_id|>') }}"
        ),
        (
            "<|begin_of_text|>",
            "<|start_header_id|>",
            "<|end_header_id|>",
            "<|eot_id|>",
            "<|eom_id|>",
        ),
        r"(<\|start_header_id\|>(\w+)<\|end_header_id\|>\n\n)(.*?)(<\|eo[tm]_id\|>|$)",
    ),
    "Gemma": Style(
        "<bos>{% if messages[0].content == 'Amber rules' %}{{ raise_exception('No system') }}"
        "{% endif %}"
        + each_message(
            "{{ '<start_of_turn>' + m.role.replace('assistant', 'model') + '\n' + m.content | trim"
            " + '<end_of_turn>\n' }}"
        ),
        ("<bos>", "<start_of_turn>", "<end_of_turn>"),
        r"(<start_of_turn>(\w+)\n)(.*?)(<end_of_turn>|$)",
        sentencepiece=True,
    ),
}


def build_tokenizer(template, special, sentencepiece=False):
    """A small BPE. The SentencePiece kind puts a space before whatever follows a special token."""
    transformers = pytest.importorskip("transformers")
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    if sentencepiece:
        tokenizer.pre_tokenizer, tokenizer.decoder = (
            pre_tokenizers.Metaspace(),
            decoders.Metaspace(),
        )
        alphabet = [*map(chr, range(33, 127)), *"\n\té你好"]
    else:
        words = pre_tokenizers.Split(Regex(r"\n+| ?\w+"), "isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
        tokenizer.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=["<pad>", *special], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=template, pad_token="<pad>"
    )


@cache
def load_tokenizer(name):
    if name == "SmolLM2":
        transformers = pytest.importorskip("transformers")
        return transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    style = STYLES[name]
    return build_tokenizer(style.template, style.special, style.sentencepiece)


def label_by_offsets(name, messages):
    """Each token's (id, role, part, turn). It belongs where its first character does."""
    tokenizer = load_tokenizer(name)
    text = tokenizer.apply_chat_template(messages, tokenize=False)
    encoding = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    turns = list(re.finditer(STYLES.get(name, STYLES["ChatML"]).turn, text, re.DOTALL))
    labels = []
    for token, (begin, end) in zip(encoding.input_ids, encoding.offset_mapping, strict=True):
        role, part = -1, ChatPart.OUTSIDE
        earlier = [turn for turn in turns if turn.start() <= begin]
        if earlier and begin < (turn := earlier[-1]).end():
            part = ChatPart(1 + (begin >= turn.start(3)) + (begin >= turn.start(4)))
            role = ROLES.get(turn[2], 4) if end > turn.end(2) else -1
        labels.append((token, role, part, len(earlier) - 1))
    return labels
