"""Puts a graph's mismatch into words: what differs, where it starts, and what to do about it."""

import re
from pathlib import Path

from torch import fx

from safeops._compat.backends import CACHE_IGNORES_AUTOCAST_DTYPE
from safeops._compat.graphs import Graph, Line, stack_of
from safeops.diagnostics.compare.difference import Difference
from safeops.diagnostics.compare.narrow import Culprit
from safeops.diagnostics.compare.replay import Call, Part
from safeops.diagnostics.nodes import (
    AUTOGRAD_FUNCTION,
    CHECKPOINT,
    is_custom_op,
    name_of,
    operations,
    outputs_of,
)
from safeops.diagnostics.source import plain_name, printable

_STAGES = {"aot_eager": "autograd"}
_NAMES = {
    AUTOGRAD_FUNCTION: "autograd.Function.apply",
    CHECKPOINT: "checkpoint",
    "triton_kernel_wrapper_mutation": "a Triton kernel",
}
_OP_FIX = (
    "A kernel belongs in a custom op, which must list what it writes in mutates_args, and whose "
    "fake must give the real shapes, strides and dtypes. torch.library.opcheck tests that."
)
_LAUNCH = re.compile(
    r"\b((?:triton|cpp)_\w+)(?:\.run)?\(|\b((?:extern_kernels|torch\.ops)\.[\w.]+)\("
)


def stage_of(culprit: Culprit) -> str:
    return _STAGES.get(culprit.backend.name, culprit.backend.name)


def operation_of(node: fx.Node) -> str:
    return _NAMES.get(name_of(node), name_of(node))


def subject(graph: Graph, module: fx.GraphModule, part: Part) -> tuple[str, list[Line]]:
    """What to call a result, and the stack that made it or first read it."""
    if part.kind == "output":
        node = outputs_of(module)[part.number]
        return f"The result of `{operation_of(node)}`", stack_of(node)
    name, stack = plain_name(graph.inputs[part.number].source), graph.inputs[part.number].stack
    lead = "The gradient of" if part.kind == "gradient" else "After the call,"
    return f"{lead} `{name}`", stack


def describe(graph: Graph, module: fx.GraphModule, difference: Difference[Part]) -> str:
    what = subject(graph, module, difference.key)[0]
    if difference.other is not None:
        other = subject(graph, module, difference.other)[0]
        other = other.removeprefix("After the call, ").replace("The result", "the result")
        what += f" shares memory with {other}"
    return f"{what} {difference.text}"


def origin(culprit: Culprit | None, direction: str, graph: Graph) -> str:
    if culprit is None:
        causes = "its CUDA graph, " * (graph.wants_cuda_graphs and graph.on_cuda)
        return (
            f"It is in the {direction} pass, and doesn't repeat when the graph is compiled afresh. "
            f"It may come from {causes}a cache or an earlier call."
        )
    stage = (
        f"The {stage_of(culprit)} stage brings it in" + ", with dynamic shapes" * culprit.dynamic
    )
    if culprit.first is None:
        return f"It is in the {direction} pass. {stage}."
    name = operation_of(culprit.first)
    return f"The first operation that differs is `{name}`, in the {direction} pass. {stage}."


def advise(graph: Graph, call: Call, culprit: Culprit | None, aliases: bool) -> str | None:
    """What to do, as far as the cause is known."""
    is_autocast = any(enabled for enabled, _ in call.snapshot.modes.autocast.values())
    if culprit is None and is_autocast and CACHE_IGNORES_AUTOCAST_DTYPE:
        return (
            "This torch's cache can serve code that was compiled for another autocast dtype. If "
            "you have changed that, run with TORCHINDUCTOR_AUTOGRAD_CACHE=0, or use torch 2.13."
        )
    piece = (call if culprit is None else culprit.call).module
    if ops := sorted(set(filter(None, map(_custom_name, operations(piece))))):
        return f"Check {', '.join(ops[:4])}. {_OP_FIX}"
    if graph.floats and (culprit is None or culprit.dynamic):
        return (
            f"torch can compile a stale value of the float `{plain_name(graph.floats[0])}` into "
            "the graph: keep it in a safeops.nn.Scalar."
        )
    if culprit is None:
        return None
    budget = culprit.backend.settings["torch._functorch.config"].get("activation_memory_budget", 1)
    names = set(map(name_of, operations(piece)))
    if aliases:
        return "Clone the result after the compiled call, before you write to either tensor."
    if culprit.call.is_random and budget < 1 and stage_of(culprit) == "autograd":
        return (
            "Under activation_memory_budget, the backward pass draws its random numbers afresh. "
            "Raise the budget, or use torch.utils.checkpoint, which draws the same ones again."
        )
    if "scan" in names:
        return "Use safeops.scan, which works around the faults of torch's own."
    if culprit.backend.name not in ("aot_eager", "inductor"):
        return None
    return (
        "This is a fault in torch: --repro writes a script to report it with. Until it is fixed, "
        "run that operation outside the graph, with torch.compiler.disable."
    )


def _custom_name(node: fx.Node) -> str | None:
    """What to call an operation in a message, or None if it isn't a kernel of the user's."""
    if "triton_kernel" in name_of(node):
        return "its Triton kernels"
    is_ours = name_of(node).startswith(("safeops.", "_c10d"))
    return f"`{name_of(node)}`" if is_custom_op(node) and not is_ours else None


def find_kernel(files: dict[Path, str], culprit: Culprit | None, direction: str) -> str | None:
    """The generated file of that pass, and in it the launch of the operation's kernel."""
    marks = ("_backward']",) if direction == "backward" else ("_forward']", "_inference']")
    chosen = {path: code for path, code in files.items() if any(x in code[:200] for x in marks)}
    node = None if culprit is None else culprit.first
    for path, code in chosen.items():
        if node is not None and (found := _launch_of(node, code.splitlines())) is not None:
            return f"{found[0]}, at {printable(str(path))}:{found[1]}"
    return next((printable(str(path)) for path in chosen), None)


def _launch_of(node: fx.Node, lines: list[str]) -> tuple[str, int] | None:
    """inductor lists a launch's source nodes in a comment, or else its operators in its name."""
    launches, sources = [], ""
    for number, line in enumerate(lines, 1):
        if match := re.search(r"Source Nodes: \[(.*?)\]", line):
            sources = match[1] if line.startswith(" ") else ""
        elif line.startswith(" ") and (match := _LAUNCH.search(line)):
            name = match[1] or match[2]
            if not name.startswith("torch.ops.inductor."):
                launches.append((name, number, sources.split(", ")))
                sources = ""
    word = name_of(node).rpartition(".")[2].strip("_")
    by_source = [x for x in launches if node.name in x[2]]
    by_name = [x for x in launches if re.search(rf"[_.]{re.escape(word)}(_|\.|$)", x[0])]
    both = [x for x in by_source if x in by_name]
    # A library call lists the nodes that made its operands too.
    generated = [x for x in by_source if x[0].startswith(("triton", "cpp"))]
    guesses = [x for x in (by_name, by_source, launches) if len({y[0] for y in x}) == 1]
    return next((x[0][:2] for x in (both, generated, *guesses) if x), None)
