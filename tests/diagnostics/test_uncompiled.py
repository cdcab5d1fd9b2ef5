import copy
import inspect
import pickle
import sys

import pytest
import torch
from torch import nn

from safeops import watch
from tests.diagnostics.watching import assert_at, assert_clean, only, trace
from tests.helpers import DEVICE, tiny_model


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 2)

    def forward(self, x):
        return self.linear(x).sin()

    def roll_out(self, x, steps=2):
        return [x := self(x) for _ in range(steps)]

    def encode(self, x):
        return self.linear(x)

    def project(self, x):
        return x @ self.linear.weight

    def count(self, _):
        return sum(x.numel() for x in self.parameters())


@pytest.mark.parametrize("name", ["roll_out", "encode", "project"])
def test_a_method_of_a_compiled_module(name):
    def program():
        model = trace(Model())
        model(torch.ones(2))
        getattr(model, name)(torch.ones(2))

    with watch() as report:
        program()
    finding = only(report, "not_compiled")
    assert f"`{name}` ran wholly uncompiled" in finding.message
    assert_at(finding, program, "getattr(model, name)")
    assert sys.getprofile() is None


@pytest.mark.thorough
def test_generate():
    pytest.importorskip("transformers")
    model, prompt = tiny_model(), torch.randint(3, 97, (1, 4), device=DEVICE)
    with watch() as report:
        tokens = torch.compile(model).generate(prompt, max_new_tokens=3)
    assert "safeops.Engine" in only(report, "not_compiled").message
    assert torch.equal(tokens, model.generate(prompt, max_new_tokens=3))


def test_methods_that_compute_nothing_or_reach_compiled_code_are_clean():
    with watch() as report:
        model = trace(original := Model())
        original(torch.ones(2))  # as a reference
        assert model.count(None) == 6
        assert inspect.signature(model.roll_out) == inspect.signature(original.roll_out)
        trace(model.encode, fullgraph=True)(torch.ones(2))
        trace(lambda x: model.project(x), fullgraph=True)(torch.ones(2))
        model.train(), model.state_dict(), model(torch.ones(2)), original(torch.ones(2))
        original.compile(backend="eager")
        model.roll_out(torch.ones(2))
        torch.compiler.disable(Model()).encode(torch.ones(2))
    assert_clean(report)


def test_a_result_that_is_thrown_away():
    def program():
        torch.compile(Model())

    with watch() as report:
        program()
    assert_at(only(report, "not_compiled"), program, "torch.compile")


def test_only_the_original_is_called():
    def program():
        compiled = torch.compile(model)
        return compiled, model(torch.ones(2)), copy.deepcopy(model), pickle.dumps(model)

    model = Model()
    with watch() as report:
        program()
    assert_at(only(report, "not_compiled"), program, "model(torch.ones(2))")
    assert model._compiled_call_impl is None


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_module_can_be_copied_before_its_first_call(duplicate):
    with watch():
        compiled = torch.compile(cell := nn.GRU(2, 2))
        other, seen = duplicate(cell), []
        other.forward = seen.append
        other(compiled)
    assert seen == [compiled]
    assert other._compiled_call_impl is None


def test_a_failure_that_is_suppressed():
    def backend(*_):
        raise RuntimeError("no such kernel")

    with torch._dynamo.config.patch(suppress_errors=True), watch() as report:
        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(2))
    assert "no such kernel" in only(report, "not_compiled").message
