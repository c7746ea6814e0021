"""`dotspec train-head`: run train/run.py, and show how it goes."""

import os
from typing import TYPE_CHECKING, Annotated

import typer

from dotspec.cli import flags, terminal

if TYPE_CHECKING:
    from dotspec.train import Report


def train_head(
    model: flags.Model,
    out: Annotated[str, typer.Argument(metavar="OUT.gguf", help="The head to write, or to go on training.")],
    minutes: Annotated[float, typer.Option(help="How long to run.")] = 30,
    prompts: Annotated[str | None, typer.Option(metavar="FILE", help="Your own prompts, to specialise on.")] = None,
    text: Annotated[str | None, typer.Option(metavar="FILE", help="Your own text, like the replies to come.")] = None,
    disk_mb: Annotated[int | None, typer.Option(help="Room for the training text. By default, 2000.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace OUT.gguf, and start afresh.")] = False,
    threads: flags.Threads = None,
) -> None:
    """Train an MTP head for a model, on its own text."""
    from dotspec import train

    given = flags.given(prompts=prompts, text=text, disk_mb=disk_mb, threads=threads)
    shown: list[Report] = []

    def show(report: "Report") -> None:
        last = shown[-1] if shown else None
        is_news = not last or (report.stage, report.acceptance) != (last.stage, last.acceptance)
        if is_news or (last and report.seconds - last.seconds >= max(10, minutes)):
            shown[:] = [report]
            accepted = f", held-out drafts accepted: {_by_position(report)}" if report.acceptance else ""
            text = f"{report.tokens:,} tokens" if report.tokens else "the first chats"  # the held-out ones come first
            terminal.note(f"{report.seconds / 60:.1f} of {minutes:g} min, {report.stage}: {text}{accepted}")

    try:
        report = train.train_head(model, out, minutes, force=force, progress=show, **given)
    except KeyboardInterrupt:
        kept = f"{out} holds the head so far" if os.path.exists(out) else "There is no head yet, but its text is kept"
        terminal.note(f"Stopped. {kept}. Run the same command to go on.")
        raise
    terminal.write(f"Wrote {out} ({terminal.size(os.path.getsize(os.path.expanduser(out)))}).\n")
    terminal.write(f"Drafts accepted on held-out chats, by position: {_by_position(report)}.\n")
    if report.speedup is None:
        terminal.write(
            "The model's replies were too short to time. Try `dotspec bench --head` with your own prompts.\n"
        )
    elif report.pays:
        terminal.write(f"With this head, decoding is {report.speedup:.2f} times as fast. Use it with --head {out}\n")
    else:
        terminal.write(
            f"This head does not pay: with it, decoding runs at {report.speedup:.2f} times the plain speed. "
            "Run the same command again to train it further, or do without it.\n",
            "bold",
        )


def _by_position(report: "Report") -> str:
    return ", ".join(f"{share:.0%}" for share in report.acceptance)
