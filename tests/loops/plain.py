"""The plain Python loops, and the comparison with them."""

import torch
from torch.utils._pytree import tree_leaves, tree_map

from tests.helpers import DEVICE, assert_near


def plain_scan(fn, init, xs, *, dim=0, reverse=False, unroll=1):
    length = tree_leaves(xs)[0].shape[dim]
    carry, ys = init, [None] * length
    for t in reversed(range(length)) if reverse else range(length):
        carry, ys[t] = fn(carry, tree_map(lambda x, t=t: x.select(dim, t), xs))
    return carry, tree_map(lambda *y: None if y[0] is None else torch.stack(y, dim), *ys)


def plain_while_loop(cond, body, init):
    while cond(*init):
        init = body(*init)
    return tuple(init)


def doubles(*shape, grad=True):
    return torch.randn(shape, dtype=torch.float64, device=DEVICE, requires_grad=grad)


def double(value, grad=True):
    return torch.tensor(value, dtype=torch.float64, device=DEVICE, requires_grad=grad)


def integer(value):
    return torch.tensor(value, device=DEVICE)


def compile_counting(function, backend="aot_eager", **options):
    """The compiled function, and the graphs compiled for it so far."""
    graphs = []

    def record(module, inputs):
        compiled = torch._dynamo.lookup_backend(backend)(module, inputs)  # may restart the trace
        graphs.append(module.graph)
        return compiled

    return torch.compile(function, backend=record, **options), graphs


def assert_same(result, expected, inputs=(), dtype=None):
    """The same structure and values, and the same gradients for `inputs`."""

    def compare(x, y):
        if y is None:
            assert x is None
        elif y.is_floating_point():
            assert x.dtype == y.dtype
            assert_near(x, y, dtype)
        else:
            assert x.dtype == y.dtype
            assert torch.equal(x, y)

    tree_map(compare, result, expected)
    if inputs:
        tree_map(compare, gradients(result, inputs), gradients(expected, inputs))


def gradients(outputs, inputs):
    tensors = [x for x in tree_leaves(outputs) if x is not None and x.requires_grad]
    loss = sum(x.flatten().double() @ _weights(x.numel()) for x in tensors)
    return torch.autograd.grad(loss, list(inputs), materialize_grads=True)


def _weights(count):
    return torch.arange(count, dtype=torch.float64, device=DEVICE).cos()
