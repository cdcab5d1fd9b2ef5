"""recompile: explains a recompilation by the guards that failed on the earlier graphs."""

import ast
import inspect
import re
from collections import Counter, deque
from collections.abc import Iterator, Sized
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType
from typing import Any

from torch import Tensor

from safeops._compat.graphs import Graph, Line, parse_stack
from safeops._compat.hooks import Frame
from safeops.diagnostics.report import Recorder, counted
from safeops.diagnostics.source import function_name, locate, plain_name, shorten

# These guards have only a few outcomes, so they cause only a few recompilations.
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
# torch's ways to say that a length was N, or 0. For a dict, some versions write != in place of ==.
_LENGTH = re.compile(r"(?:len|dict\.__len__)\((.+)\) [!=]= (\d+)|not (.+)")
_CELL = re.compile(r"(.+)\.__closure__\[(\d+)\]\.cell_contents")
_OBJECT = re.compile(r"___check_obj_id\((.+?), \d+\)|invalidated because (.+) got deallocated")

_SHAPE_FIX = (
    "Compile with dynamic=True, and don't loop over that size or use it as a Python number. Or pad "
    "to one size."
)
_NUMBER_FIX = (
    "Keep the number in a tensor, as safeops.nn.Scalar does, or leave it out of the compiled code."
)
_HISTORY_FIX = (
    "Keep those tensors in one of a fixed size, and write to it by index. For attention's keys and "
    "values, safeops.KVCache does that."
)
_COLLECTING_FIX = (
    "If it only collects them, take them out after each call, so that it starts empty."
)
_UNKNOWN = object()


@dataclass
class _Cause:
    subject: str
    change: str
    fix: str | None
    stack: list[Line]
    expected: bool = False  # the new graph takes that size or number as a variable
    is_input: bool = False  # so whoever calls the function can cure it
    tolerated: int = 0  # it counts once more earlier graphs than this have failed for its subject


class Recompiles:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.counts: Counter[tuple[CodeType, str]] = Counter()
        self.stacks: dict[tuple[CodeType, str], list[Line]] = {}
        self.graphs: dict[str, Graph] = {}
        self.latest: dict[CodeType, _Cause] = {}

    def add(self, frame: Frame, graph: Graph | None, *, gave_up: bool) -> None:
        """Note a compilation. `graph` is its result, unless torch hit its recompile limit."""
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
        failed = Counter(x.subject for x in causes)
        faults = (x for x in causes if not x.expected and failed[x.subject] > x.tolerated)
        cause = next(faults, None)
        if gave_up:  # blame the cause that used up the limit
            cause = self.latest.get(frame.code, cause)
        if cause is None and gave_up and frame.failures:
            fix = "Call it in fewer ways, or raise torch._dynamo.config.recompile_limit."
            condition = _condition(next(iter(frame.failures.values())))
            cause = _Cause("", f"this no longer held: {condition}", fix, [], is_input=True)
        if cause is None:
            return
        self.latest[frame.code] = cause
        key, code = (frame.code, cause.subject), frame.code
        self.counts[key] += 1
        name = function_name(code, frame.scope.get("L", {}))
        what = f"`{name}` compiled again, {counted(self.counts[key], 'time')}: {cause.change}."
        what += " It has reached torch's limit, so new cases run uncompiled." * gave_up
        where = locate(self.stacks.get(key) or [(code.co_filename, code.co_firstlineno)])
        if cause.is_input or not self.recorder.add_to_library("recompile", what, where, key):
            self.recorder.add("recompile", what, where, cause.fix, key=key)


def _changed_constants(earlier: Graph, graph: Graph) -> Iterator[_Cause]:
    """The integer attributes that changed.

    torch names only the first guard that fails, and that failure may merely follow from these.
    """
    for source, now in graph.constants.items():
        if (before := earlier.constants.get(source, now)).value != now.value:
            name = plain_name(source)
            change = f"`{name}` went from {before.value} to {now.value}"
            yield _Cause(name, change, _NUMBER_FIX, now.stack)


def _condition(failure: str) -> str:
    return failure.partition("\n")[0].partition("  # ")[0].strip()


