"""Rewrites the tables of docs/benchmarks.md, and draws both plots, from benchmarks/results/.

    python benchmarks/update_docs.py

Each table stands between `<!-- table NAME -->` and `<!-- end -->`, and TABLES says how to make it.
A results file that is missing leaves its rows out.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from safeops_bench.harness.results import Measurement, Result, Run, Timing, three_digits
from safeops_bench.suites import DELTA_JOBS, LONG, NARROW, SMALL, WIDE

RESULTS = Path(__file__).parent / "results"
DOCS = Path(__file__).parents[1] / "docs"
PAGE = DOCS / "benchmarks.md"
REGION = re.compile(r"^(<!-- table (\S+) -->\n).*?^(<!-- end -->)", re.DOTALL | re.MULTILINE)

Row = dict[str, str]  # a cell for each column's title


def load(name: str) -> Run:
    return Run.from_json((RESULTS / f"{name}.json").read_text())


def results(*names: str) -> list[Result]:
    return [x for name in names if (RESULTS / f"{name}.json").exists() for x in load(name).results]


def sizes(result: Result) -> tuple[int, ...]:
    return tuple(result.shape.values())


def fastest_peer(result: Result, prefix: str) -> Measurement | None:
    timed = [peer for peer in result.peers if peer.name.startswith(prefix) and peer.ratio]
    return min(timed, key=lambda peer: peer.ratio or 0, default=None)


def median_rounds(found: list[Result]) -> Iterator[Result]:
    """Where a case ran for several rounds, the round whose ratio is the median."""
    cases: dict[object, list[Result]] = {}
    for result in found:
        cases.setdefault((result.block, result.task, sizes(result)), []).append(result)
    for rounds in cases.values():
        rounds.sort(key=lambda result: result.peers[0].ratio or 0)
        middle, spread = rounds[len(rounds) // 2], ""
        if len(rounds) > 1:
            low, high = ratio(rounds[0].peers[0]), ratio(rounds[-1].peers[0])
            spread = f" ({len(rounds)} rounds, from {low} to {high})"
        yield replace(middle, task=middle.task + spread)


# Cells. What wasn't measured is left empty.


def ms(timing: Timing | None, scale: float = 1) -> str:
    return "" if timing is None else three_digits(scale * timing.median_ms)


def ratio(peer: Measurement | None) -> str:
    if peer is None or peer.ratio is None:
        return ""
    return f"{peer.ratio:.2f}×" if 0.1 <= peer.ratio < 10 else f"{three_digits(peer.ratio)}×"


def time_over(peer: Measurement | None) -> str:
    return f"{1 / peer.ratio:.2f}" if peer and peer.ratio else ""


def bandwidth(result: Result) -> str:
    return "" if result.bandwidth_share is None else f"{result.bandwidth_share:.0%}"


def megabytes(found: Measurement) -> str:
    return three_digits(found.peak_bytes / 1e6) if found.peak_bytes else ""


def memory_over(result: Result, peer: Measurement | None) -> str:
    ours = result.ours.peak_bytes
    return f"{ours / peer.peak_bytes:.2f}" if ours and peer and peer.peak_bytes else ""


def shape(result: Result) -> str:
    names: dict[object, str] = {
        WIDE: ", wide",
        LONG: ", long",
        NARROW: ", narrow",
        SMALL: ", small",
    }
    return f"`{list(sizes(result))}`" + names.get(sizes(result), "")


def job(result: Result) -> Row:
    return {"Job": f"`{result.block}`, {result.task}", "Shape": shape(result)}


# Tables.


def by_case(found: list[Result]) -> Iterator[Row]:
    for result in median_rounds(found):
        peers = [f"{x.name}: {ratio(x)}" for x in result.peers if x.ratio and x.name != "cumsum"]
        ours = {"ms": ms(result.ours.timing), "Peak MB": megabytes(result.ours)}
        yield job(result) | ours | {"Peers' ratios": "; ".join(peers)}


def by_contender(found: list[Result]) -> Iterator[Row]:
    for result in median_rounds(found):
        for x in (x for x in (result.ours, *result.peers) if x.timing):
            yield (job(result) if x is result.ours else {}) | {
                "Run by": x.name,
                "Replay, ms": ms(x.replay),
                "Wall, ms": ms(x.wall),
                "Ratio": ratio(x),
                "Bandwidth": bandwidth(result) if x is result.ours and x.replay else "",
                "Peak MB": megabytes(x),
            }


GPU_GENERATION = (
    "gpu-generate",
    "gpu-generate-hybrid",
    "gpu-generate-512",
    "gpu-generate-hybrid-512",
)


def gpu_generation() -> Iterator[Row]:
    for result in results(*GPU_GENERATION, "gpu-generate-1"):
        for x in (x for x in (result.ours, *result.peers) if x.wall):
            yield (job(result) if x is result.ours else {}) | {
                "Run by": x.name,
                "Wall, ms": ms(x.wall),
                "Ratio": ratio(x),
                "GPU busy": f"{x.busy_share:.0%}" if x.busy_share else "",
                "Bandwidth": bandwidth(result) if result.shape["batch"] == 1 else "",
            }


def first_calls() -> Iterator[Row]:
    for name, caches in ("cold", "Empty"), ("warm", "Filled by an earlier process"):
        for x in (result.ours for result in results(f"gpu-generate-{name}")):
            if x.first_call_s and x.wall:
                extra = f"{x.first_call_s - x.wall.median_ms / 1e3:.1f}"
                yield {
                    "Torch's and Triton's caches": caches,
                    "The first call's extra seconds": extra,
                }


def constraint_costs() -> Iterator[Row]:
    for result in results("cpu-constrain"):
        for x in (result.ours, *result.peers):
            yield (job(result) if x is result.ours else {}) | {
                "Run by": x.name,
                "First call, s": f"{x.first_call_s:.2f}",
                "Wall, ms": ms(x.wall),
                "Ratio": ratio(x),
            }


def delta_passes() -> Iterator[tuple[str, Result, Result]]:
    """Each job of `delta-suite` on the GPU: forward, and with the backward pass."""
    names: dict[object, str] = {job: name for name, job in DELTA_JOBS.items()}
    found = results("gpu-delta")
    for forward, training in zip(found[::2], found[1::2], strict=True):
        variant = forward.task.partition(", ")[2] or "plain"
        yield names.get((variant, sizes(forward)), variant), forward, training


def delta_beside_peers() -> Iterator[Row]:
    for name, forward, training in delta_passes():
        both = forward, training
        yield {
            "Job": name,
            "Shape": shape(forward),
            "ms, forward / with backward": " / ".join(ms(x.ours.timing) for x in both),
            "FlashQLA's ratios": " / ".join(
                filter(None, (ratio(fastest_peer(x, "FlashQLA")) for x in both))
            ),
            "Peak memory over FlashQLA's": memory_over(
                training, fastest_peer(training, "FlashQLA")
            ),
        }


def channel_passes() -> Iterator[tuple[str, Result, Result]]:
    """Each job of `channel-suite`, likewise."""
    found = results("gpu-channel")
    for forward, training in zip(found[::2], found[1::2], strict=True):
        family, _, packed = forward.task.partition(", ")[2].partition("-")
        yield f"{family.upper()}{', packed' * bool(packed)}", forward, training


def channel_beside_fla() -> Iterator[Row]:
    for name, *both in channel_passes():
        yield {
            "Job": name,
            "Shape": shape(both[0]) if "packed" not in name else f"`{list(sizes(both[0]))}`",
            "ms, forward / with backward": " / ".join(ms(x.ours.timing) for x in both),
            "fla's ratios": " / ".join(ratio(fastest_peer(x, "fla")) for x in both),
            "Peak memory over fla's": memory_over(both[1], fastest_peer(both[1], "fla")),
        }


def linear_passes(*variants: str) -> Iterator[tuple[str, Result, Result]]:
    """Each variant and shape on the GPU: forward, and with the backward pass."""
    found = results("gpu-linear")
    for variant in variants:
        for forward, training in zip(found[::2], found[1::2], strict=True):
            if (forward.task.partition(", ")[2] or "plain") == variant:
                yield variant, forward, training


def linear_beside_fla() -> Iterator[Row]:
    def marked(peer: Measurement | None) -> str:
        return "" if peer is None else f"**{ratio(peer)}**" + "†" * ("fused" in peer.name)

    for variant, forward, training in linear_passes("plain", "decay"):
        peer = fastest_peer(training, "fla")
        yield {
            "Variant": variant,
            "Shape": shape(forward),
            "Forward, ms": ms(forward.ours.timing),
            "Ratio": marked(fastest_peer(forward, "fla")),
            "Bandwidth": bandwidth(forward),
            "With backward, ms": ms(training.ours.timing),
            "Its ratio": marked(peer),
            "Peak memory over fla's": memory_over(training, peer),
        }


def linear_options() -> Iterator[Row]:
    for variant, forward, training in linear_passes("normalize", "packed"):
        yield {
            "Variant": variant,
            "Shape": shape(forward),
            "Forward": time_over(fastest_peer(forward, "safeops, plain")),
            "With backward": time_over(fastest_peer(training, "safeops, plain")),
        }


def linear_wall_times() -> Iterator[Row]:
    for variant, forward, training in linear_passes("plain", "decay"):
        if sizes(forward) == SMALL:
            both = zip(
                (forward.ours, *forward.peers), (training.ours, *training.peers), strict=True
            )
            yield {"Variant": variant} | {x.name: f"{ms(x.wall)} / {ms(y.wall)}" for x, y in both}


def decode_attention() -> Iterator[Row]:
    found = results("gpu-cache")
    paged = {sizes(x): fastest_peer(x, "safeops, plain") for x in found if "paged" in x.task}
    for result in (x for x in found if x.task == "decode attention"):
        yield {
            "Shape": shape(result),
            "ms": ms(result.ours.timing),
            "Bandwidth": bandwidth(result),
            "Masked SDPA's ratio": ratio(fastest_peer(result, "masked SDPA")),
            "Sliced SDPA's ratio": ratio(fastest_peer(result, "sliced SDPA")),
            "Time in pages over time in rows": time_over(paged.get(sizes(result))),
        }


def state_machines() -> Iterable[Row]:
    rows: dict[str, Row] = {}
    for result in (x for x in results("gpu-fsm") if x.block != "scan"):
        column = "{batch:,} × {length:,}".format(**result.shape)
        cells = {}
        if result.block == "TokenFSM":
            cells[f"`TokenFSM` of {result.shape['states']} states"] = ms(result.ours.replay, 1e3)
        else:
            copy_us = 1e6 * result.bytes_moved / load("gpu-fsm").copy_bytes_per_s
            cells["`segment_fsm`"] = ms(result.ours.replay, 1e3)
            cells["Its bytes, at a copy's rate"] = three_digits(copy_us)
        if cumsum := fastest_peer(result, "cumsum"):
            cells["`torch.cumsum`"] = ms(cumsum.replay, 1e3)
        for name, cell in cells.items():
            rows.setdefault(name, {"Tokens": name}).setdefault(column, cell)
    return rows.values()


def compile_times(name: str) -> Iterable[Row]:
    rows: dict[str, Row] = {}
    for result in (x for x in results(name) if x.shape["length"] >= 32 and x.ours.first_call_s):
        row = rows.setdefault(result.task, {"Seconds to compile": result.task})
        row[f"{result.shape['length']:,} tokens"] = f"{result.ours.first_call_s:.2f}"
    return rows.values()


def conditions() -> Iterator[Row]:
    for name in sorted(path.stem for path in RESULTS.glob("*.json")):
        run = load(name)
        command = re.sub(r" --(json|plot) \S+", "", run.command)
        packages = "torch", "triton", "fla-core", "transformers"
        yield {
            "File": f"[{name}](../benchmarks/results/{name}.json)",
            "Command": f"`{command}`",
            "Device": run.device,
            "Copy, GB/s": f"{run.copy_bytes_per_s / 1e9:,.0f}",
            **{package: run.versions.get(package) or "" for package in packages},
        }


TABLES: dict[str, Callable[[], Iterable[Row]]] = {
    "gpu-generate": gpu_generation,
    "first-call": first_calls,
    "gpu-constrain": lambda: by_contender(results("gpu-constrain")),
    "generate": lambda: by_contender(results("cpu-generate", "cpu-generate-short")),
    "constrain": constraint_costs,
    "gpu-linear": linear_beside_fla,
    "gpu-linear-options": linear_options,
    "gpu-layer": lambda: by_contender(results("gpu-layer")),
    "gpu-training": lambda: by_contender(
        results("gpu-train", "gpu-train-hybrid", "gpu-train-hybrid-long")
    ),
    "gpu-layer-parts": lambda: by_contender(results("gpu-conv", "gpu-state")),
    "gpu-delta": delta_beside_peers,
    "gpu-channel": channel_beside_fla,
    "gpu-train-recurrent": lambda: by_contender(results("gpu-train-kda", "gpu-train-mamba2")),
    "gpu-latent": lambda: by_contender(results("gpu-latent")),
    "gpu-decode-attention": decode_attention,
    "gpu-cache-variants": lambda: by_case(
        [x for x in results("gpu-cache") if x.task not in ("decode attention", "decode, paged")]
    ),
    "gpu-decode": lambda: by_contender(results("gpu-decode-1", "gpu-decode-32")),
    "gpu-fsm": state_machines,
    "gpu-fsm-loops": lambda: by_contender(
        [x for x in results("gpu-fsm") if fastest_peer(x, "torch scan")]
    ),
    "gpu-scan": lambda: by_contender(results("gpu-scan")),
    "gpu-eager": lambda: by_contender(results("gpu-eager")),
    "gpu-linear-wall": linear_wall_times,
    "cpu-eager": lambda: by_contender(results("cpu-eager")),
    "cpu-compile": lambda: compile_times("cpu-compile"),
    "gpu-compile": lambda: compile_times("gpu-compile"),
    "cpu-linear": lambda: by_case(results("cpu-linear", "cpu-delta", "cpu-state", "cpu-train")),
    "cpu-cache": lambda: by_case(results("cpu-cache", "cpu-decode", "cpu-watch")),
    "cpu-fsm": lambda: by_case(results("cpu-fsm")),
    "conditions": conditions,
}


def markdown(rows: list[Row]) -> str:
    """A table without its empty columns, and with its columns of numbers aligned to the right."""
    if not rows:
        return ""
    titles = dict.fromkeys(title for row in rows for title in row)
    columns = {title: [row.get(title, "") for row in rows] for title in titles}
    columns = {title: cells for title, cells in columns.items() if any(cells)}
    numeric = [all(re.fullmatch(r"[\d.,×%*†/ ]*", x) for x in cells) for cells in columns.values()]
    rule = ["--:" if is_numeric else "---" for is_numeric in numeric]
    lines = [list(columns), rule, *zip(*columns.values(), strict=True)]
    return "\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines) + "\n"


def updated(page: str) -> str:
    def rewrite(region: re.Match[str]) -> str:
        start, name, end = region.groups()
        return start + markdown(list(TABLES[name]())) + end

    return REGION.sub(rewrite, page)


# The README's plot. Each row has a bar for each of its results, with a peer's ratio.
Bars = dict[str, list[Measurement | None]]


def draw_bars(axes: Any, title: str, bars: Bars, series: list[str]) -> None:
    ratios = [[(peer and peer.ratio) or 0.0 for peer in peers] for peers in bars.values()]
    for n, (name, colour) in enumerate(zip(series, ["#1f5fa8", "#8fb8e6"], strict=False)):
        places = [row + 0.4 * n - 0.2 * (len(series) - 1) for row in range(len(bars))]
        drawn = axes.barh(
            places, [x[n] for x in ratios], 0.76 / len(series), color=colour, label=name
        )
        labels = [ratio(peers[n]) for peers in bars.values()]
        axes.bar_label(drawn, labels, padding=3, size=9, bbox={"color": "white", "pad": 0})
    axes.axvline(1, color="gray", linewidth=0.8, zorder=0)
    axes.set_title(title, loc="left", size=10)
    axes.set_yticks(range(len(bars)), list(bars), size=9)
    axes.set_xticks([1], ["level"], size=9)
    axes.set_xlim(0, (1.25 if len(series) == 1 else 2) * max(map(max, ratios)))
    axes.invert_yaxis()
    if len(series) > 1:
        axes.legend(frameon=False, fontsize=9, loc="upper right")
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw_plots(folder: Path) -> None:
    from matplotlib.figure import Figure  # the tables don't need it

    from safeops_bench.harness import plot

    plot.save(load("cpu-compile"), folder / "compile-time.svg")
    linear: Bars = {}
    suffixes = {"plain": "", "decay": ", with decay"}
    for variant, forward, training in linear_passes(*suffixes):
        if sizes(forward) in (WIDE, LONG, NARROW):
            label = "{batch} × {length:,} tokens, {heads} heads of {dim}".format(**forward.shape)
            linear[label + suffixes[variant]] = [
                fastest_peer(x, "fla") for x in (forward, training)
            ]
    steps, decoding = results("gpu-layer")[:2], results("gpu-layer")[2:]
    hybrids = results("gpu-train-hybrid", "gpu-train-hybrid-long")
    layer: Bars = {"training a layer, " + x.task.rpartition(", ")[2]: [x.peers[0]] for x in steps}
    layer |= {f"its decode step, batch {x.shape['batch']}": [x.peers[0]] for x in decoding}
    for x in hybrids:
        layer["training Qwen3.5-0.8B, {batch} × {length:,} tokens".format(**x.shape)] = [x.peers[0]]
    rule: Bars = {
        "{}: {batch} × {length:,} tokens, {value_heads} heads".format(name, **both[0].shape): [
            fastest_peer(x, "FlashQLA") for x in both
        ]
        for name, *both in delta_passes()
        if fastest_peer(both[0], "FlashQLA")
    }
    channels: Bars = {
        "{}, {batch} × {length:,} tokens".format(name, **both[0].shape): [
            fastest_peer(x, "fla") for x in both
        ]
        for name, *both in channel_passes()
        if "packed" not in name
    }
    scans, loops_by_hand = results("gpu-scan"), Bars()
    for pair in zip(scans[::2], scans[1::2], strict=False):
        peers = [fastest_peer(x, "accelerated") or fastest_peer(x, "cuDNN") for x in pair]
        if peers[0] is not None:
            label = "{}, {batch} × {length:,} steps, beside {}"
            name = pair[0].task.partition(", ")[2]
            loops_by_hand[label.format(name, peers[0].name, **pair[0].shape)] = peers
    decode: Bars = {
        f"batch {x.shape['batch']}": [fastest_peer(x, f"StaticCache of {n}") for n in (8192, 1024)]
        for x in results("gpu-decode-1", "gpu-decode-32")
    }
    generation: Bars = {
        f"{x.task.partition(', ')[2]}, {x.shape['requests']} requests": [
            fastest_peer(x, name) for name in ("generate", "Decoder")
        ]
        for x in results(*GPU_GENERATION)
    }
    passes, slots = ["forward", "with backward"], ["of 8192 slots, like ours", "of 1024 slots"]
    loops = ["transformers' best that we timed", "a compiled loop by hand"]
    panels = [
        ("Engine, beside other ways to generate", generation, loops, "gpu-generate"),
        ("Whole gated delta layers, beside fla's", layer, [""], "gpu-layer"),
        ("The gated delta rule, beside FlashQLA", rule, passes, "gpu-delta"),
        ("KDA and GLA, beside fla's", channels, passes, "gpu-channel"),
        ("scan of a plain step, beside handwritten kernels", loops_by_hand, passes, "gpu-scan"),
        ("linear_attention, beside fla's faster operator", linear, passes, "gpu-linear"),
        ("A decode step with 512 tokens live, beside StaticCache", decode, slots, "gpu-decode-1"),
    ]
    figure = Figure(figsize=(8.5, 16), layout="constrained")
    figure.suptitle("How many times as fast", size=11)
    heights = [len(bars) * (1 + len(series)) for _, bars, series, _ in panels]
    for axes, (title, bars, series, name) in zip(
        figure.subplots(len(panels), height_ratios=heights), panels, strict=True
    ):
        draw_bars(axes, f"{title} ({load(name).device.split()[1]})", bars, series)
    figure.savefig(folder / "headline.png", dpi=110)


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
    draw_plots(DOCS)
