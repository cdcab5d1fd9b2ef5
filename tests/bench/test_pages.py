"""The manual's figures are those of the results files, and its tolerances those of the tests."""

import json
import re
import shutil
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import pytest
import torch

from safeops_bench.harness.results import Run
from safeops_bench.harness.tolerance import TOLERANCE

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "benchmarks.md").read_text(encoding="utf-8")


@pytest.fixture
def update_docs():
    spec = spec_from_file_location("update_docs", ROOT / "benchmarks" / "update_docs.py")
    spec.loader.exec_module(module := module_from_spec(spec))
    return module


def test_the_page_is_not_stale(update_docs):
    assert update_docs.updated(PAGE) == PAGE, "Run python benchmarks/update_docs.py."
    assert set(re.findall(r"<!-- table (\S+) -->", PAGE)) == set(update_docs.TABLES)


def test_a_table_follows_its_file(update_docs, tmp_path):
    region = "Before\n<!-- table cpu-fsm -->\n{}<!-- end -->\nAfter\n"
    shutil.copy(update_docs.RESULTS / "cpu-fsm.json", saved := tmp_path / "cpu-fsm.json")
    update_docs.RESULTS = tmp_path
    run = Run.from_json(saved.read_text())
    run.results[0].ours.wall.median_ms = 4321.0
    saved.write_text(run.to_json())
    assert "| 4,321 |" in update_docs.updated(region.format("stale\n"))
    saved.unlink()
    assert update_docs.updated(region.format("stale\n")) == region.format("")


def test_stored_results_load_and_keep_their_format():
    for path in (ROOT / "benchmarks" / "results").glob("*.json"):
        saved = json.loads(path.read_text())
        again = json.loads(Run.from_json(path.read_text()).to_json())
        assert (again, list(again)) == (saved, list(saved)), path.name


def test_the_plots_can_be_drawn(update_docs, tmp_path):
    pytest.importorskip("matplotlib")
    update_docs.draw_plots(tmp_path)
    assert (tmp_path / "headline.png").read_bytes().startswith(b"\x89PNG")
    assert "where loop, unrolled" in (tmp_path / "compile-time.svg").read_text(encoding="utf-8")


def test_the_documented_tolerances_are_the_ones_in_use():
    page = (ROOT / "docs" / "linear-attention.md").read_text(encoding="utf-8")
    (table,) = re.findall(r"^\|((?: *b?float\d+ *\|)+)\n.*\n\|(.*)\|$", page, re.MULTILINE)
    names, bounds = (row.replace("|", " ").split() for row in table)
    documented = {getattr(torch, x): float(y) for x, y in zip(names, bounds, strict=True)}
    assert {torch.float64: TOLERANCE[torch.float64]} | documented == TOLERANCE  # it may omit that