def _explain(failure: str, frame: Frame, graph: Graph | None) -> _Cause | None:
    """The cause of a guard's failure, or None if the failure is expected."""
    condition, stack = _condition(failure), parse_stack(failure)
    dynamic = set() if graph is None else set(map(plain_name, graph.dynamic))
    tolerated = 0
    if match := _LENGTH.fullmatch(condition):
        source = match[1] or match[3]
        if isinstance(items := _evaluate(source, frame), Sized):
            condition = f"len({source}) == {match[2] or 0}"
            tolerated = 2 * isinstance(items, dict)  # as of optional keys, or a module's hooks
    if _BOUNDED.search(re.sub(r"== (['\"]).*", "== text", condition)):
        return None
    for rest in filter(None, inspect.getargs(frame.code)[1:]):  # *args and **kwargs
        if re.search(
            rf"(len\(|keys\(|KeyError on ){rest}(?![\w.[])|KeyError on {rest}\b",
            plain_name(condition),
        ):
            return None  # it is called with other arguments
    if match := _TENSOR.search(condition):
        source, aspect, axis, before, now = match.groups()
        name = plain_name(source)
        if axis is not None:
            # With automatic dynamic shapes a size becomes symbolic, but 0 and 1 are specialized.
            symbolic = [x for x in dynamic if x.startswith(f"{name}.size()")]
            if (
                f"{name}.{aspect}()[{axis}]" in dynamic
                or now in ("0", "1")
                or (symbolic and aspect == "stride")
            ):
                return None
        inputs = [] if graph is None else [x for x in graph.inputs if plain_name(x.source) == name]
        along = "" if axis is None else f" along axis {axis}"
        subject = f"`{_name_of(source, frame)}`'s {aspect}{along}"
        fix = _SHAPE_FIX if aspect == "size" else f"Give it the same {aspect} at every call."
        stack = inputs[0].stack if inputs else stack
        return _Cause(subject, f"{subject} went from {before} to {now}", fix, stack, is_input=True)
    if match := _OBJECT.search(condition):
        name = _name_of(match[1] or match[2], frame)
        fix = "Make that object once, outside the loop, and pass the same one at every call."
        return _Cause(name, f"`{name}` is another object", fix, stack)
    if match := _VALUE.fullmatch(condition):
        source, before = match.groups()
        name = _name_of(source, frame)
        specialized_later = "tensor(" in source or "tensorify" in failure
        expected = plain_name(source) in dynamic and not specialized_later
        now = _value_now(source, frame)
        change = f"`{name}` went from {shorten(before, 60)} to {now}"
        if ".size()" in name:
            return _Cause(name, change, _SHAPE_FIX, stack, expected, is_input=True)
        if not re.fullmatch(r"-?[\d.]+(e[-+]\d+)?", before):
            return _Cause(name, change, None, stack, expected)
        if not name.startswith("len("):
            return _Cause(name, change, _NUMBER_FIX, stack, expected)
        cure = _advise_on_growth(source[len("len(") : -1], int(before), frame, graph)
        return _Cause(name, change, cure, stack, expected, tolerated=tolerated)
    change = f"this no longer held: {_name_of(condition, frame)}"
    return _Cause(re.sub(r"\d+", "", condition), change, None, stack)


def _advise_on_growth(source: str, before: int, frame: Frame, graph: Graph | None) -> str | None:
    """The cure, if a list or dict of like tensors has grown."""
    items = _evaluate(source, frame)
    items = list(items.values()) if isinstance(items, dict) else items
    if graph is None or not (isinstance(items, (list, tuple, deque)) and len(items) > before > 0):
        return None
    kinds = {(type(x), getattr(x, "ndim", None)) for x in items}
    if len(kinds) > 1 or not isinstance(items[0], Tensor):
        return None
    is_read = any(plain_name(x.source).startswith(f"{plain_name(source)}[") for x in graph.inputs)
    return _HISTORY_FIX if is_read else _COLLECTING_FIX


def _name_of(expression: str, frame: Frame) -> str:
    """As `plain_name`, but without the long way to a hook's own variables and object."""

    class Rename(ast.NodeTransformer):
        def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
            source, name = ast.unparse(node), _UNKNOWN
            if cell := _CELL.fullmatch(source):
                name = _evaluate(f"{cell[1]}.__code__.co_freevars[{cell[2]}]", frame)
            elif node.attr == "__self__":
                name = _evaluate(f"'<%s>' % type({source}).__name__", frame)
            return ast.Name(name) if isinstance(name, str) else self.generic_visit(node)

    if ".__closure__[" in expression or ".__self__" in expression:
        with suppress(SyntaxError):  # some guards are described in words
            expression = ast.unparse(Rename().visit(ast.parse(expression)))
    return plain_name(expression)


def _evaluate(expression: str, frame: Frame) -> Any:
    """Evaluate a guard's expression. That is safe, since the guard has just done the same."""
    expression = re.sub(r"___as_tensor\((.*)\)\.item\(\)", r"\1", expression)
    try:
        return eval(expression, dict(frame.scope), dict(frame.scope["L"]))
    except Exception:  # the expression may call a helper that only dynamo has
        return _UNKNOWN


def _value_now(expression: str, frame: Frame) -> str:
    value = _evaluate(expression, frame)
    return "something else" if value is _UNKNOWN else shorten(repr(value), 60)
