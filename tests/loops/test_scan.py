from functools import partial

import pytest
import torch
from torch import nn

from safeops.loops import scan
from tests.helpers import DEVICE, randn
from tests.loops.plain import assert_same, compile_counting, double, doubles, plain_scan


def check(program, *arguments, inputs=(), backend="aot_eager", **options):
    """`program(scan, *arguments)` compiles to one graph, which equals the plain loop."""
    compiled, graphs = compile_counting(partial(program, scan), backend, **options)
    assert_same(compiled(*arguments), program(plain_scan, *arguments), inputs)
    assert len(graphs) == 1


class Tagger(nn.Module):
    """Pytrees with Nones, integers beside floats, aliases, and a dict whose keys swap places."""

    def __init__(self, **options):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)).to(DEVICE, torch.float64)
        self.options = options

    def cell(self, carry, x):
        hidden = self.layers(carry["hidden"] + x["values"])
        count = carry["count"] - x["ids"]
        return {"count": count, "none": None, "hidden": hidden}, (hidden, None, count, count < 0)

    def forward(self, loop, values, ids):
        zeros = values.new_zeros(values.shape[0], 4)
        init = {"hidden": zeros, "count": ids.new_zeros(ids.shape[0]), "none": None}
        return loop(self.cell, init, {"values": values, "ids": ids}, dim=1, **self.options)


def tagger_inputs(length, batch=3):
    return doubles(batch, length, 4), torch.randint(-(2**58), 2**58, (batch, length), device=DEVICE)


def check_tagger(model, run, length, batch=3):
    values, ids = tagger_inputs(length, batch)
    expected = model(plain_scan, values, ids)
    assert_same(run(scan, values, ids), expected, [values, *model.parameters()])


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [1, 7])
def test_eager_equals_the_plain_loop(length, reverse):
    model = Tagger(reverse=reverse, unroll=3)
    check_tagger(model, model, length)


@pytest.mark.thorough
def test_new_lengths_share_one_graph():
    model = Tagger(reverse=True, unroll=3)
    compiled, graphs = compile_counting(model, dynamic=True)
    for length, batch in [(7, 5), (2, 5), (3, 2), (6, 6), (11, 3)]:
        check_tagger(model, compiled, length, batch)
    assert len(graphs) == 1


@pytest.mark.quick_cases("1-True")
@pytest.mark.parametrize(("unroll", "dynamic"), [(1, True), (8, False), (8, True)])
def test_inductor_runs_a_state_machine_without_fullgraph(unroll, dynamic):
    table = torch.randint(5, (5, 7), device=DEVICE)

    def program(loop, tokens):
        start = tokens.new_zeros(tokens.shape[0])
        return loop(lambda s, column: (table[s, column],) * 2, start, tokens, dim=-1, unroll=unroll)

    compiled, graphs = compile_counting(partial(program, scan), "inductor", dynamic=dynamic)
    for length in (19, 2, 8, 64) if dynamic else (19,):
        tokens = torch.randint(7, (3, length), device=DEVICE)
        result = compiled(tokens)
        assert_same(result, program(plain_scan, tokens))
        assert result[1].is_contiguous()
    assert len(graphs) == 1


@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_gradient_passes_through_a_carry_that_starts_without_one(backend):
    a = double(2.0)

    def power(xs):
        # The second entry needs a gradient only from the second step on.
        init = (xs.new_ones(()), xs.new_ones(()), xs.new_zeros((), dtype=torch.int32))
        return scan(lambda c, _: ((c[0] * a, c[0], c[2] + 1), None), init, xs, unroll=2)

    compiled = torch.compile(power, backend=backend, dynamic=True)
    for length, value, gradient in [(4, 8, 12), (5, 16, 32), (2, 2, 1)]:
        (_, product, count), ys = compiled(doubles(length, grad=False))
        assert (product.item(), count.item(), ys) == (value, length, None)
        assert torch.autograd.grad(product, a)[0] == gradient


@pytest.mark.thorough
@pytest.mark.parametrize("unroll", [1, 3])
def test_one_step(unroll):
    a, xs = double(2.0), doubles(1, 2)

    def program(loop, xs):
        return loop(lambda c, x: (c * a + x, c), xs.new_ones(2), xs, unroll=unroll)

    check(program, xs, inputs=[a, xs], dynamic=True)


@pytest.mark.parametrize("compiled", [False, True])
def test_no_step(compiled):
    def program(init, xs):
        return scan(lambda c, x: (c / x, {"y": (c / x).long()}), init, xs, dim=1, unroll=4)

    run = torch.compile(program, backend="aot_eager", fullgraph=True) if compiled else program
    init = doubles(3)
    carry, ys = run(init, doubles(3, 0))
    assert torch.equal(carry, init)
    assert (ys["y"].shape, ys["y"].dtype) == ((3, 0), torch.int64)
    assert torch.autograd.grad(carry.sum(), init)[0].tolist() == [1, 1, 1]


