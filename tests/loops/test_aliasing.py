"""A result is contiguous, and shares memory with no input and no other result."""

import pytest
import torch

from safeops.loops import scan, while_loop
from tests.helpers import DEVICE
from tests.loops.plain import assert_same, doubles, integer, plain_scan

BACKENDS = [None, "aot_eager", "inductor"]


def prepare(program, backend):
    return torch.compile(program, backend=backend, fullgraph=True) if backend else program


def passed_on(own, closed_over, x):
    """A carry that holds what the step was given, and one new tensor twice."""
    twice = x + 1
    return own, closed_over, x, twice, twice


def check_writes_stay_apart(program, backend, *inputs):
    """Within the compiled function and after it, a write to one result changes nothing else."""

    def writing(*inputs):
        first, second = program(*inputs), program(*inputs)
        return first, [x.add_(i + 1) for i, x in enumerate(second)]

    before = [x.clone() for x in inputs]
    results, written = prepare(writing, backend)(*inputs)
    assert all(x.is_contiguous() for x in results)
    assert_same([x.add_(i + 1) for i, x in enumerate(results)], written)
    assert_same(list(inputs), before)
    assert len({x.untyped_storage().data_ptr() for x in [*results, *written]}) == 2 * len(results)


@pytest.mark.quick_cases("*None", "2-aot_eager")
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("length", [0, 2])
def test_scan(backend, length):
    def program(init, other, xs):
        return scan(lambda c, x: (passed_on(c[0], other, x), None), (init,) * 5, xs)[0]

    inputs = doubles(2, 3, grad=False), doubles(3, 2, grad=False), doubles(length, 3, 2, grad=False)
    check_writes_stay_apart(program, backend, inputs[0].T, *inputs[1:])


@pytest.mark.quick_cases("None")
@pytest.mark.parametrize("backend", BACKENDS)
def test_while_loop(backend):
    def program(init, other, steps):
        def body(n, own, *rest):
            return n - 1, *passed_on(own, other, rest[-1])

        return while_loop(lambda n, *_: n > 0, body, (steps, *(init,) * 5))

    for steps in (0, 2):
        init, other = doubles(3, 2, grad=False), doubles(3, 2, grad=False)
        check_writes_stay_apart(program, backend, init, other, integer(steps))


@pytest.mark.quick_cases("None")
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_result_of_no_steps_can_be_written_when_its_input_is_a_leaf(backend):
    def program(x):
        return while_loop(lambda x: x.sum() < 0, lambda x: (x * x,), (x,))[0].mul_(3)

    x = torch.ones(2, device=DEVICE, requires_grad=True)
    assert torch.autograd.grad(prepare(program, backend)(x).sum(), x)[0].tolist() == [3, 3]
    assert x.tolist() == [1, 1]


@pytest.mark.thorough
def test_a_write_to_the_inputs_after_the_loops_doesnt_reach_their_backward():
    a, xs, start = doubles(2), doubles(3, 2, grad=False), doubles(2, grad=False)

    def step(h, x):
        return h.clone() * x.clone() * a, None

    def program(xs, start):
        last = scan(step, start, xs)[0]
        count = start.new_zeros(())
        power = while_loop(lambda n, _: n < 2, lambda n, h: (n + 1, h.clone() * a), (count, start))
        xs.add_(1), start.add_(1)
        return last, power[1]

    expected = plain_scan(step, start, xs)[0], start * a * a
    assert_same(prepare(program, "inductor")(xs.clone(), start.clone()), expected, [a])
