"""A compiler pass that gives the linear layers of a decode step to our kernels.

Those that read the same input become one op.
"""

import operator
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from safeops.fused.projections import is_plain_linear, kernels_take, project

aten = torch.ops.aten


def run_linear(layer: Any, x: Tensor) -> Tensor:
    """For a layer that isn't compiled, such as a model's head."""
    is_one_row = x.numel() == x.shape[-1] and is_plain_linear(layer)
    if is_one_row and x.dtype == layer.weight.dtype and kernels_take(layer.weight):
        return project(x.view(1, -1), [layer.weight.detach()])[0].view(*x.shape[:-1], -1)
    y: Tensor = layer(x)
    return y


def _weight_of(product: Node) -> Node | None:
    """W, if this is `x @ W.T` with or without a bias, for a parameter that the kernels take."""
    if product.target not in (aten.mm.default, aten.addmm.default) or product.kwargs:
        return None
    transposed = product.args[-1]
    if not isinstance(transposed, Node) or transposed.target is not aten.permute.default:
        return None
    (weight,) = transposed.all_input_nodes
    suits = weight.op == "placeholder" and transposed.args[1] == [1, 0]
    return weight if suits and kernels_take(weight.meta["val"]) else None


def _source(x: Node) -> Hashable:
    """Each linear layer flattens its input anew, so we look through that."""
    if x.target in (aten.view.default, aten.reshape.default):
        return x.all_input_nodes[0], str(x.meta["val"].shape)
    return x


def fuse_projections(graph: Graph) -> None:
    """The graph is inductor's, in which no op writes to its inputs."""
    groups: dict[Hashable, dict[Node, Node]] = defaultdict(dict)
    for node in graph.nodes:
        if (weight := _weight_of(node)) is not None:
            groups[_source(node.args[-2])][node] = weight
    for group in groups.values():
        first = next(iter(group))
        rows = first.meta["val"].shape[0]
        if len(group) == 1 and not (isinstance(rows, int) and rows == 1):
            continue
        with graph.inserting_before(first):
            inputs = first.args[-2], list(group.values())
            fused = graph.call_function(torch.ops.safeops.project.default, inputs)
        fused.meta["val"] = [product.meta["val"] for product in group]
        for number, product in enumerate(group):
            with graph.inserting_before(product):
                result = graph.call_function(operator.getitem, (fused, number))
                result.meta["val"] = product.meta["val"]
                if product.target is aten.addmm.default:
                    result = graph.call_function(aten.add.Tensor, (result, product.args[0]))
                    result.meta["val"] = product.meta["val"]
            product.replace_all_uses_with(result)
            graph.erase_node(product)
