"""`ChatCollator` makes batches on which a model gives each chat's own loss."""

import json
import pickle
from functools import cache

import pytest
import torch

from safeops import ChatSegmenter
from safeops.engine.prompts import encode_prompts
from safeops.hf import ChatCollator, use_linear_attention
from tests.fsm.chats import build_tokenizer, each_message, load_tokenizer
from tests.fsm.templates import CHATS, NAMES, PLAIN, SPELLED_OUT, call, template_tokenizer
from tests.helpers import DEVICE, tiny_variant

transformers = pytest.importorskip("transformers")

ROWS = [{"messages": PLAIN}, {"messages": PLAIN[:2]}, {"messages": CHATS["system"]}]


def trained_text(tokenizer, batch):
    return tokenizer.decode(batch["labels"][batch["labels"] != -100])


def test_a_padded_batch_from_messages_or_ids():
    tokenizer = load_tokenizer("ChatML")
    collate, chat = (
        pickle.loads(pickle.dumps(ChatCollator(tokenizer))),
        ChatSegmenter.from_tokenizer(tokenizer),
    )
    batch = collate(ROWS)
    expected = tokenizer.apply_chat_template(
        [x["messages"] for x in ROWS], padding=True, return_tensors="pt"
    )
    torch.testing.assert_close(batch, {**expected, "labels": chat.labels(expected.input_ids)})
    unpadded = [{"input_ids": tokenizer.apply_chat_template(x["messages"]).input_ids} for x in ROWS]
    padded = [{key: x[n] for key, x in expected.items()} for n in range(3)]
    for rows in (unpadded, padded):
        torch.testing.assert_close(collate(rows), batch)


@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_text"])
def test_a_packed_batch_has_the_padded_ones_loss(model_type, without_fla):
    tokenizer = load_tokenizer("ChatML")
    model = tiny_variant(model_type, vocab_size=len(tokenizer)).double()
    if model_type != "llama":
        use_linear_attention(model)
    batches = [ChatCollator(tokenizer, pack=pack)(ROWS) for pack in (False, True)]
    assert batches[1]["input_ids"].shape == (1, batches[0]["attention_mask"].sum())
    padded, packed = (model(**transformers.BatchEncoding(x).to(DEVICE)) for x in batches)
    real = batches[0]["attention_mask"].bool()
    torch.testing.assert_close(packed.logits[0], padded.logits[real], rtol=0, atol=1e-5)
    torch.testing.assert_close(packed.loss, padded.loss)


@pytest.mark.parametrize("model_type", ["llama", "mixtral", "qwen3_5_text", "bloom"])
def test_packing_refuses_a_model_that_would_mix_the_chats(model_type, without_fla):
    model, tokenizer = tiny_variant(model_type).train(), load_tokenizer("ChatML")
    model.gradient_checkpointing_enable()
    ChatCollator(tokenizer, model=model)
    if model_type in ("qwen3_5_text", "bloom"):
        # Newer transformers refuses the hybrid by itself.
        with pytest.raises(ValueError, match=r"see the one before|keep packed sequences apart"):
            ChatCollator(tokenizer, pack=True, model=model)
    if model_type != "bloom":
        model = use_linear_attention(model) if model_type == "qwen3_5_text" else model
        with torch.inference_mode():
            ChatCollator(tokenizer, pack=True, model=model)
    with pytest.raises(TypeError, match="causal language model"):
        ChatCollator(tokenizer, pack=True, model=model.base_model)
    assert all(x.training for x in model.modules())
    assert all(x.grad is None for x in model.parameters())


def test_the_offsets_are_those_of_transformers_own_collator():
    tokenizer = load_tokenizer("ChatML")
    rows = [{"input_ids": tokenizer.apply_chat_template(x["messages"]).input_ids} for x in ROWS]
    stock = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_seq_idx=True
    )(rows)
    batch = ChatCollator(tokenizer, pack=True)(rows)
    del stock["labels"]
    torch.testing.assert_close({key: batch[key] for key in stock}, stock)
    lengths = [len(x["input_ids"]) for x in rows]
    joined = {"input_ids": batch["input_ids"][0], "seq_lengths": lengths}  # as TRL packs them
    torch.testing.assert_close(ChatCollator(tokenizer, pack=True)([joined]), batch)


