"""The examples, and the code in the manual, run as written."""

import json
import re
import runpy
from pathlib import Path

import pytest
import torch

from safeops import watch

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ENGINE_GRAPHS = 3 if torch.cuda.is_available() else 0


def run_example(name, graphs):
    """It draws no finding from `watch`, and compiles that many graphs."""
    pytest.importorskip("transformers")
    with watch() as report:
        example = runpy.run_path(str(ROOT / "docs" / "examples" / name))
    report.raise_if_any()
    assert report.graphs == graphs
    return example


@pytest.mark.slow
@pytest.mark.download
def test_grpo_shortens_the_answers():
    lengths = run_example("grpo.py", graphs=ENGINE_GRAPHS)["lengths"]
    assert lengths[-1] < 0.8 * lengths[0]


@pytest.mark.slow
@pytest.mark.download
def test_speculative_decoding_gives_stock_tokens_in_fewer_steps():
    example = run_example("speculative.py", graphs=1)
    model, options = example["model"], {"max_new_tokens": example["NEW_TOKENS"], "do_sample": False}
    for prompt, text in zip(example["prompts"], example["texts"], strict=True):
        stock = model.generate(torch.tensor([prompt], device=model.device), **options)
        assert text == stock[0].tolist()
    assert example["steps"] < max(map(len, example["answers"]))


@pytest.mark.download
def test_label_chat_recovers_the_messages():
    example = run_example("label_chat.py", graphs=1)
    assert example["messages"] == [message["content"] for message in example["CHAT"]]


@pytest.mark.slow
def test_the_hybrid_model_learns_to_recall_and_an_engine_runs_it():
    assert run_example("hybrid.py", graphs=1 + ENGINE_GRAPHS)["recalled"] >= 0.99


@pytest.mark.slow
@pytest.mark.download
def test_fine_tuning_on_packed_chats_teaches_the_json():
    example = run_example("finetune_json.py", graphs=ENGINE_GRAPHS)
    assert example["people"] == [json.loads(chat[-1]["content"]) for chat in example["chats"]]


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
