import pickle
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from safeops import watch
from tests.diagnostics.watching import assert_at, assert_clean, only, trace


class Tagged(nn.Module):
    def __init__(self, tag):
        super().__init__()
        self.tag = tag

    def forward(self, x):
        x = x.sin()
        return x + len(str(self.tag))


@pytest.mark.parametrize("tags", [(1, 2, 3), ("a", "b", "c")])
def test_an_attribute(tags):
    with watch() as report:
        for tag in tags:
            trace(Tagged(tag))(torch.ones(3))
    finding = only(report, "recompile")
    assert f"2 times: `self.tag` went from {tags[1]!r} to {tags[2]!r}" in finding.message
    assert_at(finding, Tagged, "len(str(self.tag))")


def test_a_shape_that_isnt_allowed_to_be_dynamic():
    def double(x, y):
        x = x.sin()
        return x, 2 * y

    step = trace(double, dynamic=False)
    with watch() as report:
        for length in (3, 4):
            step(torch.ones(2), torch.ones(2, length))
    finding = only(report, "recompile")
    assert "`y`'s size along axis 1 went from 3 to 4" in finding.message
    assert_at(finding, double, "2 * y")


def test_a_size_that_the_code_loops_over():
    step = trace(lambda x: sum(x[n] for n in range(len(x))))
    with watch() as report:
        for length in (3, 4, 5):
            step(torch.ones(length))
    assert "dynamic=True" in only(report, "recompile").message


def test_a_list_that_grows():
    step, history = trace(lambda history: torch.cat(history)), []
    with watch() as report:
        for _ in range(4):
            history.append(torch.ones(2))
            step(history)
    assert "`len(history)` went from 3 to 4" in only(report, "recompile").message


def test_a_dtype():
    step = trace(lambda x: x.sin())
    with watch() as report:
        step(torch.ones(2)), step(torch.ones(2).double())
    assert "`x`'s dtype went from Float to Double" in only(report, "recompile").message
    assert pickle.loads(pickle.dumps(report)).to_dict() == report.to_dict()


def test_reaching_the_limit_is_said():
    with watch() as report:
        for tag in range(12):
            trace(Tagged(tag))(torch.ones(3))
    assert "new cases run uncompiled" in only(report, "recompile").message


@pytest.mark.parametrize("lengths", [(3, 4, 5, 6), (7, 1, 1, 9, 0), (1, 5, 6)])
def test_going_over_to_a_dynamic_shape_is_normal(lengths):
    step = trace(lambda x: x.sin())
    with watch() as report:
        for length in lengths:
            step(torch.ones(2, length))
    assert report.graphs > 1
    assert_clean(report)


def test_going_over_to_a_dynamic_number_is_normal():
    step = trace(lambda x, n, rate: x * n + rate)
    with watch() as report:
        for n in range(2, 8):
            step(torch.ones(2), n, n / 7)
    assert_clean(report, graphs=2)


def test_modes_flags_and_optional_arguments_are_normal():
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout())
    step = trace(lambda x, bias=None: model(x) if bias is None else model(x) + bias)
    with watch() as report:
        step(torch.ones(2)), step(torch.ones(2), torch.ones(2))
        model.eval()
        step(torch.ones(2))
        with torch.no_grad():
            step(torch.ones(2))
    assert_clean(report, graphs=4)


def test_text_that_looks_like_a_guard_or_an_escape_stays_text():
    with watch() as report:
        for tag in ("a is None", "\x1b[2J == True"):
            trace(Tagged(tag))(torch.ones(3))
    assert "\x1b" not in str(report)
    assert "`self.tag` went from 'a is None'" in only(report, "recompile").message


def test_going_over_to_a_dynamic_stride_is_normal():
    step = trace(lambda x: x + 1)
    with watch() as report:
        for length in range(5, 9):
            step(torch.ones(2, length)[:, :3])
    assert_clean(report, graphs=2)


def test_another_model_may_take_other_tensors_but_the_same_one_may_not():
    linear, convolution = trace(nn.Linear(4, 4)), trace(nn.Conv1d(2, 2, 1))
    with watch() as report:
        linear(torch.ones(2, 4)), convolution(torch.ones(1, 2, 3)), linear(torch.ones(5, 4))
        assert_clean(report, graphs=3)
        linear(torch.ones(2, 2, 2, 4))
    assert "rank went from 2 to 4" in only(report, "recompile").message


