"""Progress bars for the commands that move rows."""

import contextlib
from collections.abc import Iterator

import rich.progress
from rich.console import Console

from embank.files.progress import Progress


@contextlib.contextmanager
def progress_bars() -> Iterator[Progress]:
    """A bar for each activity, on standard error and only if that is a terminal."""
    console = Console(stderr=True)
    tasks = {}
    if not console.is_terminal:
        yield lambda activity, done, total: None
        return
    with rich.progress.Progress(
        rich.progress.TextColumn("{task.description}"),
        rich.progress.BarColumn(),
        rich.progress.DownloadColumn(binary_units=True),
        rich.progress.TransferSpeedColumn(),
        rich.progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
    ) as bars:

        def report(activity: str, done: int, total: int) -> None:
            if activity not in tasks:
                tasks[activity] = bars.add_task(activity)
            bars.update(tasks[activity], completed=done, total=total)

        yield report
