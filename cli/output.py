"""Terminal output: results on stdout, log messages and progress on stderr."""

import logging
import sys
import time
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import orjson
import typer

from kbgate import progress
from kbgate.cli.escaping import escape_control_characters, style_text

PROGRESS_BAR_DELAY_SECONDS = 1.0
PROGRESS_LOG_INTERVAL_SECONDS = 30.0
_SPAN_COLORS = ("cyan", "magenta")


def highlight_spans(text: str, spans: Iterable[tuple[int, int]]) -> str:
    """Style the ``spans`` of ``text`` in alternating colors, if stdout is a TTY."""
    colors: list[str | None] = [None] * len(text)
    for index, (start, end) in enumerate(spans):
        colors[start:end] = [_SPAN_COLORS[index % len(_SPAN_COLORS)]] * (end - start)
    segments = []
    for color, group in groupby(zip(colors, text, strict=True), key=lambda pair: pair[0]):
        segment = escape_control_characters("".join(character for _, character in group))
        segments.append(style_text(segment, color) if color else segment)
    return "".join(segments)


def echo_table(rows: Sequence[Sequence[str | int]], indent: str = "") -> None:
    """Print ``rows`` in aligned columns, counting an East Asian wide character as two."""
    cells = [
        [f"{cell:,}" if isinstance(cell, int) else escape_control_characters(cell) for cell in row] for row in rows
    ]
    widths = [max(map(_get_display_width, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (cell + " " * (width - _get_display_width(cell)) for cell, width in zip(row, widths, strict=True))
        typer.echo((indent + "  ".join(padded)).rstrip())


def _get_display_width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


def echo_json(value: Any) -> None:
    """Print ``value`` as one line of JSON."""
    typer.echo(orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY).decode())


@contextmanager
def report_to_stderr() -> Iterator[None]:
    """Write the ``kbgate`` logger's messages and all progress to stderr inside the block."""
    logger = logging.getLogger("kbgate")
    handler = logging.StreamHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        with progress.report_to(_show_progress_bar if sys.stderr and sys.stderr.isatty() else _log_progress):
            yield
    finally:
        logger.removeHandler(handler)


@contextmanager
def _show_progress_bar(description: str, total: int | None) -> Iterator[progress.Advance]:
    from tqdm import tqdm

    delay = PROGRESS_BAR_DELAY_SECONDS
    with tqdm(desc=description, total=total, delay=delay, mininterval=0.2, leave=False, unit="") as bar:
        yield bar.update


@contextmanager
def _log_progress(description: str, total: int | None) -> Iterator[progress.Advance]:
    """Print a complete line at intervals, since a stream that is not a TTY cannot redraw a bar."""
    completed, start_time = 0, time.monotonic()
    next_log_time = start_time + PROGRESS_LOG_INTERVAL_SECONDS

    def advance(step_count: int) -> None:
        nonlocal completed, next_log_time
        completed += step_count
        if (now := time.monotonic()) >= next_log_time:
            from tqdm import tqdm

            next_log_time = now + PROGRESS_LOG_INTERVAL_SECONDS
            line = tqdm.format_meter(completed, total or 0, now - start_time, ncols=0, prefix=description, unit="")
            typer.echo(line, err=True)

    yield advance
