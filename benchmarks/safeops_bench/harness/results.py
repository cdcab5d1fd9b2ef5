"""What a run found, as JSON and as a table. These classes are the file format of the JSON."""

import datetime
import json
import platform
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any, Self

import torch
from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

FORMAT_VERSION = 1
PACKAGES = ("safeops", "torch", "triton", "fla-core", "transformers")
COMPILE_TIME = "compile time"  # the block whose results are first calls, and are drawn as lines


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
    busy_share: float | None = None  # of a job's wall time, in which the GPU works

    @property
    def timing(self) -> Timing | None:
        """The timing that ratios use."""
        return self.replay or self.wall

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> Self:
        timings: dict[str, Any] = {x: Timing(**saved[x]) for x in ("wall", "replay") if saved[x]}
        return cls(**saved | timings)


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

    def describe_shape(self) -> str:
        return ", ".join([*(f"{name} {size}" for name, size in self.shape.items()), self.dtype])


def _versions() -> dict[str, str | None]:
    versions: dict[str, str | None] = {"python": platform.python_version()}
    for package in PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            versions[package] = None
    return versions


@dataclass(kw_only=True)
class Run:
    format_version: int = FORMAT_VERSION
    date: str = field(default_factory=lambda: str(datetime.date.today()))
    versions: dict[str, str | None] = field(default_factory=_versions)
    command: str
    device: str
    copy_bytes_per_s: float = 0.0
    results: list[Result] = field(default_factory=list)

    def to_json(self) -> str:
        saved = asdict(self, dict_factory=lambda x: dict(y for y in x if y != ("busy_share", None)))
        return json.dumps(saved, indent=1) + "\n"

    @classmethod
    def from_json(cls, text: str) -> Self:
        saved = json.loads(text)
        for result in saved["results"]:
            result["ours"] = Measurement.from_dict(result["ours"])
            result["peers"] = [Measurement.from_dict(peer) for peer in result["peers"]]
        return cls(**saved | {"results": [Result(**result) for result in saved["results"]]})


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return device.type
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(models, platform.machine())}, {torch.get_num_threads()} threads"


def three_digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def _milliseconds(timing: Timing | None) -> str:
    return "" if timing is None else three_digits(timing.median_ms)


def _cells(found: Measurement, share: float | None, replayed: bool) -> list[str]:
    if found.skipped is not None:
        return [f"{found.name}: {found.skipped}"]
    return [
        found.name + ("*" if found.error is None else ""),
        *([_milliseconds(found.replay)] if replayed else []),
        _milliseconds(found.wall),
        "" if found.ratio is None else f"{three_digits(found.ratio)}×",
        "" if share is None else f"{share:.1%}",
        f"{found.first_call_s:.1f}",
    ]


def render_table(run: Run) -> Group:
    """Every cell is `Text`, so that nothing in it is read as markup."""
    everyone = [found for result in run.results for found in (result.ours, *result.peers)]
    replayed = any(found.replay is not None for found in everyone)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("block", no_wrap=True)
    table.add_column("run by", overflow="fold")
    for title in [*["replay\nms"] * replayed, "wall\nms", "ratio", "band-\nwidth", "compile\ns"]:
        table.add_column(title, justify="right", no_wrap=True)

    shapes = {f"{result.block}: {result.describe_shape()}": None for result in run.results}
    one_shape_each = len(shapes) == len({result.block for result in run.results})
    for result in run.results:
        title = result.block if one_shape_each else str(list(result.shape.values()))
        ours = _cells(result.ours, result.bandwidth_share, replayed)
        table.add_row(*map(Text, [title, *ours]), style="bold")
        for place, peer in enumerate(result.peers):
            label = result.task.replace(", ", ",\n") if place == 0 else ""
            table.add_row(*map(Text, [label, *_cells(peer, None, replayed)]))
        table.add_section()

    notes = [
        *shapes,
        "Times are medians, taken after a check against the reference.",
        "ratio: the peer's time over ours" + (", by replay if it has one." if replayed else "."),
        "bandwidth: the bytes that must move, as a share of the copy's rate.",
        "compile: the first call, with whatever torch and Triton had cached.",
    ]
    notes += [
        f"The GPU is busy for {x.busy_share:.0%} of our time." for x in everyone if x.busy_share
    ]
    if any(found.timing is not None and found.error is None for found in everyone):
        notes.append("*: another function, shown for scale and not checked.")
    heading = f"{run.device}; a copy moves {run.copy_bytes_per_s / 1e9:,.0f} GB/s"
    return Group(Text(heading), table, Text("\n".join(notes), style="dim"))
