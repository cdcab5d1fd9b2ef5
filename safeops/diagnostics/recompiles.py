"""recompile: why a function needed another graph, from the guards that its earlier ones failed."""

import inspect
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType

from safeops._compat.graphs import Graph, Line, parse_stack
from safeops._compat.hooks import Frame
from safeops.diagnostics.places import locate, plain_name, shorten
from safeops.diagnostics.report import Recorder, counted, make_finding

# Guards with few ways to go, so that their graphs soon stop coming.
_BOUNDED = re.compile(
    "|".join(
        [
            r"^GLOBAL_STATE|^BACKEND_MATCH|^Unexpected recompilation|torch_function_mode|DEVICE",
            r"requires_grad mismatch|dispatch key set mismatch|^Duplicate tensor",
            r"== (True|False)$| is (not )?\S+$|type=(<class '(bool|NoneType)'>|True|False|None)$",
            r"^(not )?(___check_type_id|___dict_contains|hasattr)\(|^expected type of",
            r"_parameters\[|\._modules\b(?!\[)",  # another model, behind the same function
            r"^[^=]*[<>]=? | != |== \S*(size|stride)\(\)",  # a range of sizes, or two equal ones
        ]
    )
)
_TENSOR = re.compile(
    r"tensor '(.+)' (\w+) mismatch(?: at index (\d+))?\. expected (\S+), actual (\S+)"
)
_VALUE = re.compile(r"(.+?) == (.+)")
_OBJECT = re.compile(r"___check_obj_id\((.+?), \d+\)|invalidated because (.+) got deallocated")

_SHAPE_CURE = (
    "Compile with dynamic=True, and don't loop over that size or use it as a Python number. Or pad "
    "to one size."
)
_NUMBER_CURE = (
    "Keep the number in a tensor, as safeops.nn.Scalar does, or leave it out of the compiled code."
)


@dataclass
class _Cause:
    subject: str
    change: str
    cure: str
    stack: list[Line]
    normal: bool = False  # the new graph takes that size or number as a variable


class Recompiles:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.counts: Counter[tuple[CodeType, str]] = Counter()
        self.stacks: dict[tuple[CodeType, str], list[Line]] = {}
        self.graphs: dict[str, Graph] = {}
        self.latest: dict[CodeType, _Cause] = {}

    def add(self, frame: Frame, graph: Graph | None, *, gave_up: bool) -> None:
        """`graph` is the new one, unless torch gave up."""
        causes: list[_Cause] = []
        for name, failure in frame.failures.items():
            if graph is not None and (earlier := self.graphs.get(name)) is not None:
                if earlier.weights == graph.weights:
                    causes += _changed_constants(earlier, graph)
                elif _TENSOR.search(failure):
                    continue  # another model, behind the same function, takes other tensors
            causes += filter(None, [_explain(failure, frame, graph)])
        if graph is not None:
            self.graphs[graph.id] = graph
        for each in causes:
            if each.stack:  # not every graph's guard knows its line
                self.stacks.setdefault((frame.code, each.subject), each.stack)
        cause = next((x for x in causes if not x.normal), None)
        if gave_up:  # the fault lies with what used up the graphs
            cause = self.latest.get(frame.code, cause)
        if cause is None and gave_up and frame.failures:
            cure = "Call it in fewer ways, or raise torch._dynamo.config.recompile_limit."
            condition = _condition(next(iter(frame.failures.values())))
            cause = _Cause("", f"this no longer held: {condition}", cure, [])
        if cause is None:
            return
        self.latest[frame.code] = cause
        key, code = (frame.code, cause.subject), frame.code
        self.counts[key] += 1
        name = re.sub(r"^torch_dynamo_resume_in_|_at_\d+$", "", code.co_name)
        what = f"`{name}` compiled again, {counted(self.counts[key], 'time')}: {cause.change}."
        what += " It has reached torch's limit, so new cases run uncompiled." * gave_up
        where = locate(self.stacks.get(key) or [(code.co_filename, code.co_firstlineno)])
        self.recorder.add(key, make_finding("recompile", what, where, cause.cure))


def _changed_constants(earlier: Graph, graph: Graph) -> Iterator[_Cause]:
    """torch names only the first guard that fails, which may merely follow from one of these."""
    for source, (now, stack) in graph.constants.items():
        if (before := earlier.constants.get(source, (now,))[0]) != now:
            name = plain_name(source)
            yield _Cause(name, f"`{name}` went from {before} to {now}", _NUMBER_CURE, stack)


def _condition(failure: str) -> str:
    return failure.partition("\n")[0].partition("  # ")[0].strip()


def _explain(failure: str, frame: Frame, graph: Graph | None) -> _Cause | None:
    """None for a guard whose failure is in the normal course of things."""
    condition, stack = _condition(failure), parse_stack(failure)
    dynamic = set() if graph is None else set(map(plain_name, graph.dynamic))
    if _BOUNDED.search(re.sub(r"== (['\"]).*", "== text", condition)):
        return None
    keywords = inspect.getargs(frame.code).varkw
    if keywords and re.search(rf"(len\(|keys\(|KeyError on ){keywords}\b", plain_name(condition)):
        return None  # it is called with other keywords
    if match := _TENSOR.search(condition):
        name, (aspect, axis, before, now) = plain_name(match[1]), match.groups()[1:]
        if axis is not None:
            # torch goes over to a dynamic size, but keeps a graph apart for 0 and for 1.
            symbolic = [x for x in dynamic if x.startswith(f"{name}.size()")]
            if (
                f"{name}.{aspect}()[{axis}]" in dynamic
                or now in ("0", "1")
                or (symbolic and aspect == "stride")
            ):
                return None
        inputs = [] if graph is None else [x for x in graph.inputs if plain_name(x.source) == name]
        subject = f"`{name}`'s {aspect}" + f" along axis {axis}" * (axis is not None)
        cure = _SHAPE_CURE if aspect == "size" else f"Give it the same {aspect} at every call."
        stack = inputs[0].stack if inputs else stack
        return _Cause(subject, f"{subject} went from {before} to {now}", cure, stack)
    if match := _OBJECT.search(condition):
        name = plain_name(match[1] or match[2])
        cure = "Make that object once, outside the loop, and pass the same one at every call."
        return _Cause(name, f"`{name}` is another object", cure, stack)
    if match := _VALUE.fullmatch(condition):
        name = plain_name(match[1])
        specialised_later = "tensor(" in match[1] or "tensorify" in failure
        normal = name in dynamic and not specialised_later
        cure = "Keep it the same at every call, or leave it out of the compiled code."
        if ".size()" in name:
            cure = _SHAPE_CURE
        elif name.startswith("len("):
            cure = "Keep its length the same. For a history that grows, use a KVCache."
        elif re.fullmatch(r"-?[\d.]+(e[-+]\d+)?", match[2]):
            cure = _NUMBER_CURE
        change = f"`{name}` went from {shorten(match[2], 60)} to {_value_now(match[1], frame)}"
        return _Cause(name, change, cure, stack, normal)
    change = f"this no longer held: {plain_name(condition)}"
    return _Cause(re.sub(r"\d+", "", condition), change, "Keep that the same at every call.", stack)


def _value_now(expression: str, frame: Frame) -> str:
    """The guard has just evaluated the same expression."""
    expression = re.sub(r"___as_tensor\((.*)\)\.item\(\)", r"\1", expression)
    try:
        return shorten(repr(eval(expression, dict(frame.scope), dict(frame.scope["L"]))), 60)
    except Exception:  # it calls a helper of dynamo's
        return "something else"
