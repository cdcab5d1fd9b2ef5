"""How far an operation may be off, and still be right."""

import re
from typing import Any

import torch
from torch import Tensor, fx

_PRODUCT = re.compile(r"mm$|matmul|linear$|einsum|tensordot|attention|transformer")
_CONVOLUTION = re.compile(r"conv(\d|_transpose|olution)")
_REDUCED = {"tf32": 2**-10, "bf16": 2**-7}  # what torch may round float32 operands to


def rounding(dtype: torch.dtype) -> float:
    """Wide types lose more in long sums than in one rounding."""
    return torch.finfo(dtype).eps * (64 if dtype.itemsize > 2 else 1)


def rounding_at(node: fx.Node, result: Tensor) -> float:
    """Where TF32 is allowed, eager and compiled code each choose whether a product uses it."""
    own = rounding(result.dtype)
    if result.dtype != torch.float32:
        return own
    backends: Any = torch.backends
    settings = {
        _PRODUCT: backends.cuda.matmul if result.is_cuda else backends.mkldnn.matmul,
        _CONVOLUTION: backends.cudnn.conv if result.is_cuda else backends.mkldnn.conv,
    }
    names = _operations(node)
    allowed = [x.fp32_precision for kind, x in settings.items() if any(map(kind.search, names))]
    return max([own, *(_REDUCED.get(precision, own) for precision in allowed)])


def _operations(node: fx.Node) -> list[str]:
    """Its name, and the names in any graph that it runs, as a checkpoint or a loop does."""
    nodes = [node]
    for source in node.all_input_nodes:
        if source.op == "get_attr":
            part = getattr(node.graph.owning_module, str(source.target), None)
            if isinstance(part, fx.GraphModule):
                graphs = [x.graph for x in part.modules() if isinstance(x, fx.GraphModule)]
                nodes += [inner for graph in graphs for inner in graph.nodes]
    calls = [x.target for x in nodes if x.op.startswith("call_")]
    return [getattr(target, "__name__", str(target)).partition(".")[0] for target in calls]
