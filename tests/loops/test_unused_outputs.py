"""An output that gets no gradient sends no NaN back, though its derivative is infinite."""

from functools import partial

import pytest
import torch

from safeops.loops import scan, while_loop
from tests.loops.plain import assert_same, double, integer, plain_scan, plain_while_loop


def check(program, inputs, loss=lambda x: x, backend="aot_eager", **options):
    """`program(scan, while_loop)` has the plain loops' gradients, all finite, and their Nones."""
    compiled = torch.compile(
        partial(program, scan, while_loop), backend=backend, fullgraph=True, **options
    )
    result, expected = (
        torch.autograd.grad(loss(run()).sum(), inputs, allow_unused=True)
        for run in (compiled, partial(program, plain_scan, plain_while_loop))
    )
    assert [x is None for x in result] == [x is None for x in expected]
    assert all(x.isfinite().all() for x in expected if x is not None)
    assert_same(result, expected)


def repeat(loop, step, *init, times=3):
    count = torch.zeros_like(init[0], dtype=torch.int64).sum()
    return loop(lambda n, *_: n < times, lambda n, *c: (n + 1, *step(*c)), (count, *init))[1:]


@pytest.mark.quick_cases("eager-*")
@pytest.mark.parametrize(
    ("backend", "unroll", "dynamic"), [("eager", 1, False), ("aot_eager", 2, True)]
)
def test_unused_parts_of_y(backend, unroll, dynamic):
    a, xs = double(2.0), double([1.0, 0.0, 3.0])

    def program(scan, _):
        def step(h, x):
            shared = h * x * a
            return h + x, {"used": shared.sin(), "unused": shared.sqrt()}

        return scan(step, xs.new_zeros(()), xs, unroll=unroll)[1]["used"]

    check(program, [a, xs], backend=backend, dynamic=dynamic)


@pytest.mark.thorough
def test_a_y_that_is_returned_but_gets_no_gradient():
    a, xs = double(2.0), double([1.0, 2.0, 3.0])

    def program(scan, _):
        return scan(lambda h, x: (h * a + x, (h * x * a).sqrt()), xs.new_zeros(()), xs)

    check(program, [a, xs], lambda result: result[0], "inductor")


@pytest.mark.thorough
@pytest.mark.parametrize("returned", [False, True])
def test_an_unused_carry_of_a_while_loop(returned):
    a, x = double(2.0), double([0.0, 1.0])

    def program(_, while_loop):
        last = repeat(while_loop, lambda h, norm: (h * a, norm + (h * a).sqrt()), x, x)
        return last if returned else last[:1]

    check(program, [a, x], lambda result: result[0], "inductor" if returned else "aot_eager")


@pytest.mark.thorough
@pytest.mark.parametrize("unroll", [1, 2])
def test_a_carry_that_only_the_last_step_leaves_unused(unroll):
    init, xs = double(5.0), double([1.0, 1.0, 1.0])

    def program(scan, _):
        return scan(lambda h, x: ((h - x).sqrt(), h * x), init, xs, unroll=unroll)[1]

    check(program, [init, xs])


@pytest.mark.thorough
def test_a_step_that_writes_to_its_own_tensors():
    xs = double([[0.0, 1.0], [2.0, 3.0]])

    def step(h, x):
        y = torch.zeros_like(x)
        y[:1] = x[:1].sqrt()
        return h + x * x, y.mul_(2)

    check(lambda scan, _: scan(step, torch.zeros_like(xs[0]), xs)[0], [xs])


@pytest.mark.thorough
def test_an_unused_output_of_an_outer_loop_that_an_inner_loop_computes():
    xs = double([[0.0, 1.0], [2.0, 3.0]])

    def program(scan, _):
        def row(h, x):
            return scan(lambda c, pair: (c + pair[0], pair[1] * 2), h, (x, x.sqrt()))

        return scan(row, xs.new_zeros(()), xs)[0]

    check(program, [xs])


@pytest.mark.thorough
def test_what_only_unused_outputs_depend_on_gets_no_gradient():
    """Zeros would turn to NaN before the loop, and an optimizer would decay the parameter."""
    a, head, frozen, first = double(2.0), double([[0.0]]), double(3.0), double(0.0)
    xs, extra = double([1.0, 0.0, 3.0]), double([1.0, 2.0, 3.0])

    def program(scan, _):
        scale = head.sqrt()

        def step(carry, x):
            h, old, total = carry
            new = (old * frozen.detach() + x[0], h * a, total + x[1])
            return new, h * x[2] * scale.T

        init = (xs[0], xs[2], first.sqrt())
        return scan(step, init, (xs, xs.sqrt(), extra), unroll=2, reverse=True)[0][0]

    check(program, [a, head, frozen, first, xs, extra])


@pytest.mark.thorough
@pytest.mark.parametrize("times", [0, 2])
def test_what_only_an_unused_carry_depends_on_gets_no_gradient(times):
    a, b, x, first = double(2.0), double(0.0), double(3.0), double(0.0)

    def program(_, while_loop):
        root = b.sqrt()
        init = x, first.sqrt()
        return repeat(while_loop, lambda h, c: (a * a, c + h * root), *init, times=integer(times))[
            0
        ]

    check(program, [b, first, a if times else x])


@pytest.mark.thorough
@pytest.mark.parametrize("unroll", [1, 4])
def test_a_used_output_keeps_its_infinite_and_nan_gradients(unroll):
    xs = double([[0.0, -1.0], [4.0, 1.0]])

    def program(loop):
        return loop(lambda h, x: (h + x.sqrt(), None), torch.zeros_like(xs[0]), xs, unroll=unroll)

    compiled = torch.compile(program, backend="aot_eager", fullgraph=True)
    (gradient,) = torch.autograd.grad(compiled(scan)[0].sum(), xs)
    expected = double([[torch.inf, torch.nan], [0.25, 0.5]])
    torch.testing.assert_close(gradient, expected, rtol=0, atol=0, equal_nan=True)
