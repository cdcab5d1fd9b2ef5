"""cudagraph_skipped and many_shapes: a graph that was meant to run as one CUDA graph, and doesn't.

torch may skip it, or cut it into pieces around what can't be recorded. And it records a CUDA graph
for each set of sizes, so a graph with dynamic shapes may have any number of them.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from safeops._compat.graphs import Graph, depends_on_data, is_transformed, parse_stack, stack_of
from safeops.diagnostics.nodes import (
    custom_backward_operations,
    fakes,
    forward_operations,
    is_custom_op,
    name_of,
)
from safeops.diagnostics.report import Recorder, counted
from safeops.diagnostics.source import locate, plain_name

_MAX_SHAPES = 16  # enough for sizes that are padded to powers of two
_SHAPES_FIX = (
    "Pad to a few sizes, such as powers of two. Or keep dynamic shapes out of CUDA graphs, with "
    "options={'triton.cudagraphs': True, 'triton.cudagraph_skip_dynamic_graphs': True}."
)
_MUTATION_FIX = (
    "Make it a buffer of a module, as a safeops.KVCache's are, or mark it with "
    "torch._dynamo.mark_static_address. Or return the new value instead of writing in place."
)


def report_mutated_inputs(recorder: Recorder, graph: Graph) -> bool:
    """Report the mutated inputs that aren't static inputs, and return whether there are any."""
    written = [x for x in graph.inputs if x.mutated and not x.static]
    if written:
        names = ", ".join(f"`{plain_name(x.source)}`" for x in written)
        what = (
            "CUDA graphs are skipped" if graph.on_cuda else "On a GPU, CUDA graphs would be skipped"
        )
        what += f", because the graph writes to {names}, which no module holds."
        where = locate(written[0].stack)
        recorder.add("cudagraph_skipped", what, where, _MUTATION_FIX, key=(names, *where))
    return bool(written)


def report_skip(recorder: Recorder, graph: Graph | None, message: str) -> None:
    """Report a skip that torch logged. `graph` is the current one, or None in a backward pass."""
    if "mutated input" in message and graph is not None and report_mutated_inputs(recorder, graph):
        return
    reason = re.sub(r"(?s)skipping cudagraphs? due to |\.? *Found from.*", "", message)
    stack = parse_stack(message)
    if not stack and graph is not None:
        stack = [(graph.code.co_filename, graph.code.co_firstlineno)]
    fix = None
    if "mutated input" in reason:
        fix = _MUTATION_FIX
    elif "re-recording" in reason:
        fix = "Keep a module's tensors in place, and clone an output before passing it back in."
    elif "cpu" in reason.lower() or "multiple devices" in reason:
        fix = "Keep every tensor of the compiled call on one GPU."
    where = locate(stack)
    what = f"CUDA graphs are skipped, due to {reason.strip().rstrip('.')}."
    recorder.add("cudagraph_skipped", what, where, fix, key=(reason, *where))


def _cut_at(node: fx.Node, on_cuda: bool) -> tuple[str, str] | None:
    """Why a CUDA graph can't hold this operation, and the cure."""
    name = name_of(node)
    if name == "cond":
        return "a cond reads its condition on the host", "Compute both sides, and use torch.where."
    if name.startswith("while_loop"):
        fix = "If the number of steps has a bound, use safeops.scan, which is recorded whole."
        return "a while_loop reads its condition on the host", fix
    is_on_host = any(x.is_cpu and x.ndim for x in fakes(node))
    reads_device = any(y.is_cuda for x in node.all_input_nodes for y in fakes(x))
    if name == "cpu" or (
        on_cuda and (is_on_host or (reads_device and any(x.is_cpu for x in fakes(node))))
    ):
        return (
            f"`{name}` gives a tensor on the CPU",
            "Keep it on the GPU, or move it out of the call.",
        )
    if (
        reads_device
        and depends_on_data(node)
        and not any(map(depends_on_data, node.all_input_nodes))
    ):
        return (
            f"`{name}` reads a number or a size from the GPU",
            "Use a mask, so that sizes are fixed.",
        )
    overload = getattr(node.target, "default", node.target)
    if is_custom_op(node) and torch.Tag.cudagraph_unsafe in getattr(overload, "tags", ()):
        return f"`{name}` is tagged cudagraph_unsafe", "Move it out of the compiled call."
    if on_cuda and name == "scan":
        return "torch's scan runs a step at a time", "Use safeops.scan, which is recorded whole."
    return None


class _Cut(NamedTuple):
    node: fx.Node
    reason: str
    fix: str


def _computes(node: fx.Node) -> bool:
    """Whether it makes a new tensor, unlike a view, or a `.to` that does nothing without a GPU."""
    given = {x for source in node.all_input_nodes for x in _storages(source)}
    return not given.issuperset(_storages(node))


def _storages(node: fx.Node) -> list[torch.UntypedStorage]:
    readable = [x for x in fakes(node) if x.layout == torch.strided and not is_transformed(x)]
    return [x.untyped_storage() for x in readable]


