"""Connects torch's hooks to the checks, for as long as a `watch` lasts."""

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
from safeops._compat import hooks
from safeops._compat.graphs import Graph, Line
from safeops._compat.hooks import Compiled, Frame
from safeops.diagnostics import cuda_graphs
from safeops.diagnostics.addresses import Addresses
from safeops.diagnostics.breaks import add_break
from safeops.diagnostics.compare import Comparison
from safeops.diagnostics.loops import LoopCounter
from safeops.diagnostics.recompiles import Recompiles
from safeops.diagnostics.report import Recorder, Report


def attach(stack: ExitStack, compare: bool, max_nodes: int) -> Recorder:
    """Watch until `stack` is closed."""
    watcher = _Watcher(compare, max_nodes)
    watcher.attach(stack)
    return watcher.recorder


@contextmanager
def _watch(compare: bool, max_nodes: int) -> Iterator[Report]:
    with ExitStack() as stack:
        yield attach(stack, compare, max_nodes).report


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
    """A graph, and its checks."""

    def __init__(self, recorder: Recorder, graph: Graph, compare: bool) -> None:
        self.graph, self.addresses = graph, Addresses(recorder, graph)
        self.comparison = Comparison(recorder, graph) if compare else None


class _Thread(threading.local):
    running: _Watched | None = None  # the graph that it is compiling or calling
    compiled: Graph | None = None  # the latest of the function that it is compiling
    counter: LoopCounter | None = None


class _Watcher:
    def __init__(self, compare: bool, max_nodes: int) -> None:
        self.compare, self.max_nodes = compare, max_nodes
        self.recorder, self.thread = Recorder(), _Thread()
        self.recompiles = Recompiles(self.recorder)
        self.watched: dict[int, _Watched] = {}
        self.heard: set[str] = set()  # the hooks that torch has called
        self.compiling: list[int] = []  # the threads that are
        self.pid, self.fork_compiled = os.getpid(), mmap.mmap(-1, 1)  # a flag that forks share
        self.graph_checks = ["moving_input", "recompile", "cudagraph_skipped"]
        self.graph_checks += ["mismatch"] * compare

    def attach(self, stack: ExitStack) -> None:
        guard = self.recorder.guard
        everything = [*self.graph_checks, "graph_break", "unrolled_loop"]
        listeners: list[tuple[list[str], Callable[..., Any], list[Any]]] = [
            (self.graph_checks, hooks.graphs, [partial(self.heard.add, "graphs"), self._compile]),
            (["recompile"], hooks.frames, [self._around_frame]),
            (["graph_break"], hooks.graph_breaks, [self._break]),
            (["unrolled_loop"], hooks.tracing, [self._begin_tracing]),
            (["code_paths"], hooks.output_code, [self._save_code]),
            (["cudagraph_skipped"], hooks.cuda_graph_skips, [self._skip]),
            (["recordings"], hooks.cuda_graph_recordings, [self._record]),
        ]
        stack.callback(self.watched.clear)
        stack.callback(self._note_unseen_work)
        for names, hook, callbacks in listeners:
            with guard(*names):
                stack.enter_context(hook(partial(guard, *names), *callbacks))
        with guard(*everything):
            hooks.forget_compiled_code()
            stack.callback(self._cross_check, hooks.counts(), everything)
            if hooks.compiling_is_off():
                self.recorder.miss("everything", "torch.compile is turned off.")

    def _cross_check(self, before: tuple[int, int], everything: list[str]) -> None:
        """A hook that torch no longer calls would otherwise pass for a clean run."""
        with self.recorder.guard(*everything):
            graphs, breaks = (now > then for now, then in zip(hooks.counts(), before, strict=True))
            for hook, expected, names in (
                ("graphs", graphs, self.graph_checks),
                ("frames", graphs, ["recompile"]),
                ("tracing", graphs, ["unrolled_loop"]),
                ("breaks", breaks, ["graph_break"]),
            ):
                for name in names * (expected and hook not in self.heard):
                    self.recorder.miss(name, "this torch doesn't call the hook that it needs.")

    def _note_unseen_work(self) -> None:
        if self.compiling:
            self.recorder.miss("threads", "a thread was still compiling at the end.")
        if self.fork_compiled[0]:
            self.recorder.miss("child processes", "a fork compiled a graph. Use watch inside it.")

    def _compile(self, graph: Graph, backend: Callable[[], Compiled]) -> Compiled:
        if os.getpid() != self.pid:
            self.fork_compiled[0] = 1
        watched = None
        with self.recorder.guard(*self.graph_checks):
            watched = _Watched(self.recorder, graph, self.compare)
        with self._running(watched):
            compiled = backend()
        self.recorder.report.graphs += 1
        self.thread.compiled = graph
        if graph.wants_cuda_graphs and not graph.on_cuda:
            cuda_graphs.add_mutation(self.recorder, graph)
        if watched is None:
            return compiled
        # torch keeps this function after the watch, when it must hold and do nothing more.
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
        with self.recorder.guard("moving_input"):  # afterwards, while a GPU is busy with the graph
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
            with self.recorder.guard("recompile", "graph_break"):
                gave_up = hooks.hit_recompile_limit(error)
                if (found := hooks.as_graph_break(error)) is not None:
                    self._break(*found)
            self._raise_if_stopped()  # as it was, and not in dynamo's wrapping
            raise
        finally:
            with self.recorder.guard("recompile"):
                if gave_up or self.thread.compiled is not None:  # otherwise it cost no graph
                    self.recompiles.add(frame, self.thread.compiled, gave_up=gave_up)
            self.compiling.remove(threading.get_ident())
        self._raise_if_stopped()

    def _raise_if_stopped(self) -> None:
        if self.thread.counter is not None:
            self.thread.counter.check()

    def _begin_tracing(self) -> LoopCounter:
        self.heard.add("tracing")
        self.thread.counter = counter = LoopCounter(self.recorder, self.max_nodes)
        return counter

    def _break(self, reason: str, stack: list[Line]) -> None:
        self.heard.add("breaks")
        add_break(self.recorder, reason, stack)

    def _save_code(self, path: Path, code: str) -> None:
        if path not in self.recorder.code:
            self.recorder.code[path] = code
            self.recorder.report.code_paths.append(path)

    def _skip(self, message: str) -> None:
        graph = None if self.thread.running is None else self.thread.running.graph
        # With nothing on a GPU, there is no CUDA graph to lose.
        if graph.on_cuda if graph is not None else torch.cuda.is_initialized():
            cuda_graphs.add_skip(self.recorder, graph, message)

    def _record(self) -> None:
        self.recorder.report.recordings += 1
        if self.thread.running is not None:
            self.thread.running.addresses.recorded()
