"""Where `watch` listens to torch.compile. Each hook is a context manager that restores what it set.

One raises ImportError or AttributeError on entry if torch has moved what it needs. After that, its
reading of torch's objects runs under the `guard` that it is given, which must swallow errors.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple, Protocol, TypeVar
from unittest import mock

import torch
from torch import Tensor

from safeops._compat.graphs import Graph, Line, describe, version

T = TypeVar("T")
Guard = Callable[[], AbstractContextManager[object]]
Compiled = Callable[..., Any]


@contextmanager
def _wrapped(module: str, path: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Calls go to `wrapper(original, *arguments)`."""
    owner: Any = import_module(module)
    *parents, name = path.split(".")
    for parent in parents:
        owner = getattr(owner, parent)
    original = getattr(owner, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    call.__wrapped__ = original  # type: ignore[attr-defined]
    with mock.patch.object(owner, name, call):
        yield


def _notebook(make: Callable[[], T]) -> Callable[[Any], T]:
    """Our note on one of dynamo's objects, kept on it: they can't be the keys of a weak dict."""

    def note(owner: Any) -> T:
        if not hasattr(owner, "safeops_notes"):
            owner.safeops_notes = {}
        notes: dict[object, T] = owner.safeops_notes
        return notes[key] if key in notes else notes.setdefault(key, make())

    key = object()  # watches may be nested
    return note


def _is_torchs_own(code: CodeType) -> bool:
    """In eager, torch runs some operators by compiling them. That is no doing of the user's."""
    folder = Path(torch.__file__).parent / "_higher_order_ops"
    return Path(code.co_filename).parent == folder or code.co_name == "_flex_attention_hop_wrapper"


def forget_compiled_code() -> None:
    """So that it compiles again at its next call. Unlike `reset`, it leaves callbacks and pools."""
    import_module("torch._dynamo").reset_code_caches()


def compiling_is_off() -> bool:
    dynamo = import_module("torch._dynamo")
    return bool(dynamo.config.disable) or dynamo.eval_frame._stance.stance == "force_eager"


def counts() -> tuple[int, int]:
    """torch's own tallies of graphs and of graph breaks, which show a hook that is never called."""
    counters = import_module("torch._dynamo.utils").counters
    return counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())


@contextmanager
def graphs(
    guard: Guard,
    seen: Callable[[], None],
    compile: Callable[[Graph, Callable[[], Compiled]], Compiled],
) -> Iterator[None]:
    """`compile(graph, backend)` stands in for the user's back end, which `backend()` runs."""
    versions = _notebook(dict[str, int | None])

    def add_input(original: Any, tracer: Any, *args: Any, **kwargs: Any) -> Any:
        proxy = original(tracer, *args, **kwargs)
        with guard():
            value = proxy.node.meta.get("example_value")
            if tracer.parent is None and isinstance(value, Tensor):
                versions(tracer.output_graph)[proxy.node.name] = version(value)
        return proxy

    def call(original: Any, output: Any, module: Any, examples: Any) -> Any:
        graph = None
        seen()
        with guard():
            if not output.export and not _is_torchs_own(output.root_tx.f_code):
                graph = describe(output, module, examples, versions(output))
        if graph is None:
            return original(output, module, examples)
        return compile(graph, lambda: original(output, module, examples))

    place = "torch._dynamo.output_graph"
    with (
        _wrapped(place, "SubgraphTracer.create_graph_input", add_input),
        _wrapped(place, "OutputGraph.call_user_compiler", call),
    ):
        yield


class Frame(NamedTuple):
    """A call that none of its function's graphs can serve."""

    code: CodeType
    scope: dict[str, Any]  # its locals as L, and its globals as G
    failures: dict[str, str]  # by the id of each of those graphs, a guard that failed


@contextmanager
def frames(
    guard: Guard, around: Callable[[Frame], AbstractContextManager[object]]
) -> Iterator[None]:
    """Each compilation of a function runs inside `around(frame)`."""
    explain = import_module("torch._dynamo.guards").get_guard_fail_reason_helper
    entries = import_module("torch._dynamo.eval_frame")._debug_get_cache_entry_list

    def call(original: Any, code: CodeType, *args: Any, **kwargs: Any) -> Any:
        frame = Frame(code, {}, {})
        with guard():
            given = inspect.signature(original).bind(code, *args, **kwargs).arguments
            frame.scope.update(L=given["locals"], G=given["globals"])
            for entry in [] if _is_torchs_own(code) else entries(code):
                found = explain(entry.guard_manager, given["locals"], entry.compile_id, None)
                frame.failures[str(entry.compile_id)] = found.partition(": ")[2]
        with around(frame):
            return original(code, *args, **kwargs)

    with _wrapped("torch._dynamo.convert_frame", "_compile", call):
        yield


def hit_recompile_limit(error: BaseException) -> bool:
    names = ("RecompileLimitExceeded", "FailOnRecompileLimitHit")
    return type(error).__name__ in names or "recompile limit" in getattr(error, "gb_type", "")


