"""The command line. Whatever can be refused is refused before any time is spent."""

import os
import shlex
import sys
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from io import TextIOWrapper
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from safeops_bench.harness import measure
from safeops_bench.harness.case import Case, Setup
from safeops_bench.harness.results import Run, describe_device, render_table
from safeops_bench.suites import COMMANDS, DEFAULT_COMMANDS, FLOATS, check_shape


def _size(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) < 2**31:
        raise ArgumentTypeError(f"expected a whole number from 1 to 2**31 - 1, got {text!r}")
    return int(text)


def _device(text: str) -> torch.device:
    choices = ["cpu"]
    if (accelerator := torch.accelerator.current_accelerator(check_available=True)) is not None:
        numbered = (f"{accelerator.type}:{n}" for n in range(torch.accelerator.device_count()))
        choices += [accelerator.type, *numbered]
    if text not in choices:
        raise ArgumentTypeError(f"this machine has {', '.join(choices)}; got {text!r}")
    return torch.device(text)


def _output(text: str) -> Path:
    path = Path(text)
    target = path if path.exists() else path.parent
    if path.is_dir() or not path.parent.is_dir() or not os.access(target, os.W_OK):
        raise ArgumentTypeError(f"expected a file in a folder that can be written, got {text!r}")
    return path


def _picture(text: str) -> Path:
    if find_spec("matplotlib") is None:
        raise ArgumentTypeError("needs matplotlib; install safeops with its [bench] extra")
    from safeops_bench.harness.plot import SUFFIXES

    if Path(text).suffix.lower() not in SUFFIXES:
        raise ArgumentTypeError(f"expected a name ending in .png, .svg or .pdf, got {text!r}")
    return _output(text)


def build_parser() -> ArgumentParser:
    # Without defaults, a subcommand can't overwrite an option that came before it.
    common = ArgumentParser(add_help=False, argument_default=SUPPRESS)
    common.add_argument("--device", type=_device, help="default: the GPU if there is one")
    common.add_argument("--json", type=_output, metavar="FILE", help="also save the results")
    common.add_argument("--plot", type=_picture, metavar="FILE", help="also draw them")

    parser = ArgumentParser(
        prog="safeops-bench",
        description="Check each block, then time it beside what you would otherwise use.",
        parents=[common],
    )
    subparsers = parser.add_subparsers(
        dest="block", title="blocks (default: linear, cache and fsm)"
    )
    for name, command in COMMANDS.items():
        summary, dtypes = command.summary, command.dtypes
        flags = subparsers.add_parser(name, help=summary, description=summary, parents=[common])
        for size, (on_gpu, on_cpu) in command.sizes.items():
            default = f"default: {on_gpu} on CUDA, {on_cpu} elsewhere"
            flags.add_argument(f"--{size.replace('_', '-')}", type=_size, metavar="N", help=default)
        default = "bfloat16 on CUDA, float32 elsewhere" if dtypes is FLOATS else dtypes[0]
        flags.add_argument("--dtype", choices=dtypes, help=f"default: {default}")
        if command.peers:
            names = f"any of {', '.join(map(repr, command.peers))}; default: all"
            flags.add_argument(
                "--peers", nargs="*", choices=command.peers, metavar="NAME", help=names
            )
        if command.variants:
            default = f"default: {command.default_variant}"
            flags.add_argument("--variant", choices=command.variants, help=default)
    return parser


def _make_setup(name: str, options: Namespace) -> Setup:
    command, given = COMMANDS[name], vars(options)
    if command.needs_transformers and find_spec("transformers") is None:
        raise ValueError(f"{name} needs transformers; install safeops with its [hf] extra")
    defaults = command.default_shape(options.device)
    shape = {size: given.get(size) or default for size, default in defaults.items()}
    check_shape(shape)
    dtype = getattr(torch, given.get("dtype") or command.default_dtype(options.device))
    return Setup(shape, dtype, options.device, given.get("variant") or command.default_variant)


def parse(argv: list[str]) -> tuple[Namespace, dict[str, Setup]]:
    """The options, and the setup of each command to run."""
    parser = build_parser()
    best = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    options = parser.parse_args(argv, Namespace(device=best, json=None, plot=None))
    if options.json and options.plot and options.json.resolve() == options.plot.resolve():
        parser.error("--json and --plot must name different files")
    names = [options.block] if options.block else DEFAULT_COMMANDS
    try:
        return options, {name: _make_setup(name, options) for name in names}
    except ValueError as error:
        parser.error(str(error))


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


def _with_peers(case: Case, names: list[str] | None) -> Case:
    return replace(case, peers=[x for x in case.peers if names is None or x.name in names])


def _fill(
    run: Run, setups: dict[str, Setup], device: torch.device, peers: list[str] | None
) -> None:
    """Measures into `run`, so that the results so far survive Ctrl-C."""
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    with _progress() as announce:
        announce("memory bandwidth")
        run.copy_bytes_per_s = measure.copy_bandwidth(device)
        for number, (name, setup) in enumerate(setups.items(), start=1):
            stage = f"[{number}/{len(setups)}]"
            announce(f"{stage} {name}: reference")
            torch.manual_seed(0)
            for whole in COMMANDS[name].cases(setup):
                case, found = _with_peers(whole, peers), []
                for contender in (case.ours, *case.peers):
                    announce(f"{stage} {case.block}, {case.task}: {contender.name}")
                    found.append(measure.measure(case, contender))
                if case.runs is not None:
                    announce(f"{stage} {case.block}, {case.task}: timing")
                    measure.time_in_turns(case, found)
                run.results.append(measure.compare(case, found, run.copy_bytes_per_s))


def _show(run: Run) -> None:
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # ASCII has no ×
    Console().print(render_table(run))


def main(argv: list[str] | None = None) -> int:
    """Returns 1 if one of our blocks failed or gave a wrong result."""
    argv = sys.argv[1:] if argv is None else argv
    options, setups = parse(argv)
    run = Run(command=shlex.join(["safeops-bench", *argv]), device=describe_device(options.device))
    try:
        _fill(run, setups, options.device, vars(options).get("peers"))
    except KeyboardInterrupt:
        if run.results:  # shown but not saved: part of a run mustn't replace a whole one's files
            _show(run)
        raise
    except RuntimeError as error:
        # On the CPU, running out of memory has no exception type of its own.
        if not any(words in str(error) for words in ("out of memory", "allocate", "overflow")):
            raise
        print(
            "safeops-bench: that shape doesn't fit in memory. Try a smaller one.", file=sys.stderr
        )
        return 1

    try:
        if options.json is not None:
            options.json.write_text(run.to_json())
        if options.plot is not None:
            from safeops_bench.harness import plot

            plot.save(run, options.plot)
    finally:  # if the files or stdout fail, the other still gets the results
        _show(run)
    return int(any(result.ours.skipped is not None for result in run.results))
