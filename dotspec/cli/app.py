"""The list of commands."""

from typing import Annotated

import typer

from dotspec import __version__
from dotspec.cli import terminal
from dotspec.cli.batch import batch
from dotspec.cli.bench import bench
from dotspec.cli.chat import chat
from dotspec.cli.convert import convert
from dotspec.cli.demo import demo
from dotspec.cli.flags import with_groups
from dotspec.cli.inspect import inspect
from dotspec.cli.perplexity import perplexity
from dotspec.cli.run import run
from dotspec.cli.serve import serve
from dotspec.cli.store import list_store, pull, rm
from dotspec.cli.train_head import train_head

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (demo, run, chat, batch, serve, pull, list_store, rm, inspect, bench, perplexity, convert, train_head):
    app.command("list" if command is list_store else None)(with_groups(command))


def _print_version(wanted: bool) -> None:
    if wanted:
        terminal.write(f"dotspec {__version__}\n")
        raise typer.Exit


@app.callback()
def dotspec(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Run GGUF language models on a CPU, with exact speculative decoding. Start with `dotspec demo`."""
