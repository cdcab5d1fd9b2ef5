"""The command line. Whatever can be refused is refused here, before any time is spent."""

import os
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import torch

from safeops_bench import (
    cache,
    cache_suite,
    compile_time,
    decode,
    delta_suite,
    fsm,
    fsm_suite,
    linear,
    linear_suite,
    machine,
    state,
    train,
)

FLOATS = ("bfloat16", "float16", "float32")
INTEGERS = ("int64", "int32")
# Each module has `cases`. It may have default sizes in GPU_SHAPE and CPU_SHAPE, which become
# options, a `check_shape` for them, and VARIANTS.
BLOCKS = {
    "linear": (linear, FLOATS, "linear_attention, forward and backward"),
    "cache": (cache, FLOATS, "KVCache, one decode step's attention"),
    "fsm": (fsm, INTEGERS, "segment_fsm, or scan on its machine"),
    "machine": (machine, INTEGERS, "TokenFSM"),
    "state": (state, FLOATS, "StateCache, one decode step of the gated delta rule"),
    "train": (train, FLOATS, "a training step of four GatedDeltaNet blocks"),
    "linear-suite": (linear_suite, FLOATS, "linear_attention at many shapes, with its options"),
    "delta-suite": (delta_suite, FLOATS, "the gated delta rule at four shapes"),
    "cache-suite": (cache_suite, FLOATS, "KVCache at many shapes: pages, fp8 and prefill too"),
    "fsm-suite": (fsm_suite, INTEGERS, "segment_fsm and TokenFSM at many shapes, and scan"),
    "compile-time": (compile_time, INTEGERS, "compile time by length, beside an unrolled loop's"),
    "decode": (decode, FLOATS, "Decoder, a whole model's step beside transformers' caches"),
}
DEFAULT_BLOCKS = ("linear", "cache", "fsm")


@dataclass
class Job:
    name: str
    module: ModuleType  # has cases(shape, dtype, device, **options)
    shape: dict[str, int]
    dtype: torch.dtype
    options: dict[str, str]


@dataclass
class Plan:
    jobs: list[Job]
    device: torch.device
    json: Path | None
    plot: Path | None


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
    from safeops_bench.plot import SUFFIXES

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
    commands = parser.add_subparsers(dest="block", title="blocks (default: the first three)")
    for name, (module, dtypes, summary) in BLOCKS.items():
        command = commands.add_parser(name, help=summary, description=summary, parents=[common])
        for size, on_gpu in getattr(module, "GPU_SHAPE", {}).items():
            default = f"default: {on_gpu} on CUDA, {module.CPU_SHAPE[size]} elsewhere"
            command.add_argument(
                f"--{size.replace('_', '-')}", type=_size, metavar="N", help=default
            )
        default = "bfloat16 on CUDA, float32 elsewhere" if dtypes is FLOATS else dtypes[0]
        command.add_argument("--dtype", choices=dtypes, help=f"default: {default}")
        if hasattr(module, "VARIANTS"):
            command.add_argument("--variant", choices=module.VARIANTS, help="default: plain")
    return parser


def _make_job(name: str, options: Namespace, device: torch.device) -> Job:
    module, dtypes, _ = BLOCKS[name]
    on_cuda = device.type == "cuda"
    defaults = getattr(module, "GPU_SHAPE" if on_cuda else "CPU_SHAPE", {})
    shape = {size: getattr(options, size, None) or default for size, default in defaults.items()}
    if hasattr(module, "check_shape"):
        module.check_shape(shape)
    default_dtype = "float32" if dtypes is FLOATS and not on_cuda else dtypes[0]
    dtype = getattr(torch, getattr(options, "dtype", None) or default_dtype)
    variant = getattr(options, "variant", None)
    return Job(name, module, shape, dtype, {"variant": variant} if variant else {})


def parse(argv: list[str]) -> Plan:
    parser = build_parser()
    best = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    options = parser.parse_args(argv, Namespace(device=best, json=None, plot=None))
    if options.json and options.plot and options.json.resolve() == options.plot.resolve():
        parser.error("--json and --plot must name different files")
    try:
        names = [options.block] if options.block else list(DEFAULT_BLOCKS)
        jobs = [_make_job(name, options, options.device) for name in names]
    except ValueError as error:
        parser.error(str(error))
    return Plan(jobs, options.device, options.json, options.plot)
