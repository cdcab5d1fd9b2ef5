"""The loops over time that a scan's two passes come down to. The backward pass is a scan too."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from safeops.loops.fused.program import Key, Step, Value, call, evaluate, zeros
from safeops_kernels.loops.ir import in_order, reached

_RESHAPES = ("view", "permute", "squeeze", "unsqueeze", "expand", "slice", "select")
_UNARY_LINEAR = (*_RESHAPES, "alias", "clone", "detach", "_to_copy", "neg", "sum")


class Sweep(NamedTuple):
    """One loop. An input that it doesn't carry is a closure, or else has a slice for each step."""

    carried: dict[Key, Value]  # each carried input's next value
    stacked: Sequence[Value] = ()
    summed: Sequence[Value] = ()  # over time, in at least float32
    witnesses: Sequence[Value] = ()  # results that it doesn't compute, but lays its lanes out for

    @property
    def results(self) -> list[Value]:
        return [*self.carried.values(), *self.stacked, *self.summed]


def input_like(key: Key, like: Value) -> Value:
    return Value("input", key, meta=like.meta)


def forward(step: Step, *, ys: bool, history: bool) -> Sweep:
    """It stacks the ys, and then the history: the carry that each step was given, and `kept`."""
    carried: dict[Key, Value] = {("carry", n): step.outputs[n] for n in range(step.carried)}
    given = [input_like(key, x) for key, x in carried.items()]
    stacked = step.outputs[step.carried :] * ys + (given + step.kept) * history
    return Sweep(carried, stacked, witnesses=() if ys else step.outputs)


def is_linear(value: Value, varying: Collection[Value]) -> bool:
    """Whether it is linear in its varying operands, apart from terms that don't vary."""
    flags = [isinstance(x, Value) and x in varying for x in value.args]
    if not value.meta.is_floating_point():
        return False
    if value.name in (*_UNARY_LINEAR, "add", "sub", "cat"):
        return True
    if value.name == "mul":
        return sum(flags) == 1
    if value.name in ("div", "scale"):
        return not flags[1] and not value.kwargs.get("rounding_mode")
    return value.name == "where" and not flags[0]


def gradient_sources(step: Step) -> dict[Key, set[int]]:
    """For each input, the outputs whose gradients reach it, through any number of steps."""
    sources: dict[Value, set[int]] = {}
    for value in in_order(step.gradients.values()):
        if value.op == "input" and value.args[0] == "gradient":
            sources[value] = {value.args[1]}
        else:  # A size doesn't depend on the values.
            operands = [] if value.name in ("sym_size", "sym_numel") else value.operands
            sources[value] = set().union(*map(sources.__getitem__, operands))
    found = {key: set(sources[x]) for key, x in step.gradients.items()}
    for _ in range(step.carried):
        for outputs in found.values():
            outputs.update(*(found.get(("carry", n), ()) for n in list(outputs)))
    return found


class Backward(NamedTuple):
    sweep: Sweep  # It stacks the gradients of `xs`, and then the operands of `products`.
    xs: list[int]
    products: list[Value]  # summed over time by one large operation after the sweep
    closures: dict[int, Value]  # their gradients, from the products and what the sweep sums

    def sum_products(self, stacks: Sequence[Tensor]) -> list[Tensor]:
        remaining = iter(stacks)
        return [_sum_product(x, [next(remaining) for _ in _factors(x)]) for x in self.products]

    def finish(self, sums: Sequence[Tensor], closures: Mapping[Key, Tensor]) -> dict[int, Tensor]:
        given = dict(zip([*self.sweep.summed, *self.products], sums, strict=True))
        roots = list(self.closures.values())
        results = evaluate(roots, closures, sums[0].device, given) if sums else []
        return dict(zip(self.closures, results, strict=True))


def backward(step: Step, seeded: frozenset[int], wanted: frozenset[Key]) -> Backward:
    """Given gradients for the `seeded` outputs alone. Like autograd, it never visits the others."""
    sources = gradient_sources(step)
    live = {key for key, outputs in sources.items() if outputs & seeded}
    carried = [n for n in range(step.carried) if n in seeded or ("carry", n) in live]
    keys = [key for key in step.gradients if key in live and (key in wanted or key[0] == "carry")]
    gradients = _pruned({key: step.gradients[key] for key in keys}, seeded.union(carried))

    closures = {n: x for (role, n), x in gradients.items() if role == "closure"}
    summed, products, tail = _cut_tail(closures)
    xs = [n for role, n in gradients if role == "x"]
    sweep = Sweep(
        {
            ("gradient", n): gradients.get(("carry", n)) or zeros(step.outputs[n].meta)
            for n in carried
        },
        [*(gradients["x", n] for n in xs), *(x for each in products for x in _factors(each))],
        summed,
        step.outputs,
    )
    return Backward(sweep, xs, products, tail)


