"""The hooks by which `watch` listens to torch.compile.

Each hook takes a `Patcher` and callbacks. It raises ImportError or AttributeError if torch has
moved what it needs. Once in place, it reads torch's objects only inside `with patcher.catch():`.
"""

import inspect
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from types import CodeType
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from safeops._compat.backends import Compiled
from safeops._compat.frames import skipped
from safeops._compat.graphs import Graph, Line, ModuleCall, compile_id, describe, version
from safeops._compat.intercept import replaced, wrapped
from safeops._compat.module_calls import hooks_of, is_compiled_module
from safeops._compat.traces import Trace, sources_read

T = TypeVar("T")


class Patcher(NamedTuple):
    undo: ExitStack  # closing it restores torch
    catch: Callable[[], AbstractContextManager[object]]  # swallows errors, so the program goes on

    def wrap(self, path: str, wrapper: Callable[..., Any]) -> None:
        """Send calls of `torch.<path>` to `wrapper(original, *args, **kwargs)`."""
        owner, _, name = f"torch.{path}".rpartition(".")
        self.undo.enter_context(wrapped(resolve_name(owner), name, wrapper))

    def before(self, path: str, listener: Callable[..., None]) -> None:
        """Call `listener` with the positional arguments of each call of `torch.<path>`."""

        def call(original: Any, *args: Any, **kwargs: Any) -> Any:
            with self.catch():
                listener(*args)
            return original(*args, **kwargs)

        self.wrap(path, call)


def _attached(make: Callable[[], T]) -> Callable[[Any], T]:
    """A function that gives each of dynamo's objects a value of ours, made on first use.

    The value is kept on the object, since a weak dict refuses the weak proxies that dynamo passes.
    """

    def note(owner: Any) -> T:
        if not hasattr(owner, "safeops_notes"):
            owner.safeops_notes = {}
        notes: dict[object, T] = owner.safeops_notes
        return notes[key] if key in notes else notes.setdefault(key, make())

    key = object()  # watches may be nested
    return note


def _is_torchs_own(code: CodeType) -> bool:
    """Whether torch compiled this by itself, as it does to run some operators in eager."""
    folder = Path(torch.__file__).parent / "_higher_order_ops"
    return Path(code.co_filename).parent == folder or code.co_name == "_flex_attention_hop_wrapper"


def _stack_of(frame: Any) -> list[Line]:
    """The stack of a call that dynamo is tracing."""
    above = [] if frame.parent is None else _stack_of(frame.parent)
    return [*above, (frame.f_code.co_filename, frame.lineno)]


def sparing_forks() -> AbstractContextManager[None]:
    """For installing the hooks, which imports inductor, which asks whether CUDA is available.

    Asking CUDA itself, rather than NVML, would leave any later fork unable to use the GPU.
    """
    return replaced(torch.cuda, "_nvml_based_avail", lambda: True)


def forget_compiled_code() -> None:
    """Make all code compile again. Unlike `reset`, this keeps callbacks and CUDA graph pools."""
    import_module("torch._dynamo").reset_code_caches()


def compiling_is_off() -> bool:
    dynamo = import_module("torch._dynamo")
    return bool(dynamo.config.disable) or dynamo.eval_frame._stance.stance == "force_eager"


def counts() -> dict[str, int]:
    """By a hook's name, a counter of torch's that can't rise unless that hook is called."""
    counters = import_module("torch._dynamo.utils").counters
    compiled, breaks = counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())
    return {"graphs": compiled, "frames": compiled, "tracing": compiled, "graph_breaks": breaks}


def graphs(
    patcher: Patcher,
    seen: Callable[[], None],
    compile: Callable[[Graph, Callable[[], Compiled]], Compiled],
) -> None:
    """`compile(graph, backend)` stands in for the user's back end, which `backend()` runs."""
    versions, calls = _attached(dict[str, int | None]), _attached(list[ModuleCall])

    def call_module(module: Any, frame: Any, *_: Any) -> None:
        if module.source is not None:
            hooks = frozenset(hooks_of(module.value))
            calls(frame.output).append(ModuleCall(module.source.name, hooks, _stack_of(frame)))

    def add_input(original: Any, tracer: Any, *args: Any, **kwargs: Any) -> Any:
        proxy = original(tracer, *args, **kwargs)
        with patcher.catch():
            value = proxy.node.meta.get("example_value")
            if tracer.parent is None and isinstance(value, Tensor):
                versions(tracer.output_graph)[proxy.node.name] = version(value)
        return proxy

    def call(original: Any, output: Any, module: Any, examples: Any) -> Any:
        graph = None
        seen()
        with patcher.catch():
            if not output.export and not _is_torchs_own(output.root_tx.f_code):
                graph = describe(output, module, examples, versions(output), calls(output))
        if graph is None:
            return original(output, module, examples)
        return compile(graph, lambda: original(output, module, examples))

    patcher.wrap("_dynamo.output_graph.SubgraphTracer.create_graph_input", add_input)
    patcher.before("_dynamo.variables.UnspecializedNNModuleVariable.call_function", call_module)
    patcher.wrap("_dynamo.output_graph.OutputGraph.call_user_compiler", call)


