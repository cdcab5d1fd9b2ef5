"""cudagraph_skipped: a graph that was meant to run as a CUDA graph, and doesn't."""

import re

from safeops._compat.graphs import Graph, parse_stack
from safeops.diagnostics.report import Recorder
from safeops.diagnostics.source import locate, plain_name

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
    fix = "Move that out of the compiled call."
    if "mutated input" in reason:
        fix = _MUTATION_FIX
    elif "re-recording" in reason:
        fix = "Keep a module's tensors in place, and clone an output before passing it back in."
    elif "cpu" in reason.lower() or "multiple devices" in reason:
        fix = "Keep every tensor of the compiled call on one GPU."
    where = locate(stack)
    what = f"CUDA graphs are skipped, due to {reason.strip().rstrip('.')}."
    recorder.add("cudagraph_skipped", what, where, fix, key=(reason, *where))
