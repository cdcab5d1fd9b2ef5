"""Each operation that fuses, against torch's own at extreme values too; and the refusals."""

import re
from functools import partial

import pytest
import torch
from torch.nn import functional as F

from safeops import scan, watch
from safeops_kernels.loops.ir import LIBDEVICE
from tests.helpers import DEVICE, needs_triton, randn, run_python, short_id, spy
from tests.loops.fused import steps
from tests.loops.fused.steps import check, fused_scan, leaf, tokens
from tests.loops.plain import assert_same, compile_counting, plain_scan

pytestmark = [needs_triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]  # numpy's

BINARY = ["atan2", "fmod", "pow", "add", "sub", "mul", "div", "remainder", "minimum", "maximum"]
UNARY = [*sorted(LIBDEVICE - set(BINARY)), "exp", "neg", "abs", "sign", "round", "reciprocal"]
UNARY += ["sigmoid", "relu", "isnan", "isinf", "isfinite", "logical_not", "square"]
TESTS = ["eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_or", "logical_xor"]
FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]


def assert_each_agrees(functions, values, **tolerances):
    """On every pair of the values."""
    xs = torch.cartesian_prod(values, values).T[:, None].unbind()
    step = lambda _, x: (None, {name: f(*x) for name, f in functions.items()})  # noqa: E731
    result, expected = (run(step, None, xs)[1] for run in (fused_scan, plain_scan))
    torch.testing.assert_close(result, expected, equal_nan=True, **tolerances)


def by_name(unary, binary):
    functions = {name: lambda x, _, f=getattr(torch, name): f(x) for name in unary}  # noqa: B008
    return functions | {name: getattr(torch, name) for name in binary}


@pytest.mark.quick_cases("float32")
@pytest.mark.parametrize("dtype", FLOATS, ids=short_id)
def test_floats(dtype):
    values = [0.0, -0.0, 1, -1, 0.5, 2.5, -3.3, 0.1, 1e-3, 11, torch.inf, -torch.inf, torch.nan]
    functions = by_name(UNARY, BINARY + TESTS) | {
        "numbers": lambda x, y: (
            x + 0.1,
            2 - x,
            3 / y,
            x > 0.1,
            x**3,
            x**-2,
            x.float() ** 0.5,
            2**x,
            x % 2,
        ),
        "signs": lambda x, y: (1 / -x, 1 / (y * -0.0)),
        "clamps": lambda x, y: (x.clamp(-1, 2), x.clamp(min=y), x.masked_fill(y > 1, -torch.inf)),
        "casts": lambda x, y: (x.bool(), x.double(), x.half(), x.clamp(-9, 9).nan_to_num().int()),
    }
    assert_each_agrees(functions, torch.tensor(values, dtype=dtype, device=DEVICE))