@pytest.mark.thorough
def test_no_carry():
    a, xs = double(2.0), doubles(3)
    check(lambda loop, xs: loop(lambda _, x: (None, a * x), None, xs), xs, inputs=[a, xs])


@pytest.mark.thorough
def test_padded_steps_leave_no_nan():
    """One more step would take the root of a negative carry, and a zero x would divide by zero."""
    a, xs = double(1.0), double([1.0, 1.0, 0.1])

    def program(loop, xs):
        return loop(lambda c, x: ((a * c).sqrt() - a / x, c), xs.new_full((), 81), xs, unroll=4)

    assert program(plain_scan, xs)[0] < 0
    check(program, xs, inputs=[a, xs])


@pytest.mark.thorough
def test_strides_may_change_and_closures_may_alias():
    weight, init, xs = doubles(4, 4), doubles(4, 4), doubles(3, 4, 4)

    def program(loop, xs):
        top, bottom = weight.chunk(2)

        def step(carry, x):
            return (carry @ weight.T + x * top[0] + bottom[0]).tanh().T, carry @ weight

        return loop(step, init.T, xs.permute(0, 2, 1), unroll=2)

    check(program, xs, inputs=[weight, init, xs])


@pytest.mark.thorough
def test_closed_over_floats_with_dynamic_shapes():
    def program(loop, xs, rate):
        scale = xs.shape[1] ** -0.5
        return loop(lambda c, x: (c * rate + x * scale, None), xs[0] * rate, xs)

    compiled = torch.compile(partial(program, scan), backend="aot_eager", dynamic=True)
    for width, rate in [(3, 0.5), (3, 0.25), (4, 0.25)]:
        xs = doubles(5, width, grad=False)
        assert_same(compiled(xs, rate), program(plain_scan, xs, rate))


def test_backward_uses_the_forwards_dropout_mask():
    def program(xs):
        return scan(lambda c, x: (c, nn.functional.dropout(x)), None, xs, unroll=2)[1]

    xs = torch.ones(5, 64, device=DEVICE, requires_grad=True)
    ys = torch.compile(program, backend="aot_eager", fullgraph=True)(xs)
    assert len(ys.unique(dim=0)) == 5
    assert torch.equal(torch.autograd.grad(ys.sum(), xs)[0], ys)


@pytest.mark.thorough
def test_autocast_and_a_default_device():
    layer, xs = nn.Linear(4, 4, device=DEVICE), randn(3, 2, 4)

    def program(loop, xs):
        with torch.autocast(DEVICE, torch.float16):
            step = lambda c, x: (layer(c + x).float().tanh(), layer(c))  # noqa: E731
            return loop(step, torch.ones(2, 4), xs, unroll=2)

    compiled = torch.compile(partial(program, scan), backend="aot_eager", fullgraph=True)
    with torch.device(DEVICE):
        result, expected = compiled(xs), program(plain_scan, xs)
    assert_same(result, expected, list(layer.parameters()), torch.float16)


@pytest.mark.thorough
def test_a_scan_within_a_scan():
    a, xs = double(0.5), doubles(3, 2)

    def program(loop, xs):
        def row(carry, x):
            return loop(lambda c, x: ((c * a + x).sin(), c), carry, x)

        return loop(row, xs.new_ones(()), xs)

    check(program, xs, inputs=[a, xs])


def test_graph_size_doesnt_depend_on_the_length():
    sizes = set()

    def count_nodes(module, inputs):
        graphs = [x.graph for x in module.modules() if isinstance(x, torch.fx.GraphModule)]
        sizes.add(sum(len(graph.nodes) for graph in graphs))
        return module

    def total(xs):
        return scan(lambda c, x: (c + x, c), xs.new_zeros(()), xs, unroll=4)[0]

    for length in (3, 32, 1001):
        compiled = torch.compile(total, backend=count_nodes, dynamic=False, fullgraph=True)
        assert compiled(torch.ones(length, device=DEVICE)) == length
    assert len(sizes) == 1


class Counter:
    count = 0


def test_an_attribute_that_is_set_after_a_loop_is_read_back():
    counter = Counter()

    def program(loop, xs):
        counter.count = 1
        counter.count += 1
        total, _ = loop(lambda c, x: (c + x, c), xs.new_zeros(()), xs)
        counter.count += 1
        return total * counter.count

    check(program, doubles(3), backend="eager")
