"""The generated kernels give the Python loop's values and gradients."""

import re
from random import Random

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from safeops.loops.fused import passes
from safeops_kernels.loops import configs
from tests.helpers import DEVICE, assert_near, needs_triton, randn, short_id, spy
from tests.loops.fused import steps
from tests.loops.fused.steps import RECURRENCES, check, fused_scan, leaf
from tests.loops.plain import assert_same, gradients, plain_scan

pytestmark = needs_triton
LENGTH = 71 if DEVICE == "cuda" else 5  # more than two rounds of the unrolled loop


@pytest.fixture
def split_time(monkeypatch):
    """Yields a spy on state passing, with time split in three wherever that is possible."""
    from safeops_kernels.loops import launch

    monkeypatch.setattr(configs, "segments", lambda gpu, warps, length: min(length, 3))
    with spy(launch, "pass_states") as passing:
        yield passing


@pytest.mark.quick_cases("False-*")
@pytest.mark.parametrize("name", RECURRENCES)
@pytest.mark.parametrize("reverse", [False, True])
def test_each_recurrence(name, reverse):
    check(*RECURRENCES[name](LENGTH), reverse=reverse)


@pytest.mark.quick_cases("0")
@pytest.mark.parametrize("batch", range(3))
def test_random_steps(batch):
    @settings(max_examples=6)
    @given(st.integers(0, 2**20))
    def run(seed):
        torch.compiler.reset()
        torch.manual_seed(seed)
        arguments, options = steps.random_scan(Random(3 * seed + batch))
        assume(steps.is_well_conditioned(*arguments, **options))
        try:
            check(*arguments, **options)
        except ValueError as error:  # as when a long axis is rolled
            assume(f"past {configs.MAX_NODES} operations" not in str(error))
            raise

    run()


@pytest.mark.quick_cases("*-advantages")
@pytest.mark.parametrize(
    ("name", "passes"),
    [("affine", 2), ("advantages", 2), ("diagonal_rnn", 1), ("mamba", 2), ("lstm", 0)],
)
@pytest.mark.parametrize("reverse", [False, True])
def test_time_is_split_where_a_pass_is_affine(split_time, name, passes, reverse):
    check(*RECURRENCES[name](8), reverse=reverse)
    assert min(split_time.call_count, 2) == passes


def test_split_time_keeps_what_the_loop_does_at_the_extremes(split_time):
    """A slope that overflows on a carry of 0, a NaN that stays, and one that `where` drops."""
    a = torch.tensor([1e30, 0.0, 1.0, 1e-30], device=DEVICE).repeat(36, 1)
    drops = torch.zeros_like(a, dtype=torch.bool)
    drops[17, 2] = True
    init = torch.tensor([0, torch.nan, torch.nan, -torch.inf], device=DEVICE)
    step = lambda h, x: (torch.where(x[1], 2, x[0] * h),) * 2  # noqa: E731
    result, expected = (run(step, init, (a, drops)) for run in (fused_scan, plain_scan))
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
    assert split_time.called


@pytest.mark.quick_cases("True-*")
@pytest.mark.parametrize("name", ["mamba", "linear_attention"])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_large_carry_is_recomputed(monkeypatch, name, reverse):
    monkeypatch.setattr(passes, "MIN_CHUNK", 2)
    step, init, xs, closures = RECURRENCES[name](13)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: saved.append(x.shape) or x, lambda x: x
    ):
        fused_scan(step, init, xs)
    assert 1 < saved[-1][0] < 13
    assert saved[-1][1:] == init.shape
    check(step, init, xs, closures, reverse=reverse)


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=short_id)
@pytest.mark.parametrize("name", ["lstm", "norm_lstm"])
def test_an_lstm_in_16_bits_is_as_accurate_as_the_loop(name, dtype):
    size, results = 128 if DEVICE == "cuda" else 32, []
    for run, wide in (fused_scan, False), (plain_scan, False), (plain_scan, True):
        torch.manual_seed(0)
        step, init, xs, closures = RECURRENCES[name](LENGTH, size=size, dtype=dtype)
        for x in [*init, xs, *closures] * wide:
            x.data = x.data.double()
        result = run(step, init, xs)
        results.append([result[1], *gradients(result, [*init, xs, *closures])])
    for ours, theirs, exact in zip(*results, strict=True):
        assert (ours - exact).norm() <= 1.5 * (theirs - exact).norm()


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int8, torch.bfloat16], ids=short_id
)
@pytest.mark.parametrize("reverse", [False, True])
def test_small_numbers_at_every_place_in_a_word(dtype, reverse):
    xs = torch.randint(-2, 2, (LENGTH, 7), device=DEVICE).to(dtype)[:, 1:6]
    step = lambda h, x: (h + x, (h, x.clone()))  # noqa: E731
    found = [run(step, xs[0].float(), xs, reverse=reverse) for run in (fused_scan, plain_scan)]
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_tanh_is_within_two_roundings():
    sizes = torch.cat([torch.logspace(-30, 2, 1024), torch.linspace(0, 10, 1022)])
    xs = torch.cat([sizes, torch.tensor([torch.inf, torch.nan])]).to(DEVICE)
    xs = torch.stack([xs, -xs])
    _, ys = fused_scan(lambda h, x: (h, x.tanh()), None, xs)
    torch.testing.assert_close(ys.double(), xs.double().tanh(), rtol=2**-22, atol=0, equal_nan=True)
    assert torch.equal(ys[:, :-1].signbit(), xs[:, :-1].signbit())


