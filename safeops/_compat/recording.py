"""Lets inductor record an unfused scan in a CUDA graph. Importing this loads inductor.

Inductor turns a scan into a while loop whose counter is a CPU tensor, and keeps both out of CUDA
graphs. But that loop reads nothing from the GPU, and shapes alone decide how often it runs. So a
recording of all its steps is right for as long as any recording is.

Any other loop stays out. So must the picking of its results: inductor would pass their list into a
recording, which takes a list for a constant.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._functorch import config as autograd_config
from torch._inductor import config, ir
from torch._inductor.scheduler import Scheduler
from torch._inductor.utils import is_cudagraph_unsafe_fx_node
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from safeops._compat.intercept import wrapped

aten = torch.ops.aten


@contextmanager
def scans_recorded() -> Iterator[None]:
    """The backward pass is compiled at once too, or that would happen after this has ended."""

    def should_partition(original: Any, scheduler: Any, node: Any) -> Any:
        for loop in _loops(scheduler):
            if node in loop.parts:
                return None if loop.is_recorded else "a loop that needs the host"
        return original(scheduler, node)

    def graph_partition(original: Any, scheduler: Any) -> Any:
        # Neither a counter nor a list can pass between recordings, so a loop's parts go together.
        for loop in _loops(scheduler):
            others = [x for x in scheduler.nodes if x is loop.node or x not in loop.parts]
            place = others.index(loop.node)
            scheduler.nodes = [*others[:place], *loop.parts, *others[place + 1 :]]
            scheduler.compute_last_usage()
        return original(scheduler)

    with (
        autograd_config.patch(force_non_lazy_backward_lowering=True),
        wrapped(Scheduler, "should_partition", should_partition),
        wrapped(Scheduler, "graph_partition", graph_partition),
    ):
        yield


class _Loop(NamedTuple):
    """Of the scheduler's nodes."""

    node: Any
    parts: list[Any]  # its counter if it is recorded, itself, and the picking of each result
    is_recorded: bool


def _loops(scheduler: Any) -> list[_Loop]:
    def describe(loop: Any) -> _Loop:
        picks = [x for x in scheduler.nodes if isinstance(x.node, ir.MultiOutput)]
        own = [x for x in picks if x.node.inputs[0].get_name() == loop.node.get_name()]
        returns_counter = any(x.node.indices[0][1] == 0 for x in own)
        is_recordable = not returns_counter and _only_counts(loop.node) and _is_on_gpu(loop.node)
        counters = _counter(scheduler, loop) if is_recordable else []
        return _Loop(loop, [*counters, loop, *own], bool(counters))

    if "safeops_loops" not in vars(scheduler):
        found = [describe(x) for x in scheduler.nodes if isinstance(x.node, ir.WhileLoop)]
        scheduler.safeops_loops = found
    return scheduler.safeops_loops if config.triton.cudagraphs else []


def _counter(scheduler: Any, loop: Any) -> list[Any]:
    """The node that makes the loop's first argument, if it reads nothing and serves no other."""
    buffer = scheduler.name_to_buf.get(loop.node.carried_inputs[0].get_name())
    node = buffer and buffer.defining_op
    is_own = node in scheduler.nodes and all(x.node is loop for x in buffer.users)
    return [node] * (is_own and not node.read_writes.reads)


def _only_counts(loop: Any) -> bool:
    """Whether its condition is that its first argument is less than a size."""
    graph = loop.cond_subgraph.graph_module.graph
    arguments = graph.find_nodes(op="placeholder")
    tests = [x for x in graph.nodes if x.op == "call_function" and x.target != aten.sym_size.int]
    return (
        [(x.target, x.args[:1]) for x in tests] == [(aten.lt.Scalar, (arguments[0],))]
        and [x.ndim for x in _tensors(arguments[0])] == [0]
        and not free_unbacked_symbols([x.meta["val"] for x in arguments if "val" in x.meta])
    )


def _is_on_gpu(loop: Any) -> bool:
    """Whether its step does nothing on the host but count."""
    body = loop.body_subgraph.graph_module
    counter = body.graph.find_nodes(op="placeholder")[0]
    following = body.graph.output_node().args[0][0]
    if (following.target, following.args) != (aten.add.Tensor, (counter, 1)):
        return False
    items = {x for x in counter.users if x.target is aten._local_scalar_dense.default}
    rest = set(body.graph.nodes) - {counter, following, body.graph.output_node(), *items}
    return (
        _is_on_host(counter)
        and set(counter.users) == {following, *items}
        and not any(isinstance(x, GraphModule) for x in body.children())  # a cond, or a loop
        and not any(_is_on_host(x) or _waits_for_the_gpu(x) for x in rest)
    )


def _tensors(node: Node) -> list[Tensor]:
    return [x for x in tree_leaves(node.meta.get("val")) if isinstance(x, Tensor)]


def _is_on_host(node: Node) -> bool:
    return any(not x.is_cuda for x in _tensors(node))


def _waits_for_the_gpu(node: Node) -> bool:
    return bool(node.meta.get("unbacked_bindings")) or is_cudagraph_unsafe_fx_node(node)
