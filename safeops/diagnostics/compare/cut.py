"""Cuts a run of operations out of a graph, as a call of its own on eager mode's values."""

import operator
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor, fx

from safeops._compat.backends import copy_module
from safeops._compat.graphs import depends_on_data, version
from safeops._compat.pytrees import tree_flatten
from safeops.diagnostics.compare.replay import Call, Replay
from safeops.diagnostics.compare.snapshot import Snapshot, copy_inputs
from safeops.diagnostics.nodes import CHECKPOINT, fakes, name_of, outputs_of, starts_transform

# These change the thread's state for the nodes that follow, so every piece has them all.
_SWITCHES = {"_set_grad_enabled", "_enter_autocast", "_exit_autocast", "_enter_inference_mode"}
_SWITCHES |= {"_exit_inference_mode", "_sdpa_kernel", "_backend_from_string"}
_NUMBERS = (bool, int, float, torch.Size, torch.dtype, torch.device)


def cuttable(module: fx.GraphModule) -> list[fx.Node]:
    """The operations, in order. Within a torch.func transform, values can't cross a cut."""
    nodes = [x for x in module.graph.nodes if x.op.startswith("call_")]
    if any(map(starts_transform, nodes)):
        return []
    return [x for x in nodes if name_of(x) not in _SWITCHES]


def without_checkpoints(module: fx.GraphModule) -> fx.GraphModule | None:
    """A copy with the operations of each checkpoint in its place, if it has any."""
    module = copy_module(module)
    graph, found = module.graph, False
    while node := next((x for x in graph.nodes if name_of(x) == CHECKPOINT), None):
        attribute, *arguments = node.args
        body: Any = module.get_submodule(name := str(attribute.target))
        found = True
        values = dict(zip(body.graph.find_nodes(op="placeholder"), arguments, strict=True))
        with graph.inserting_before(node):
            results: Any = graph.graph_copy(body.graph, values)
        for inner in body.graph.find_nodes(op="get_attr"):
            values[inner].target = f"{name}_{inner.target}"
            setattr(module, values[inner].target, getattr(body, inner.target))
        for pick in list(node.users):
            pick.replace_all_uses_with(results[pick.args[1]])
            graph.erase_node(pick)
        graph.erase_node(node)
    module.recompile()
    return module if found else None


def _has_tensors(value: Any) -> bool:
    return any(isinstance(x, Tensor) for x in tree_flatten(value)[0])


class _Capture(Replay):
    """Notes the values that are alive before `first`, and every size and other plain number."""

    def __init__(self, call: Call, first: fx.Node) -> None:
        super().__init__(call.module, call.gpus)
        self.first = first
        self.numbers: dict[fx.Node, Any] = {}
        self.alive: dict[fx.Node, Any] = {}  # copies, as tensors or as tuples of them

    def run_node(self, n: fx.Node) -> Any:
        if n is self.first:
            originals, layout = tree_flatten(
                {node: x for node, x in self.env.items() if _has_tensors(x)}
            )
            copies = copy_inputs(originals)
            self.alive = layout.unflatten(copies)
            for x, copy in zip(originals, copies, strict=True):
                if isinstance(x, Tensor):
                    copy.requires_grad_(x.requires_grad)
        result = super().run_node(n)
        if isinstance(result, _NUMBERS) and not depends_on_data(n):
            self.numbers[n] = result
        return result


