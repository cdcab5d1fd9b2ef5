"""Runs a graph in eager, on copies of its inputs, leaving no trace in the user's program.

A run can add noise the size of a rounding error to each result, to show how far rounding carries.
"""

import re
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeGuard

import torch
from torch import Tensor, fx, nn

from safeops._compat.graphs import Graph, is_transformed, version
from safeops._compat.pytrees import tree_flatten

_ALIGNMENT = 64  # in bytes; a copy keeps its original's alignment, so that the same kernels run
_EMPTY = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_PRODUCT = re.compile(r"mm$|matmul|linear$|einsum|tensordot|attention|transformer")
_CONVOLUTION = re.compile(r"conv(\d|_transpose|olution)")
_REDUCED = {"tf32": 2**-10, "bf16": 2**-7}  # what torch may round float32 operands to


def is_plain(x: object) -> TypeGuard[Tensor]:
    """Whether it is a tensor whose values are just those in its storage."""
    if not isinstance(x, Tensor) or type(x) not in (Tensor, nn.Parameter) or is_transformed(x):
        return False
    return x.layout == torch.strided and not (x.is_meta or x.is_nested or x.is_quantized)


def _copy_inputs(inputs: Sequence[Any]) -> list[Any]:
    """Copies that have the originals' strides, and share memory where the originals do."""
    copies, groups = list(inputs), defaultdict(list)
    for n, x in enumerate(inputs):
        if is_plain(x) and x.numel() and not (x.is_conj() or x.is_neg()):
            groups[x.untyped_storage()].append(n)
        elif isinstance(x, Tensor):
            copies[n] = x.detach().clone()
    for storage, members in groups.items():
        spans = [_bytes_spanned(inputs[n]) for n in members]
        start = min(span.start for span in spans) // _ALIGNMENT * _ALIGNMENT
        whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        copied = whole[start : max(span.stop for span in spans)].clone().untyped_storage()
        for n in members:
            x = inputs[n]
            offset = x.storage_offset() - start // x.itemsize
            copies[n] = x.new_empty(0).set_(copied, offset, x.shape, x.stride())
            copies[n].requires_grad_(x.requires_grad and x.is_leaf)
    return copies


def _bytes_spanned(x: Tensor) -> range:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    first = int(x.storage_offset())
    return range(first * x.itemsize, (first + last + 1) * x.itemsize)


class Snapshot:
    """A call's inputs as they were before it, from which the graph can be replayed many times."""

    def __init__(self, graph: Graph, arguments: Sequence[Any]) -> None:
        self.inputs = _copy_inputs(arguments)
        # One copy of a weight that the graph doesn't write to serves every replay.
        self.shared = {
            n: self.inputs[n]
            for n, input in enumerate(graph.inputs)
            if isinstance(arguments[n], nn.Parameter) and not input.mutated
        }

    def restore(self) -> list[Any]:
        copies = _copy_inputs([None if n in self.shared else x for n, x in enumerate(self.inputs)])
        return [self.shared.get(n, copy) for n, copy in enumerate(copies)]


def unwritten(dtype: torch.dtype) -> float:
    """The value that fills a replay's torch.empty, which marks the entries that nothing wrote."""
    return 5 * torch.finfo(dtype).tiny


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_flatten(tree)[0] if is_plain(x)]


