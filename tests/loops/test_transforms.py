"""Under torch.func, a loop gives what the Python loop does, or says that it can't."""

from functools import partial

import pytest
import torch
from torch._dynamo.exc import TorchDynamoException
from torch.autograd import forward_ad

from safeops import scan, while_loop
from tests.loops.plain import assert_same, doubles, integer, plain_scan, plain_while_loop


def scanned(loop, xs):
    return loop(lambda h, x: ((h * x).sin() + x, h), xs[0], xs)[1].sum()


def repeated(loop, x):
    return loop(lambda n, h: n < 3, lambda n, h: (n + 1, h.sin()), (integer(0), x))[1].sum()


def with_duals(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x))).tangent


TRANSFORMS = {
    "grad": lambda f, x: torch.func.grad(f)(x),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x,))[1],
    "duals": with_duals,
    "vmap of grad": lambda f, x: torch.vmap(torch.func.grad(f))(x),
}
LOOPS = {"scan": (scanned, scan, plain_scan), "while": (repeated, while_loop, plain_while_loop)}


@pytest.mark.quick_cases("scan-grad")
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", LOOPS)
def test_a_derivative_needs_the_python_loop(name, transform):
    (program, *loops), x = LOOPS[name], doubles(4, 5, 3, grad=False)
    ours, plain = (partial(TRANSFORMS[transform], partial(program, loop)) for loop in loops)
    assert_same(ours(x), plain(x))
    with pytest.raises(TorchDynamoException, match="runs only as a Python loop"):
        torch.compile(ours, backend="aot_eager", fullgraph=True)(x)
    assert_same(torch.compile(ours, backend="aot_eager")(x), plain(x))


@pytest.mark.thorough
def test_a_scan_compiles_under_vmap():
    ours, plain = (torch.vmap(partial(scanned, loop)) for loop in (scan, plain_scan))
    x = doubles(4, 5, 3, grad=False)
    assert_same(torch.compile(ours, backend="aot_eager", fullgraph=True)(x), plain(x))


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_the_kernels_are_refused(transform):
    program = partial(scanned, partial(scan, backend="triton"))
    with pytest.raises(NotImplementedError, match="runs only as a Python loop"):
        TRANSFORMS[transform](program, doubles(4, 5, 3, grad=False))
