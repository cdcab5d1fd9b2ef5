"""Adds a pass to inductor. Importing this loads inductor, which takes seconds."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.fx import Graph


@dataclass
class _Pass(CustomGraphPass):
    rewrite: Callable[[Graph], None]

    def __call__(self, graph: Graph) -> None:
        self.rewrite(graph)

    def uuid(self) -> bytes:
        """It goes into the key of inductor's cache."""
        return get_hash_for_files((inspect.getfile(self.rewrite),))


def with_pass(rewrite: Callable[[Graph], None]) -> dict[str, Any]:
    """torch.compile's options, to rewrite the graph once it is made of functional ATen ops."""
    return {"post_grad_custom_pre_pass": _Pass(rewrite)}
