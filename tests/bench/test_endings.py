"""What is left of a run after Ctrl-C, or when its output can't be written."""

import io
import json
import sys

import pytest

from safeops_bench import cli, suites
from safeops_bench.__main__ import main
from safeops_bench.harness import measure
from tests.helpers import run_python

FSM = ["fsm", "--device", "cpu", "--length", "8"]


def interrupt(*_, **__):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (cli, "parse"),
        (measure, "copy_bandwidth"),
        (suites.COMMANDS["fsm"], "cases"),
        (measure, "wall"),
    ],
    ids=["parse", "bandwidth", "reference", "timing"],
)
def test_ctrl_c_before_any_result(owner, name, monkeypatch, capsys):
    monkeypatch.setattr(owner, name, interrupt)
    assert main(FSM) == 130
    printed = capsys.readouterr()
    assert (printed.out, printed.err.splitlines()[-1]) == ("", "safeops-bench: interrupted.")


def test_ctrl_c_while_torch_is_imported():
    script = """
import sys
class Interrupt:
    def find_spec(name, *_):
        if name == "torch":
            raise KeyboardInterrupt
sys.meta_path.insert(0, Interrupt)
from safeops_bench.__main__ import main
print(main([]))
"""
    assert run_python("-c", script) == "130\n"


def test_ctrl_c_shows_the_results_so_far_and_replaces_no_file(monkeypatch, tmp_path, capsys):
    def once(*args, original=measure.compare):
        result = original(*args)
        monkeypatch.setattr(measure, "wall", interrupt)
        return result

    saved = tmp_path / "run.json"
    saved.write_text("an earlier run")
    monkeypatch.setattr(measure, "compare", once)
    assert main(["linear", "--device", "cpu", "--json", str(saved)]) == 130
    assert "linear_attention" in capsys.readouterr().out
    assert saved.read_text() == "an earlier run"


def test_the_table_in_ascii(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(raw := io.BytesIO(), "ascii"))
    assert main(FSM) == 0
    assert b"segment_fsm" in raw.getvalue()


def test_results_are_saved_although_stdout_is_closed(monkeypatch, tmp_path):
    with (tmp_path / "stdout").open("w") as closed:
        monkeypatch.setattr(sys, "stdout", closed)
    with pytest.raises(ValueError, match="closed file"):
        main([*FSM, "--json", str(saved := tmp_path / "run.json")])
    assert [x["block"] for x in json.loads(saved.read_text())["results"]] == ["segment_fsm"]
