"""`watch`, which connects the checks to torch's hooks for as long as its block lasts."""

import mmap
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from safeops._checks import check_flag, check_size
from safeops._compat import hooks, steps
from safeops._compat.backends import Compiled
from safeops._compat.graphs import Graph
from safeops._compat.hooks import Frame, GraphBreak, Pieces
from safeops._compat.traces import Trace
from safeops.diagnostics import cuda_graphs
from safeops.diagnostics.compare.aside import aside
from safeops.diagnostics.compare.comparison import Comparison, Context
from safeops.diagnostics.compare.python import TraceCheck
from safeops.diagnostics.compare.repro import Repros
from safeops.diagnostics.dropped import Hooks, report_dropped_ops
from safeops.diagnostics.moving_input import Addresses
from safeops.diagnostics.recompiles import Recompiles
from safeops.diagnostics.report import Recorder, Report
from safeops.diagnostics.source import Owner, owner_of
from safeops.diagnostics.tracing import LoopCounter, report_graph_break, report_unfused_scan
from safeops.diagnostics.uncompiled import Uncompiled, report_failure


@contextmanager
def _watch(compare: bool, max_nodes: int, repros: Repros | None) -> Iterator[Report]:
    with ExitStack() as stack:
        yield Watcher(stack, compare, max_nodes, repros).recorder.report


def watch(
    compare: bool = False,
    max_nodes: int = 2000,
    *,
    repro: str | os.PathLike[str] | None = None,
    repro_data: bool = False,
) -> AbstractContextManager[Report]:
    """Name the faults in whatever torch.compile does within this block.

    Code that was compiled earlier compiles again, so that it is covered too.

    >>> with watch() as report:
    ...     _ = torch.compile(lambda x: x + x.sum().item(), backend="eager")(torch.ones(2))
    >>> [finding.kind for finding in report.findings]
    ['graph_break']

    Args:
        compare: Check every call against eager mode, gradients too. It is many times slower.
        max_nodes: Raise `UnrolledLoopError` once a loop or a line traces to more operations.
        repro: A folder in which to write a script for each mismatch. It turns `compare` on.
        repro_data: Give those scripts the real inputs and weights, in place of random ones.
    """
    check_flag("compare", compare)
    check_size("max_nodes", max_nodes)
    check_flag("repro_data", repro_data)
    if not isinstance(repro, (str, os.PathLike, type(None))):
        raise TypeError(f"repro must be the path of a folder, got {repro!r}.")
    if repro is None and repro_data:
        raise ValueError("repro_data needs repro, the folder to save the data in.")
    if repro is not None and Path(repro).is_file():
        raise ValueError(f"repro must be a folder, got the file {os.fspath(repro)!r}.")
    repros = None if repro is None else Repros(Path(repro).resolve(), repro_data)
    return _watch(compare, int(max_nodes), repros)


class _Watched:
    """A graph, and the checks that run at each of its calls."""

    def __init__(self, recorder: Recorder, graph: Graph, context: Context | None) -> None:
        self.graph, self.addresses = graph, Addresses(recorder, graph)
        self.shapes, self.hooks = cuda_graphs.Shapes(recorder, graph), Hooks(recorder, graph)
        self.cuts = cuda_graphs.Cuts(recorder, graph)
        self.comparison = None if context is None else Comparison(context, graph)


class _Thread(threading.local):
    running: _Watched | None = None  # the graph that this thread is compiling or calling
    compiled: _Watched | None = None  # the latest graph of the function that it is compiling
    counter: LoopCounter | None = None


