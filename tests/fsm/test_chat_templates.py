"""Formats are worked out from real templates, and train what the model itself must write."""

import copy
import itertools
import re

import pytest
import torch

from safeops import ChatFormat, ChatPart, ChatSegmenter
from tests.fsm.chats import build_tokenizer, each_message, load_tokenizer
from tests.fsm.templates import CHATS, NAMES, PLAIN, SPELLED_OUT, template_tokenizer

FAMILIES = ["gemma4", "gptoss", "deepseekv3_v6", "glm4moe", "phi3", "phi4", "mistral_medium_3_5"]
FAMILIES += ["cohere2", "olmo3_instruct", "qwen3_5_think", "llama3_1", "smolvlm"]
GIVEN = ["What is 2 + 2?", "[in years]", "Be brief.", "Snowing", "Sunny"]
WRITTEN = [
    "It is 4.",
    "assistant data.",
    "Let me see.",
    "Look it up.",
    "So it is cold.",
    "Oslo",
    "Rome",
]


def trained_runs(tokenizer, ids, mask):
    runs = itertools.groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1])
    return [tokenizer.decode([id for id, _ in run]) for is_trained, run in runs if is_trained]


def rendered_chats(tokenizer, **options):
    """Those that the template takes, with each content as a string or else as a list of parts."""
    for messages in CHATS.values():
        in_parts = [x | {"content": [{"type": "text", "text": x["content"]}]} for x in messages]
        for form in (messages, in_parts):
            try:
                encoding = tokenizer.apply_chat_template(form, **options)
            except Exception:
                continue
            if GIVEN[0] in tokenizer.decode(encoding.input_ids):
                yield encoding
                break


def without_call_ids(text):
    return re.sub(r"call(Oslo|Rome)_", "", text)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.quick_cases(*FAMILIES)
def test_each_template_trains_what_is_written_and_not_what_is_given(name):
    chat = ChatSegmenter.from_tokenizer(tokenizer := template_tokenizer(name))
    encodings = list(rendered_chats(tokenizer))
    assert encodings
    for ids in (x.input_ids for x in encodings):
        text = without_call_ids(tokenizer.decode(ids))
        trained = without_call_ids("".join(trained_runs(tokenizer, ids, chat.loss_mask(ids))))
        assert [x for x in GIVEN if x in trained] == []
        assert [x for x in WRITTEN if x in trained] == [x for x in WRITTEN if x in text]


# Where TRL's masks and ours differ on purpose. Each pattern is cut out of both.
DIFFERENCES = {
    # The model has stopped before the end of text that follows its end marker.
    "phi": r"\s*<eos>",
    # A generation prompt gives these in one mode, so TRL trains them in some templates only.
    "glm|gemma4|nemotron|qwen3_[568]": r"(<think>\s*)?</think>|<\|channel>thought\n<channel\|>",
    # TRL leaves thoughts out where thinking is off by default.
    "laguna|nothink": r"(Let me see|Look it up|So it is cold)\.\s*</think>",
}


@pytest.mark.parametrize("name", [x for x in NAMES if x.endswith("_training")])
@pytest.mark.quick_cases(*(f"{x}_training" for x in FAMILIES))
def test_each_template_agrees_with_its_assistant_masks(name):
    chat = ChatSegmenter.from_tokenizer(tokenizer := template_tokenizer(name))
    patterns = [x for family, x in reversed(DIFFERENCES.items()) if re.search(family, name)]

    def comparable(ids, mask):
        runs = trained_runs(tokenizer, ids, mask)
        runs = (re.sub("|".join(patterns) or "(?!)", "", x).strip() for x in runs)
        return list(filter(None, runs))

    for x in rendered_chats(tokenizer, return_assistant_tokens_mask=True):
        ids = x.input_ids
        assert comparable(ids, chat.loss_mask(ids)) == comparable(ids, x.assistant_masks)


CALLS = '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>'


@pytest.mark.parametrize(
    ("name", "kind", "expected"),
    [
        (
            "gemma4",
            "parallel tools",
            [f"{CALLS}{CALLS.replace('Oslo', 'Rome')}<|tool_response>", "It is 4.<turn|>"],
        ),
        (
            "gptoss",
            "tools",
            [
                " to=functions.weather<|channel|>commentary json"
                '<|message|>{"city": "Oslo"}<|call|>',
                "<|channel|>analysis<|message|>So it is cold.<|end|>"
                "<|start|>assistant<|channel|>final<|message|>It is 4.<|return|>",
            ],
        ),
        ("glm4_7", "plain", ["It is 4.<|user|>", PLAIN[3]["content"]]),
        ("mistral", "plain", [" It is 4.<eos>"]),
        ("cohere2", "plain", ["It is 4.<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"]),
        ("qwen3_5_think", "tools", ["Look it up.\n</think>"]),
    ],
)
def test_by_hand(name, kind, expected):
    chat = ChatSegmenter.from_tokenizer(tokenizer := template_tokenizer(name))
    ids = tokenizer.apply_chat_template(CHATS[kind]).input_ids
    runs = trained_runs(tokenizer, ids, chat.loss_mask(ids))
    runs[0] = runs[0].partition("\n\n<tool_call>")[0]
    assert runs[: len(expected)] == expected


