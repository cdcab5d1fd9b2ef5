"""What the nodes of one of dynamo's graphs do."""

from collections.abc import Iterator

from torch import Tensor, fx

from safeops._compat.dispatch import is_dtensor
from safeops._compat.pytrees import tree_flatten

CHECKPOINT = "tag_activation_checkpoint"  # the operator that dynamo makes of one


def operations(module: fx.GraphModule) -> Iterator[fx.Node]:
    """Every operation, those in subgraphs too, as of a checkpoint or a loop."""
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            yield from (node for node in part.graph.nodes if node.op.startswith("call_"))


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
