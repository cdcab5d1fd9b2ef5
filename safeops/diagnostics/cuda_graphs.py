"""cudagraph_skipped: a graph that was meant to run as a CUDA graph, and doesn't."""

import re

from safeops._compat.graphs import Graph, parse_stack
from safeops.diagnostics.places import locate, plain_name
from safeops.diagnostics.report import Recorder, make_finding

MUTATION_CURE = (
    "Make it a buffer of a module, as a safeops.KVCache's are, or mark it with "
    "torch._dynamo.mark_static_address. Or return the new value instead of writing in place."
)


def add_mutation(recorder: Recorder, graph: Graph) -> bool:
    """Report the inputs that are written to but aren't static, if there are any."""
    written = [x for x in graph.inputs if x.mutated and not x.static]
    if written:
        names = ", ".join(f"`{plain_name(x.source)}`" for x in written)
        what = (
            "CUDA graphs are skipped" if graph.on_cuda else "On a GPU, CUDA graphs would be skipped"
        )
        what += f", because the graph writes to {names}, which no module holds."
        where = locate(written[0].stack)
        recorder.add((names, *where), make_finding("cudagraph_skipped", what, where, MUTATION_CURE))
    return bool(written)


def add_skip(recorder: Recorder, graph: Graph | None, message: str) -> None:
    """`graph` is the one being compiled or run, which a backward pass has none of."""
    if "mutated input" in message and graph is not None and add_mutation(recorder, graph):
        return
    reason = re.sub(r"(?s)skipping cudagraphs? due to |\.? *Found from.*", "", message)
    stack = parse_stack(message)
    if not stack and graph is not None:
        stack = [(graph.code.co_filename, graph.code.co_firstlineno)]
    cure = "Move that out of the compiled call."
    if "mutated input" in reason:
        cure = MUTATION_CURE
    elif "re-recording" in reason:
        cure = "Keep a module's tensors in place, and clone an output before passing it back in."
    elif "cpu" in reason.lower() or "multiple devices" in reason:
        cure = "Keep every tensor of the compiled call on one GPU."
    where = locate(stack)
    what = f"CUDA graphs are skipped, due to {reason.strip().rstrip('.')}."
    recorder.add((reason, *where), make_finding("cudagraph_skipped", what, where, cure))
