from functools import partial

import numpy as np
import pytest
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from safeops import watch
from tests.diagnostics.watching import assert_at, assert_clean, only, trace
from tests.helpers import DEVICE, randn


def faulty(spoil, from_call=1):
    """A back end that runs the graph, and then `spoil(outputs, inputs)`."""

    def backend(graph, _):
        calls = []

        def run(*inputs):
            outputs = list(graph(*inputs))
            calls.append(None)
            if len(calls) >= from_call:
                spoil(outputs, inputs)
            return outputs

        return run

    return backend


def two_results(x):
    first = x.sin()
    second = x.cos()
    return first, second


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("error", [0.25, torch.nan, torch.inf])
def test_one_wrong_entry_in_a_late_call(dtype, error):
    backend = faulty(lambda outputs, _: outputs[1][3, 5].add_(error), from_call=7)
    step = torch.compile(two_results, backend=backend)
    with watch(compare=True) as report:
        for _ in range(9):
            step(randn(50, 40, dtype=dtype))
    finding = only(report, "mismatch")
    assert "at [3, 5" in finding.message
    assert "in call 7 " in finding.message
    assert_at(finding, two_results, "x.cos()")


@pytest.mark.parametrize("shape", [(40,), (1, 3, 9), (9, 2)])
def test_a_large_result_is_compared_in_pieces(shape, monkeypatch):
    monkeypatch.setattr("safeops.diagnostics.tensors._PIECE", 8)
    backend = faulty(lambda out, _: out[0].view(-1)[-1].add_(0.01))
    with watch(compare=True) as report:
        torch.compile(lambda x: x.sin(), backend=backend)(randn(*shape))
    assert f"at {[size - 1 for size in shape]}" in only(report, "mismatch").message


def test_a_wrong_integer():
    step = torch.compile(lambda x: x.cumsum(0), backend=faulty(lambda out, _: out[0][-1].add_(1)))
    with watch(compare=True) as report:
        step(torch.arange(1000))
    assert "at [999]" in only(report, "mismatch").message


def test_a_wrong_write_to_an_input():
    step = torch.compile(lambda state: state.sin(), backend=faulty(lambda _, xs: xs[0].zero_()))
    with watch(compare=True) as report:
        step(torch.ones(3))
    assert (
        "After the call, `state` is 0 compiled, and 1 in eager" in only(report, "mismatch").message
    )


def test_without_compare_nothing_is_compared():
    with watch() as report:
        torch.compile(two_results, backend=faulty(lambda out, _: out[0].zero_()))(torch.ones(3))
    assert_clean(report, graphs=1)


def test_a_wrong_fake():
    @torch.library.custom_op("safeops_test::first_half", mutates_args=())
    def first_half(x: Tensor) -> Tensor:
        return x[: len(x) // 2].clone()

    first_half.register_fake(torch.empty_like)

    def mean(x):
        half = first_half(x)
        return half.sum() / len(half)

    with watch(compare=True) as report:
        trace(mean)(torch.ones(8))
    finding = only(report, "mismatch")
    assert "returns [4] of torch.float32, but its fake gives [8] of" in finding.message
    assert_at(finding, mean, "first_half(x)")


@pytest.mark.thorough
def test_a_stale_float_is_found_where_torch_has_it():
    class Clamp(nn.Module):
        def __init__(self, bound):
            super().__init__()
            self.bound = bound

        def forward(self, x):
            return (x * self.bound).clamp(max=self.bound)

    bounds = [1.0, 2.0, 3.0, 4.0]
    with watch(compare=True) as report:
        results = [torch.compile(Clamp(bound))(torch.ones(())).item() for bound in bounds]
    found = [finding.message for finding in report.findings if finding.kind == "mismatch"]
    assert bool(found) == (results != bounds)
    assert found or torch.__version__ >= "2.14"
    assert all("stale value of the float `self.bound`" in message for message in found)


def test_the_program_gets_the_same_results_writes_gradients_and_random_numbers():
    def run():
        torch.manual_seed(1)
        model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()).to(DEVICE)
        total, seen = torch.zeros(2, 8, device=DEVICE), []

        @torch.compile(backend="aot_eager")
        def step(x, row, whole):
            row.add_(x[0])  # through one of two inputs that share memory
            return model(x).square().sum() + whole.sum()

        for _ in range(3):
            loss = step(randn(4, 8), total[1], total)
            loss.backward()
            seen += [loss, randn(1)]
        return [*seen, total, *model.buffers(), *(x.grad for x in model.parameters())]

    expected = run()
    with watch(compare=True) as report:
        results = run()
    assert_clean(report)
    assert all(map(torch.equal, results, expected))


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
def test_a_compiled_optimizer_steps_once(kind):
    def run():
        weight = nn.Parameter(torch.ones(3, device=DEVICE))
        optimizer = kind([weight], lr=0.1)
        for _ in range(3):
            weight.grad = torch.ones_like(weight)
            torch.compile(optimizer.step, backend="aot_eager")()
        return weight.tolist()

    expected = run()
    with watch(compare=True) as report:
        assert run() == expected
    assert_clean(report)


def test_an_op_that_draws_from_numpy():
    @torch.library.custom_op("safeops_test::jitter", mutates_args=())
    def jitter(x: Tensor) -> Tensor:
        return x + np.random.rand()

    def run():
        np.random.seed(0)
        return trace(lambda x: jitter(x).sin())(torch.ones(2)).tolist(), np.random.rand()

    jitter.register_fake(torch.empty_like)
    expected = run()
    with watch(compare=True) as report:
        assert run() == expected
    assert_clean(report)


