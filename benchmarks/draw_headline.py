"""Draws the README's plot from the saved GPU results: python benchmarks/draw_headline.py [FILE]."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

HERE = Path(__file__).parent
LINEAR_SHAPES = [(8, 4096, 16, 128), (1, 32768, 16, 128), (16, 2048, 16, 64)]
VARIANTS = {"": "", ", decay": ", with decay", ", delta": ", gated delta rule"}
Bars = Iterator[tuple[str, list[float]]]


def load(name: str) -> Any:
    return json.loads((HERE / "results" / f"{name}.json").read_text())


def best_ratio(result: Any, peer: str) -> float:
    return float(min(x["ratio"] for x in result["peers"] if x["name"].startswith(peer)))


def linear_bars() -> Bars:
    results = load("gpu-linear")["results"] + load("gpu-delta")["results"]
    found = {(x["task"], *x["shape"].values()): x for x in results}
    for variant, name in VARIANTS.items():
        for shape in LINEAR_SHAPES:
            passes = [found[task + variant, *shape] for task in ("forward", "forward + backward")]
            label = "{} × {:,} tokens, {} heads of {}".format(*shape)
            yield label + name, [best_ratio(x, "fla") for x in passes]


def decode_bars() -> Bars:
    for batch in (1, 32):
        (result,) = load(f"gpu-decode-{batch}")["results"]
        yield f"batch {batch}", [best_ratio(result, f"StaticCache of {n}") for n in (8192, 1024)]


def draw(axes: Any, title: str, bars: Bars, series: list[str]) -> None:
    labels, ratios = zip(*bars, strict=True)
    for n, (name, colour) in enumerate(zip(series, ["#1f5fa8", "#8fb8e6"], strict=True)):
        places = [row + 0.4 * n - 0.2 for row in range(len(labels))]
        drawn = axes.barh(places, [x[n] for x in ratios], 0.38, color=colour, label=name)
        axes.bar_label(drawn, fmt="{:#.3g}×", padding=3, size=9)
    axes.axvline(1, color="gray", linewidth=0.8, zorder=0)
    axes.set_title(title, loc="left", size=10)
    axes.set_yticks(range(len(labels)), labels, size=9)
    axes.set_xticks([1], ["level"], size=9)
    axes.set_xlim(0, 1.5 * max(map(max, ratios)))
    axes.invert_yaxis()
    axes.legend(frameon=False, fontsize=9, loc="upper right")
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def main(path: Path) -> None:
    figure = Figure(figsize=(8.5, 6.2), layout="constrained")
    figure.suptitle(f"How many times as fast, on one {load('gpu-linear')['device']}", size=11)
    top, bottom = figure.subplots(2, height_ratios=[4.5, 1])
    passes, slots = ["forward", "with backward"], ["of 8192 slots, like ours", "of 1024 slots"]
    draw(top, "linear_attention, beside fla's faster operator", linear_bars(), passes)
    draw(bottom, "A decode step with 512 tokens live, beside StaticCache", decode_bars(), slots)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else HERE.parent / "docs" / "headline.png")