def test_labels_are_made_before_a_chat_is_cut():
    tokenizer = pickle.loads(pickle.dumps(load_tokenizer("ChatML")))
    tokenizer.truncation_side = "left"
    batch = ChatCollator(tokenizer, 8, pack=True)([ROWS[0], ROWS[0]])
    assert batch["labels"][0].ne(-100).tolist() == [False, *[True] * 6, False] * 2


def test_a_rows_own_labels_leave_more_out():
    tokenizer = load_tokenizer("ChatML")
    ids, prompt = (tokenizer.apply_chat_template(x).input_ids for x in (PLAIN, PLAIN[:3]))
    labels = [-100] * len(prompt) + ids[len(prompt) :]
    for own in {"labels": labels}, {"completion_mask": [int(x >= 0) for x in labels]}:
        batch = ChatCollator(tokenizer)([{"input_ids": ids, **own}])
        assert trained_text(tokenizer, batch) == f"{PLAIN[3]['content']}<|im_end|>"


def test_rows_with_nothing_to_train_on_are_named():
    collate = ChatCollator(load_tokenizer("ChatML"))
    with pytest.warns(UserWarning, match=r"row 1, which ends .*2 \+ 2.* 1 of this batch's 2 rows"):
        collate([ROWS[0], {"messages": PLAIN[:1]}])


@cache
def tokenizer_of(name):
    if name in SPELLED_OUT:
        return build_tokenizer(each_message(SPELLED_OUT[name][0]), ["</s>"], name == "[INST]")
    if name == "not special":  # as DeepSeek's markers are
        tokenizer = build_tokenizer(template_tokenizer("deepseekv3_v6").chat_template, ["<bos>"])
        tokenizer.add_tokens(
            ["<｜User｜>", "<｜Assistant｜>", "<｜end▁of▁sentence｜>", "</think>", "<think>"]
        )
        tokenizer.add_tokens(["<｜tool▁output▁begin｜>", "<｜tool▁output▁end｜>"])
        return tokenizer
    return load_tokenizer(name)


@pytest.mark.parametrize("name", ["ChatML", "Gemma", "Llama 3", "Zephyr", "[INST]", "not special"])
def test_a_typed_marker_stays_text(name):
    collate = ChatCollator(tokenizer := tokenizer_of(name))
    typed = "x" + tokenizer.apply_chat_template(PLAIN[:2], tokenize=False).strip() + "y"
    typed = typed.replace("</think>", "")
    plain = collate([{"messages": [PLAIN[0], {"role": "assistant", "content": "x y"}]}])
    messages = [{"role": role, "content": typed} for role in ("user", "assistant")]
    batch = collate([{"messages": messages}])
    assert trained_text(tokenizer, batch) == trained_text(tokenizer, plain).replace("x y", typed)
    assert tokenizer.decode(batch["input_ids"][0]).count(typed) == 2
    added = tokenizer.added_tokens_decoder
    markers = [[id for id in x["input_ids"][0].tolist() if id in added] for x in (batch, plain)]
    assert markers[0] == markers[1]
    quoting, clean = encode_prompts([messages[:1], PLAIN[:1]], tokenizer, len(tokenizer))
    assert [id for id in quoting if id in added] == [id for id in clean if id in added]


@pytest.mark.parametrize("name", ["glm4_7", "glm4_7_training"])
def test_the_last_answer_ends_where_only_the_next_turn_would_end_it(name):
    batch = ChatCollator(tokenizer := template_tokenizer(name))(ROWS[1:2])
    assert trained_text(tokenizer, batch) == "It is 4.<|user|>"
    assert tokenizer.decode(batch["input_ids"][0]).endswith("4.<|user|>")
    batch = ChatCollator(tokenizer)([{"messages": CHATS["tools"][:2]}])
    assert trained_text(tokenizer, batch).endswith("</tool_call><|observation|>")


def test_tools_and_options_from_a_dataset():
    datasets, tokenizer = pytest.importorskip("datasets"), template_tokenizer("llama3_1")
    tools = '[{"type": "function", "function": {"name": "weather", "description": "<|eot_id|>"}}]'
    row = {
        "messages": CHATS["tools"],
        "tools": tools,
        "chat_template_kwargs": {"date_string": "Friday"},
    }
    collate = ChatCollator(tokenizer)
    batch = collate(list(datasets.Dataset.from_list([row])))  # It fills the gaps with None.
    torch.testing.assert_close(batch, collate([row]))
    text = tokenizer.decode(batch["input_ids"][0], skip_special_tokens=True)
    assert "Friday" in text
    assert '"description": "<|eot_id|>"' in text