def cut(call: Call, nodes: list[fx.Node], *, dynamic: bool) -> Call:
    """A call that runs only `nodes`, and returns what the graph's later operations would read.

    Sizes become constants. With `dynamic` they don't, and `nodes` must start where the graph does.
    """
    source, kept = call.module, set(nodes)
    capture = _Capture(call, nodes[0])
    replace(call, cotangents=None).run(capture, draws=call.draws())
    graph, inputs, values = fx.Graph(), list[Any](), dict[fx.Node, Any]()

    def add_input(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        with graph.inserting_after(placeholders[-1]) if placeholders else graph.inserting_before():
            placeholders.append(graph.placeholder(f"x{len(inputs)}"))
        inputs.append(x)
        return placeholders[-1]

    def value_of(node: fx.Node) -> Any:
        if node not in values:
            if node.op == "get_attr":
                values[node] = graph.node_copy(node)
            else:
                leaves, layout = tree_flatten(capture.alive[node])
                values[node] = layout.unflatten(map(add_input, leaves))
        return values[node]

    placeholders: list[fx.Node] = []
    if dynamic:
        inputs = call.snapshot.restore().values
        for n, node in enumerate(source.graph.find_nodes(op="placeholder")):
            placeholders.append(values.setdefault(node, graph.placeholder(f"x{n}")))
            placeholders[-1].meta.update(node.meta)
    else:
        values |= capture.numbers
    for node in source.graph.nodes:
        if (node in kept and node not in values) or name_of(node) in _SWITCHES:
            values[node] = graph.node_copy(node, value_of)

    returned = outputs_of(source)
    read_later = [x for x in nodes if not x.users.keys() <= kept and x not in capture.numbers]
    outputs = [x for x in read_later if fakes(x)]
    graph.output(tuple(y for x in outputs for y in _leaves(graph, values[x], x)))
    module = fx.GraphModule(source, graph)
    piece = _on(call, module, inputs)
    if call.cotangents is None:
        return piece
    # The graph's own outputs keep their real cotangents, and the others get random ones.
    real = {
        returned[part.number]: x for part, x in call.cotangents.items() if part.kind == "output"
    }
    generator, cotangents = torch.Generator().manual_seed(0), {}
    made_by = [x for x in outputs for _ in _tensors_of(x)]
    for part, y in piece.run(module.forward).items():
        node = made_by[part.number] if part.kind == "output" else None
        if node in real:
            cotangents[part] = real[node]
        elif isinstance(y, Tensor) and y.grad_fn is not None and _is_read(node, kept):
            cotangents[part] = torch.randn(y.shape, generator=generator, device="cpu").to(y)
    return piece.with_cotangents(cotangents)


def _is_read(node: fx.Node | None, kept: set[fx.Node]) -> bool:
    return node is None or any(x not in kept and x.op != "output" for x in node.users)


def _tensors_of(node: fx.Node) -> list[tuple[int, ...]]:
    """The indices that lead to each tensor among a node's results."""

    def paths(value: Any) -> list[tuple[int, ...]]:
        if isinstance(value, (tuple, list)):
            return [(n, *path) for n, x in enumerate(value) for path in paths(x)]
        return [()] if isinstance(value, Tensor) else []

    return paths(node.meta.get("example_value"))


def _leaves(graph: fx.Graph, copy: fx.Node, original: fx.Node) -> list[fx.Node]:
    def pick(node: fx.Node, index: int) -> fx.Node:
        return graph.call_function(operator.getitem, (node, index))

    return [reduce(pick, path, copy) for path in _tensors_of(original)]


def _on(call: Call, module: fx.GraphModule, inputs: list[Any]) -> Call:
    """A forward call of `module`. A trial run tells which inputs it writes to."""
    tensors = [n for n, x in enumerate(inputs) if isinstance(x, Tensor)]
    written: list[int] = []

    def trial(*given: Any) -> Any:
        before = {n: version(given[n]) for n in tensors}
        outputs = module.forward(*given)
        written.extend(n for n in tensors if version(given[n]) != before[n])
        return outputs

    snapshot = Snapshot(inputs, tensors)
    snapshot.modes = call.snapshot.modes
    snapshot.is_leaf = dict.fromkeys(snapshot.is_leaf, False)
    piece = replace(call, module=module, snapshot=snapshot, cotangents=None)
    piece.run(trial)
    snapshot.written = written
    return piece
