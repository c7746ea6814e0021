"""`dotspec train-head`: run train/run.py, and show how it goes."""

from typing import TYPE_CHECKING, Annotated

import typer

from dotspec.cli import flags, terminal

if TYPE_CHECKING:
    from dotspec.train import Report


def train_head(
    model: flags.ModelName,
    out: Annotated[
        str | None, typer.Argument(metavar="[OUT.gguf]", help="The head to write or go on with. By default, stored.")
    ] = None,
    minutes: Annotated[float, typer.Option(help="How long to run.")] = 30,
    prompts: Annotated[str | None, typer.Option(metavar="FILE", help="Your own prompts, to specialise on.")] = None,
    text: Annotated[str | None, typer.Option(metavar="FILE", help="Your own text, like the replies to come.")] = None,
    disk_mb: Annotated[int | None, typer.Option(help="Room for the training text. By default, 2000.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Start afresh, without the old head or its text.")] = False,
    threads: flags.Threads = None,
) -> None:
    """Train an MTP head for a model, on its own text."""
    from dotspec import train

    given = flags.given(prompts=prompts, text=text, disk_mb=disk_mb, threads=threads)
    last: Report | None = None

    def show(report: "Report") -> None:
        nonlocal last
        is_same = last and (report.stage, report.acceptance) == (last.stage, last.acceptance)
        if last and is_same and report.seconds - last.seconds < max(10, minutes):
            return
        last = report
        accepted = f", held-out drafts accepted: {_by_position(report)}" if report.acceptance else ""
        text = f"{report.tokens:,} tokens" if report.tokens else "the first chats"  # the held-out ones come first
        terminal.note(f"{report.seconds / 60:.1f} of {minutes:g} min, {report.stage}: {text}{accepted}")

    try:
        report = train.train_head(model, out, minutes, force=force, progress=show, **given)
    except KeyboardInterrupt:
        if last and last.path:
            kept = f"{last.path} holds the head so far" if last.path.exists() else "The text so far is kept"
            terminal.note(f"Stopped. {kept}. Run the same command{' without --force' * force} to go on.")
        raise
    assert report.path
    terminal.write(f"Wrote {report.path} ({terminal.size(report.path.stat().st_size)}).\n")
    terminal.write(f"Drafts accepted on held-out chats, by position: {_by_position(report)}.\n")
    if report.speedup is None:
        terminal.write("The model's replies were too short to time. Try `dotspec bench` with your own prompts.\n")
    elif report.pays:
        use = _stored_use(model, report) if out is None else f"Use it with --head {out}"
        terminal.write(f"With this head, decoding is {report.speedup:.2f} times as fast. {use}\n")
    else:
        undo = f"remove it with `dotspec rm head:{report.path.stem}`" if out is None else "do without it"
        terminal.write(
            f"This head does not pay: with it, decoding runs at {report.speedup:.2f} times the plain speed. "
            f"Run the same command{' without --force' * force} to train it further, or {undo}.\n",
            "bold",
        )


def _stored_use(model: str, report: "Report") -> str:
    from dotspec import hub
    from dotspec.engine import inspection

    found = inspection.inspect(hub.resolve(model))  # by its path, so that no draft model is downloaded
    if found["head"] and found["head"]["path"] == str(report.path) and not found["draft"]:
        return "It is used from now on, with no flag."
    assert report.path
    return f"But {found['speculation']['reason']}. To use the new head instead: --head head:{report.path.stem}"


def _by_position(report: "Report") -> str:
    return ", ".join(f"{share:.0%}" for share in report.acceptance)
