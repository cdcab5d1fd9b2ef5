from functools import partial

import pytest
import torch
from torch import nn

from safeops.loops import scan, while_loop
from tests.helpers import DEVICE, randn
from tests.loops.plain import (
    assert_same,
    compile_counting,
    double,
    doubles,
    gradients,
    integer,
    plain_scan,
    plain_while_loop,
)


def prepare(program, backend="aot_eager", **options):
    """`program(while_loop, ...)` as a function; with no backend, in eager."""
    function = partial(program, while_loop)
    return torch.compile(function, backend=backend, **options) if backend else function


@pytest.mark.quick_cases("None", "aot_eager")
@pytest.mark.parametrize("backend", [None, "eager", "aot_eager"])
def test_gradient_passes_through_a_carry_that_starts_without_one(backend):
    a = double(2.0)

    def program(loop, limit):
        return loop(lambda x: x < limit, lambda x: (x * a,), (limit.new_ones(()),))

    run = prepare(program, backend)
    for limit, power, gradient in [(8.0, 8, 12), (2.0, 2, 1)]:
        (result,) = run(double(limit, grad=False))
        assert result == power
        assert torch.autograd.grad(result, a)[0] == gradient


@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_no_step_runs_that_cond_forbids(backend):
    """After the last value, a step would index out of range and take a negative number's root."""

    def program(loop, start, x, values):
        def body(i, x):
            return i + 1, (x * values[i[None]]).sqrt()

        return loop(lambda i, x: i < values.shape[0], body, (start, x))

    compiled, graphs = compile_counting(partial(program, while_loop), backend, dynamic=True)
    for start, length, sign in [(0, 3, 1), (3, 3, -1), (4, 5, 1), (2, 2, -1)]:
        x, values = double([2.0 * sign]), double([1.5 + i for i in range(length)])
        arguments = integer(start), x, values
        assert_same(compiled(*arguments), program(plain_while_loop, *arguments), [x, values])
    assert len(graphs) == 1


@pytest.mark.thorough
@pytest.mark.parametrize("training", [False, True])
def test_modules_pytrees_aliases_and_strides(training):
    layers = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)).to(DEVICE, torch.float64)
    weight, x = doubles(4, 4), doubles(4, 4)

    def program(loop, x, steps):
        def body(count, pair, odd):
            new = layers(pair["old"].T) * weight.t() + weight.sum()
            return count + 1, {"new": new.T, "old": pair["new"]}, ~odd

        init = (torch.zeros_like(steps), {"old": x, "new": x}, steps < 0)
        return loop(lambda count, *_: count < steps, body, init)

    run = prepare(program, fullgraph=True, dynamic=True)
    inputs = [x, weight, *layers.parameters()] if training else []
    with torch.inference_mode(not training):
        for steps in map(integer, (3, 0, 1)):
            assert_same(run(x, steps), program(plain_while_loop, x, steps), inputs)


@pytest.mark.quick_cases("None")
@pytest.mark.parametrize("backend", [None, "inductor"])
def test_cond_may_return_a_python_bool(backend):
    def program(loop, x):
        return loop(lambda x: x.item() < 10, lambda x: (x + 4,), (x,))

    run = prepare(program, backend)
    assert [run(integer(start))[0].item() for start in (1, 10)] == [13, 10]


@pytest.mark.thorough
def test_autocast_and_a_default_device():
    layer, x = nn.Linear(4, 4, device=DEVICE), randn(2, 4)

    def program(loop, x):
        with torch.autocast(DEVICE, torch.float16):
            init = (x.new_zeros((), dtype=torch.int64), x)
            return loop(lambda i, x: i < 3, lambda i, x: (i + 1, layer(x).float().tanh()), init)

    with torch.device(DEVICE):
        result, expected = prepare(program, fullgraph=True)(x), program(plain_while_loop, x)
    assert_same(result, expected, list(layer.parameters()), torch.float16)


@pytest.mark.thorough
def test_the_backward_overwrites_no_closed_over_tensor():
    def program(outer, inner, xs, factor):
        last, ys = inner(lambda c, x: (torch.tanh(c + x), c * x), factor, xs, unroll=4)
        init = (xs.new_zeros((), dtype=torch.int64), last)
        return ys, outer(lambda n, _: n < 3, lambda n, x: (n + 1, x * factor / 2), init)

    inputs = doubles(5, 4), doubles(4)
    copies = [x.detach().clone().requires_grad_() for x in inputs]
    result = torch.compile(program, fullgraph=True)(while_loop, scan, *inputs)
    expected = gradients(program(plain_while_loop, plain_scan, *copies), copies)
    assert_same(gradients(result, inputs), expected)
    assert all(map(torch.equal, inputs, copies))


@pytest.mark.thorough
def test_a_scan_within_a_while_loop():
    a, xs = double(2.0), double([0.5, 1.5])

    def program(outer, inner, xs):
        def body(x):
            return (inner(lambda c, x: (c * a + x, None), x, xs)[0],)

        return outer(lambda x: x < 100, body, (xs.new_ones(()),))

    result = prepare(program, fullgraph=True)(scan, xs)
    assert_same(result, program(plain_while_loop, plain_scan, xs), [a, xs])


@pytest.mark.thorough
def test_a_while_loop_within_a_scan():
    def program(inner, outer, limits):
        def step(x, limit):
            return inner(lambda x: x < limit, lambda x: (2 * x,), (x,))[0], x

        return outer(step, limits.new_ones(()), limits, unroll=2)

    limits = integer([3, 2, 20])
    result = prepare(program, fullgraph=True)(scan, limits)
    assert_same(result, program(plain_while_loop, plain_scan, limits))