class Watcher:
    """Watches torch.compile until `stack` is closed."""

    def __init__(
        self, stack: ExitStack, compare: bool, max_nodes: int, repros: Repros | None
    ) -> None:
        self.stack, self.max_nodes = stack, max_nodes
        self.recorder, self.thread = Recorder(), _Thread()
        self.recompiles = Recompiles(self.recorder)
        self.uncompiled = Uncompiled(self.recorder, stack)
        self.context = Context(self.recorder, repros) if compare or repros else None
        self.watched: dict[int, _Watched] = {}
        self.checks: dict[str, list[str]] = {}  # the checks that need each hook, by its name
        self.heard: set[str] = set()  # the hooks that torch has called
        self.compiling: list[int] = []  # the threads that are compiling now
        self.pid, self.fork_compiled = os.getpid(), mmap.mmap(-1, 1)  # a flag that forks share
        stack.callback(self.watched.clear)
        stack.callback(self._note_unseen_work)

        graph_checks = ["moving_input", "recompile", "cudagraph_skipped", "many_shapes", "mismatch"]
        seen = partial(self.heard.add, "graphs")
        self._install(hooks.graphs, graph_checks, seen=seen, compile=self._compile)
        self._install(hooks.frames, ["recompile"], around=self._around_frame)
        self._install(hooks.graph_breaks, ["graph_break"], found=self._break)
        self._install(hooks.tracing, ["unrolled_loop"], begin=self._begin_tracing)
        self._install(hooks.output_code, ["code_paths"], found=self._save_code)
        self._install(hooks.cuda_graph_skips, ["cudagraph_skipped"], found=self._skip)
        self._install(hooks.cuda_graph_recordings, ["recordings"], found=self._record)
        self._install(hooks.cuda_graph_partitions, ["cudagraph_skipped"], found=self._partitioned)
        self._install(hooks.compile_calls, ["not_compiled"], made=self.uncompiled.made)
        self._install(hooks.forwarded_attributes, ["not_compiled"], fetched=self.uncompiled.fetched)
        if self.context is not None:
            self._install(hooks.traces, ["mismatch"], found=self._traced, broken=self._broken)
            stack.callback(self.context.close)
        steps.listeners.append(self._scanned)
        stack.callback(steps.listeners.remove, self._scanned)
        self.catch_all = partial(self.recorder.catch, *graph_checks, "graph_break", "unrolled_loop")
        with self.catch_all():
            hooks.forget_compiled_code()
            stack.callback(self._note_unheard_hooks, hooks.counts())
            if hooks.compiling_is_off():
                self.recorder.mark_unchecked("everything", "torch.compile is turned off.")

    def _install(self, hook: Callable[..., None], checks: list[str], **callbacks: Any) -> None:
        """If the hook fails, now or later, its checks are marked as incomplete."""
        self.checks[hook.__name__] = checks
        patcher = hooks.Patcher(self.stack, partial(self.recorder.catch, *checks))
        with patcher.catch(), hooks.sparing_forks():
            hook(patcher, **callbacks)

    def _note_unheard_hooks(self, before: dict[str, int]) -> None:
        """A hook that torch no longer calls would otherwise pass for a clean run."""
        reason = "this torch doesn't call the hook that it needs."
        with self.catch_all():
            for hook, count in hooks.counts().items():
                if count > before[hook] and hook not in self.heard:
                    for name in self.checks[hook]:
                        self.recorder.mark_unchecked(name, reason)

    def _note_unseen_work(self) -> None:
        if self.compiling:
            self.recorder.mark_unchecked("threads", "a thread was still compiling at the end.")
        if self.fork_compiled[0]:
            self.recorder.mark_unchecked(
                "child processes", "a fork compiled a graph. Use watch inside it."
            )

    def _compile(self, graph: Graph, backend: Callable[[], Compiled]) -> Compiled:
        if os.getpid() != self.pid:
            self.fork_compiled[0] = 1
        watched = None
        with self.recorder.catch(*self.checks["graphs"]):
            watched = _Watched(self.recorder, graph, self.context)
            report_dropped_ops(self.recorder, graph)
            if (
                graph.wants_cuda_graphs
                and not graph.on_cuda
                and not cuda_graphs.report_mutated_inputs(self.recorder, graph)
            ):
                watched.cuts.foresee()
        with self._running(watched):
            compiled = backend()
        self.recorder.report.graphs += 1
        self.thread.compiled = watched
        if watched is None:
            return compiled
        # torch keeps `call` after the watch has ended. By then it must check nothing, and keep
        # neither the watcher nor the report alive.
        key, live = id(watched), self.watched
        live[key], run = watched, weakref.WeakMethod(self._run)

        def call(*arguments: Any) -> Any:
            if (runner := aside.runner) is not None:
                return runner(arguments)
            if key in live and (method := run()) is not None:
                return method(live[key], compiled, arguments)
            return compiled(*arguments)

        return call

    def _run(self, watched: _Watched, compiled: Compiled, arguments: tuple[Any, ...]) -> Any:
        self.uncompiled.graph_called()
        with self._running(watched):
            if watched.comparison is None:
                results = compiled(*arguments)
            else:
                results = watched.comparison.call(compiled, arguments)
        # These come afterwards, while a GPU is busy with the graph.
        with self.recorder.catch("moving_input", "many_shapes", "mismatch"):
            watched.addresses.call(arguments)
            watched.shapes.call(arguments)
            watched.hooks.call()
        return results

    @contextmanager
    def _running(self, watched: _Watched | None) -> Iterator[None]:
        earlier, self.thread.running = self.thread.running, watched
        try:
            with (
                aside.collecting(watched.comparison.code)
                if watched and watched.comparison
                else nullcontext()
            ):
                yield
        finally:
            self.thread.running = earlier

    @contextmanager
    def _around_frame(self, frame: Frame) -> Iterator[None]:
        self.heard.add("frames")
        self.uncompiled.stop_probing()
        self.thread.compiled = self.thread.counter = None
        gave_up = False
        self.compiling.append(threading.get_ident())
        try:
            yield
        except Exception as error:
            with self.recorder.catch("recompile", "graph_break"):
                gave_up = hooks.hit_recompile_limit(error)
                if (found := hooks.as_graph_break(error)) is not None:
                    self._break(found)
            self._raise_if_stopped()  # our own error, in place of dynamo's wrapper of it
            with self.recorder.catch("not_compiled"):
                if not gave_up and hooks.is_suppressed(error):
                    report_failure(self.recorder, frame.code, error)
            raise
        finally:
            with self.recorder.catch("recompile"):
                if gave_up or self.thread.compiled is not None:  # otherwise no graph was made
                    graph = self.thread.compiled.graph if self.thread.compiled else None
                    self.recompiles.add(frame, graph, gave_up=gave_up)
            self.compiling.remove(threading.get_ident())
        self._raise_if_stopped()

    def _traced(self, trace: Trace) -> None:
        comparison = self.thread.compiled.comparison if self.thread.compiled else None
        TraceCheck(self.recorder, trace, comparison).run()

    def _broken(self, code: CodeType) -> None:
        if self.thread.compiled is not None and owner_of(code.co_filename) != Owner.TORCH:
            self.recorder.skip_trace(code, {}, "it has a graph break")

    def _raise_if_stopped(self) -> None:
        if self.thread.counter is not None:
            self.thread.counter.check()

    def _begin_tracing(self) -> LoopCounter:
        self.heard.add("tracing")
        self.thread.counter = LoopCounter(self.recorder, self.max_nodes)
        return self.thread.counter

    def _break(self, graph_break: GraphBreak) -> None:
        self.heard.add("graph_breaks")
        report_graph_break(self.recorder, graph_break)

    def _save_code(self, path: Path, code: str) -> None:
        if aside.is_active:
            return
        if aside.code is not None:
            aside.code[path] = code
        if path not in self.recorder.code:
            self.recorder.code[path] = code
            self.recorder.report.code_paths.append(path)

    def _scanned(self, event: steps.Unfused | steps.Generated) -> None:
        if isinstance(event, steps.Generated):
            self._save_code(*event)
        elif not aside.is_active:
            report_unfused_scan(self.recorder, event)

    def _skip(self, message: str) -> None:
        graph = None if self.thread.running is None else self.thread.running.graph
        # With nothing on a GPU, there is no CUDA graph to lose.
        if graph.on_cuda if graph is not None else torch.cuda.is_initialized():
            cuda_graphs.report_skip(self.recorder, graph, message)
            if self.thread.running is not None:
                self.thread.running.shapes.skipped()

    def _partitioned(self, made: Pieces) -> None:
        # A backward pass is mostly compiled later, when none of our graphs is running.
        candidates = [self.thread.running, *reversed(list(self.watched.values()))]
        if watched := next((x for x in candidates if x and x.graph.id == made.graph_id), None):
            watched.cuts.made(made.number, is_backward=made.is_backward)

    def _record(self, *_: object) -> None:
        self.recorder.report.recordings += 1
        if self.thread.running is not None:
            self.thread.running.addresses.recorded()
