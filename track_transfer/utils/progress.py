"""Progress with time left: a bar on standard error at a terminal, and otherwise a log line now and then."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

logger = logging.getLogger(__name__)
console = Console(stderr=True)

LOG_INTERVAL_SECONDS = 30.0


def show_progress[T](
    items: Iterable[T], description: str, total: int | None = None, format_status: Callable[[], str] = str
) -> Iterator[T]:
    """Yield `items`, with progress if the package's logger lets INFO through. `format_status` ends each log line."""
    if total == 0 or not logger.isEnabledFor(logging.INFO):
        yield from items
    elif console.is_terminal:
        columns = (
            TextColumn("{task.description:<24}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TimeRemainingColumn(),
        )
        with Progress(*columns, console=console, refresh_per_second=2) as bar:
            yield from bar.track(items, total=total, description=description)
    else:
        total = total or (len(items) if isinstance(items, Sized) else None)
        yield from _log_progress(items, description, total, format_status)


def _log_progress[T](
    items: Iterable[T], description: str, total: int | None, format_status: Callable[[], str]
) -> Iterator[T]:
    started_at = logged_at = time.monotonic()
    count = 0

    def log_line() -> None:
        elapsed = time.monotonic() - started_at
        parts = [f"{count}/{total}" if total else str(count), f"{timedelta(seconds=round(elapsed))} elapsed"]
        if total and 0 < count < total:
            parts.append(f"{timedelta(seconds=round(elapsed * (total - count) / count))} left")
        logger.info("%s: %s", description, ", ".join(filter(None, [*parts, format_status()])))

    for item in items:
        if time.monotonic() - logged_at >= LOG_INTERVAL_SECONDS:
            log_line()
            logged_at = time.monotonic()
        yield item
        count += 1
    log_line()
