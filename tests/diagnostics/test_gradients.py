"""compare in the backward pass."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._higher_order_ops.scan import scan
from torch.utils.checkpoint import checkpoint

import safeops
from safeops import watch
from safeops.diagnostics.compare import snapshot
from tests.diagnostics.watching import assert_at, assert_clean, only, wrong_backward
from tests.helpers import DEVICE, randn


def chain(x, w):
    hidden = (x @ w).sin()
    hidden = hidden.tanh()
    return (hidden + 1).cos()


def leaves(*shapes, dtype=torch.float32):
    return [randn(*shape, dtype=dtype).requires_grad_() for shape in shapes]


@pytest.mark.parametrize(
    ("dtype", "factor"), [(torch.float32, 1.01), (torch.bfloat16, 2), (torch.float32, torch.nan)]
)
def test_a_wrong_gradient_is_traced_to_its_operation(dtype, factor):
    step = torch.compile(chain, backend=wrong_backward("tanh", factor))
    x, w = leaves((8, 4), (4, 4), dtype=dtype)
    with watch(compare=True) as report:
        out = step(x, w)
        assert not report.findings
        out.sum().backward()
    finding = only(report, "mismatch")
    assert finding.message.startswith("The gradient of `x` is ")
    assert (finding.operation, finding.direction) == ("tanh", "backward")
    assert_at(finding, chain, "hidden.tanh()")


@pytest.mark.parametrize("factor", [1, 2])
@pytest.mark.parametrize("way", ["grad", "twice", "one output", "recurrent", "checkpointed"])
def test_however_the_backward_pass_is_run(way, factor):
    def both(x, w):
        hidden = (x @ w).tanh()
        return hidden, hidden.exp()  # the first also feeds the second

    step = torch.compile(both, backend=wrong_backward("tanh", factor))
    x, w = leaves((4, 4), (4, 4))
    with watch(compare=True) as report:
        if way == "grad":
            torch.autograd.grad(sum(step(x, w)).sum(), [w])
        elif way == "twice":
            first, second = step(x, w)
            first.sum().backward(retain_graph=True)
            second.sum().backward()
        elif way == "one output":
            step(x, w)[0].sum().backward()
        elif way == "recurrent":
            step(step(step(2 * x, w)[1], w)[0], w)[1].sum().backward()
        else:
            sum(checkpoint(step, x, w, use_reentrant=False)).sum().backward()
    assert [finding.direction for finding in report.findings] == ["backward"] * (factor != 1)
    assert not report.unchecked


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


@pytest.mark.parametrize("factor", [1, 2])
@pytest.mark.parametrize("view", [lambda x: x.view(2, 8), lambda x: x.T[1:]], ids=["all", "part"])
def test_a_write_to_a_view_that_is_passed_in(view, factor):
    backend = "aot_eager" if factor == 1 else wrong_backward("tanh", factor)
    (x,) = leaves((4, 4))
    with watch(compare=True) as report:
        base = 2 * x
        out = torch.compile(lambda x: x.add_(1).tanh(), backend=backend)(part := view(base))
        (out.sum() + base.sin().sum() + part.square().sum()).backward()
    assert [finding.direction for finding in report.findings] == ["backward"] * (factor != 1)
    assert not report.unchecked


def test_noise_keeps_a_probability_within_its_bounds():
    step = torch.compile(
        lambda x, y: F.binary_cross_entropy(x.tanh().sigmoid(), y), backend=wrong_backward("tanh")
    )
    with watch(compare=True) as report:
        step(*leaves((8,)), torch.ones(8, device=DEVICE)).backward()
    assert only(report, "mismatch").operation == "tanh"


def test_a_gradient_penalty():
    x, w = leaves((4, 4), (4, 4))
    with watch(compare=True) as report:
        out = torch.compile(chain, backend="eager")(x, w).sum()
        (out + torch.autograd.grad(out, x, create_graph=True)[0].square().sum()).backward()
    assert_clean(report, graphs=1)


def test_a_weight_that_changes_between_the_passes_is_not_the_compilers_fault():
    layer = nn.Linear(4, 4).to(DEVICE)
    with watch(compare=True) as report:
        out = torch.compile(layer, backend="aot_eager")(*leaves((2, 4)))
        layer.weight.data *= 2
        out.sum().backward()
    assert not report.findings


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: (x, x[1:], x * w),
        lambda x, w: (x.add_(w), x[0]),
        lambda x, w: ((y := x * w), y.T, y[0], y),
        lambda x, w: (x.argmax(), (x * w).detach(), x.sin()),
        lambda x, w: (Reversed.apply(x), x * w),
    ],
    ids=["views of an input", "a write", "views of a result", "no gradient", "reversal"],
)
def test_views_and_writes_are_clean(function):
    x, w = leaves((3, 3), (3, 3))
    with watch(compare=True) as report:
        hidden = 2 * x
        outputs = torch.compile(function, backend="aot_eager")(hidden, w)
        sum((y * torch.rand_like(y.float())).sum() for y in [*outputs, hidden]).backward()
    assert_clean(report, graphs=1)


def test_a_later_write_to_a_returned_view_is_not_taken_for_a_fault():
    (x,) = leaves((3, 3))
    with watch(compare=True) as report:
        torch.compile(lambda x: (2 * x)[1:], backend="eager")(x).mul_(3).sum().backward()
    assert not report.findings
    assert "then written to" in report.unchecked["mismatch"]


def test_calls_share_a_copy_of_a_weight_until_it_changes_and_a_kept_loss_holds_none(monkeypatch):
    copies, copy = [], snapshot.Weights.copy

    def noting(self, weight):
        copies.append(weakref.ref(result := copy(self, weight)))
        return result

    monkeypatch.setattr(snapshot.Weights, "copy", noting)
    layer = nn.Linear(4, 4, bias=False)
    step = torch.compile(layer, backend="aot_eager")
    with watch(compare=True) as report:
        loss = sum(step(torch.randn(4)).sum() for _ in range(5))
        assert len({id(ref()) for ref in copies}) == 1
        layer.weight.data *= 2  # which no version counter sees
        loss = loss + step(torch.randn(4)).sum()
        loss.backward()
        gc.collect()
        assert [ref() for ref in copies] == [None] * 6
    assert_clean(report, graphs=1)


@pytest.mark.parametrize("budget", [0.0, 1.0])
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.quick_cases("aot_eager-*")
def test_dropout_that_the_backward_pass_draws_again(backend, budget):
    def block(x, w):
        hidden = x @ w
        hidden = F.dropout(hidden, 0.5)
        return (hidden * x).sin()

    def identity(x, w):
        return F.dropout(x @ w, 0.5)

    x, w = leaves((16, 16), (16, 16))
    with torch._functorch.config.patch(activation_memory_budget=budget):
        out = torch.compile(identity, backend=backend)(x, torch.eye(16, device=DEVICE))
        is_wrong = not torch.equal(torch.autograd.grad(out.sum(), x)[0] == 0, out == 0)
        with watch(compare=True) as report:
            torch.compile(block, backend=backend)(x, w).sum().backward()
    assert is_wrong == (budget == 0) or torch.__version__ >= "2.14"
    if not is_wrong:
        return assert_clean(report, graphs=1)
    finding = only(report, "mismatch")
    assert (finding.operation, finding.direction, finding.stage) == (
        "dropout",
        "backward",
        "autograd",
    )
    assert "activation_memory_budget" in finding.message
    return assert_at(finding, block, "F.dropout")


def test_a_wrong_gradient_behind_dropout():
    step = torch.compile(lambda x: F.dropout(x.tanh().T, 0.5), backend=wrong_backward("tanh"))
    with watch(compare=True) as report:
        step(*leaves((6, 5))).sum().backward()
    assert only(report, "mismatch").operation == "tanh"


@torch.library.custom_op("safeops_test::doubled_in_place", mutates_args=())
def doubled_in_place(x: Tensor, scratch: Tensor) -> Tensor:
    """Its docstring is secret."""
    scratch += x
    return scratch.clone()


doubled_in_place.register_fake(lambda x, scratch: torch.empty_like(x))


class Accumulating(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        scratch = torch.zeros_like(gradient)
        return doubled_in_place(gradient, scratch) + scratch


def with_an_undeclared_write(x):
    hidden = x.sin()
    hidden = Accumulating.apply(hidden)
    return hidden.cos()


@pytest.mark.thorough
def test_a_custom_backward_with_an_undeclared_write():
    with watch(compare=True) as report:
        torch.compile(with_an_undeclared_write)(*leaves((8,))).sum().backward()
    finding = only(report, "mismatch")
    assert (finding.direction, finding.stage) == ("backward", "inductor")
    assert "Check `safeops_test.doubled_in_place`" in finding.message
    assert_at(finding, with_an_undeclared_write, "Accumulating.apply")


def python_scan(step, h, xs):
    ys = []
    for x in xs:
        h, y = step(h, x)
        ys.append(y)
    return h, torch.stack(ys)


def two_scans(xs, a, b, scan=scan):
    def layer(xs, decay):
        def step(h, x):
            h = decay * h + x
            return h, h.clone()

        return scan(step, torch.zeros_like(xs[0]), xs)[1]

    return layer(layer(xs, a), b)


@pytest.mark.thorough
def test_torchs_scan_chained_twice_is_found_where_torch_has_it():
    inputs = leaves((6, 2, 4), (4,), (4,))
    expected = torch.autograd.grad(two_scans(*inputs, python_scan).square().sum(), inputs)
    with watch(compare=True) as report:
        out = torch.compile(two_scans, fullgraph=True)(*inputs)
        found = torch.autograd.grad(out.square().sum(), inputs)
    if all(torch.allclose(a, b, rtol=1e-3) for a, b in zip(found, expected, strict=True)):
        assert not torch.__version__.startswith("2.13")  # which is known to have it
        return assert_clean(report)
    finding = only(report, "mismatch")
    assert (finding.operation, finding.direction) == ("scan", "backward")
    assert finding.stage == ("inductor" if torch.__version__ >= "2.12" else "autograd")
    assert "safeops.scan" in finding.message
    return None


@pytest.mark.thorough
def test_our_scan_is_clean():
    def layer(xs, w):
        return safeops.scan(lambda h, x: ((h := (h @ w + x).tanh()), 2 * h), xs[0], xs)[1]

    with watch(compare=True) as report:
        torch.compile(layer, fullgraph=True)(*leaves((5, 2, 16), (16, 16))).sum().backward()
    assert_clean(report, graphs=1)


@pytest.mark.thorough
def test_dropout_within_attention_is_no_mismatch():
    attend = torch.compile(lambda q: F.scaled_dot_product_attention(q, q.sin(), q, dropout_p=0.2))
    with watch(compare=True) as report:
        attend(*leaves((2, 2, 16, 32), dtype=torch.bfloat16)).sum().backward()
    assert_clean(report, graphs=1)


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_rounding_under_autocast_and_checkpoints_is_no_mismatch(dtype, dropout):
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=dropout).to(DEVICE)
    scale = nn.Parameter(torch.ones((), device=DEVICE))

    # torch 2.11 can't compile this checkpoint with both dropout and dynamic shapes.
    is_dynamic = not dropout or torch.__version__ >= "2.13"

    @torch.compile
    def loss(x):
        return (scale * checkpoint(layer, x, use_reentrant=False)).logsumexp(-1).mean()

    # The next test says why the cache is off.
    with torch._functorch.config.patch(enable_autograd_cache=False), watch(compare=True) as report:
        for step in range(12):
            with torch.autocast(DEVICE, dtype):
                value = loss(randn(10 + step * is_dynamic, 2, 32))
            (value * 2.0 ** (24 - 3 * step)).backward()  # as a loss scaler would, and further
    assert_clean(report, graphs=1 + is_dynamic)


@pytest.mark.thorough
def test_cached_code_for_another_autocast_dtype_is_found_where_torch_serves_it():
    weight = randn(8, 8).requires_grad_()
    for dtype in torch.bfloat16, torch.float16:
        with watch(compare=True) as report, torch.autocast(DEVICE, dtype):
            y = torch.compile(lambda x: (x @ weight).sin())(randn(4, 8))
            y.sum().backward()
    if y.dtype == torch.float16:
        assert_clean(report, graphs=1)
    else:
        assert "TORCHINDUCTOR_AUTOGRAD_CACHE=0" in only(report, "mismatch").message
