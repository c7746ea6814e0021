"""The `dotspec` command. app.py lists the commands, and each has a module of its own.

They import the engine only when they run, so that `--help` answers at once.
"""

from collections.abc import Sequence

from dotspec.errors import DotspecError

INTERRUPTED = 130  # what a shell reports after Ctrl-C


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status: 1 for bad input, 2 for bad usage."""
    try:
        return _run(arguments)
    except KeyboardInterrupt:
        return INTERRUPTED


def _run(arguments: Sequence[str] | None) -> int:
    from dotspec.cli import terminal
    from dotspec.cli.app import app

    terminal.prepare()
    try:
        with terminal.showing_log():
            app(arguments, prog_name="dotspec")
    except SystemExit as done:  # typer ends every run this way, also when the reader of a pipe has left
        return int(done.code or 0)
    except (DotspecError, OSError) as error:
        terminal.error(str(error))
    except MemoryError:
        terminal.error("Out of memory. `dotspec inspect` says how much a model needs.")
    return 1
