"""A progress bar on stderr."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(total: int | None, *, enabled: bool) -> Iterator[Callable[[int, str], None]]:
    """Yields `advance(amount, note)`. Only a terminal gets a bar."""
    if not (enabled and sys.stderr.isatty()):
        yield lambda amount, note: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

    columns = (BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), "{task.description}")
    # No refresh thread: workers are forked while the bar is showing.
    with Progress(*columns, console=Console(stderr=True), auto_refresh=False, transient=True) as bar:
        task = bar.add_task("", total=total)
        yield lambda amount, note: bar.update(task, advance=amount, description=note, refresh=True)
