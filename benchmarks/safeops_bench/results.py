"""What a run found. As JSON, these classes are the file format: docs/benchmarks.md."""

import platform
from dataclasses import asdict, dataclass, field
from datetime import date
from importlib import metadata
from json import dumps
from pathlib import Path

import torch

FORMAT_VERSION = 1
PACKAGES = ("safeops", "torch", "triton", "fla-core", "transformers")


@dataclass
class Timing:
    median_ms: float
    p10_ms: float
    p90_ms: float
    runs: int


@dataclass
class Measurement:
    name: str
    skipped: str | None = None  # why it wasn't timed
    error: float | None = None  # against the reference; None if it computes another function
    first_call_s: float | None = None  # compilation and tuning
    wall: Timing | None = None
    replay: Timing | None = None
    ratio: float | None = None  # a peer's time over ours
    peak_bytes: int | None = None  # the most that a call allocates, results included

    @property
    def timing(self) -> Timing | None:
        """The timing that ratios use."""
        return self.replay or self.wall


@dataclass
class Result:
    block: str
    task: str
    shape: dict[str, int]
    dtype: str
    bytes_moved: int
    bandwidth_share: float | None
    ours: Measurement
    peers: list[Measurement]


@dataclass
class Run:
    command: str
    device: str
    copy_bytes_per_s: float
    results: list[Result] = field(default_factory=list)

    def to_json(self) -> str:
        header = {"format_version": FORMAT_VERSION, "date": str(date.today())}
        return dumps(header | {"versions": _versions()} | asdict(self), indent=1) + "\n"


def _versions() -> dict[str, str | None]:
    versions: dict[str, str | None] = {"python": platform.python_version()}
    for package in PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            versions[package] = None
    return versions


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return device.type
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(models, platform.machine())}, {torch.get_num_threads()} threads"
