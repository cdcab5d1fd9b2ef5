"""`watch`, which connects the checks to torch's hooks for as long as its block lasts."""

import mmap
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from safeops._checks import check_flag, check_size
from safeops._compat import hooks, steps
from safeops._compat.graphs import Graph
from safeops._compat.hooks import Compiled, Frame, GraphBreak
from safeops.diagnostics.compare import Comparison
from safeops.diagnostics.cuda_graphs import Addresses, report_mutated_inputs, report_skip
from safeops.diagnostics.recompiles import Recompiles
from safeops.diagnostics.report import Recorder, Report
from safeops.diagnostics.tracing import LoopCounter, report_graph_break, report_unfused_scan


@contextmanager
def _watch(compare: bool, max_nodes: int) -> Iterator[Report]:
    with ExitStack() as stack:
        yield Watcher(stack, compare, max_nodes).recorder.report


def watch(compare: bool = False, max_nodes: int = 2000) -> AbstractContextManager[Report]:
    """Name the faults in whatever torch.compile does within this block.

    Code that was compiled earlier compiles again, so that it is covered too.

    >>> with watch() as report:
    ...     _ = torch.compile(lambda x: x + x.sum().item(), backend="eager")(torch.ones(2))
    >>> [finding.kind for finding in report.findings]
    ['graph_break']

    Args:
        compare: Check every call of each graph against eager, which is many times slower.
        max_nodes: Raise `UnrolledLoopError` once a loop or a line traces to more operations.
    """
    check_flag("compare", compare)
    check_size("max_nodes", max_nodes)
    return _watch(compare, int(max_nodes))


class _Watched:
    """A graph, and the checks that run at each of its calls."""

    def __init__(self, recorder: Recorder, graph: Graph, compare: bool) -> None:
        self.graph, self.addresses = graph, Addresses(recorder, graph)
        self.comparison = Comparison(recorder, graph) if compare else None


class _Thread(threading.local):
    running: _Watched | None = None  # the graph that this thread is compiling or calling
    compiled: Graph | None = None  # the latest graph of the function that it is compiling
    counter: LoopCounter | None = None


class Watcher:
    """Watches torch.compile until `stack` is closed."""

    def __init__(self, stack: ExitStack, compare: bool, max_nodes: int) -> None:
        self.stack, self.compare, self.max_nodes = stack, compare, max_nodes
        self.recorder, self.thread = Recorder(), _Thread()
        self.recompiles = Recompiles(self.recorder)
        self.watched: dict[int, _Watched] = {}
        self.checks: dict[str, list[str]] = {}  # the checks that need each hook, by its name
        self.heard: set[str] = set()  # the hooks that torch has called
        self.compiling: list[int] = []  # the threads that are compiling now
        self.pid, self.fork_compiled = os.getpid(), mmap.mmap(-1, 1)  # a flag that forks share
        stack.callback(self.watched.clear)
        stack.callback(self._note_unseen_work)

        graph_checks = ["moving_input", "recompile", "cudagraph_skipped"] + ["mismatch"] * compare
        seen = partial(self.heard.add, "graphs")
        self._install(hooks.graphs, graph_checks, seen=seen, compile=self._compile)
        self._install(hooks.frames, ["recompile"], around=self._around_frame)
        self._install(hooks.graph_breaks, ["graph_break"], found=self._break)
        self._install(hooks.tracing, ["unrolled_loop"], begin=self._begin_tracing)
        self._install(hooks.output_code, ["code_paths"], found=self._save_code)
        self._install(hooks.cuda_graph_skips, ["cudagraph_skipped"], found=self._skip)
        self._install(hooks.cuda_graph_recordings, ["recordings"], found=self._record)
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
            watched = _Watched(self.recorder, graph, self.compare)
        with self._running(watched):
            compiled = backend()
        self.recorder.report.graphs += 1
        self.thread.compiled = graph
        if graph.wants_cuda_graphs and not graph.on_cuda:
            report_mutated_inputs(self.recorder, graph)
        if watched is None:
            return compiled
        # torch keeps `call` after the watch has ended. By then it must check nothing, and keep
        # neither the watcher nor the report alive.
        key, live = id(watched), self.watched
        live[key], run = watched, weakref.WeakMethod(self._run)

        def call(*arguments: Any) -> Any:
            if key in live and (method := run()) is not None:
                return method(live[key], compiled, arguments)
            return compiled(*arguments)

        return call

    def _run(self, watched: _Watched, compiled: Compiled, arguments: tuple[Any, ...]) -> Any:
        with self._running(watched):
            if watched.comparison is None:
                results = compiled(*arguments)
            else:
                results = watched.comparison.call(compiled, arguments)
        with self.recorder.catch("moving_input"):  # afterwards, while a GPU is busy with the graph
            watched.addresses.call(arguments)
        return results

    @contextmanager
    def _running(self, watched: _Watched | None) -> Iterator[None]:
        earlier, self.thread.running = self.thread.running, watched
        try:
            yield
        finally:
            self.thread.running = earlier

    @contextmanager
    def _around_frame(self, frame: Frame) -> Iterator[None]:
        self.heard.add("frames")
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
            raise
        finally:
            with self.recorder.catch("recompile"):
                if gave_up or self.thread.compiled is not None:  # otherwise no graph was made
                    self.recompiles.add(frame, self.thread.compiled, gave_up=gave_up)
            self.compiling.remove(threading.get_ident())
        self._raise_if_stopped()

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
        if path not in self.recorder.code:
            self.recorder.code[path] = code
            self.recorder.report.code_paths.append(path)

    def _scanned(self, event: steps.Unfused | steps.Generated) -> None:
        if isinstance(event, steps.Generated):
            self._save_code(*event)
        else:
            report_unfused_scan(self.recorder, event)

    def _skip(self, message: str) -> None:
        graph = None if self.thread.running is None else self.thread.running.graph
        # With nothing on a GPU, there is no CUDA graph to lose.
        if graph.on_cuda if graph is not None else torch.cuda.is_initialized():
            report_skip(self.recorder, graph, message)

    def _record(self, *_: object) -> None:
        self.recorder.report.recordings += 1
        if self.thread.running is not None:
            self.thread.running.addresses.recorded()
