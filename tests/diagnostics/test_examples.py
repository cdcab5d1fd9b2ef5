"""Each broken example draws its findings, and its cure none."""

import runpy
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from safeops import watch
from safeops.diagnostics import UnrolledLoopError

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
FINDINGS = {
    "moving_input": {"moving_input": "`cache.reserved_indices`"},
    "mismatch": {"mismatch": "example.attend_chunk"},
    "wrong_gradient": {"mismatch": "differs is `dropout`, in the backward pass"},
    "unrolled_loop": {"unrolled_loop": "for token in tokens.unbind(1)"},
    "recompile": {"recompile": "`self.layer_idx` went from 2 to 3"},
    "silent_slowdown": {"graph_break": "if (tokens == 0).all()", "cudagraph_skipped": "`counts`"},
}


def check(folder, name, compare=True):
    stopped = (folder, name) == ("broken", "unrolled_loop")
    with pytest.raises(UnrolledLoopError) if stopped else nullcontext(), watch(compare) as report:
        runpy.run_path(str(EXAMPLES / folder / f"{name}.py"))
    assert not report.unchecked
    return report


def test_every_example_is_listed():
    for folder in ("broken", "cured"):
        assert {path.stem for path in (EXAMPLES / folder).glob("*.py")} == set(FINDINGS)


@pytest.mark.quick_cases("moving_input")
@pytest.mark.parametrize("name", FINDINGS)
def test_broken(name):
    findings = check("broken", name).findings
    assert sorted(finding.kind for finding in findings) == sorted(FINDINGS[name])
    for finding in findings:
        assert FINDINGS[name][finding.kind] in finding.message
        assert finding.file == str(EXAMPLES / "broken" / f"{name}.py")
        assert len(finding.message.splitlines()) <= 4


@pytest.mark.quick_cases("moving_input")
@pytest.mark.parametrize("name", FINDINGS)
def test_cured(name):
    report = check("cured", name)
    report.raise_if_any()
    assert report.graphs == 1
    assert report.code_paths


@pytest.mark.cuda
def test_real_recordings_are_counted():
    broken = check("broken", "moving_input", compare=False)
    assert broken.recordings > 30
    assert f"{broken.recordings} recordings so far" in broken.findings[0].message
    for name in ("moving_input", "silent_slowdown"):
        torch.compiler.reset()
        assert check("cured", name, compare=False).recordings == 1


@pytest.mark.cuda
def test_a_real_skip_names_the_input():
    report = check("broken", "silent_slowdown", compare=False)
    (skip,) = (finding for finding in report.findings if finding.kind == "cudagraph_skipped")
    assert skip.message.startswith("CUDA graphs are skipped, because the graph writes to `counts`")
