import pytest
import torch

from safeops_bench.harness import measure
from safeops_bench.suites import COMMANDS

SMALL_ON_A_CPU = {
    "linear": {"length": 70, "heads": 2, "dim": 8},
    "cache": {"capacity": 32, "live": 5},
    "fsm": {"length": 40},
}


@pytest.fixture(autouse=True)
def _small_and_quick(monkeypatch):
    monkeypatch.setattr(measure, "MAX_RUNS", 5)
    monkeypatch.setattr(measure, "CPU_COPY_BYTES", 2**20)
    monkeypatch.setenv("COLUMNS", "200")
    for name, shape in SMALL_ON_A_CPU.items():
        sizes = COMMANDS[name].sizes
        for size, on_cpu in shape.items():
            on_gpu, _ = sizes[size]
            monkeypatch.setitem(sizes, size, (on_gpu, on_cpu))


@pytest.fixture(autouse=True)
def compiler(request, monkeypatch):
    """The benchmarks compile nothing, unless a test gives this the parameter "inductor"."""
    name, real = getattr(request, "param", "none"), torch.compile

    def skip_ours(function, **options):
        """Only the benchmarks pass dynamic=False. torch's scan operator compiles for itself."""
        return function if options.get("dynamic") is False else real(function, **options)

    if name == "none":
        monkeypatch.setattr(torch, "compile", skip_ours)
    return name
