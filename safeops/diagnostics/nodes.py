"""What the nodes of one of dynamo's graphs do."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, fx

from safeops._compat.dispatch import is_dtensor
from safeops._compat.pytrees import tree_flatten

CHECKPOINT = "tag_activation_checkpoint"  # the operator that dynamo makes of one
AUTOGRAD_FUNCTION = "autograd_function_apply"  # its first two arguments are its passes' graphs
# The Python behind these runs as it is. That behind a loop, a kernel or a transform needs dynamo.
INLINED = (CHECKPOINT, AUTOGRAD_FUNCTION, "invoke_subgraph")


def operations(module: fx.GraphModule) -> Iterator[fx.Node]:
    """Every operation, those in subgraphs too, as of a checkpoint or a loop."""
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            yield from (node for node in part.graph.nodes if node.op.startswith("call_"))


def forward_operations(module: fx.GraphModule) -> Iterator[fx.Node]:
    """In the order in which they run, with the subgraphs that inductor inlines in their place."""
    for node in module.graph.nodes:
        if node.op == "call_function" and name_of(node) in INLINED:
            yield from forward_operations(_subgraph(node, 0))
        elif node.op.startswith("call_"):
            yield node


def custom_backward_operations(module: fx.GraphModule) -> Iterator[fx.Node]:
    """Those in the `backward` of each autograd.Function, the last one's first."""
    for node in reversed(list(operations(module))):
        if name_of(node) == AUTOGRAD_FUNCTION:
            yield from forward_operations(_subgraph(node, 1))


def _subgraph(node: fx.Node, argument: int) -> fx.GraphModule:
    attribute: Any = node.args[argument]
    found: fx.GraphModule = getattr(node.graph.owning_module, attribute.target)
    return found


def outputs_of(module: fx.GraphModule) -> list[fx.Node]:
    return tree_flatten(module.graph.output_node().args[0])[0]


def name_of(node: fx.Node) -> str:
    if is_custom_op(node):
        return str(node.target).removesuffix(".default")
    return getattr(node.target, "__name__", str(node.target)).removesuffix(".default")


def is_custom_op(node: fx.Node) -> bool:
    registered = type(node.target).__name__ in ("OpOverload", "OpOverloadPacket")
    return registered and not str(node.target).startswith(("aten.", "prims."))


def starts_transform(node: fx.Node) -> bool:
    """Whether it enters a torch.func transform, such as vmap."""
    return name_of(node).endswith("_increment_nesting")


def fakes(node: fx.Node) -> list[Tensor]:
    """The fake tensors that stood for a node's results during tracing."""
    return [x for x in tree_flatten(node.meta.get("example_value"))[0] if isinstance(x, Tensor)]


def communicates(module: fx.GraphModule) -> bool:
    """Whether running it may wait for other processes."""
    if any(is_dtensor(x) for node in module.graph.nodes for x in fakes(node)):
        return True
    return any("c10d" in str(node.target) for node in operations(module))
