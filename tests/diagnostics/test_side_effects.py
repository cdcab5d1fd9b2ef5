"""What eager mode does and compiled code leaves out: hooks, and Python's side effects."""

import collections
import functools
import random
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import Tensor, nn

from safeops import watch
from safeops.diagnostics.compare.objects import contents, restore
from tests.diagnostics.watching import assert_at, assert_clean, only, trace


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 2)

    def forward(self, x):
        return self.linear(x).sin()


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "module_forward"])
@pytest.mark.filterwarnings("ignore:Using `torch.compile")
def test_a_hook_that_is_added_late(kind):
    def record(module, *_):
        seen.append(module)

    block, seen, x = Block(), [], torch.ones(2, requires_grad=True)
    step = trace(block)
    with watch() as report:
        step(x)
        assert not report.findings
        owner = nn.modules.module if kind.startswith("module") else block.linear
        with getattr(owner, f"register_{kind}_hook")(record):
            step(x).sum().backward()
    assert block.linear not in seen
    finding = only(report, "mismatch")
    assert "hook `record` never runs for `self.linear`" in finding.message
    assert_at(finding, Block, "self.linear(x)")


def test_a_hook_on_one_of_the_layers_that_share_a_graph():
    blocks = [Block(), Block()]
    blocks[1].linear.register_forward_hook(lambda *_: None)
    with watch() as report:
        for block in blocks:
            trace(block)(torch.ones(2))
    only(report, "mismatch")


@pytest.mark.parametrize("cure", ["early", "outermost", "second", "reset", "guards"])
def test_a_hook_that_runs_is_clean(cure):
    block, seen = Block(), []
    step, hooked = trace(block), block if cure == "outermost" else block.linear
    if cure == "second":
        hooked.register_forward_hook(lambda *_: None)
    with torch._dynamo.config.patch(skip_nnmodule_hook_guards=cure != "guards"), watch() as report:
        if cure != "early":
            step(torch.ones(2))
        hooked.register_forward_hook(lambda *_: seen.append(1))
        if cure == "reset":
            torch.compiler.reset()
        step(torch.ones(2))
    assert seen == [1]
    assert_clean(report)


def test_an_op_that_is_dead_code():
    seen = []

    @torch.library.custom_op("safeops_test::log", mutates_args=())
    def log(x: Tensor) -> None:
        seen.append(x)

    log.register_fake(lambda x: None)
    with watch() as report:
        torch.compile(lambda x: (log(x), x + 1), backend="aot_eager")(torch.ones(2))
    assert not seen
    assert "`safeops_test.log` never runs" in only(report, "mismatch").message


def unfinished_generator(state):
    def numbers():
        try:
            yield 1
        finally:
            state.calls += 1  # dropped

    return lambda x: x + next(numbers())


def allowed_in_graph(state):
    @torch.compiler.allow_in_graph
    def double(x):
        state.calls += 1  # dropped
        return 2 * x

    return lambda x: double(x) + 1


def formatted(state):
    class Counted:
        def __repr__(self):
            state.calls += 1  # dropped
            return "counted"

    counted = Counted()
    return lambda x: (x + 1, f"{counted}")[0]


class State:
    calls = 0


@pytest.mark.parametrize("make", [unfinished_generator, allowed_in_graph, formatted])
def test_a_dropped_side_effect_is_found_and_not_made_up_for(make):
    def count():
        step = torch.compile(make(state := State()), backend="aot_eager")
        for _ in range(9):
            step(torch.ones(2))
        return state.calls

    unwatched = count()
    torch.compiler.reset()
    with watch(compare=True) as report:
        assert count() == unwatched
    if unwatched == 9:  # this torch keeps it
        assert make in (unfinished_generator, formatted)
        return assert_clean(report)
    finding = only(report, "mismatch")
    assert "After the call, `state.calls` is " in finding.message
    assert finding.stage == "tracing"
    return assert_at(finding, make, "# dropped")


def test_the_order_of_keys_is_a_side_effect_too():
    def touch(x, recent):
        recent.move_to_end("a")
        return x + 1

    with watch(compare=True) as report:
        trace(touch)(torch.ones(2), recent := collections.OrderedDict(a=1, b=2))
    is_dropped = list(recent) == ["a", "b"]
    found = [x for x in report.findings if x.kind != "graph_break"]  # torch 2.16 breaks there
    assert ["`list(recent)[0]` is 'a'" in x.message for x in found] == [True] * is_dropped


def test_a_result_that_tracing_gets_wrong(monkeypatch):
    def scaled(x):
        x = x.sin()
        x = x * factor()
        return x.cos()

    def factor():
        return 2

    torch.compiler.substitute_in_graph(factor)(lambda: 3)
    with watch(compare=True) as report:
        trace(scaled)(torch.ones(3))
    finding = only(report, "mismatch")
    assert (finding.operation, finding.stage) == ("mul", "tracing")
    assert_at(finding, scaled, "x * factor()")


def test_a_write_that_the_compiler_loses():
    def double(x):
        same = F.dropout(x, 0.5, training=False)
        same += same
        return same.sum()

    with watch(compare=True) as report:
        torch.compile(double, backend="aot_eager")(x := torch.ones(2))
    assert ["`x` is 1 compiled" in f.message for f in report.findings] == [True] * int(x[0] == 1)


TOTAL = 0


class Busy(nn.Module):
    """It has many side effects, all of which dynamo keeps."""

    everyone = collections.deque(maxlen=3)  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.norm, self.history, self.table = (
            nn.BatchNorm1d(2),
            [],
            collections.OrderedDict(a=0, b=1),
        )
        self.array = np.zeros(2, np.float32)

    def forward(self, x, total):
        global TOTAL
        TOTAL += 1
        self.last = y = F.dropout(self.norm(x)) * random.uniform(0, 1)
        self.history.append({"mean": y.mean(), "input": x})
        self.table["c"] = self.table.pop("a", 5)
        self.everyone.append(2)
        self.array += 1
        total += y.detach().sum()
        if not torch.compiler.is_compiling():
            raise AssertionError("this branch isn't traced")
        return y, {"self": self}


def test_side_effects_that_are_kept_happen_once(monkeypatch):
    def run():
        torch.manual_seed(0), random.seed(0), Busy.everyone.clear()
        monkeypatch.setitem(globals(), "TOTAL", 0)
        busy, total, x = Busy(), torch.zeros(()), torch.randn(4, 2, requires_grad=True)
        trace(busy, fullgraph=True)(x, total)[0].sum().backward()
        tensors = [total, x.grad, busy.last, *busy.buffers(), torch.rand(1)]
        python = [TOTAL, len(busy.history), list(busy.table.items()), list(Busy.everyone)]
        return [x.tolist() for x in [*tensors, busy.array]], python, random.random()

    expected = run()
    with watch(compare=True) as report:
        assert run() == expected
    assert_clean(report, graphs=1)
    assert not report.skipped_traces


def test_what_dynamo_is_told_to_call_once_or_late_is_not_called_again(capsys):
    calls = []

    @torch.compiler.assume_constant_result
    def constant():
        return calls.append(1) or len(calls)

    def greet(x):
        print("hello")
        return x + 1

    with torch._dynamo.config.patch(reorderable_logging_functions={print}), watch(True) as report:
        trace(lambda x: x + constant())(torch.ones(2))
        trace(greet)(torch.ones(2))
    assert (calls, capsys.readouterr().out) == ([1], "hello\n")
    assert_clean(report, graphs=2)


@pytest.mark.filterwarnings("ignore:Dynamo detected a call")
def test_a_cache_that_dynamo_bypasses_stays_empty():
    weight = torch.ones(2, requires_grad=True)
    doubled = functools.cache(lambda: 2 * weight)
    with watch(compare=True) as report:
        trace(lambda x: x + doubled())(torch.ones(2))
    assert doubled.cache_info().currsize == 0
    assert_clean(report, graphs=1)


def test_an_iterator_is_not_advanced():
    numbers = iter((1, 2, 3))
    with watch(compare=True) as report:
        trace(lambda x: x + next(numbers))(torch.ones(2))
    assert list(numbers) == [2, 3]
    ((name, reason),) = report.to_dict()["skipped_traces"].items()
    assert reason == "it uses `numbers` (tuple_iterator), which can't be reset."
    assert f"not with their Python:\n  - {name}: {reason}" in str(report)
    assert_clean(report)


@pytest.mark.parametrize(
    ("inner", "reason"),
    [
        (torch.sin, None),
        (torch.vmap(torch.sin), "it calls a torch.func transform."),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), "it calls `cond`."),
        (lambda x: (x.sum().backward(), x)[1], "it has a graph break."),
    ],
    ids=["none", "transform", "cond", "backward"],
)
def test_python_that_is_not_compared_is_listed_and_fails_nothing(inner, reason):
    def step(x):
        return inner(2 * x) + 1

    with watch(compare=True) as report:
        trace(step)(torch.ones(2, requires_grad=True))
    assert report.skipped_traces.get(f"step at {__file__}:{step.__code__.co_firstlineno}") == reason
    assert_clean(report)


def test_functions_of_one_name_are_listed_apart():
    class Mapped(nn.Module):
        def forward(self, x):
            return torch.vmap(torch.sin)(x)

    class Branched(nn.Module):
        def forward(self, x):
            return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    with watch(compare=True) as report:
        for model in Mapped(), Branched(), nn.Sequential(Mapped()):
            trace(model)(torch.ones(2))
    assert [x.split()[0] for x in report.skipped_traces] == ["forward", "forward", "Sequential"]


def test_another_threads_changes_are_not_undone():
    log, stop = [], threading.Event()

    def write():
        for n in iter(lambda: None if stop.wait(1e-4) else len(log), None):
            log.append(n)
            counts.append(n)

    @torch.compiler.allow_in_graph
    def pause(x):
        return x + (stop.wait(0.02) or log is None)

    counts, thread = [], threading.Thread(target=write)
    thread.start()
    with watch(compare=True) as report:
        trace(lambda x: pause(x))(torch.ones(2))
    stop.set(), thread.join()
    assert log == counts
    assert list(report.skipped_traces.values()) == ["another thread was in your code."]


class Slotted:
    __slots__ = ("__dict__", "a", "b")


CHANGES = st.lists(st.tuples(st.sampled_from("abc"), st.none() | st.integers(0, 2)), max_size=6)


@settings(max_examples=50)
@given(st.sampled_from([dict, collections.OrderedDict, Slotted, type]), CHANGES, CHANGES)
def test_restoring_an_object_undoes_any_changes(kind, first, second):
    def change(changes):
        for key, value in changes:
            if isinstance(x, dict):
                x.pop(key, None) if value is None else x.update({key: value})
            elif value is not None:
                setattr(x, key, value)
            elif hasattr(x, key):
                delattr(x, key)

    def read():
        return list(x.items()) if isinstance(x, dict) else [getattr(x, key, None) for key in "abc"]

    x = type("Class", (), {}) if kind is type else kind()
    change(first)
    expected, before = read(), contents(x)
    change(second)
    restore(x, before)
    assert read() == expected