def _pruned(gradients: dict[Key, Value], present: frozenset[int]) -> dict[Key, Value]:
    """With zeros for all that only absent gradients reach, and no NaN from a gradient of zero.

    A gradient may be present and still stand for none: a compiled graph's unused result gets zeros,
    and so does the last step's carry if only the ys are used.
    """
    values = in_order(gradients.values())
    seeds = [x for x in values if x.op == "input" and x.args[0] == "gradient"]
    linear = reached(values, seeds.__contains__)
    live = reached(values, lambda x: x in seeds and x.args[1] in present)
    new: dict[Value, Value] = {}
    for value in values:
        flags = [isinstance(x, Value) and x in linear for x in value.args]
        if value not in linear:
            new[value] = value
        elif value not in live:
            new[value] = zeros(value.meta)
        elif value.name in ("mul", "div") and len(value.operands) == 2 and is_linear(value, linear):
            pair = map(new.__getitem__, value.args if flags[0] else value.args[::-1])
            new[value] = Value(f"scale.{value.name}", tuple(pair), {}, value.origin, value.meta)
        else:
            new[value] = value.with_operands(new.__getitem__)
    return {key: new[x] for key, x in gradients.items()}


def _cut_tail(closures: dict[int, Value]) -> tuple[list[Value], list[Value], dict[int, Value]]:
    """Move the sum over time up the graph, to before a closure's gradient sums over the batch.

    Returns the values for the sweep to sum, the products, and the gradients in terms of both.
    """
    values = in_order(closures.values())
    varying = reached(values, lambda x: x.op == "input" and x.args[0] != "closure")

    def is_product(x: Value) -> bool:
        if x.name in ("index_put", "_unsafe_index_put"):
            return (
                x.args[0].name == "full" and x.args[0].args[1] == 0 and x.args[3] and all(x.args[1])
            )
        return x.name == "mm" and varying.issuperset(x.operands)

    def commutes(x: Value) -> bool:
        terms = x.args[0] if x.name == "cat" else x.args[1:] if x.name == "where" else x.args[:2]
        if x.name in ("add", "sub", "cat", "where") and not all(
            isinstance(t, Value) and (t in varying or (t.name == "full" and t.args[1] == 0))
            for t in terms
        ):
            return False
        return is_linear(x, varying)

    ends: set[Value] = set()  # from which a chain of such operations leads up to a sum over lanes
    for x in (x for x in values if x in varying):
        if is_product(x) or (commutes(x) and (x.name == "sum" or not ends.isdisjoint(x.operands))):
            ends.add(x)

    summed: dict[Value, None] = {}
    products: dict[Value, None] = {}

    def tail(x: Value, *, is_root: bool = False) -> Value:
        if x not in varying and not is_root:
            return x
        if x in ends and x.name == "_to_copy":  # The sums stay wide until the end.
            return tail(x.args[0])
        if x in ends and not is_product(x):
            return x.with_operands(tail)
        (products if x in ends else summed)[x] = None
        return x

    results = {n: tail(x, is_root=True) for n, x in closures.items()}
    return list(summed), list(products), results


def _factors(product: Value) -> list[Value]:
    """What to stack of a product, so that time and the batch can be flattened into one axis."""
    if product.name == "mm":
        return [call("permute.default", product.args[0], [1, 0]), product.args[1]]
    table, indices, rows = product.args[:3]
    shape = list(torch.broadcast_shapes(*(x.meta.shape for x in indices)))
    rows = call("expand.default", rows, [*shape, *table.meta.shape[len(indices) :]])
    return [*(call("expand.default", x, shape) for x in indices), rows]


def _sum_product(product: Value, stacks: list[Tensor]) -> Tensor:
    wide = torch.promote_types(product.meta.dtype, torch.float32)
    if product.name == "mm":
        a, b = (x.flatten(0, 1) for x in stacks)
        return (a.T @ b).to(wide)
    *indices, rows = stacks
    table = rows.new_zeros(product.meta.shape, dtype=wide)
    return table.index_put_(tuple(indices), rows.to(wide), accumulate=True)  # in order, on CUDA