@pytest.mark.quick_cases("int32")
@pytest.mark.parametrize("dtype", INTEGERS, ids=short_id)
def test_integers(dtype):
    values = [0, 1, 2, 7, 31, 64, 100, -1, -3, -8, torch.iinfo(dtype).max]
    bitwise = [f"bitwise_{x}" for x in ("and", "or", "xor", "left_shift", "right_shift")]
    unary = ["neg", "abs", "sign", "floor", "bitwise_not", "logical_not", "isinf", "square", "sin"]
    functions = by_name(unary, ["add", "sub", "mul", "div", "minimum", "maximum", *TESTS, *bitwise])
    functions |= {
        "rounded": lambda x, y: (x // (y | 1), x % (y | 1), x.fmod(y | 1), x // 3, x % 5),
        "truncated": lambda x, y: torch.div(x, y | 1, rounding_mode="trunc"),
        "numbers": lambda x, y: (x + 3, x * 0.5, x << 2, y >> 1, x > 2.5, x & 6, x.clamp(1, 9)),
        "wide numbers": lambda x, y: (x < 300, x == 256, y > -1, x + 300),
        "casts": lambda x, y: (x.bool(), x.float(), x.long(), x.to(torch.uint8), x.to(torch.int8)),
    }
    assert_each_agrees(functions, torch.tensor(values, device=DEVICE).to(dtype))


def test_bools():
    functions = by_name(["bitwise_not"], ["add", "mul", "maximum", "bitwise_xor", *TESTS])
    functions["mixed"] = lambda x, y: (x + 1, x * 0.5, x.long(), x.half(), torch.where(x, y, False))
    assert_each_agrees(functions, torch.tensor([False, True], device=DEVICE))


@pytest.mark.quick_cases("float32")
@pytest.mark.parametrize("dtype", [*FLOATS, torch.int32, torch.bool], ids=short_id)
def test_reductions(dtype):
    xs = (randn(2, 4, 3, 5) * 2).round()
    if dtype.is_floating_point:
        xs[0, 0, 1, 2], xs[0, 1], xs[1, 2, 0, 0] = torch.nan, -torch.inf, torch.inf

    def step(_, x):
        ys = [x.sum(-1), x.sum((1, 2)), x.amax(1), x.amin(-1, True), x.any(2), x.all(1), x.max(2)]
        ys += [x[:, :, :1].expand(-1, -1, 3).sum(2), x.min(1)]
        return None, ys + ([x.mean(1), x.var(2), x.argmin(2)] if dtype.is_floating_point else [])

    result, expected = (run(step, None, xs.to(dtype))[1] for run in (fused_scan, plain_scan))
    torch.testing.assert_close(result, expected, equal_nan=True)


ACTIVATIONS = [
    *(F.silu, F.gelu, F.elu, F.softplus, F.logsigmoid, F.leaky_relu, F.relu, F.hardtanh, F.mish),
    *(F.hardswish, F.softsign, F.glu, F.normalize, torch.abs, torch.erf, torch.expm1, torch.atan),
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: F.layer_norm(x, [6]),
    lambda x: F.rms_norm(x, [6]),
    lambda x: x.std(1),
    lambda x: torch.logaddexp(x, x.square()),
    lambda x: F.pad(x, (2, -1), value=3),
    lambda x: torch.stack([x[:, 0], x[:, 3]], 1),
    lambda x: x.roll(2, 1) * torch.arange(6, device=x.device),
    lambda x: x.view(-1, 2, 3).mT.flatten(1),
    lambda x: (x[:, :, None] * x[:, None]).tril(),
    lambda x: x * torch.tensor(0.3) + torch.ones(6, device=x.device),
]


@pytest.mark.quick_cases("0", "18")
@pytest.mark.parametrize("number", range(len(ACTIVATIONS)))
def test_gradients(number):
    check(lambda _, x: (None, ACTIVATIONS[number](x)), None, leaf(2, 3, 6))


@pytest.mark.quick_cases("*-0")
@pytest.mark.parametrize("number", range(4))
@pytest.mark.parametrize("shape", [(6,), (6, 6), (2, 6)], ids=short_id)
def test_a_sum_over_what_the_step_broadcast(shape, number):
    reduce = [
        lambda h, s: (h + s).sum(-1),
        lambda h, s: h.log_softmax(-1).mean(-1),
        lambda h, s: (h - h.amax()).mean() + (-((h / s.exp()) ** 2) - s).sum(),
        lambda h, s: s.expand_as(h)[..., None, :] @ h[..., None],
    ][number]
    step = lambda h, x: (h / 2 + x[0], reduce(h / 2 + x[0], x[1]))  # noqa: E731
    check(step, leaf(*shape), (leaf(3, *shape), leaf(3, *shape[:-1], 1)))


def test_a_second_derivative_is_refused():
    xs = leaf(3, 2)
    last, _ = fused_scan(lambda h, x: (h * x, None), xs[0], xs)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(last.sum(), xs, create_graph=True)


@pytest.mark.thorough
def test_torchs_cells_share_one_graph_among_batch_sizes(auto_fuses):
    cell = torch.nn.GRUCell(4, 6, device=DEVICE)
    program = lambda loop, xs: loop(lambda h, x: (cell(x, h), h), xs.new_zeros(xs.shape[1], 6), xs)  # noqa: E731
    compiled, graphs = compile_counting(partial(program, scan), dynamic=True)
    for batch in 2, 3, 7:
        xs = leaf(5, batch, 4)
        assert_same(compiled(xs), program(plain_scan, xs), [xs])
    assert len(graphs) == 1


@pytest.mark.quick_cases("True-GRUCell")
@pytest.mark.parametrize("kind", ["LSTMCell", "GRUCell"])
@pytest.mark.parametrize("bias", [False, True])
def test_torchs_cells_fuse(kind, bias):
    from safeops._compat import cells

    cell = getattr(torch.nn, kind)(4, 6, bias, device=DEVICE)
    init = (leaf(3, 6), leaf(3, 6)) if kind == "LSTMCell" else leaf(3, 6)
    with spy(cells, "_both") as plain:
        check(lambda h, x: (cell(x, h), h), init, leaf(5, 3, 4), cell.parameters())
    assert plain.called
    assert not torch.ops.aten.gru_cell.default.py_kernels


@pytest.mark.thorough
@pytest.mark.skipif(DEVICE == "cuda", reason="it is about the interpreter")
def test_a_first_scan_leaves_the_other_kernels_whole():
    program = """
import os; os.environ["TRITON_INTERPRET"] = "1"
import torch, safeops
safeops.scan(lambda h, x: (h + x, None), torch.zeros(8), torch.ones(5, 8), backend="triton")
print(safeops.linear_attention(*torch.ones(3, 1, 20, 1, 16), backend="triton")[0].max().item())
"""
    assert float(run_python("-c", program)) == 80


def test_lookups():
    table, rows = leaf(4, 5, 3), tokens(4, 3, 2)

    def step(_, x):
        i, j, values = x
        picked = table[i], table[i, j - 5], table.detach()[:, j], table.detach()[i, :, i % 3]
        return None, (*picked, values.gather(1, j[:, None]), table.index_select(0, i))

    check(step, None, (rows, tokens(5, 3, 2), leaf(3, 2, 5)), [table])


@pytest.mark.skipif(DEVICE == "cuda", reason="on a GPU it is a device assert, as in torch")
@pytest.mark.parametrize(
    ("look_up", "index"), [(lambda i, x: x[i], 3), (lambda i, x: x[i], -4), (F.embedding, -1)]
)
def test_an_index_out_of_range_is_an_error(look_up, index):
    table = randn(3, 2)
    with pytest.raises(Exception, match="index is out of range"):
        fused_scan(lambda _, i: (None, look_up(i, table)), None, torch.tensor([[0], [index]]))


def test_steps_past_the_end_check_no_index():
    table = torch.tensor([1, 2, 3], device=DEVICE)
    check(lambda i, _: (table[i], None), tokens(1, 2), tokens(1, 3))


def cumulative(h, x):
    return h, x.cumprod(0)


def test_a_refusal_names_the_operation_and_the_line():
    where = f"{__file__}:{cumulative.__code__.co_firstlineno + 1}"
    with pytest.raises(ValueError, match=f"cumprod is not among .*, at {re.escape(where)}"):
        fused_scan(cumulative, None, randn(3, 2))


class Clipped(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient.clamp(-1, 1))


def test_a_custom_backward_sees_the_sum_over_the_batch():
    weight = leaf(3)
    check(lambda h, x: (h + x * Clipped.apply(weight), h), leaf(20, 3), leaf(4, 20, 3), [weight])


@pytest.mark.quick_cases("*random*", "*on chip*")
@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda h, x, w: F.dropout(h), "draws random numbers"),
        (lambda h, x, w: h.add_(1) * 1, "writes to an argument"),
        (lambda h, x, w: h * x.sum().item(), "read from a tensor's values"),
        (lambda h, x, w: h if x.sum() > 0 else -h, "torch can't trace"),
        (lambda h, x, w: h + x[:, ::2].sum(), "a step of 1"),
        (lambda h, x, w: h.view(torch.int32).float(), "view is not among"),
        (lambda h, x, w: h.sort().values, "sort is not among"),
        (lambda h, x, w: h @ w, "KiB of weights on chip"),
        (lambda h, x, w: h * (h[:, None] * w).sum(), "numbers of one tensor on chip"),
        (lambda h, x, w: h * torch.fft.fft(x).real, "not among|complex64"),
        (lambda h, x, w: h + scan(lambda c, y: (c, y), None, x)[1], "not among"),
    ],
)
def test_what_doesnt_fuse_is_refused(step, message):
    weight = leaf(300, 300)
    with pytest.raises(ValueError, match=f"backend='triton' can't run this scan: .*({message})"):
        fused_scan(lambda h, x: (step(h, x, weight), None), randn(2, 300), randn(3, 2, 300))