@pytest.mark.parametrize("name", FAMILIES[:-1])
def test_a_generation_prompt_is_not_trained(name):
    chat = ChatSegmenter.from_tokenizer(tokenizer := template_tokenizer(name))
    ids = tokenizer.apply_chat_template(PLAIN[:1], add_generation_prompt=True).input_ids
    assert chat.count_trainable(ids) == 0
    assert chat.count_trainable(ids + tokenizer.encode("It")) > 0


@pytest.mark.parametrize("name", ["gemma4", "gptoss", "glm4moe", "mistral_medium_3_5"])
def test_roles_and_turns_of_a_tool_call_token_by_token(name):
    chat = ChatSegmenter.from_tokenizer(tokenizer := template_tokenizer(name))
    ids = torch.tensor(tokenizer.apply_chat_template(CHATS["tools"]).input_ids)
    whole = chat(ids)
    assert len(chat._fsm.transitions) <= 256  # So it is scanned in parallel.
    assert "Snowing" in tokenizer.decode(ids[chat.loss_mask(ids, "tool")])
    bodies = torch.stack([whole.turn, whole.role])[:, whole.part == ChatPart.BODY]
    turns, roles = bodies.unique_consecutive(dim=1)[:, -4:].tolist()
    assert [chat.roles[x] for x in roles] == ["user", "assistant", "tool", "assistant"]
    assert turns == list(range(turns[0], turns[0] + 4))
    found = None
    for n, token in enumerate(ids):
        found = chat(token[None], previous=found)
        assert [int(x) for x in found[:3]] == [x[n] for x in whole[:3]]


@pytest.mark.parametrize("style", SPELLED_OUT)
@pytest.mark.parametrize(
    "kind", ["bytes", "pieces", pytest.param("SmolLM2", marks=pytest.mark.download)]
)
@pytest.mark.quick_cases("bytes-*", "pieces-*")
def test_markers_of_several_tokens(style, kind):
    turn, answer = SPELLED_OUT[style]
    if kind == "SmolLM2":
        tokenizer = copy.deepcopy(load_tokenizer(kind))
        tokenizer.add_tokens(["</s>"], special_tokens=True)
        tokenizer.chat_template = each_message(turn)
    else:
        tokenizer = build_tokenizer(each_message(turn), ["</s>"], sentencepiece=kind == "pieces")
    chat, ids = (
        ChatSegmenter.from_tokenizer(tokenizer),
        tokenizer.apply_chat_template(PLAIN).input_ids,
    )
    runs = trained_runs(tokenizer, ids, chat.loss_mask(ids))
    assert [x.strip() for x in runs] == [answer.format(x["content"]).strip() for x in PLAIN[1::2]]


@pytest.mark.parametrize(
    ("name", "described", "fault"),
    [
        (
            "gemma4",
            ChatFormat("<|turn>", "<turn|>", roles={"model": "assistant"}),
            "tool's message",
        ),
        (
            "gptoss",
            ChatFormat(
                "<|start|>", ("<|end|>", "<|return|>", "<|call|>"), ("<|channel|>", "<|message|>")
            ),
            "in a thought or a tool call, must be trained",
        ),
        (
            "glm4_7",
            ChatFormat(
                ("<|user|>", "<|assistant|>"),
                None,
                ("<|user|>", "<|assistant|>"),
                roles={"<|user|>": "user", "<|assistant|>": "assistant"},
            ),
            "must end in a token",
        ),
    ],
)
def test_a_format_by_hand_that_would_label_wrongly_is_refused(name, described, fault):
    with pytest.raises(ValueError, match=f"custom format doesn't fit.*{fault}"):
        ChatSegmenter.from_tokenizer(template_tokenizer(name), described)


@pytest.mark.parametrize(
    "turn",
    [
        "{{ m.content + '\n' }}",
        "{{ '<s>' + m.content + '</s>' }}",
        "{{ m.content if m.role == 'tool' else '<s>' + m.role + '\n' + m.content }}",
    ],
)
def test_a_template_that_cant_be_followed_is_refused(turn):
    with pytest.raises(ValueError, match="Describe the format by hand"):
        ChatSegmenter.from_tokenizer(build_tokenizer(each_message(turn), ["<s>", "</s>"]))


def test_lists_in_and_out():
    chat = ChatSegmenter.from_tokenizer(tokenizer := load_tokenizer("ChatML"))
    rows = [tokenizer.apply_chat_template(x).input_ids for x in (PLAIN[:2], PLAIN)]
    expected = [chat.labels(torch.tensor(row)).tolist() for row in rows]
    assert chat.labels(rows) == expected
    assert chat.labels(rows[1], attention_mask=[1] * len(rows[1])) == expected[1]
    assert chat.loss_mask(rows) == [[x != -100 for x in row] for row in expected]
    assert chat.count_trainable([*rows, []]) == [len(x) - x.count(-100) for x in [*expected, []]]
    assert chat(rows).document[0].tolist() == [0] * len(rows[0]) + [-1] * (
        len(rows[1]) - len(rows[0])
    )
    assert "It is 4." in chat.render(rows, tokenizer).plain
    starts = [n == len(rows[0]) - 3 for n in range(len(rows[0]))]
    assert chat.labels(rows[0], document_starts=starts)[-3:] == [-100] * 3
    with pytest.raises(TypeError, match="document_starts must be bool"):
        chat.labels(rows[0], document_starts=list(map(int, starts)))
    with pytest.raises(ValueError, match="attention_mask must have an entry for each"):
        chat.labels(rows, attention_mask=[[1], [1]])
    with pytest.raises(TypeError, match="must hold ints"):
        chat.labels([0.5])
