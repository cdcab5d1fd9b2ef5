"""The examples, and the code in the manual, run as written."""

import re
import runpy
from pathlib import Path

import pytest
import torch

from safeops import PageAllocator, segment_fsm, watch
from safeops.fsm import reference
from tests.helpers import spy

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_example(name, graphs):
    """It draws no finding from `watch`, and compiles that many graphs."""
    pytest.importorskip("transformers")
    with watch() as report:
        example = runpy.run_path(str(ROOT / "docs" / "examples" / name))
    report.raise_if_any()
    assert report.graphs == graphs
    return example


@pytest.mark.download
@pytest.mark.slow
def test_chat_gives_stock_tokens_from_one_graph():
    example = run_example("chat.py", graphs=1)
    batch, answers, tokenizer = example["batch"], example["answers"], example["tokenizer"]
    assert len(set(batch.attention_mask.sum(1).tolist())) == 3
    stock = example["model"].generate(**batch, max_new_tokens=answers.shape[1], do_sample=False)
    new = stock[:, batch.input_ids.shape[1] :]
    assert torch.equal(answers[:, : new.shape[1]], new)
    assert "Paris" in tokenizer.decode(answers[1])

    ids = tokenizer.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"]) + tokenizer.encode("\n")
    expected = reference.segment_fsm(stock, *([marker] for marker in ids))
    assert all(map(torch.equal, segment_fsm(stock, *ids), expected))


def run_serving_example(name):
    """It gives the tokens that `generate` gives each prompt alone, from one graph."""
    example = run_example(name, graphs=1)
    model, options = example["model"], {"max_new_tokens": example["NEW_TOKENS"], "do_sample": False}
    for prompt, text in zip(example["prompts"], example["texts"], strict=True):
        stock = model.generate(torch.tensor([prompt], device=model.device), **options)
        assert text == stock[0].tolist()
    return example


@pytest.mark.slow
@pytest.mark.download
def test_continuous_batching_preempts_and_leaks_no_page():
    with spy(PageAllocator, "fork") as fork:
        example = run_serving_example("continuous_batching.py")
    assert fork.call_count > len(example["prompts"])  # some request had to start again
    example["pages"].free("system")
    assert example["pages"].free_pages == example["pages"].num_pages


@pytest.mark.slow
@pytest.mark.download
def test_speculative_decoding_saves_steps():
    example = run_serving_example("speculative.py")
    assert example["steps"] < max(map(len, example["answers"]))


@pytest.mark.download
def test_label_chat_recovers_the_messages():
    example = run_example("label_chat.py", graphs=1)
    assert example["messages"] == [message["content"] for message in example["CHAT"]]


@pytest.mark.slow
def test_the_hybrid_model_learns_to_recall_and_decodes_from_one_graph():
    assert run_example("hybrid.py", graphs=2)["recalled"] >= 0.99  # the other graph trains


def as_parameter(page):
    marks = [pytest.mark.download] if ".from_pretrained(" in page.read_text() else []
    marks += [pytest.mark.thorough] if "aoti_compile_and_package(" in page.read_text() else []
    return pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", [*map(as_parameter, PAGES)])
def test_code_runs_and_links_resolve(page):
    text, names = page.read_text(), {}
    for code in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        exec(compile(code, str(page), "exec"), names)
    links = re.findall(r"\]\((?!https?:)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []
