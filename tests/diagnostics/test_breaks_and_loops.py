import pytest
import torch
from torch import nn

from safeops import scan, watch
from safeops.diagnostics import UnrolledLoopError
from tests.diagnostics.watching import assert_at, assert_clean, only, trace


def noisy(x):
    x = x.sin()
    print("here")
    return x.cos()


def test_a_break_is_reported_once_at_the_innermost_line():
    step = trace(lambda x: (lambda y: noisy(y + 1) * 2)(x.exp()) + 1)
    with watch() as report:
        step(torch.ones(2)), step(torch.ones(2))
    finding = only(report, "graph_break")
    assert "print" in finding.message.splitlines()[0]
    assert_at(finding, noisy, "print(")


def test_a_break_in_a_loop_that_costs_the_whole_function():
    def countdown(x):
        for _ in range(3):
            x = x - 1
            if x.sum() < 0:
                break
        return x

    with watch() as report:
        trace(countdown)(torch.ones(2))
    assert_at(only(report, "graph_break"), countdown, "if x.sum() < 0")


def test_under_fullgraph_the_error_passes_and_the_finding_stays():
    with pytest.raises(torch._dynamo.exc.Unsupported), watch() as report:
        trace(noisy, fullgraph=True)(torch.ones(2))
    assert_at(only(report, "graph_break"), noisy, "print(")


def recur(xs):
    h = xs[0]
    for x in xs:
        h = cell(h, x)
    return h


def cell(h, x):
    return (h + x).tanh()


def count_down(xs):
    h, n = xs[0], len(xs)
    while n:
        h, n = h.tanh() + 1, n - 1
    return h


def comprehend(xs):
    return torch.stack([x.tanh() + 1 for x in xs])


@pytest.mark.quick_cases("*-None")
@pytest.mark.parametrize("default_device", [None, "cpu"])
@pytest.mark.parametrize(
    ("function", "line"), [(recur, "for x in"), (count_down, "while n"), (comprehend, "for x in")]
)
def test_a_long_loop_is_named_with_its_count(function, line, default_device):
    torch.set_default_device(default_device)
    with watch(max_nodes=400) as report:
        trace(function)(torch.ones(100, 2))
    finding = only(report, "unrolled_loop")
    assert_at(finding, function, line)
    assert int(finding.message.split(" into ")[1].split()[0]) in range(196, 301)
    assert "safeops.scan" in finding.message
    assert "TokenFSM" in finding.message


@pytest.mark.quick_cases("False")
@pytest.mark.parametrize("fullgraph", [False, True])
def test_past_max_nodes_it_raises_before_the_back_end_starts(fullgraph):
    def backend(graph, inputs):
        pytest.fail("the back end was called")

    with (
        pytest.raises(UnrolledLoopError, match="past max_nodes=100") as raised,
        watch(max_nodes=100) as report,
    ):
        torch.compile(recur, backend=backend, fullgraph=fullgraph)(torch.ones(300, 2))
    finding = only(report, "unrolled_loop")
    assert_at(finding, recur, "for x in")
    assert str(raised.value) == finding.message


def test_if_torch_suppresses_errors_the_loop_runs_uncompiled_and_the_finding_stays():
    xs = torch.ones(300, 2)
    with torch._dynamo.config.patch(suppress_errors=True), watch(max_nodes=100) as report:
        assert torch.equal(trace(recur)(xs), recur(xs))
    assert_at(only(report, "unrolled_loop"), recur, "for x in")


def test_recursion_is_stopped_by_its_line():
    def halve(xs):
        middle = len(xs) // 2
        return xs[0] if not middle else halve(xs[:middle]) + halve(xs[middle:])

    with pytest.raises(UnrolledLoopError), watch(max_nodes=100) as report:
        trace(halve)(torch.ones(128))
    assert_at(only(report, "unrolled_loop"), halve, "return xs[0]")


@pytest.mark.thorough
def test_a_loop_over_layers_a_short_loop_and_a_scan_are_fine():
    layers = [nn.Linear(2, 2) for _ in range(80)]

    def model(xs):
        for layer in layers:
            xs = xs + layer(xs).relu()
        return recur(xs[:8]), scan(lambda h, x: (cell(h, x), h), xs[0], xs, unroll=8)

    with watch(max_nodes=200) as report, torch.no_grad():
        trace(model, fullgraph=True)(torch.ones(1000, 2))
    assert_clean(report, graphs=1)
