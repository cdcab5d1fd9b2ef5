import re
import subprocess
import sys

import pytest

SUITE = """
import sys

import pytest


def test_torch_is_not_imported_for_other_tests():
    assert "torch" not in sys.modules


def run(function):
    import torch

    return torch.compile(function, backend="eager")(torch.ones(2))


@pytest.mark.safeops_watch(compare=True)
def test_clean():
    run(lambda x: x + 1)


@pytest.mark.safeops_watch
def test_broken():
    run(lambda x: x + x.sum().item())


@pytest.mark.safeops_watch
def test_failing():
    assert run(lambda x: x + len(x.nonzero().tolist())).sum() == 0


@pytest.mark.safeops_watch
def test_idle():
    pass


@pytest.mark.safeops_watch(max_nodes=0)
def test_misused():
    pass
"""


@pytest.mark.thorough
def test_the_marker(tmp_path):
    (tmp_path / "test_suite.py").write_text(SUITE)
    options = ["--strict-markers", "--disable-plugin-autoload", "-p", "pytest_safeops", "-rA"]
    command = [sys.executable, "-m", "pytest", *options, "-o", "addopts="]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "4 failed, 2 passed" in output, output
    sections = dict(zip(*[iter(re.split(r"_+ test_(\w+) _+\n", output)[1:])] * 2, strict=True))
    assert "graph_break: " in sections["broken"]
    assert "graph_break: " in sections["failing"]
    assert "Nothing was compiled" in sections["idle"]
    assert "max_nodes" in sections["misused"]
