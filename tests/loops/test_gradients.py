"""Which tensors get gradients, and which values those are computed from, in both loops."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from safeops.loops import scan, while_loop
from tests.helpers import DEVICE
from tests.loops.plain import assert_same, double, doubles, plain_scan, plain_while_loop


def three_scanned(loop):
    return lambda step, init: loop(lambda c, _: (step(*c), None), init, init[0].new_ones(3))[0]


def three_counted(loop):
    def run(step, init):
        count = torch.zeros((), dtype=torch.int64, device=DEVICE)
        return loop(lambda n, *_: n < 3, lambda n, *c: (n + 1, *step(*c)), (count, *init))[1:]

    return run


both_loops = pytest.mark.parametrize(
    ("ours", "plain"),
    [
        pytest.param(three_scanned(scan), three_scanned(plain_scan), id="scan"),
        pytest.param(three_counted(while_loop), three_counted(plain_while_loop), id="while_loop"),
    ],
)


def compiled(program, backend="aot_eager"):
    return torch.compile(program, backend=backend, fullgraph=True)


@pytest.mark.quick_cases("scan")
@both_loops
def test_a_parameter_first_read_without_grad_still_gets_one(ours, plain):
    a = double(2.0)

    def step(x):
        with torch.no_grad():
            shift = a + 1
        return (x * a + shift,)

    init = (double(1.0, grad=False),)
    assert_same(compiled(lambda: ours(step, init))(), plain(step, init), [a])


@pytest.mark.thorough
@both_loops
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_write_after_the_loop_doesnt_reach_its_backward(ours, plain, backend):
    a, init = double(2.0), (double([1.0], grad=False),)

    def program(loop, b):
        result = loop(lambda x: (x * a * b.clone(),), init)
        b.add_(1)
        return result

    b = double([3.0], grad=False)
    result = compiled(program, backend)(ours, b)
    assert_same(result, program(plain, double([3.0], grad=False)), [a])
    assert b == 4


@pytest.mark.thorough
@both_loops
def test_only_what_depends_on_a_parameter_needs_a_gradient(ours, plain):
    a = double(2.0)

    def step(first, second, third, clock):
        return first * a, first + second, second * (clock // 2), clock + 1

    init = tuple(double(2.0, grad=False) for _ in range(4))
    result = compiled(lambda: ours(step, init))()
    assert [x.requires_grad for x in result] == [True, True, True, False]
    assert_same(result, plain(step, init), [a])


@pytest.mark.thorough
def test_a_detached_y_needs_no_gradient():
    a, xs = double(2.0), double([1.0, 2.0, 3.0], grad=False)
    _, ys = compiled(lambda: scan(lambda c, x: (c * a + x, (c, c.detach())), xs[0], xs))()
    assert [y.requires_grad for y in ys] == [True, False]


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        return x * y

    @staticmethod
    def backward(ctx, gradient):
        x, y = ctx.saved_tensors
        return gradient * y, gradient * x


@pytest.mark.thorough
@both_loops
def test_an_autograd_function_in_a_step(ours, plain):
    a, init = doubles(2, 2), (doubles(2, 2),)

    def step(x):
        return (Product.apply(x, a).sin() + Product.apply(a.T, a),)

    assert_same(compiled(lambda: ours(step, init))(), plain(step, init), [a, *init])


@pytest.mark.thorough
@both_loops
def test_loops_in_an_autograd_function(ours, plain):
    class TimesCube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, a):
            ctx.save_for_backward(x, a)
            return ours(lambda x: (x * a,), (x,))[0]

        @staticmethod
        def backward(ctx, gradient):
            x, a = ctx.saved_tensors
            return ours(lambda x: (x * a,), (gradient,))[0], 3 * a * a * x * gradient

    x, a = double(3.0), double(2.0)
    result = compiled(lambda: TimesCube.apply(x, a))()
    assert_same(result, plain(lambda x: (x * a,), (x,))[0], [x, a])


@pytest.mark.thorough
def test_a_checkpoint_and_a_cond_in_a_step():
    a, b, c, xs = double(0.5), double(1.5), double(2.5), double([1.0, 2.0])

    def step(h, x):
        h = checkpoint(lambda h: h * a, Product.apply(h, b), use_reentrant=False)
        return torch.cond(x > 1, lambda h: h * c, lambda h: h + c, (h,)), None

    def plain_step(h, x):
        return (h * b * a * c if x > 1 else h * b * a + c), None

    result = compiled(lambda: scan(step, xs[0], xs))()
    assert_same(result, plain_scan(plain_step, xs[0], xs), [a, b, c, xs])
