"""`dotspec inspect`: the report of inspection.py, at a glance."""

from typing import Annotated, Any

import typer

from dotspec.cli import flags, terminal
from dotspec.cli.terminal import size

_DRAFTERS = {
    "mtp": "an MTP head drafts from the model's hidden states",
    "model": "the draft model drafts",
    "lookup": "drafts are copied from earlier text, which helps with edits and quotes",
}


def inspect(
    model: flags.ModelName,
    drafting: flags.Drafting,
    context: Annotated[int | None, typer.Option(help="Estimate memory for so many tokens. By default, 4096.")] = None,
    as_json: flags.AsJson = False,
) -> None:
    """Say what a file is, how it can speculate, and how much memory it needs."""
    from dotspec.engine import inspection

    report = inspection.inspect(model, context=context, **drafting.arguments())
    if as_json:
        terminal.write_json(report)
    else:
        terminal.write_table(_file_rows(report) + (_running_rows(report) if report["runs"] else []))
    if report["kind"] != "model" and drafting.draft is None:  # a sound drafter is no fault
        flag = "--head" if report["trained_head"] else "--draft"
        terminal.note(f"To see whether it fits a model: dotspec inspect MODEL {flag} THIS_FILE")
    elif not report["runs"]:
        terminal.error(report["problem"])
        raise typer.Exit(1)


def _file_rows(report: dict[str, Any]) -> list[tuple[str, str]]:
    counts = {"layers": "{} layers", "width": "width {}", "experts": "{} experts", "vocabulary": "vocabulary {:,}"}
    shape = [text.format(report[key]) for key, text in counts.items() if report[key]]
    total = sum(report["types"].values()) or 1
    types = [f"{name} {count / total:.0%}" for name, count in report["types"].items() if count > total / 200]
    rows = [
        ("Name", report["name"]),
        ("File", f"{report['path']} ({size(report['file_bytes'])})"),
        (
            "Kind",
            _kind(report) + ("" if report["kind"] == "model" else ": it drafts for a model, and cannot run alone"),
        ),
        ("Shape", ", ".join(shape)),
        ("Weights", ", ".join(types)),
        ("Context", f"{report['trained_context']:,} tokens" if report["trained_context"] else ""),
    ]
    if report["kind"] == "model":
        rows.append(("Chat", "has a template" if report["chat_template"] else "no template; use --raw or give one"))
    rows += _card_rows(report["trained_head"])
    for label, other in ("Drafter", report["draft"]), ("Head", report["head"]):
        if other:
            rows.append((label, f"{other['name']}: {_kind(other)} ({size(other['file_bytes'])})"))
            rows += _card_rows(other["trained_head"])
    return [row for row in rows if row[1]]


def _card_rows(card: dict[str, Any] | None) -> list[tuple[str, str]]:
    if card is None:
        return []
    minutes = (card["writing_seconds"] + card["training_seconds"]) / 60
    return [
        ("Format", f"version {card['format_version']}"),
        ("Trained on", f"{card['model_name']}, for {minutes:.1f} minutes and {card['tokens_written']:,} tokens"),
        ("Acceptance", f"{', '.join(f'{share:.0%}' for share in card['acceptance'])} by position, on held-out chats"),
        ("Favourites", f"{len(card['favourites']):,} tokens worth drafting"),
    ]


def _kind(file: dict[str, Any]) -> str:
    count = file["parameters"]
    parameters = f"{count / 1e9:.1f} B" if count >= 1e9 else f"{count / 1e6:.1f} M"
    return f"{file['architecture']} {file['kind']}, {parameters} parameters"


def _running_rows(report: dict[str, Any]) -> list[tuple[str, str]]:
    speculation = report["speculation"]
    memory = report["memory"]
    first, *others = speculation["drafters"]
    rows = [("Speculation", f"{first} (the default): {_DRAFTERS[first]}")]
    rows += [("", f"{name}: {_DRAFTERS[name]}") for name in others]
    rows.append(("Why", speculation["reason"]))
    parts = ", ".join(f"{name} {size(count)}" for name, count in memory["parts"].items())
    rows += [
        ("Memory", f"about {size(memory['short_bytes'])} for a short exchange"),
        ("", f"about {size(memory['bytes'])} at {memory['tokens']:,} tokens ({parts})"),
    ]
    if memory["bytes"] > memory["free_bytes"]:
        rows.append(
            ("", f"only {size(memory['free_bytes'])} is free; weights that do not fit are read from disk, slowly")
        )
    return rows
