"""Trained heads in the store. They take hours to make, so they lie in the user's data folder, and not in a cache."""

import contextlib
import re
from pathlib import Path

from dotspec.errors import ModelError
from dotspec.folders import data_folder
from dotspec.gguf_loader import GGUFFile

PREFIX = "head:"


def folder() -> Path:
    return data_folder() / "heads"


def named(name: str) -> Path:
    paths = {path.stem: path for path in folder().glob("*.gguf")}
    if name not in paths:
        raise ModelError(f"The store has no {PREFIX}{name}. `dotspec list` shows what it has.")
    return paths[name]


def head_path(model: GGUFFile) -> Path:
    """Where the head for this very file goes. Training can go on only with the same file, so each has its own."""
    words = re.findall(r"[a-z0-9]+(?:\.[0-9]+)?", _model_name(model).lower()[:60])
    return folder() / f"{'-'.join([*words, model.fingerprint()[:8]])}.gguf"


def stored_heads(model: GGUFFile) -> list[Path]:
    """The heads for a model of this shape, whose vocabulary is yet to be checked.

    First comes the one trained on this file, then those for a model of its name, each by falling acceptance.
    """
    ranks = {}
    for path in sorted(folder().glob("*.gguf")):
        with contextlib.suppress(ModelError):  # a damaged head must not stop a model from running
            head = GGUFFile(path)
            made_for = head.text("model_architecture"), head.integer("model_layers"), head.integer("embedding_length")
            if made_for == (model.architecture, model.trunk_blocks, model.integer("embedding_length")):
                ranks[path] = (
                    head.text("model_weights") == model.fingerprint(),
                    head.text("model_name") == _model_name(model),
                    sum(head.metadata.get(f"{head.architecture}.acceptance", ())),
                )
    return sorted(ranks, key=ranks.__getitem__, reverse=True)


def text_folder(head: Path) -> Path:
    """Where training keeps a head's text."""
    return head.with_name(f"{head.name}.text")


def _model_name(model: GGUFFile) -> str:
    return model.text("general.name", model.path.stem)