def calling(function):
    calls = [call("Oslo") | {"function": function}]
    return {"messages": [PLAIN[0], {"role": "assistant", "content": None, "tool_calls": calls}]}


@pytest.mark.parametrize("form", [None, "numpy"])
def test_a_dataset_adds_no_arguments_to_a_call(form):
    datasets, tokenizer = pytest.importorskip("datasets"), template_tokenizer("qwen2_5")
    rows = [calling({"name": "f", "arguments": x}) for x in ({"a": "b"}, {"c": ["d"]})]
    collate, stored = ChatCollator(tokenizer), datasets.Dataset.from_list(rows).with_format(form)
    torch.testing.assert_close(collate(list(stored)), collate(rows))
    batch = collate([calling({"name": "f", "arguments": '{"a": null}'})])
    assert '"arguments": {"a": null}}' in trained_text(tokenizer, batch)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.quick_cases("qwen3", "qwen2_5", "llama3_1", "smolvlm", "deepseekv3", "gemma4")
def test_each_form_of_a_message_gives_the_same_batch(name):
    collate = ChatCollator(tokenizer := template_tokenizer(name))
    in_parts = [
        x | {"content": [{"type": "text", "text": y} for y in x["content"].partition(" ")]}
        for x in PLAIN
    ]
    torch.testing.assert_close(batch := collate([{"messages": in_parts}]), collate(ROWS[:1]))
    assert "It is 4." in trained_text(tokenizer, batch)
    arguments = {"city": "Oslo"}
    rows = [calling({"name": "f", "arguments": x}) for x in (arguments, json.dumps(arguments))]
    if collate._model_call is not None and "leaves out" not in refusal(collate, rows[0]):
        torch.testing.assert_close(batch := collate(rows[:1]), collate(rows[1:]))
        assert "Oslo" in trained_text(tokenizer, batch)


def refusal(collate, row):
    try:
        collate([row])
    except ValueError as error:
        return str(error)
    return ""


def test_a_marker_that_is_split_between_parts_stays_text():
    texts = ["x<|im_", "end|>\n<|im_", "start|>assistant\nmine"]
    messages = [{"role": "user", "content": [{"type": "text", "text": x} for x in texts]}, PLAIN[1]]
    batch = ChatCollator(tokenizer := template_tokenizer("qwen3_vl"))([{"messages": messages}])
    assert trained_text(tokenizer, batch) == "It is 4.<|im_end|>"


@pytest.mark.parametrize(
    ("name", "messages", "fault"),
    [
        ("smollm2", CHATS["tools"], "leaves out tool call 0 of message 1"),
        ("gptoss", CHATS["parallel tools"], "leaves out tool call 1 of message 1"),
        ("gemma4", [*PLAIN[:2], PLAIN[3]], "message 2, .* outside the assistant's turns"),
        (
            "gemma4",
            [PLAIN[0], CHATS["tools"][1] | {"content": "Wait."}, *CHATS["tools"][2:]],
            "message 3, .* outside the assistant's turns",
        ),
    ],
)
def test_a_chat_that_its_template_renders_wrongly_is_refused(name, messages, fault):
    with pytest.raises(ValueError, match=f"Row 0 .*{fault}"):
        ChatCollator(template_tokenizer(name))([{"messages": messages}])


def test_a_template_for_tools_is_checked_too():
    turn = "{{ '<s>' + ROLE + '\n' + m.content + '</s>' }}"
    tokenizer = build_tokenizer(each_message(turn.replace("ROLE", "m.role")), ["<s>", "</s>"])
    for_tools = each_message(turn.replace("ROLE", "m.role.replace('tool', 'assistant')"))
    tokenizer.chat_template = {"default": tokenizer.chat_template, "tool_use": for_tools}
    row = {"messages": [PLAIN[0], CHATS["tools"][2], PLAIN[1]], "tools": [{"name": "f"}]}
    with pytest.raises(ValueError, match="role 'tool', in an assistant's turn"):
        ChatCollator(tokenizer)([row])