class Replay(fx.Interpreter):
    """One eager run of a graph, which notes the results that depend on random numbers.

    With a `noise` above 0, every result is disturbed by that many roundings.
    """

    def __init__(self, module: fx.GraphModule, noise: float = 0, seed: int = 0) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.noise, self.seed = noise, seed
        self.random_nodes: set[fx.Node] = set()
        self.random_storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.shared: set[torch.UntypedStorage] = set()
        # A custom op, its result, and the fake of that result, if their shapes or dtypes differ.
        self.wrong_fake: tuple[fx.Node, Tensor, Tensor] | None = None
        fakes = [x for node in module.graph.nodes for x in _fakes(node)]
        self.gpus = sorted({x.device.index or 0 for x in fakes if x.is_cuda})

    def __call__(self, snapshot: Snapshot) -> list[Any]:
        """Return the outputs, followed by the inputs as the run leaves them."""
        inputs = snapshot.restore()
        # The shared inputs get no noise, since other runs need them too.
        self.shared = {x.untyped_storage() for x in _tensors(snapshot.shared)}
        with self._isolated():
            outputs = self.run(*inputs)
        return [x.detach() if isinstance(x, Tensor) else x for x in (*outputs, *inputs)]

    def is_random(self, x: object, node: object) -> bool:
        drawn = is_plain(x) and x.untyped_storage() in self.random_storages
        return drawn or (isinstance(node, fx.Node) and node in self.random_nodes)

    def run_node(self, n: fx.Node) -> Any:
        given = _tensors([self.env[source] for source in n.all_input_nodes])
        versions, generators = [version(x) for x in given], self._generators()
        result = super().run_node(n)
        if n.op == "output":
            return result
        if n.op.startswith("call_") and getattr(n.target, "__name__", n.target) in _EMPTY:
            for x in filter(torch.is_floating_point, _tensors(result)):
                x.data.fill_(unwritten(x.dtype))
        if self.wrong_fake is None and is_custom_op(n):
            pairs = zip(_tensors(result), _fakes(n), strict=False)
            wrong = ((n, real, fake) for real, fake in pairs if not _alike(real, fake))
            self.wrong_fake = next(wrong, None)
        random = not all(map(torch.equal, generators, self._generators()))
        random |= any(source in self.random_nodes for source in n.all_input_nodes)
        if random or any(self.is_random(x, None) for x in given):
            self.random_nodes.add(n)
            written = [
                x
                for x, before in zip(given, versions, strict=True)
                if (result is None if before is None else before != version(x))
            ]
            self.random_storages.update(x.untyped_storage() for x in _tensors(result) + written)
        if self.noise and n.op != "get_attr":
            old = self.shared | {x.untyped_storage() for x in given}
            for x in _tensors(result):
                if x.is_floating_point() and x.itemsize > 1 and x.untyped_storage() not in old:
                    self._disturb(x, self.noise * _rounding_at(n, x))
        return result

    def _disturb(self, x: Tensor, by: float) -> None:
        self.seed += 1
        generator = torch.Generator(x.device).manual_seed(self.seed)
        wide = torch.promote_types(x.dtype, torch.float32)
        factor = torch.empty(x.shape, dtype=wide, device=x.device)
        factor.uniform_(-1, 1, generator=generator)
        with suppress(RuntimeError):  # an expanded tensor can't be written to
            x.data.mul_(factor * by + 1)

    def _generators(self) -> list[Tensor]:
        return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, self.gpus)]

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        """Restore what a graph may change: the random generators, grad mode and autocast."""
        with ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng(self.gpus))
            stack.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
            for device in ("cpu", "cuda"):
                dtype, enabled = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
                stack.callback(torch.set_autocast_dtype, device, dtype)
                stack.callback(torch.set_autocast_enabled, device, enabled)
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)  # it would keep our copies of the weights
            yield


def is_custom_op(node: fx.Node) -> bool:
    registered = type(node.target).__name__ in ("OpOverload", "OpOverloadPacket")
    return registered and not str(node.target).startswith(("aten.", "prims."))


def _fakes(node: fx.Node) -> list[Tensor]:
    """The fake tensors that stood for a node's results during tracing."""
    return [x for x in tree_flatten(node.meta.get("example_value"))[0] if isinstance(x, Tensor)]


def _alike(real: Tensor, fake: Tensor) -> bool:
    sizes = zip(real.shape, fake.shape, strict=False)
    same = all(a == b for a, b in sizes if type(b) is int)  # the other sizes are symbolic
    return same and (real.ndim, real.dtype) == (fake.ndim, fake.dtype)


def rounding(dtype: torch.dtype) -> float:
    """The relative error of one operation. Wide types get more, for what they lose in long sums."""
    return torch.finfo(dtype).eps * (64 if dtype.itemsize > 2 else 1)


def _rounding_at(node: fx.Node, result: Tensor) -> float:
    """The same for one node. If TF32 is allowed, eager and compiled code may differ in using it."""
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
    """The name of a node's operation, and of those in its subgraphs, as of a checkpoint or loop."""
    nodes = [node]
    for source in node.all_input_nodes:
        if source.op == "get_attr":
            part = getattr(node.graph.owning_module, str(source.target), None)
            if isinstance(part, fx.GraphModule):
                graphs = [x.graph for x in part.modules() if isinstance(x, fx.GraphModule)]
                nodes += [inner for graph in graphs for inner in graph.nodes]
    calls = [x.target for x in nodes if x.op.startswith("call_")]
    return [getattr(target, "__name__", str(target)).partition(".")[0] for target in calls]
