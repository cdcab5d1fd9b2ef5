"""A run as one table. Every cell is `Text`, so that nothing in it is read as markup."""

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from safeops_bench.results import Measurement, Result, Run, Timing


def describe_shape(result: Result) -> str:
    return ", ".join([*(f"{name} {size}" for name, size in result.shape.items()), result.dtype])


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def _milliseconds(timing: Timing | None) -> str:
    return "" if timing is None else _number(timing.median_ms)


def _cells(found: Measurement, share: float | None, replayed: bool) -> list[str]:
    if found.skipped is not None:
        return [f"{found.name}: {found.skipped}"]
    return [
        found.name + ("*" if found.error is None else ""),
        *([_milliseconds(found.replay)] if replayed else []),
        _milliseconds(found.wall),
        "" if found.ratio is None else f"{_number(found.ratio)}×",
        "" if share is None else f"{share:.1%}",
        f"{found.first_call_s:.1f}",
    ]


def render(run: Run) -> Group:
    everyone = [found for result in run.results for found in (result.ours, *result.peers)]
    replayed = any(found.replay is not None for found in everyone)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("block", no_wrap=True)
    table.add_column("run by", overflow="fold")
    for title in [*["replay\nms"] * replayed, "wall\nms", "ratio", "band-\nwidth", "compile\ns"]:
        table.add_column(title, justify="right", no_wrap=True)

    shapes = {f"{result.block}: {describe_shape(result)}": None for result in run.results}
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
    if any(found.timing is not None and found.error is None for found in everyone):
        notes.append("*: another function, shown for scale and not checked.")
    heading = f"{run.device}; a copy moves {run.copy_bytes_per_s / 1e9:,.0f} GB/s"
    return Group(Text(heading), table, Text("\n".join(notes), style="dim"))