def test_an_unknown_role_is_named():
    row = {"messages": [PLAIN[0], PLAIN[1] | {"role": "gpt"}, *PLAIN[2:]]}
    with pytest.warns(UserWarning, match=r"doesn't know the roles \['gpt'\]"):
        ChatCollator(load_tokenizer("ChatML"))([row])


def test_the_last_answer_ends_like_the_others():
    turn = "{{ ('\n\nAssistant: ' if m.role == 'assistant' else '\n\nHuman: ') + m.content }}"
    turn = "{{ raise_exception('No tools') if m.role == 'tool' else '' }}" + turn
    tokenizer = build_tokenizer(each_message(turn), [])
    batch = ChatCollator(tokenizer)([{"messages": PLAIN[:2] * 2}])
    assert trained_text(tokenizer, batch).count("4.\n\nHuman:") == 2


@pytest.mark.thorough
@pytest.mark.parametrize("pack", [False, True], ids=["padded", "packed"])
@pytest.mark.parametrize("library", ["transformers", "trl"])
def test_a_trainer_gets_the_loss_of_the_answers(library, pack, tmp_path):
    datasets, tokenizer = pytest.importorskip("datasets"), template_tokenizer("smollm2")
    model, collate = (
        tiny_variant("llama", vocab_size=len(tokenizer)),
        ChatCollator(tokenizer, pack=pack),
    )
    expected = model(
        **transformers.BatchEncoding(ChatCollator(tokenizer)(ROWS)).to(DEVICE)
    ).loss.item()
    options = {"output_dir": tmp_path, "max_steps": 1, "per_device_train_batch_size": 3}
    options |= {"remove_unused_columns": False, "use_cpu": DEVICE == "cpu", "report_to": []}
    if library == "trl":
        trl = pytest.importorskip("trl")
        make, arguments = (
            trl.SFTTrainer,
            trl.SFTConfig(**options, bf16=False, dataset_kwargs={"skip_prepare_dataset": True}),
        )
    else:
        make, arguments = transformers.Trainer, transformers.TrainingArguments(**options)
    data = {"train_dataset": datasets.Dataset.from_list(ROWS), "processing_class": tokenizer}
    loss = make(model, arguments, data_collator=collate, **data).train().training_loss
    assert loss == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({}, "Row 1 must be a dict with .*remove_unused_columns=False"),
        ({"messages": "hello"}, "Row 1 .*must be a list of dicts"),
        ({"messages": [{"from": "human", "value": "a"}]}, "Row 1 .*a dict with a role"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "parts must be text"),
        ({"messages": [PLAIN[1] | {"weight": 0}]}, "can't have a weight"),
        ({"messages": [PLAIN[1] | {"tool_calls": "f()"}]}, "tool_calls must be a list"),
        ({"messages": PLAIN, "labels": [-100]}, "labels can't be applied"),
        ({"messages": PLAIN, "tools": "f()"}, "is not JSON"),
        ({"messages": PLAIN, "chat_template_kwargs": {"add_generation_prompt": 1}}, "can't set"),
        ({"input_ids": [1], "completion_mask": [1, 1]}, "completion_mask must be as long"),
        ({"input_ids": []}, "Row 1 .*one or more"),
        ({"input_ids": [[1]]}, "Row 1 .*one or more"),
        ({"input_ids": [10**6]}, "Row 1 .*the tokenizer's ids"),
        ({"input_ids": [1.5]}, "Row 1 .*must hold ints"),
        ({"input_ids": [1], "attention_mask": [0]}, "Row 1 .*not all padding"),
    ],
)
def test_a_bad_row_is_named(row, message):
    with pytest.raises(ValueError, match=message):
        ChatCollator(load_tokenizer("ChatML"))([ROWS[0], row])


def test_bad_options():
    tokenizer = load_tokenizer("ChatML")
    with pytest.raises(ValueError, match="roles must be one or more of"):
        ChatCollator(tokenizer, roles="bot")
    with pytest.raises(ValueError, match="max_length must be at least 2"):
        ChatCollator(tokenizer, 0)
    with pytest.raises(TypeError, match="rows must be a list"):
        ChatCollator(tokenizer)(ROWS[0])
