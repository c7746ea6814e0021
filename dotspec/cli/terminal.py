"""Everything that the commands print. Results go to stdout; thinking, progress and figures go to stderr.

Model text and file metadata are written by strangers, so all text passes through `printable` on its way out, also into
a pipe, which may well end at a terminal. rich adds the styles, and never reads markup from the text.
"""

import contextlib
import io
import json
import logging
import os
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline
QUIET_SECONDS = 2  # between two lines of progress in a log

out = err = Console()  # until `prepare`
_lock = threading.RLock()  # kernels compile, and say so, on the scheduler's thread
_unfinished: Console | None = None  # the console whose last line has no newline yet


def prepare() -> None:
    """Open the consoles. A character that their encoding lacks is written as an escape such as \\xe9."""
    global out, err, _unfinished
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # Windows gives a file or a pipe its legacy code page, which lacks most scripts.
            is_legacy = sys.platform == "win32" and not stream.isatty() and not os.environ.get("PYTHONIOENCODING")
            stream.reconfigure(encoding="utf-8" if is_legacy else None, errors="backslashreplace")
    out = Console(markup=False, emoji=False, highlight=False)
    err = Console(stderr=True, markup=False, emoji=False, highlight=False)
    _unfinished = None


@contextlib.contextmanager
def showing_log() -> Iterator[None]:
    """What the library logs, such as a download, becomes notes."""

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            note(self.format(record), "dim" if record.levelno < logging.WARNING else "")

    logger = logging.getLogger("dotspec")
    handler = Handler()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def printable(text: str) -> str:
    """`text` with its control characters spelled out. Carriage returns, common before a newline, are dropped."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text.replace("\r", ""))


def has_colour() -> bool:
    return out.color_system is not None and not out.no_color


def write(text: str, style: str = "", *, aside: bool = False) -> None:
    """Add text to stdout, or with `aside` to stderr, at once and without wrapping it."""
    global _unfinished
    console = err if aside else out
    text = printable(text)
    if not text:
        return
    with _lock:
        if style and console.is_terminal:
            console.print(Text(text, style), end="", soft_wrap=True)
        else:  # rich would turn tabs into spaces
            console.file.write(text)
            console.file.flush()
        _unfinished = None if text.endswith("\n") else console


def end_line() -> None:
    with _lock:
        if _unfinished:
            write("\n", aside=_unfinished is err)


def note(text: str, style: str = "dim") -> None:
    """A line of its own on stderr. It adds nothing to stdout, where a reply may be under way."""
    global _unfinished
    with _lock:
        before = _unfinished
        shares_line = before is err or (before is out and out.is_terminal and err.is_terminal)
        write("\n" * shares_line + text + "\n", style, aside=True)
        if before is out and not shares_line:
            _unfinished = out


def error(text: str) -> None:
    note(f"Error: {text}", "red")


def write_json(value: Any) -> None:
    write(json.dumps(value, indent=2) + "\n")  # all ASCII, so exact in any encoding


def write_table(rows: Iterable[Sequence[str]], header: Sequence[str] = (), figures: int = sys.maxsize) -> None:
    """Each row starts with a label. Under a header, the next columns hold `figures`, which are aligned right."""
    table = Table(box=None, show_header=bool(header), pad_edge=False)
    for index, title in enumerate(header or ("", "")):
        is_figure = bool(header) and 0 < index <= figures
        table.add_column(printable(title), justify="right" if is_figure else "left", overflow="fold")
    for label, *cells in rows:
        table.add_row(Text(printable(label), "" if header else "bold"), *(Text(printable(cell)) for cell in cells))
    if out.is_terminal:
        out.print(table)
    else:
        _write_unwrapped(table)


def _write_unwrapped(table: Table) -> None:
    """A file has no right edge, and grep wants a row on one line."""
    text = io.StringIO()
    Console(file=text, width=10_000, color_system=None).print(table)
    write("".join(line.rstrip() + "\n" for line in text.getvalue().splitlines()))


def size(count: float) -> str:
    if count >= 1e9:
        return f"{count / 1e9:.2f} GB"
    return f"{count / 1e6:.0f} MB" if count >= 1e7 else f"{count / 1e6:.1f} MB"


@contextlib.contextmanager
def waiting_for_stdin(is_read: bool, advice: str = "") -> Iterator[None]:
    """Says so if the block has not ended after a moment, as a pipe may stay open and silent for ever."""
    timer = threading.Timer(QUIET_SECONDS, note, [f"Waiting for standard input to end.{advice}"])
    if is_read:
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


@contextlib.contextmanager
def progress(title: str, delay: float = 0) -> Iterator[Callable[[int, int], None]]:
    """A function of (done, total) that draws a bar on a terminal, and writes a line now and then in a log.

    Nothing shows until `delay` seconds after its first call, so a download that comes first has the screen to itself.
    Any thread may call it.
    """
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    times = TimeElapsedColumn(), TimeRemainingColumn()
    bar = Progress(*columns, *times, console=err, transient=True, redirect_stdout=False, refresh_per_second=4)
    task = bar.add_task(printable(title))
    closed = threading.Event()
    first_call = threading.Lock()

    def show() -> None:
        if delay and (closed.wait(delay) or bar.finished):
            return
        if err.is_interactive:
            with bar:
                closed.wait()
            return
        note(title)
        logged = 0
        while not closed.wait(QUIET_SECONDS):
            if (percent := int(bar.tasks[0].percentage)) != logged:
                note(f"{title}: {percent}%")
                logged = percent

    def update(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        if first_call.acquire(blocking=False):
            display.start()

    display = threading.Thread(target=show, daemon=True)
    try:
        yield update
    finally:
        closed.set()
        if display.is_alive():
            display.join()
