import re

import pytest
import torch
from torch._dynamo.exc import TorchDynamoException

from safeops.loops import scan, while_loop
from tests.helpers import DEVICE
from tests.loops.plain import compile_counting


def add(carry, x):
    return carry + x, carry


def positive(x):
    return x.sum() > 0


def shrink(x):
    return (x - 1,)


# Each call gets ones of [5, 3].
BAD_CALLS = [
    (lambda x: scan(add, x[0], x, unroll=0), ValueError, "unroll must be at least 1, got 0"),
    (lambda x: scan(add, x[0], x, unroll=2.0), TypeError, "unroll must be an int, got float"),
    (lambda x: scan(add, x[0], x, dim=2), ValueError, "axis of xs, which is [5, 3], got 2"),
    (lambda x: scan(add, x[0], x, dim=None), TypeError, "dim must be an int, got NoneType"),
    (lambda x: scan(add, x[0], x, reverse=1), TypeError, "reverse must be a bool, got int"),
    (lambda x: scan(None, x[0], x), TypeError, "fn must be callable, got NoneType"),
    (lambda x: scan(add, 0, x), TypeError, "init must be a tensor or None, got int"),
    (lambda x: scan(add, x[0], None), ValueError, "xs must hold a tensor"),
    (lambda x: scan(add, x[0], (x, x[1:])), ValueError, "xs[0], which is [5, 3], got [4, 3]"),
    (lambda x: scan(add, x[0, :1], x), ValueError, "carry must be [1] like init, got [3]"),
    (lambda x: scan(add, x[0].long(), x), TypeError, "torch.int64 like init, got torch.float32"),
    (lambda x: scan(lambda c, x: c, x[0], x), TypeError, "pair (carry, y), got Tensor"),
    (lambda x: scan(lambda c, x: ((c, c), c), x[0], x), ValueError, "value, got entries [0], [1]"),
    (lambda x: scan(lambda c, x: (x, x), None, x), TypeError, "be None like init, got Tensor"),
    (lambda x: scan(lambda c, x: (c, 1), x[0], x), TypeError, "y must be a tensor or None"),
    (lambda x: scan(lambda c, x: (c, c), x[0, 0], x, dim=1), ValueError, "from -1 to 0 to stack"),
    (lambda x: while_loop(positive, shrink, x), TypeError, "init must be a tuple, got Tensor"),
    (lambda x: while_loop(positive, shrink, ()), ValueError, "init must hold a tensor"),
    (lambda x: while_loop(torch.sum, shrink, (x,)), TypeError, "bool tensor, got torch.float32"),
    (lambda x: while_loop(lambda x: 1, shrink, (x,)), TypeError, "bool tensor, got int"),
    (lambda x: while_loop(lambda x: x > 0, shrink, (x,)), ValueError, "no axes, got [5, 3]"),
    (lambda x: while_loop(positive, torch.neg, (x,)), TypeError, "tuple like init, got Tensor"),
    (lambda x: while_loop(positive, lambda x: (x, x), (x,)), ValueError, "got entries [0], [1]"),
    (lambda x: while_loop(positive, lambda x: (x.T,), (x,)), ValueError, "init[0], got [3, 5]"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call(torch.ones(5, 3, device=DEVICE))


@pytest.mark.quick_cases("*unroll must be at least*", "*no axes*")
@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS)
def test_bad_input_gets_the_same_error_compiled(call, error, message):
    x = torch.ones(5, 3, device=DEVICE)
    # With fullgraph, dynamo wraps whatever the code raises.
    with pytest.raises(TorchDynamoException, match=re.escape(message)):
        torch.compile(call, backend="eager", fullgraph=True, dynamic=True)(x)
    with pytest.raises(error, match=re.escape(message)):
        torch.compile(call, backend="eager")(x)


def test_a_y_that_changes_is_refused():
    xs = torch.tensor([1, 2], device=DEVICE)
    with pytest.raises(ValueError, match=re.escape("y must be [1] like the first y, got [2]")):
        scan(lambda _, x: (None, torch.ones(x)), None, xs)


def writes_in_place(a):
    count = torch.zeros_like(a, requires_grad=False)
    return scan(lambda _, x: (None, x * count.add_(1).clone()), None, a.expand(3), unroll=2)[
        1
    ].sum()


def draws_random_numbers(a):
    return while_loop(lambda x: x < 8, lambda x: (x * a + 0 * torch.rand_like(x),), (a,))[0]


def closes_over_a_complex_number(a):
    z = torch.complex(a, a)
    return while_loop(lambda x: x < 8, lambda x: ((x * z).real,), (a,))[0]


@pytest.mark.quick_cases("writes_in_place*")
@pytest.mark.parametrize(
    ("program", "message", "value", "gradient"),
    [
        (writes_in_place, "must be pure", 12, 6),
        (draws_random_numbers, "draws random numbers", 8, 12),
        (closes_over_a_complex_number, "complex tensors", 8, 12),
    ],
)
def test_what_an_operator_would_get_wrong_isnt_compiled(program, message, value, gradient):
    a = torch.tensor(2.0, device=DEVICE, requires_grad=True)
    with pytest.raises(TorchDynamoException, match=message):
        torch.compile(program, backend="eager", fullgraph=True)(a)
    with pytest.warns(UserWarning, match="ran as a Python loop"):
        result = torch.compile(program, backend="eager")(a)
    assert (result, *torch.autograd.grad(result, a)) == (value, gradient)


def test_batch_norms_running_statistics_count_as_a_write():
    mean, variance = torch.zeros(2, 2, device=DEVICE)

    def program(xs):
        norm = torch.nn.functional.batch_norm
        return scan(lambda _, x: (None, norm(x, mean, variance, training=True)), None, xs)

    with pytest.raises(TorchDynamoException, match="must be pure"):
        torch.compile(program, backend="eager", fullgraph=True)(torch.ones(3, 4, 2, device=DEVICE))


def test_a_graph_break_in_a_step_raises_without_fullgraph():
    def step(carry, x):
        torch._dynamo.graph_break()
        return add(carry, x)

    xs = torch.ones(5, device=DEVICE)
    with pytest.raises(TorchDynamoException, match="graph_break"):
        torch.compile(lambda xs: scan(step, xs[0], xs), backend="eager")(xs)


def test_a_loop_is_still_compiled_when_dynamo_skips_its_caller():
    def program(xs):
        for _ in range(2):
            torch._dynamo.graph_break()  # in a loop, so dynamo runs this frame in Python
            total, _ = scan(add, xs[0], xs, backend="torch")
        return total

    compiled, graphs = compile_counting(program, "eager")
    assert compiled(torch.ones(50, device=DEVICE)) == 51
    (graph,) = graphs
    assert graph.find_nodes(op="call_function", target=torch.ops.higher_order.scan)