def test_autocast():
    step, init, xs, closures = steps.lstm(4, batch=2, size=16)
    with torch.autocast(DEVICE, torch.float16):
        result, expected = (run(step, init, xs) for run in (fused_scan, plain_scan))
        dtype = fused_scan(lambda h, x: (h, x @ closures[0]), None, xs)[1].dtype
    assert dtype == torch.float16
    assert_same(result, expected, [xs, *closures], torch.float16)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_activation_checkpointing(compiled):
    step, init, xs, closures = steps.diagonal_rnn(4)

    def run(xs):
        loop = lambda xs: fused_scan(step, init, xs.sin())  # noqa: E731
        return torch.utils.checkpoint.checkpoint(loop, xs, use_reentrant=False)

    result = (torch.compile(run, fullgraph=True, backend="aot_eager") if compiled else run)(xs)
    assert_same(result, plain_scan(step, init, xs.sin()), [init, xs, *closures])


def test_a_closure_and_another_that_is_made_from_it():
    weight, xs = leaf(3), leaf(4, 3)
    double = weight * 2
    step = lambda h, x: (h * weight.tanh() + x * double, None)  # noqa: E731
    found = [
        torch.autograd.grad(run(step, xs[0], xs)[0].sum(), weight, retain_graph=True)
        for run in (fused_scan, plain_scan)
    ]
    assert_same(*found)


def test_unused_outputs_send_back_no_nan_and_no_gradient():
    xs, head, init = leaf(4, 3), leaf(3), leaf(3)
    step = lambda h, x: ((h[0] * x, h[1].sqrt()), {"used": h[0], "unused": (x * head).sqrt()})  # noqa: E731
    found = []
    for run in fused_scan, plain_scan:
        _, ys = run(step, (xs[0], init), xs)
        found.append(torch.autograd.grad(ys["used"].sum(), [xs, head, init], allow_unused=True))
    assert found[0][1:] == (None, None)
    assert_same(*found)


def test_a_custom_backward_on_a_carry_that_starts_without_a_gradient():
    check(lambda h, x: (h + x - steps.Spike.apply(h), None), randn(3), leaf(4, 3))


def test_only_outputs_that_have_a_gradient_require_one():
    xs, constants = leaf(4, 3), randn(4, 3)
    last, ys = fused_scan(lambda h, x: (h + x[1], (x[0] * h, h)), constants[0], (xs, constants))
    assert [x.requires_grad for x in (last, *ys)] == [False, True, False]


def test_a_size_that_the_step_reads_compiles_no_new_kernel():
    from safeops_kernels.loops import launch

    def mean(xs):
        return fused_scan(lambda total, x: (total + x / len(xs), None), xs[0] * 0, xs)[0]

    compiled, sources = (
        torch.compile(mean, fullgraph=True, dynamic=True, backend="aot_eager"),
        set(),
    )
    for length in 5, 7, 9:
        with spy(launch, "_load") as load:
            assert_near(compiled(xs := randn(length, 3)), xs.mean(0))
        sources |= {call.args[0] for call in load.call_args_list}
    assert len(sources) == 1


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["mamba", "norm_lstm", "hidden_markov", "diagonal_rnn"])
def test_every_run_gives_the_same_bits(name):
    step, init, xs, closures = RECURRENCES[name](700)
    first, *rest = (gradients(fused_scan(step, init, xs), closures) for _ in range(4))
    assert all(all(map(torch.equal, first, again)) for again in rest)


@pytest.mark.cuda
@pytest.mark.parametrize("name", RECURRENCES)
def test_a_repeated_call_follows_its_new_inputs(name):
    """From the third on, it comes from a launch plan."""
    for _ in range(4):
        step, init, xs, _ = RECURRENCES[name](19)
        with torch.no_grad():
            assert_same(fused_scan(step, init, xs), plain_scan(step, init, xs))


@pytest.mark.parametrize("fault", ["shared memory", "PassManager::run failed"])
def test_a_loop_that_triton_cant_compile_is_tried_plainly(monkeypatch, fault):
    import triton

    from safeops_kernels.loops import launch

    class TooLarge:
        def __getitem__(self, grid):
            raise RuntimeError(fault) if "Pass" in fault else triton.OutOfResources(2, 1, fault)

    passes._passes.cache_clear()
    load = launch._load
    refuse = lambda text: (TooLarge(), None) if re.search("stages=[2-9]", text) else load(text)  # noqa: E731
    monkeypatch.setattr(launch, "_load", refuse)
    check(lambda h, x: (h * 0.375 - x, h), leaf(3), leaf(LENGTH, 3))


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["affine", "advantages", "diagonal_rnn", "mamba"])
def test_a_long_scan(name):
    check(*RECURRENCES[name](1500))


@pytest.mark.cuda
def test_more_than_2_to_the_31_elements():
    xs = torch.ones(2**11 + 1, 2**20, dtype=torch.int8, device="cuda")
    last, ys = fused_scan(lambda h, x: (h + x, h.to(x.dtype)), xs[0].int(), xs)
    assert (last == 2**11 + 2).all()
    assert (xs.new_tensor([0, 1]) == ys[-2:].T).all()
