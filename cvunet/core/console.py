"""Log messages, progress bars and formatting. Nothing prints until `show_progress` is called."""

import logging
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

log = logging.getLogger("cvunet")
log.addHandler(logging.NullHandler())

LOG_FILE_REFRESH_SECONDS = 20


class _ConsoleHandler(logging.Handler):
    """A handler that writes through tqdm: warnings and errors to stderr, the rest to stdout."""

    shows_progress_bars = False

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING:
            tqdm.write(record.getMessage(), file=sys.stdout)
            sys.stdout.flush()
        else:
            tqdm.write(f"{record.levelname.capitalize()}: {record.getMessage()}", file=sys.stderr)


_console_handler = _ConsoleHandler()


def show_progress(enabled: bool = True, *, progress_bars: bool = True) -> None:
    """Print log messages and progress bars, as the commands do.

    Args:
        enabled: Whether to print. False restores the silent default.
        progress_bars: Whether to draw progress bars in addition to the messages.
    """
    _console_handler.shows_progress_bars = enabled and progress_bars
    log.setLevel(logging.INFO if enabled else logging.NOTSET)
    if enabled:
        log.addHandler(_console_handler)
    else:
        log.removeHandler(_console_handler)


def create_progress_bar(items: Iterable[Any] | None, description: str, **options: Any) -> tqdm:
    """Return a tqdm bar over `items`. It refreshes rarely if stderr is not a terminal."""
    is_interactive = sys.stderr.isatty()
    return tqdm(
        items,
        desc=description,
        disable=not _console_handler.shows_progress_bars,
        mininterval=0.2 if is_interactive else LOG_FILE_REFRESH_SECONDS,
        miniters=0,  # Without this, one large update, as on a resume, suppresses later redraws.
        leave=not is_interactive,
        dynamic_ncols=is_interactive,
        **options,
    )


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, pluralized if needed."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_size_xyz(values: Iterable[float]) -> str:
    """Format `values`, given in array order (z, y, x), as x×y×z."""
    return "×".join(f"{value:.4g}" for value in reversed(list(values)))


def format_duration(seconds: float) -> str:
    """Format `seconds` in the largest unit in which the value is at least 2."""
    for unit, unit_seconds in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.1f} {unit}"
    return f"{seconds:.1f} seconds"
