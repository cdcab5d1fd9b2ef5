"""Traces a step down to ATen operations, together with the backward pass that autograd gives it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from safeops._compat import steps
from safeops.loops.fused import decompositions
from safeops.loops.fused.program import SIZE_OPS, Key, Step, Value
from safeops_kernels.loops.ir import Origin, in_order, reached

_PLACEMENT = ("device", "layout", "pin_memory", "memory_format", "non_blocking")


def trace(step: Callable[..., Sequence[Tensor]], inputs: dict[Key, Any]) -> Step:
    """`step` takes the values of `inputs`, which are fake, and returns the carry and the ys."""
    keys = list(inputs)
    carried = sum(role == "carry" for role, _ in keys)
    tensors = {key: x for key, x in inputs.items() if isinstance(x, Tensor)}
    wanted = [key for key, x in tensors.items() if x.requires_grad and torch.is_grad_enabled()]
    leaves = [
        steps.blank(x).requires_grad_(key in wanted) if isinstance(x, Tensor) else x
        for key, x in inputs.items()
    ]
    results = step(*leaves)
    seeded = [n for n, x in enumerate(results) if x.requires_grad]
    found: list[Key] = []

    def with_backward(*arguments: Any) -> list[Tensor]:
        outputs = list(step(*arguments[: len(keys)]))
        if not seeded:
            return outputs
        with steps.as_in_a_backward_pass():
            gradients = torch.autograd.grad(
                [outputs[n] for n in seeded],
                [arguments[keys.index(key)] for key in wanted],
                arguments[len(keys) :],
                allow_unused=True,
            )
        found.extend(key for key, x in zip(wanted, gradients, strict=True) if x is not None)
        return [*outputs, *(x for x in gradients if x is not None)]

    arguments = [*leaves, *(steps.blank(results[n]) for n in seeded)]
    table = steps.decompositions(decompositions.TORCHS, decompositions.KEPT) | decompositions.OURS
    graph = steps.to_aten(with_backward, arguments, table)
    device = next(x.device for (role, _), x in inputs.items() if role == "x")
    values = _to_values(graph, [*keys, *(("gradient", n) for n in seeded)], device)
    gradients = dict(zip(found, values[len(results) :], strict=True))
    return _keep_products(Step(carried, values[: len(results)], [], frozenset(wanted), gradients))


def _keep_products(step: Step) -> Step:
    """To compute them again, the backward pass would need the weights on chip a second time."""
    forward, backward = in_order(step.outputs), in_order(step.gradients.values())
    varying = reached(forward, lambda x: x.op == "input" and x.args[0] in ("carry", "x"))
    products = [x for x in forward if x.name == "mm" and len(varying & {*x.operands}) == 1]
    read = {x for value in in_order(step.gradients.values(), products) for x in value.operands}
    kept = [x for x in products if x in read]
    new = {x: Value("input", ("kept", n)) for n, x in enumerate(kept)}
    for value in (x for x in backward if x not in new):
        changed = any(new[x] is not x for x in value.operands)
        new[value] = value.with_operands(new.__getitem__) if changed else value
    return step._replace(kept=kept, gradients={key: new[x] for key, x in step.gradients.items()})


def _to_values(graph: torch.fx.GraphModule, keys: list[Key], device: torch.device) -> list[Value]:
    inputs, values = iter(keys), dict[torch.fx.Node, Any]()
    for node in graph.graph.nodes:
        operation = steps.read_node(graph, node, values.__getitem__)
        origin = Origin(operation.title, operation.line)
        if node.op == "output":
            return list(operation.args[0])
        if node.op == "placeholder":
            values[node] = Value("input", next(inputs))
        elif node.op == "get_attr":
            values[node] = _constant(operation.result, origin)
        else:
            _check(operation, origin, device)
            kwargs = {k: x for k, x in operation.kwargs.items() if k not in _PLACEMENT}
            values[node] = Value(operation.op, operation.args, kwargs, origin)
    raise AssertionError("a graph ends with its output")


def _constant(x: Any, origin: Origin) -> Value:
    if not isinstance(x, Tensor) or x.numel() != 1:
        raise origin.refuse("makes a tensor from several numbers; make it before the scan")
    return Value("full.default", (list(x.shape), steps.number_in(x)), {"dtype": x.dtype}, origin)


def _check(operation: steps.Operation, origin: Origin, device: torch.device) -> None:
    if operation.has_effects:
        raise origin.refuse("draws random numbers, or writes to an argument")
    # A bit cast would pass for a reshape, and the graph has no place for several results.
    is_odd = operation.op == "view.dtype" or isinstance(operation.result, (tuple, list))
    if is_odd or not (operation.is_aten or operation.op in SIZE_OPS):
        raise origin.refuse("is not among the operations that fuse")
    # Torch takes a CPU tensor with no axes for a number, wherever the others are.
    x, is_constant = operation.result, operation.op in ("full.default", "lift_fresh_copy.default")
    if isinstance(x, Tensor) and x.device != device and (x.ndim or not is_constant):
        raise origin.refuse(f"makes a tensor on {x.device}, and xs is on {device}")
