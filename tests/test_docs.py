"""The examples, and the code in the manual, run as written."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from torch._dynamo.utils import counters

from safeops import segment_fsm
from safeops.fsm import reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_example(name):
    pytest.importorskip("transformers")
    return runpy.run_path(str(ROOT / "docs" / "examples" / name))


@pytest.mark.download
def test_chat_gives_stock_tokens_from_one_graph():
    counters.clear()
    example = run_example("chat.py")
    assert counters["stats"]["unique_graphs"] == 1

    batch, answers, tokenizer = example["batch"], example["answers"], example["tokenizer"]
    assert len(set(batch.attention_mask.sum(1).tolist())) == 3
    stock = example["model"].generate(**batch, max_new_tokens=answers.shape[1], do_sample=False)
    new = stock[:, batch.input_ids.shape[1] :]
    assert torch.equal(answers[:, : new.shape[1]], new)
    assert "Paris" in tokenizer.decode(answers[1])

    ids = tokenizer.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"]) + tokenizer.encode("\n")
    expected = reference.segment_fsm(stock, *([marker] for marker in ids))
    assert all(map(torch.equal, segment_fsm(stock, *ids), expected))


@pytest.mark.download
def test_label_chat_recovers_the_messages():
    example = run_example("label_chat.py")
    assert example["messages"] == [message["content"] for message in example["CHAT"]]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_runs_and_links_resolve(page):
    text, names = page.read_text(), {}
    for code in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        exec(compile(code, str(page), "exec"), names)
    links = re.findall(r"\]\((?!https?:)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []
