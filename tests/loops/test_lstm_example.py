import runpy
from pathlib import Path

import pytest
import torch

from safeops import watch
from tests.helpers import DEVICE
from tests.loops.plain import assert_same, compile_counting, plain_scan

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "lstm.py"


@pytest.mark.slow
def test_it_has_the_python_loops_gradients_and_trains_in_one_graph():
    example = runpy.run_path(str(EXAMPLE))
    model = example["LSTM"](1, 16).to(DEVICE)
    compiled, graphs = compile_counting(model, "inductor", fullgraph=True, dynamic=True)

    with watch() as report:
        for length in (21, 5, 30):
            x, zeros = torch.randn(8, length, 1, device=DEVICE), torch.zeros(8, 16, device=DEVICE)
            _, hidden = plain_scan(model.cell, (zeros, zeros), model.from_input(x), dim=1)
            assert_same(compiled(x), model.head(hidden), list(model.parameters()))
        losses = example["train"](compiled, 60, DEVICE)
    report.raise_if_any()
    assert losses[-1] < losses[0] / 10
    assert len(graphs) == 1
