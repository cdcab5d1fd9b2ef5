"""The progress bar of a long call."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

DELAY_SECONDS = 2


@contextmanager
def progress_bar(total: int, wanted: bool) -> Iterator[Callable[[int], None]]:
    """Yields a function that counts finished completions. It draws in a terminal or notebook."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console, shown_from = Console(stderr=True), time.monotonic() + DELAY_SECONDS
    wanted = wanted and (console.is_terminal or console.is_jupyter)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    bar = Progress(
        *columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=2
    )
    task = bar.add_task("Generating", total=total)

    def advance(count: int) -> None:
        bar.advance(task, count)
        if wanted and not bar.live.is_started and time.monotonic() >= shown_from:
            bar.start()

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