class Frame(NamedTuple):
    """A call that must be compiled, because the guards of all its function's graphs failed."""

    code: CodeType
    scope: dict[str, Any]  # its locals as L, and its globals as G
    failures: dict[str, str]  # by the id of each of those graphs, a guard that failed


def frames(patcher: Patcher, around: Callable[[Frame], AbstractContextManager[object]]) -> None:
    """Each compilation of a function runs inside `around(frame)`."""
    explain = import_module("torch._dynamo.guards").get_guard_fail_reason_helper
    entries = import_module("torch._dynamo.eval_frame")._debug_get_cache_entry_list

    def call(original: Any, code: CodeType, *args: Any, **kwargs: Any) -> Any:
        frame = Frame(code, {}, {})
        with patcher.catch():
            given = inspect.signature(original).bind(code, *args, **kwargs).arguments
            frame.scope.update(L=given["locals"], G=given["globals"])
            for entry in [] if _is_torchs_own(code) else entries(code):
                found = explain(entry.guard_manager, given["locals"], entry.compile_id, None)
                frame.failures[str(entry.compile_id)] = found.partition(": ")[2]
        with around(frame):
            return original(code, *args, **kwargs)

    patcher.wrap("_dynamo.convert_frame._compile", call)


def traces(
    patcher: Patcher, found: Callable[[Trace], None], broken: Callable[[CodeType], None]
) -> None:
    """Call `found` when a function has been compiled whole, before the call that caused it runs.

    Call `broken` when one has been compiled up to a graph break.
    """
    ended: dict[int, list[str] | None] = {}  # by thread: the sources, or None after a graph break

    def end(original: Any, output: Any, frame: Any, reason: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(output, frame, reason, *args, **kwargs)
        with patcher.catch():
            if not output.export:
                ended[threading.get_ident()] = None if reason.graph_break else sources_read(output)
        return result

    def call(original: Any, code: CodeType, *args: Any, **kwargs: Any) -> Any:
        ended.pop(thread := threading.get_ident(), None)
        result = original(code, *args, **kwargs)
        with patcher.catch():
            if thread not in ended or (made := result.guarded_code) is None or _is_torchs_own(code):
                return result
            if (sources := ended.pop(thread)) is None:
                broken(code)
            else:
                given = inspect.signature(original).bind(code, *args, **kwargs).arguments
                scope = dict(given["locals"]), given["globals"], given["closure"] or ()
                found(Trace(code, made.code, *scope, sources))
        return result

    patcher.wrap("_dynamo.output_graph.OutputGraph.compile_subgraph", end)
    patcher.wrap("_dynamo.convert_frame._compile", call)


def compile_calls(patcher: Patcher, made: Callable[[Any], None]) -> None:
    """Call `made` with each function or module that torch.compile wraps."""

    def call(original: Any, context: Any, given: Any) -> Any:
        result = original(context, given)
        with patcher.catch():
            made(given)
        return result

    patcher.wrap("_dynamo.eval_frame.OptimizeContext.__call__", skipped(call, recursive=True))


def forwarded_attributes(patcher: Patcher, fetched: Callable[[Any], Any]) -> None:
    """`fetched(value)` stands in for each attribute that a compiled module passes on."""

    def fetch(original: Any, wrapper: Any, name: str) -> Any:
        value = original(wrapper, name)
        if name != "_orig_mod" and not torch.compiler.is_compiling():
            with patcher.catch():
                return fetched(value) if is_compiled_module(wrapper) else value
        return value

    patcher.wrap("_dynamo.eval_frame.OptimizedModule.__getattr__", skipped(fetch, recursive=True))


def is_suppressed(error: BaseException) -> bool:
    """Whether dynamo will swallow this failure to compile, and run the function in eager mode."""
    errors, config = import_module("torch._dynamo.exc"), import_module("torch._dynamo.config")
    return bool(config.suppress_errors) and not isinstance(error, errors.Unsupported)


def hit_recompile_limit(error: BaseException) -> bool:
    names = ("RecompileLimitExceeded", "FailOnRecompileLimitHit")
    return type(error).__name__ in names or "recompile limit" in getattr(error, "gb_type", "")


class GraphBreak(NamedTuple):
    reason: str
    stack: list[Line]


def as_graph_break(error: BaseException) -> GraphBreak | None:
    """The graph break, if this error says that dynamo met something that it can't trace."""
    errors = import_module("torch._dynamo.exc")
    if not isinstance(error, errors.Unsupported) or hit_recompile_limit(error):
        return None
    return GraphBreak(str(getattr(error, "msg", error)), _stack_at(error))


def _stack_at(error: BaseException) -> list[Line]:
    stack = getattr(error, "real_stack", None) or torch._guards.TracingContext.extract_stack()
    return [(frame.filename, frame.lineno or 0) for frame in stack]


def graph_breaks(patcher: Patcher, found: Callable[[GraphBreak], None]) -> None:
    def call(original: Any, *args: Any, **kwargs: Any) -> Any:
        with patcher.catch():
            given = inspect.signature(original).bind(*args, **kwargs).arguments
            found(GraphBreak(given["reason"], _stack_at(given["exc"])))
        return original(*args, **kwargs)

    patcher.wrap("_dynamo.symbolic_convert.InstructionTranslatorBase.log_graph_break", call)


class TraceListener(Protocol):
    """Hears of one attempt to trace a function."""

    def operation(self, stack: list[Line]) -> None: ...

    def input(self) -> None: ...

    def jumped_back(self, state: dict[int, Any], target: int, stack: list[Line]) -> None:
        """A loop starts another round. `state` is the listener's own, one for each traced call."""

    def check(self) -> None:
        """Called between bytecode instructions. It may raise to stop the tracing."""


def tracing(patcher: Patcher, begin: Callable[[], TraceListener]) -> None:
    attempt, loops = _attached(begin), _attached(dict[int, Any])

    def add_node(tracer: Any, kind: str, *_: Any) -> None:
        if kind.startswith("call_"):
            attempt(tracer.output_graph).operation(_stack_of(tracer.output_graph.current_tx))
        elif tracer.parent is None:
            attempt(tracer.output_graph).input()

    def step(original: Any, frame: Any) -> Any:
        before, listener = getattr(frame, "instruction_pointer", None), None
        result = original(frame)
        with patcher.catch():
            listener, after = attempt(frame.output), frame.instruction_pointer
            if after is not None and before is not None and after <= before:
                # In Python 3.11 a while loop jumps to its body, from a second copy of its test.
                jump, target = frame.instructions[before], frame.instructions[after]
                line = min(
                    x.positions.lineno or frame.lineno for x in (jump, target) if x.positions
                )
                lines = [*_stack_of(frame)[:-1], (frame.f_code.co_filename, line)]
                listener.jumped_back(loops(frame), after, lines)
        if listener is not None:
            listener.check()
        return result

    patcher.before("_dynamo.output_graph.SubgraphTracer.create_node", add_node)
    patcher.wrap("_dynamo.symbolic_convert.InstructionTranslatorBase.step", step)


def output_code(patcher: Patcher, found: Callable[[Path, str], None]) -> None:
    """Call `found(path, text)` for each file that inductor generates or takes from its cache."""
    lowering = import_module("torch._inductor.graph").GraphLowering
    write, earlier = import_module("torch._inductor.codecache").write, lowering.save_output_code

    def save(code: str) -> None:
        with patcher.catch():
            _, path = write(code, "py")
            found(Path(path), code)
        if earlier is not None:
            earlier(code)

    patcher.undo.enter_context(replaced(lowering, "save_output_code", staticmethod(save)))


def cuda_graph_skips(patcher: Patcher, found: Callable[[str], None]) -> None:
    def partitioned(examples: Any, graph: Any, *_: Any) -> None:
        # For these reasons torch skips a partitioned graph, and logs nothing.
        for reason in graph.cudagraph_info.cudagraph_fail_reasons:
            found(reason)

    # The last module defines the function. It is patched last, since the others import it by name.
    modules = ["_inductor.cudagraph_trees", "_inductor.output_code", "_inductor.compile_fx"]
    modules += ["_dynamo.backends.cudagraphs", "_inductor.cudagraph_utils"]
    for module in modules:
        patcher.before(f"{module}.log_cudagraph_skip_and_bump_counter", found)
    patcher.before("_inductor.output_code.cudagraph_partition_post_compile", partitioned)


class Pieces(NamedTuple):
    """How many CUDA graphs inductor has made of one pass."""

    graph_id: str
    is_backward: bool
    number: int


def cuda_graph_partitions(patcher: Patcher, found: Callable[[Pieces], None]) -> None:
    def partitioned(examples: Any, graph: Any, *_: Any) -> None:
        if not graph.cudagraph_info.cudagraph_fail_reasons:
            count = len(graph.partition_maps or ())
            found(Pieces(compile_id(), graph.fx_kwargs["is_backward"], count))

    patcher.before("_inductor.output_code.cudagraph_partition_post_compile", partitioned)


def cuda_graph_recordings(patcher: Patcher, found: Callable[..., None]) -> None:
    patcher.before("_inductor.cudagraph_trees.CUDAGraphTreeManager.record_function", found)
