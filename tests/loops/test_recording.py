"""mode="reduce-overhead" records an unfused scan, unless its step needs the host."""

import re
from unittest import mock

import pytest
import torch

from safeops import scan, while_loop
from tests.helpers import DEVICE, randn, spy
from tests.loops.plain import assert_same, doubles, plain_scan

on_host = []


@torch.library.custom_op("tests::noted", mutates_args=())
def noted(x: torch.Tensor) -> torch.Tensor:
    """It doesn't fuse, and its Python doesn't run when a graph is replayed."""
    on_host.append(x.shape)
    return x.clone()


noted.register_fake(torch.empty_like)
noted.register_autograd(lambda ctx, gradient: noted(gradient))


def recorded(function, **options):
    return torch.compile(function, mode="reduce-overhead", fullgraph=True, **options)


def two_loops(scan, xs, weight, unroll=1):
    step = lambda h, x: (noted(h @ weight + x).tanh(),) * 2  # noqa: E731
    last, ys = scan(step, xs[0] * 0, xs.sin(), unroll=unroll)
    return scan(step, last, ys, reverse=True)[1].cos()


@pytest.mark.cuda
@pytest.mark.parametrize(("unroll", "dynamic"), [(1, False), (4, False), (1, True)])
def test_a_replay_runs_no_step_from_python(unroll, dynamic):
    compiled, weight = recorded(two_loops, dynamic=dynamic), doubles(5, 5)
    for length in (7, 10) if dynamic else (7,):
        for _ in range(4):
            torch.compiler.cudagraph_mark_step_begin()
            on_host.clear()
            xs = doubles(length, 3, 5)
            ys = compiled(scan, xs, weight, unroll)
            found = [x.clone() for x in (ys, *torch.autograd.grad(ys.sum(), [xs, weight]))]
            calls, ys = len(on_host), two_loops(plain_scan, xs, weight)
            assert_same(found, [ys, *torch.autograd.grad(ys.sum(), [xs, weight])])
        assert calls == 0


@pytest.mark.cuda
def test_each_replay_draws_new_random_numbers():
    step = lambda h, x: (noted(h), torch.rand_like(x))  # noqa: E731
    compiled, xs = recorded(lambda xs: scan(step, xs[0], xs)[1]), randn(6, 9)
    draws = torch.cat([compiled(xs).clone() for _ in range(4)])
    assert len(draws.unique(dim=0)) == len(draws)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["cond", "number on the CPU", "while_loop"])
def test_a_step_that_needs_the_host_stays_right(kind):
    def run(scan, xs, factor):
        def step(h, x):
            if kind == "cond":
                return torch.cond(x.sum() > 0, torch.sin, torch.cos, (h + x,)), h
            return noted(h) * factor + x, h

        if kind == "while_loop":
            (last,) = while_loop(lambda x: x.abs().sum() < 99, lambda x: (x * 2,), (xs.sin(),))
            return last + 1, last
        last, ys = scan(step, xs[0] * 2, xs)
        return ys + last, last

    compiled = recorded(run)
    for n in range(4):
        xs, factor = randn(6, 9), torch.tensor(n / 4)
        assert_same(compiled(scan, xs, factor), run(plain_scan, xs, factor))


@pytest.mark.thorough
@pytest.mark.skipif(DEVICE == "cuda", reason="the tests above do it for real")
@pytest.mark.parametrize("dynamic", [False, True])
def test_both_passes_are_one_partition_each(dynamic):
    """On a CPU, where only a loop and its counter count as the host's."""
    from torch._inductor import ir, scheduler
    from torch._inductor.utils import run_and_get_code

    from safeops._compat import recording

    def should_partition(_, node):
        is_counter = isinstance(node.node, ir.ComputedBuffer) and not node.node.get_size()
        return "on the host" if is_counter or isinstance(node.node, ir.WhileLoop) else None

    def is_counter(node):
        return any(x.dtype == torch.int64 and x.ndim == 0 for x in recording._tensors(node))

    xs, weight = doubles(7, 3, 5), doubles(5, 5)
    expected = two_loops(plain_scan, xs, weight)
    with (
        mock.patch.object(scheduler.Scheduler, "should_partition", should_partition),
        mock.patch.object(recording, "_is_on_host", is_counter),
        torch.compiler.config.patch(force_disable_caches=True),
    ):
        compiled = recorded(two_loops, dynamic=dynamic)
        _, codes = run_and_get_code(
            lambda: assert_same(compiled(scan, xs, weight), expected, [xs, weight])
        )
    assert len(codes) == 2
    for code in codes:
        assert re.findall(r"def partition_\d+", code) == ["def partition_0"]
        assert "while_loop" not in code[code.index("def call(self") :]


@pytest.mark.thorough
@pytest.mark.skipif(DEVICE == "cuda", reason="the tests above do it for real")
def test_no_partition_is_given_a_loops_list_of_results():
    from torch._inductor import scheduler
    from torch._inductor.utils import run_and_get_code

    def run(x):
        return while_loop(lambda x: x.sum() < 99, lambda x: (x * 2,), (x.exp(),))[0] + 1

    with (
        mock.patch.object(scheduler.Scheduler, "should_partition", return_value=None),
        torch.compiler.config.patch(force_disable_caches=True),
    ):
        result, (code,) = run_and_get_code(recorded(run), x := randn(5))
    assert_same(result, run(x))
    (results,) = re.findall(r"(\w+) = \[None\] \*", code)
    assert not re.search(rf"partition\d+_args = .*\b{results}\b", code)
    assert "def partition_1" in code


@pytest.mark.thorough
@pytest.mark.skipif(DEVICE == "cuda", reason="inductor refuses such a loop on two devices")
@pytest.mark.parametrize(
    ("bound", "returned"),
    [(lambda: torch.randint(1, 9, ()), 1), (lambda: 5, 0)],
    ids=["drawn", "used"],
)
def test_a_while_loop_that_looks_like_a_scan_isnt_recorded(bound, returned):
    from safeops._compat import recording

    def run(x):
        init = torch.zeros((), dtype=torch.int64), x.exp()
        return while_loop(lambda i, x: i < bound(), lambda i, x: (i + 1, x.sin()), init)[returned]

    with (
        mock.patch.object(recording, "_is_on_gpu", return_value=True),
        spy(recording, "_Loop") as describe,
        torch.compiler.config.patch(force_disable_caches=True),
    ):
        recorded(run)(randn(5))
    assert [call.args[2] for call in describe.call_args_list] == [False]


def test_cuda_graphs_are_noticed_behind_ddp():
    from torch._dynamo.backends.distributed import DDPOptimizer

    from safeops._compat.backends import wants_cuda_graphs

    for mode in "default", "reduce-overhead":
        inductor = torch._TorchCompileInductorWrapper(mode, None, None)
        assert wants_cuda_graphs(DDPOptimizer(2**25, inductor).compile_fn) == (mode != "default")