def test_a_layers_index_is_named_even_if_another_guard_fails_first():
    class Layer(nn.Module):
        def forward(self, x, cache):
            return x + 1 if cache.started[self.index] else x - 1

    cache = SimpleNamespace(started=[False] * 12)
    with watch() as report:
        for index in range(12):
            layer = Layer()
            layer.index = index
            trace(layer)(torch.ones(2), cache)
            cache.started[index] = True
    finding = only(report, "recompile")
    assert "`self.index` went from 6 to 7. It has reached torch's limit" in finding.message
    assert_at(finding, Layer, "cache.started[")


@pytest.mark.parametrize(
    ("item", "is_history"), [(torch.ones(2), True), (1, False), ("a", False)], ids=str
)
def test_only_a_history_of_tensors_is_sent_to_a_cache(item, is_history):
    step, items = trace(lambda x, items: x + sum(y if torch.is_tensor(y) else 1 for y in items)), []
    with watch() as report:
        for _ in range(4):
            items.append(item)
            step(torch.ones(2), items)
    message = only(report, "recompile").message
    assert ("KVCache" in message) == ("Fix:" in message) == is_history


@pytest.mark.parametrize("cured", [False, True])
def test_a_hook_that_collects_activations(cured):
    def collect(module, inputs, output):
        activations.append(output.detach())

    model, activations = nn.Sequential(nn.Linear(2, 2), nn.ReLU()), []
    model[0].register_forward_hook(collect)
    step = trace(lambda x: model(x))
    with watch() as report:
        for _ in range(4):
            step(torch.ones(2))
            if cured:
                activations.clear()
    if cured:
        return assert_clean(report, graphs=1)
    finding = only(report, "recompile")
    assert "3 times: `len(activations)` went from 2 to 3" in finding.message
    assert "Fix: If it only collects them, take them out" in finding.message
    return assert_at(finding, collect, "append")


@pytest.mark.parametrize("lengths", [3, 4])
def test_a_dict_that_keeps_growing(lengths):
    step, terms = trace(lambda terms: sum(terms.values())), {}
    with watch() as report:
        for n in range(lengths):
            terms[str(n)] = torch.ones(2)
            step(terms)
    if lengths == 3:  # as with a few optional keys
        return assert_clean(report, graphs=3)
    assert "`len(terms)` went from 3 to 4" in only(report, "recompile").message
    return None


def test_a_wrapped_module_and_a_hooks_object_have_their_own_names():
    class Collector(list):
        def add(self, module, inputs):
            self.append(inputs[0])

    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    model[1].register_forward_pre_hook(Collector().add)
    with watch() as report:
        for _ in range(3):
            trace(model)(torch.ones(2))
    message = only(report, "recompile").message
    assert message.startswith("`Sequential` compiled again, 2 times: `len(<Collector>)` went")


def test_a_decorator_that_gets_other_arguments_is_normal():
    def wrapper(*args):
        return sum(args)

    with watch() as report:
        for count in (2, 3):
            trace(wrapper)(*torch.ones(count, 2))
    assert_clean(report, graphs=2)


LIBRARY = """
import torch

class Layer(torch.nn.Module):
    def forward(self, x):
        x = x + len(str(self.index))
        x = x + x.sum().item()
        return x * x.max().item()
"""


def test_a_librarys_own_faults_are_grouped_and_the_callers_are_not(tmp_path, monkeypatch):
    (tmp_path / "some_library.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("site.getusersitepackages", lambda: str(tmp_path))
    from some_library import Layer

    with watch() as report:
        for index, dtype in [(1, torch.float32), (2, torch.float32), (2, torch.float64)]:
            (layer := Layer()).index = index
            trace(layer)(torch.ones(2, dtype=dtype))
    groups = {finding.kind: finding for finding in report.findings if finding.library}
    assert groups.keys() == {"graph_break", "recompile"}
    assert groups["graph_break"].message.startswith("2 places in the code of some_library.")
    assert "`self.index` went from 1 to 2" in groups["recompile"].message
    assert all("Fix:" not in x.message and x.file == __file__ for x in groups.values())
    assert all("dtype" in x.message for x in report.findings if not x.library)
    assert len(report.findings) > 2