def test_a_torch_function_mode_applies_once():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return 2 * result if function is torch.sin else result

    with watch(compare=True) as report, Doubling():
        torch.compile(lambda x: torch.sin(x), backend="aot_eager")(torch.ones(2))
    assert_clean(report, graphs=1)


def test_jagged_and_meta_tensors():
    jagged = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(1, 3)], layout=torch.jagged)
    with watch(compare=True) as report:
        trace(lambda x: x.sin())(jagged)
        trace(lambda x: x.cos())(torch.ones(2, device="meta"))
    assert_clean(report, graphs=2)


@pytest.mark.thorough
def test_random_results_are_no_mismatch_and_hide_none():
    def noisy(x, buffer):
        buffer[:2].uniform_()
        return x + torch.rand_like(x), buffer.sum(), x.cos()

    with watch(compare=True) as report:
        torch.compile(noisy)(randn(64), randn(4))  # inductor draws other numbers than eager
    assert_clean(report)
    with watch(compare=True) as report:
        torch.compile(noisy, backend=faulty(lambda out, _: out[2].neg_()))(randn(64), randn(4))
    only(report, "mismatch")


@pytest.mark.thorough
@pytest.mark.parametrize("mode", ["bfloat16", "autocast"])
def test_rounding_is_no_mismatch(mode):
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0).to(DEVICE)
    dtype = torch.bfloat16 if mode == "bfloat16" else torch.float32
    layer.to(dtype)

    @torch.compile
    def model(x):
        logits = layer(x)
        return logits.softmax(-1), logits.argmax(-1), (x + 100 - 100).sum(-1)

    with (
        watch(compare=True) as report,
        torch.no_grad(),
        torch.autocast(DEVICE, torch.bfloat16, enabled=mode == "autocast"),
    ):
        for _ in range(5):
            model(randn(40, 2, 32, dtype=dtype))
    assert_clean(report, graphs=1)


def in_tf32(graph, _):
    """A back end that rounds its inputs as tensor cores do."""
    return lambda *xs: graph(
        *(((x.view(torch.int32) + 0x1000) & -0x2000).view(x.dtype) for x in xs)
    )


@pytest.mark.quick_cases("matmul")
@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda x, w: (x @ w.mT).tanh(), "matmul"),
        (lambda x, w: checkpoint(torch.bmm, x, w.mT, use_reentrant=False).tanh(), "matmul"),
        (lambda x, w: torch.conv1d(x, w).tanh(), "conv"),
    ],
    ids=["matmul", "checkpoint", "convolution"],
)
def test_tf32_is_rounding_only_where_it_is_allowed(function, kind, request):
    setting = getattr(torch.backends.mkldnn, kind)
    request.addfinalizer(partial(setattr, setting, "fp32_precision", setting.fp32_precision))

    def findings(precision, backend):
        setting.fp32_precision = precision
        x, w = torch.randn(2, 8, 16, 32)
        with watch(compare=True) as report:
            torch.compile(function, backend=backend)(x, w / 8)
        assert not report.unchecked
        return [finding.kind for finding in report.findings]

    assert findings("tf32", in_tf32) == []
    assert findings("ieee", in_tf32) == ["mismatch"]
    assert findings("tf32", faulty(lambda out, _: out[0][0, 0, 0].add_(0.05))) == ["mismatch"]


@pytest.mark.cuda
def test_tf32_on_a_gpu_is_no_mismatch(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    layers = nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.Flatten(), nn.Linear(1024, 8)
    model = torch.compile(nn.Sequential(*layers).cuda())
    with watch(compare=True) as report, torch.no_grad():
        model(randn(16, 3, 8, 8))
    assert_clean(report, graphs=1)


def test_inference_mode_empty_tensors_and_nan_on_both_sides():
    step = trace(lambda x, empty: (x.add_(1).log(), empty + 1))
    with watch(compare=True) as report, torch.inference_mode():
        x = torch.tensor([-3.0, -1.0, 2.0])
        step(x, torch.ones(0, 3))
    assert x.tolist() == [-2, 0, 3]
    assert_clean(report, graphs=1)


def test_the_programs_own_error_passes_through():
    step = trace(lambda x, index: x[index])
    with pytest.raises(IndexError), watch(compare=True) as report:
        step(torch.ones(3), torch.tensor([5]))
    assert_clean(report, graphs=1)


@pytest.mark.thorough
def test_torch_func_is_compared():
    function = torch.func.vmap(torch.func.grad(lambda x: x.sin().sum()))
    with watch(compare=True) as report:
        trace(function)(randn(4, 3))
    assert_clean(report, graphs=1)
    with watch(compare=True) as report:
        torch.compile(function, backend=faulty(lambda out, _: out[0].neg_()))(randn(4, 3))
    only(report, "mismatch")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("row", [0, 1], ids=["written", "unwritten"])
def test_of_an_empty_tensor_only_what_was_written_is_compared(row, dtype):
    def first_row(x):
        rows = x.new_empty(3, 4)
        rows[0] = x
        return rows

    step = torch.compile(first_row, backend=faulty(lambda out, _: out[0][row].fill_(torch.nan)))
    with watch(compare=True) as report:
        step(randn(4, dtype=dtype))
    assert [finding.kind for finding in report.findings] == ["mismatch"] * (row == 0)
    assert not report.unchecked
