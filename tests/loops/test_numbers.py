"""A Python float that changes between calls never goes stale."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from safeops.loops import scan, while_loop
from tests.loops.plain import assert_same, doubles


def in_scan(scan, _, xs, rate):
    return scan(lambda h, x: (h * rate + F.leaky_relu(x, 1 / rate), None), xs[0] * rate, xs)[0]


def in_while_loop(_, while_loop, xs, rate):
    init = xs.new_zeros(()), xs * rate
    return while_loop(lambda n, _: n < rate, lambda n, h: (n + 1, h / rate), init)[1]


def in_no_step(scan, _, xs, rate):
    return scan(lambda h, x: (F.leaky_relu(h, rate), None), xs * rate, xs[:0])[0]


def in_a_step_first(scan, _, xs, settings):
    last = scan(lambda h, x: (h * settings.rate + x, None), xs[0], xs)[0]
    return last + xs * settings.rate


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("program", "dynamic", "grad"),
    [
        (in_scan, None, False),
        (in_while_loop, None, False),
        (in_while_loop, True, False),
        (in_no_step, None, False),
        (in_a_step_first, None, False),
        pytest.param(in_scan, True, True, marks=pytest.mark.slow),
        pytest.param(in_while_loop, None, True, marks=pytest.mark.slow),
    ],
)
def test_a_float_that_is_also_used_in_arithmetic(program, dynamic, grad):
    """From its second value dynamo makes it symbolic, and inductor's cache may then ignore it."""
    compiled = torch.compile(partial(program, scan, while_loop), fullgraph=True, dynamic=dynamic)
    xs = doubles(3, 4, grad=grad)
    for rate in (1.5, 2.5, 3.5, 4.5):
        argument = SimpleNamespace(rate=rate) if program is in_a_step_first else rate
        expected = program(scan, while_loop, xs, argument)
        assert_same(compiled(xs, argument), expected, [xs] if grad else [])
