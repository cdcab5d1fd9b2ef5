"""torch's loop operators, the compiler settings that they need, and torch's pytrees."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils import _pytree

from safeops._compat.patching import wrapped

Leaves = list[Tensor]

tree_flatten = _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten


def tree_paths(tree: Any) -> list[str]:
    """How each leaf is reached, such as `['h'][0]`, in the order of `tree_flatten`."""
    return [_pytree.keystr(path) for path, _ in _pytree.tree_flatten_with_path(tree)[0]]


def scan(
    step: Callable[[Leaves, Leaves], tuple[Leaves, Leaves]], init: Leaves, xs: Leaves
) -> tuple[Leaves, Leaves]:
    carry, ys = torch._higher_order_ops.scan(step, init, xs)
    return carry, ys


def while_loop(
    cond: Callable[..., Tensor], body: Callable[..., Sequence[Tensor]], init: Leaves
) -> Leaves:
    return list(torch._higher_order_ops.while_loop(cond, body, tuple(init)))


def is_control_flow(node: Node) -> bool:
    """Whether this is the backward of a loop or a cond, which returns zeros for no gradient."""
    return node.name().removesuffix("AutogradOpBackward") in ("Scan", "WhileLoop", "Cond")


@contextmanager
def no_donated_buffers() -> Iterator[None]:
    """Keep a backward pass from reusing the memory of its inputs.

    Inductor lists the inputs that it may overwrite by position, and applies that list to each
    subgraph too. A loop's body then overwrites tensors that later steps, or the user, still need.
    """
    with import_module("torch._functorch.config").patch(donated_buffer=False):
        yield


@contextmanager
def save_random_results() -> Iterator[None]:
    """Keep the partitioner from merging or recomputing operations that draw random numbers.

    The partitioner splits both the graph and scan's step into a forward and a backward. It doesn't
    see that a loop is random, it knows only some of the random ops, and under a small memory budget
    it ignores the tag that says to save a result.
    """
    partitioners = import_module("torch._functorch.partitioners")

    def choose(original: Any, graph: torch.fx.Graph, info: Any, *args: Any, **kwargs: Any) -> Any:
        saved = list(original(graph, info, *args, **kwargs))
        for node in graph.nodes:
            # For a checkpointed op, though not for a loop, torch restores the generator's state.
            restored = _is_random_op(node) and partitioners.must_recompute(node)
            if info.is_required_fw(node) and _draws_random_numbers(node) and not restored:
                results = node.users if isinstance(node.meta["val"], (tuple, list)) else [node]
                saved += [x for x in results if isinstance(x.meta.get("val"), Tensor)]
        return list(dict.fromkeys(saved))

    with (
        import_module("torch._functorch.config").patch(cse=False),
        wrapped(partitioners, "choose_saved_values_set", choose),
    ):
        yield


def _draws_random_numbers(node: torch.fx.Node) -> bool:
    """Whether this is a random op, or an operator with one in its subgraphs."""
    names = [str(x.target) for x in node.all_input_nodes if x.op == "get_attr"]
    attributes = [attrgetter(name)(node.graph.owning_module) for name in names]
    subgraphs = [x.graph for x in attributes if isinstance(x, torch.fx.GraphModule)]
    return _is_random_op(node) or any(
        _draws_random_numbers(x) for graph in subgraphs for x in graph.nodes
    )


def _is_random_op(node: torch.fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
