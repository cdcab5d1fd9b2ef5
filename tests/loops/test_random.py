"""A step draws new numbers each time, and its backward sees the same, whatever is recomputed."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.exc import TorchDynamoException
from torch.utils.checkpoint import checkpoint

from safeops.loops import scan, while_loop
from tests.helpers import DEVICE, assert_near

recomputed = partial(checkpoint, use_reentrant=False)


def noisy(x):
    """`x` times noise from several random ops. torch's partitioner knows only some of them."""
    noise = torch.empty_like(x).uniform_(1, 2) + torch.empty_like(x).exponential_()
    return F.dropout(x) * noise.sqrt() + x * torch.randn_like(x).cos()


def each(function, xs, **options):
    return scan(lambda _, x: (None, function(x)), None, xs, **options)[1]


def summed_noise(xs):
    count = xs.new_zeros((), dtype=torch.int64)
    init = count, torch.zeros_like(xs)
    return (
        xs * while_loop(lambda n, _: n < 2, lambda n, x: (n + 1, x + torch.rand_like(x)), init)[1]
    )


def check(program, backend="aot_eager", budget=1.0):
    """`program` multiplies by noise, so at ones the gradient of this product is twice its value."""
    xs = torch.ones(4, 32, device=DEVICE, requires_grad=True)
    compiled = torch.compile(lambda xs: program(xs) * xs, backend=backend, fullgraph=True)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        ys = compiled(xs)
        assert_near(torch.autograd.grad(ys.sum(), xs)[0], 2 * ys)
    assert len(ys.unique(dim=0)) == 4


@pytest.mark.quick_cases("aot_eager-0.0")
@pytest.mark.parametrize(
    ("backend", "budget"),
    [("eager", 0.0), ("aot_eager", 0.0), ("aot_eager", 0.1), ("aot_eager", 0.5), ("inductor", 0.0)],
)
def test_scan_under_a_memory_budget(backend, budget):
    check(partial(each, noisy), backend, budget)


@pytest.mark.thorough
def test_a_loop_within_a_scan_under_a_memory_budget():
    check(partial(each, lambda x: x * summed_noise(x.detach())), budget=0.0)


@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_loop_without_gradients_under_a_memory_budget(backend):
    check(summed_noise, backend, budget=0.0)


@pytest.mark.thorough
@pytest.mark.parametrize("budget", [0.0, 1.0])
def test_a_checkpoint_within_a_step(budget):
    step = partial(recomputed, lambda x: F.dropout(x) * torch.randn_like(x))
    check(partial(each, step), budget=budget)


@pytest.mark.thorough
def test_a_checkpoint_around_a_loop_without_gradients():
    program = partial(recomputed, lambda xs: each(F.dropout, xs.detach()) * xs)
    if torch.__version__ < "2.12":
        check(program)
    else:
        with pytest.raises(TorchDynamoException, match="no rule registered"):
            check(program)


@pytest.mark.thorough
def test_unrolled_steps_draw_their_own_numbers():
    like = torch.ones(32, device=DEVICE)
    check(partial(each, lambda x: x * torch.randn_like(like), unroll=2))
