"""A run as a picture: a panel of bars for each case, or lines for compile times."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from safeops_bench.harness.results import COMPILE_TIME, Measurement, Result, Run

SUFFIXES = {f".{name}" for name in FigureCanvasBase.get_supported_filetypes()} - {".pgf"}


def _label(found: Measurement, ours: Measurement) -> str:
    if found.timing is None:
        return str(found.skipped)[:60]
    label = f"{found.timing.median_ms:.3g} ms"
    if found.ratio is None:
        return label
    basis = " our wall time" if found.replay is None and ours.replay is not None else ""
    return f"{label}  ({found.ratio:,.1f}×{basis})"


def _draw(axes: Axes, result: Result) -> None:
    everyone = [result.ours, *result.peers]
    times = [0.0 if found.timing is None else found.timing.median_ms for found in everyone]
    colours = ["tab:blue"] + ["darkgray"] * len(result.peers)
    bars = axes.barh([found.name for found in everyone], times, color=colours)
    axes.bar_label(bars, [_label(found, result.ours) for found in everyone], padding=4)
    axes.set_title(f"{result.block}, {result.task}\n{result.describe_shape()}", loc="left", size=10)
    axes.set_xlim(0, 1.6 * max(times) or 1)
    axes.set_xticks([])
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def _bars(run: Run) -> Figure:
    figure = Figure(figsize=(8, 0.5 + 1.7 * len(run.results)), layout="constrained")
    figure.suptitle(f"{run.device}: median time, shorter is better")
    for place, result in enumerate(run.results, start=1):
        _draw(figure.add_subplot(len(run.results), 1, place), result)
    return figure


def _lines(run: Run) -> Figure:
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="tokens in a row", ylabel="seconds to compile")
    axes.set_title(run.device, loc="left", size=10)
    timed = [result for result in run.results if result.ours.skipped is None]
    for task in dict.fromkeys(result.task for result in timed):
        points = [(x.shape["length"], x.ours.first_call_s) for x in timed if x.task == task]
        axes.plot(*zip(*points, strict=True), marker="o", label=task)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set_ylim(0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure


def save(run: Run, path: Path) -> None:
    draw = _lines if run.results[0].block == COMPILE_TIME else _bars
    # With a fixed salt and no date, the same run always gives the same SVG.
    metadata = {"Date": None} if path.suffix == ".svg" else None
    with rc_context({"text.parse_math": False, "svg.hashsalt": "safeops"}):
        draw(run).savefig(path, dpi=150, metadata=metadata)
