"""safeops-bench: run the plan, show progress, and report."""

import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

# torch takes seconds to import, so that waits until `main` is there to catch Ctrl-C.
if TYPE_CHECKING:
    from safeops_bench.arguments import Plan
    from safeops_bench.results import Run

INTERRUPTED = 130  # the shell's status for Ctrl-C


@contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    """Yields a function that announces a step on stderr: by a spinner, or in a log by a line."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda step: print(step, file=sys.stderr, flush=True)
        return
    columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    # It redraws rarely, because drawing takes the interpreter lock from the call being timed.
    with Progress(*columns, console=console, transient=True, refresh_per_second=2) as progress:
        task = progress.add_task("", total=None)
        yield lambda step: progress.update(task, description=step, refresh=True)


def _run(plan: "Plan", command: str, announce: Callable[[str], None]) -> tuple["Run", bool]:
    """The results, and whether they are all there: after Ctrl-C, those so far."""
    import torch

    from safeops_bench import timing
    from safeops_bench.measure import measure
    from safeops_bench.results import Run, describe_device

    if plan.device.type == "cuda" and plan.device.index is not None:
        torch.cuda.set_device(plan.device)
    announce("memory bandwidth")
    run = Run(command, describe_device(plan.device), timing.copy_bandwidth(plan.device))
    try:
        for number, job in enumerate(plan.jobs, start=1):

            def announce_step(step: str, number: int = number) -> None:
                announce(f"[{number}/{len(plan.jobs)}] {step}")

            announce_step(f"{job.name}: reference")
            torch.manual_seed(0)
            for case in job.module.cases(job.shape, job.dtype, plan.device, **job.options):
                run.results.append(measure(case, run.copy_bytes_per_s, announce_step))
    except KeyboardInterrupt:
        return run, False
    return run, True


def _show(run: "Run") -> None:
    from safeops_bench import table

    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # ASCII has no ×
    Console().print(table.render(run))


def _save(run: "Run", plan: "Plan") -> None:
    if plan.json is not None:
        plan.json.write_text(run.to_json())
    if plan.plot is not None:
        from safeops_bench import plot

        plot.save(run, plan.plot)


def _main(argv: list[str]) -> int:
    from safeops_bench import arguments

    plan = arguments.parse(argv)
    try:
        with _progress() as announce:
            run, complete = _run(plan, shlex.join(["safeops-bench", *argv]), announce)
    except RuntimeError as error:
        # On the CPU, running out of memory has no exception type of its own.
        if not any(words in str(error) for words in ("out of memory", "allocate", "overflow")):
            raise
        print(
            "safeops-bench: that shape doesn't fit in memory. Try a smaller one.", file=sys.stderr
        )
        return 1

    if not complete:  # part of a run mustn't replace a whole one's files
        if run.results:
            _show(run)
        raise KeyboardInterrupt
    try:
        _save(run, plan)
    finally:  # a failure of either leaves the results in the other
        _show(run)
    return int(any(result.ours.skipped is not None for result in run.results))


def main(argv: list[str] | None = None) -> int:
    """Returns 1 if one of our blocks failed or gave a wrong result, and 130 after Ctrl-C."""
    try:
        return _main(sys.argv[1:] if argv is None else argv)
    except KeyboardInterrupt:
        print("safeops-bench: interrupted.", file=sys.stderr)
        return INTERRUPTED
