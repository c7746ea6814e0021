"""`dotspec pull`, `list` and `rm`: the store of hub/store.py."""

from typing import Annotated

import typer

from dotspec.cli import flags, terminal
from dotspec.cli.terminal import size

_REMARKS = {
    "safetensors": "dotspec no longer reads these; other programs may",
    "unfinished": "the same command goes on from here",
}


def pull(model: flags.ModelName) -> None:
    """Download a model and its drafter, without running them."""
    from dotspec.engine import inspection

    report = inspection.inspect(model, download=True)
    if not report["runs"]:
        terminal.error(report["problem"])
        raise typer.Exit(1)
    for label, file in ("Model", report), ("Drafter", report["draft"]), ("Head", report["head"]):
        if file:
            terminal.write(f"{label}: {file['path']} ({size(file['file_bytes'])})\n")


def list_store(as_json: flags.AsJson = False) -> None:
    """Show the models, conversions, drafters and heads that are stored, with their sizes."""
    from dotspec.engine.pairings import PAIRINGS
    from dotspec.hub import store, stored

    items = store.list_items()
    draft_models = {stored(pairing.drafter) for pairing in PAIRINGS}
    for item in items:
        if item.paths[0] in draft_models:
            item.kind = "drafter"
    if as_json:
        terminal.write_json(
            [{"name": item.name, "kind": item.kind, "bytes": item.size, "path": str(item.paths[0])} for item in items]
        )
    elif items:
        rows = [[item.name, size(item.size), item.kind, _REMARKS.get(item.kind, "")] for item in items]
        terminal.write_table(rows, ["NAME", "SIZE", "KIND", ""], figures=1)
        terminal.note(f"{size(sum(item.size for item in items))} in all. `dotspec rm NAME` removes one.")
    else:
        terminal.note("The store is empty. `dotspec pull hf:OWNER/REPO` downloads a model.")


def rm(names: Annotated[list[str], typer.Argument(metavar="NAME...", help="As `dotspec list` shows it.")]) -> None:
    """Remove models, conversions, drafters or heads from the store."""
    from dotspec.hub import store

    kept: dict[str, store.StoredItem] = {}
    for name in names:
        removed, left = store.remove(name)
        kept |= {item.name: item for item in left if item.kind not in ("model", "conversion")}
        for item in removed:
            kept.pop(item.name, None)
            terminal.write(f"Removed {item.name} ({size(item.size)}).\n")
    for item in kept.values():
        terminal.note(f"Still stored: {size(item.size)}, which `dotspec rm {item.name}` removes.")