def test_a_bad_step_gets_the_error_of_the_python_loop():
    with pytest.raises(TypeError, match=re.escape("must be torch.int64 like init")):
        fused_scan(lambda h, x: (h + x, None), tokens(2, 3), randn(2, 3))


def test_watch_says_why_auto_didnt_fuse(auto_fuses):
    xs = randn(3, 2)
    with watch() as report:
        result = torch.compile(lambda xs: scan(cumulative, None, xs), backend="aot_eager")(xs)
    assert_same(result, plain_scan(cumulative, None, xs))
    (finding,) = report.findings
    assert (finding.kind, finding.line) == ("unfused_scan", cumulative.__code__.co_firstlineno + 1)
    assert "cumprod" in finding.message


def test_watch_lists_the_source_and_no_name_of_the_users_is_in_it(auto_fuses):
    step, init, xs, _ = steps.advantages(3)
    with watch() as report:
        torch.compile(lambda xs: scan(step, init, xs), backend="aot_eager", fullgraph=True)(xs)
    assert report.findings == []
    sources = [path.read_text() for path in report.code_paths]
    assert len(sources) == 2
    assert all("@triton.jit" in x and not re.search("delta|done|advantage", x) for x in sources)


def test_a_saved_program_runs_where_the_kernels_cant(auto_fuses, monkeypatch):
    step, init, xs, closures = steps.mamba(5)
    monkeypatch.setattr("safeops.loops.fused.passes.use_triton", lambda *_: False)
    monkeypatch.setattr("safeops.loops.fused.passes.MIN_CHUNK", 2)
    result = torch.compile(lambda xs: scan(step, init, xs), backend="aot_eager")(xs)
    assert_same(result, plain_scan(step, init, xs), [init, *xs, *closures])