def as_graph_break(error: BaseException) -> tuple[str, list[Line]] | None:
    """The reason and the stack, if dynamo gave up on something that it can't trace."""
    errors = import_module("torch._dynamo.exc")
    if not isinstance(error, errors.Unsupported) or hit_recompile_limit(error):
        return None
    return str(getattr(error, "msg", error)), _stack_at(error)


def _stack_at(error: BaseException) -> list[Line]:
    stack = getattr(error, "real_stack", None) or torch._guards.TracingContext.extract_stack()
    return [(frame.filename, frame.lineno or 0) for frame in stack]


def graph_breaks(
    guard: Guard, found: Callable[[str, list[Line]], None]
) -> AbstractContextManager[None]:
    def call(original: Any, *args: Any, **kwargs: Any) -> Any:
        with guard():
            given = inspect.signature(original).bind(*args, **kwargs).arguments
            found(given["reason"], _stack_at(given["exc"]))
        return original(*args, **kwargs)

    place = "torch._dynamo.symbolic_convert"
    return _wrapped(place, "InstructionTranslatorBase.log_graph_break", call)


class Tracing(Protocol):
    """Told of one attempt to trace a function."""

    def operation(self, stack: list[Line]) -> None: ...

    def input(self) -> None: ...

    def jumped_back(self, state: dict[int, Any], target: int, stack: list[Line]) -> None:
        """A loop goes round. `state` is the listener's, for this call of its function."""

    def check(self) -> None:
        """Called between instructions, and may raise."""


@contextmanager
def tracing(guard: Guard, begin: Callable[[], Tracing]) -> Iterator[None]:
    attempt, loops = _notebook(begin), _notebook(dict[int, Any])

    def stack(frame: Any) -> list[Line]:
        above = [] if frame.parent is None else stack(frame.parent)
        return [*above, (frame.f_code.co_filename, frame.lineno)]

    def add_node(original: Any, tracer: Any, kind: str, *args: Any, **kwargs: Any) -> Any:
        with guard():
            if kind.startswith("call_"):
                attempt(tracer.output_graph).operation(stack(tracer.output_graph.current_tx))
            elif tracer.parent is None:
                attempt(tracer.output_graph).input()
        return original(tracer, kind, *args, **kwargs)

    def step(original: Any, frame: Any) -> Any:
        before, listener = getattr(frame, "instruction_pointer", None), None
        result = original(frame)
        with guard():
            listener, after = attempt(frame.output), frame.instruction_pointer
            if after is not None and before is not None and after <= before:
                # In Python 3.11 a while loop jumps to its body, from a second copy of its test.
                jump, target = frame.instructions[before], frame.instructions[after]
                line = min(
                    x.positions.lineno or frame.lineno for x in (jump, target) if x.positions
                )
                lines = [*stack(frame)[:-1], (frame.f_code.co_filename, line)]
                listener.jumped_back(loops(frame), after, lines)
        if listener is not None:
            listener.check()
        return result

    with (
        _wrapped("torch._dynamo.output_graph", "SubgraphTracer.create_node", add_node),
        _wrapped("torch._dynamo.symbolic_convert", "InstructionTranslatorBase.step", step),
    ):
        yield


@contextmanager
def output_code(guard: Guard, found: Callable[[Path, str], None]) -> Iterator[None]:
    """Each file that inductor generates, or takes from its cache, and its text."""
    lowering = import_module("torch._inductor.graph").GraphLowering
    write, earlier = import_module("torch._inductor.codecache").write, lowering.save_output_code

    def save(code: str) -> None:
        with guard():
            found(Path(write(code, "py")[1]), code)
        if earlier is not None:
            earlier(code)

    with mock.patch.object(lowering, "save_output_code", staticmethod(save)):
        yield


@contextmanager
def cuda_graph_skips(guard: Guard, found: Callable[[str], None]) -> Iterator[None]:
    def call(original: Any, message: str) -> Any:
        with guard():
            found(message)
        return original(message)

    def partition(original: Any, examples: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        with guard():  # for these reasons torch skips a partitioned graph, and logs nothing
            for reason in graph.cudagraph_info.cudagraph_fail_reasons:
                found(reason)
        return original(examples, graph, *args, **kwargs)

    # Each of these has imported the function by name.
    places = ["_inductor.cudagraph_trees", "_inductor.output_code", "_inductor.compile_fx"]
    places += ["_dynamo.backends.cudagraphs", "_inductor.cudagraph_utils"]
    modules = [import_module(f"torch.{place}").__name__ for place in places]
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(_wrapped(module, "log_cudagraph_skip_and_bump_counter", call))
        place = "torch._inductor.output_code"
        stack.enter_context(_wrapped(place, "cudagraph_partition_post_compile", partition))
        yield


def cuda_graph_recordings(guard: Guard, found: Callable[[], None]) -> AbstractContextManager[None]:
    def call(original: Any, *args: Any, **kwargs: Any) -> Any:
        with guard():
            found()
        return original(*args, **kwargs)

    return _wrapped("torch._inductor.cudagraph_trees", "CUDAGraphTreeManager.record_function", call)
