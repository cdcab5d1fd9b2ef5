"""graph_break: code that dynamo left to Python."""

import re

from safeops._compat.graphs import Line
from safeops.diagnostics.places import TORCH, locate, owner_of
from safeops.diagnostics.report import Recorder, make_finding

# torch breaks the graph at these on purpose, in every training step that is compiled whole.
_TRAINING = re.compile(
    r"Tensor\.backward\(\)|`(Optimizer|DistributedDataParallel)\.\w+`|optim[/\\]lr_scheduler\.py`"
)
_TRAINING_FILES = re.compile(r"torch[/\\](optim|nn[/\\]parallel)[/\\]")
_REASON = re.compile(r"^(.+)\n  Explanation: (.+)", re.MULTILINE)
_HINT = re.compile(r"^  Hint: (.+)", re.MULTILINE)
_CURES = {
    "Data-dependent branching": "Compute both sides and pick with torch.where, or use torch.cond. "
    "For a loop that a tensor ends, use safeops.while_loop.",
    r"Tensor\.item|Tensor\.tolist": "Keep the value in a tensor, or read it after the call.",
    "`print`": "Print outside the compiled call.",
}


def add_break(recorder: Recorder, reason: str, stack: list[Line]) -> None:
    file = stack[-1][0] if stack else ""
    if _TRAINING.search(reason) or (_TRAINING_FILES.search(file) and owner_of(file) == TORCH):
        return
    where = locate(stack)
    # Dynamo meets a break once in each function that leads to it.
    if recorder.has("graph_break", tuple(where)):
        return
    parts, hint = _REASON.search(reason), _HINT.search(reason)
    what = f"{parts[1].rstrip('.')}. {parts[2]}" if parts else reason.strip().partition("\n")[0]
    cures = [cure for pattern, cure in _CURES.items() if re.search(pattern, what)]
    cures += [hint[1] if hint else "Move this line out of the compiled call."]
    if "Skipping the function" in reason or "graph break in loop" in reason:
        what += " The whole function around it runs uncompiled."
    finding = make_finding("graph_break", f"The graph ends here: {what}", where, cures[0])
    recorder.add(tuple(where), finding)