def _return_from_cpu(copy: fx.Node) -> fx.Node | None:
    """Where what follows from a `.cpu()` would reach the GPU again, in a run that has none."""
    on_host, on_gpu = {copy}, set(copy.all_input_nodes)
    nodes: list[fx.Node] = list(copy.graph.nodes)
    for node in reversed(nodes):  # the copied tensor was there, and so were its sources
        on_gpu.update(node.all_input_nodes if node in on_gpu else ())
    on_gpu = set(filter(fakes, on_gpu))
    for node in nodes:
        has_gpu_input = name_of(node) != "cpu" and not on_gpu.isdisjoint(node.all_input_nodes)
        if not on_host.isdisjoint(node.all_input_nodes) and node.op != "output":
            given = [*node.args, *node.kwargs.values()]
            moves = name_of(node) == "to" and any(isinstance(x, (str, torch.device)) for x in given)
            if has_gpu_input or moves:
                return node
            on_host.add(node)
        elif has_gpu_input and fakes(node):
            on_gpu.add(node)
    return None


class Cuts:
    """Reports the first of a graph's passes that is cut into several CUDA graphs."""

    def __init__(self, recorder: Recorder, graph: Graph) -> None:
        self.recorder, self.graph, self.done = recorder, graph, False

    def made(self, pieces: int, *, is_backward: bool) -> None:
        """Inductor has made so many CUDA graphs of one pass."""
        if pieces > 1:
            find = custom_backward_operations if is_backward else forward_operations
            cuts = self._cuts(list(find(self.graph.module)))
            subject = "backward pass's CUDA graph" if is_backward else "CUDA graph"
            what = f"The {subject} is cut into {counted(pieces, 'piece')}"
            self._report(what, cuts[0] if cuts else None)

    def foresee(self) -> None:
        """Without a GPU, look for a cut in the forward pass that has work on both of its sides."""
        nodes = list(forward_operations(self.graph.module))
        for cut in self._cuts(nodes):
            start = nodes.index(cut.node)
            end = start + 1
            if name_of(cut.node) == "cpu":
                back = _return_from_cpu(cut.node)
                end = nodes.index(back) + (name_of(back) == "to") if back in nodes else len(nodes)
            if any(map(_computes, nodes[:start])) and any(map(_computes, nodes[end:])):
                self._report("On a GPU, the CUDA graph would be cut into pieces", cut)
                return

    def _cuts(self, nodes: list[fx.Node]) -> list[_Cut]:
        return [_Cut(x, *cause) for x in nodes if (cause := _cut_at(x, self.graph.on_cuda))]

    def _report(self, what: str, cut: _Cut | None) -> None:
        if self.done:  # what cuts a forward pass mostly cuts its backward pass too
            return
        self.done, code = True, self.graph.code
        stack = stack_of(cut.node) if cut else [(code.co_filename, code.co_firstlineno)]
        what += f", because {cut.reason}" if cut else ""
        what += ". The host launches each piece, and runs what lies between them."
        self.recorder.add("cudagraph_skipped", what, locate(stack), cut.fix if cut else None)


class Shapes:
    """Counts the sets of sizes that one graph is called with."""

    def __init__(self, recorder: Recorder, graph: Graph) -> None:
        self.recorder, self.graph = recorder, graph
        nodes = graph.module.graph.find_nodes(op="placeholder")
        sizes = [
            n for n, x in enumerate(nodes) if isinstance(x.meta.get("example_value"), torch.SymInt)
        ]
        setting = graph.backend.inductor_setting
        is_limited = setting("triton.cudagraph_skip_dynamic_graphs") or setting(
            "triton.cudagraph_capture_sizes"
        )
        self.sizes = sizes if graph.wants_cuda_graphs and not is_limited else []
        self.seen: set[tuple[int, ...]] = set()

    def skipped(self) -> None:
        """Note that torch records nothing for this graph."""
        self.sizes = []

    def call(self, arguments: Sequence[Any]) -> None:
        if not self.sizes or (shape := tuple(arguments[n] for n in self.sizes)) in self.seen:
            return
        self.seen.add(shape)
        if (count := len(self.seen)) > _MAX_SHAPES and (count < 1000 or count % 1000 == 0):
            self._report(count)

    def _report(self, count: int) -> None:
        n, values = max(
            zip(self.sizes, map(set, zip(*self.seen, strict=True)), strict=True),
            key=lambda x: len(x[1]),
        )
        source, code = self.graph.inputs[n].source, self.graph.code
        users = [x.stack for x in self.graph.inputs if source.startswith(x.source) and x.stack]
        what = (
            f"`{code.co_name}` has had {counted(count, 'input shape')}: `{plain_name(source)}` "
            f"ranges from {min(values)} to {max(values)}. "
            + ("Each" if self.graph.on_cuda else "On a GPU, each")
            + " warms up and records a CUDA graph of its own, which takes time and keeps memory."
        )
        where = locate(users[-1] if users else [(code.co_filename, code.co_firstlineno)])
        self.recorder.add("many_shapes", what, where, _SHAPES_FIX, key=self.graph.id)
