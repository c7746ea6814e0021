"""Trained heads in the store. They take hours to make, so they lie in the user's data folder, and not in a cache."""

import contextlib
import re
from pathlib import Path

from dotspec.errors import ModelError
from dotspec.folders import data_folder
from dotspec.gguf_loader import GGUFFile
from dotspec.hub import files
from dotspec.models.trained_head import ARCHITECTURE

PREFIX = "head:"
_MTP_NAME = re.compile(r"(^|[-_./])(mtp|assistant)[-_./]", re.IGNORECASE)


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


def shipped_heads() -> list[Path]:
    return sorted((Path(__file__).parents[1] / "data" / "heads").glob("*.gguf"))


def heads_beside(model: Path) -> list[Path]:
    """Files near a model that may be its head, which is yet to be checked. Published ones come before trained ones.

    Opening every GGUF file of a folder would take seconds, so these go by their names and by their first bytes.
    """
    paths = [*model.parent.glob("*.gguf"), *model.parent.glob("[mM][tT][pP]/*.gguf")]
    names = sorted(path.relative_to(model.parent).as_posix() for path in paths if path != model)
    published = files.drafters_for([name for name in names if _MTP_NAME.search(name)], model.name)
    trained = [name for name in names if _is_trained_head(model.parent / name)]
    return [model.parent / name for name in dict.fromkeys([*(n for n in published if n not in trained), *trained])]


def _is_trained_head(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return ARCHITECTURE.encode() in file.read(128)  # the architecture is the first key
    return False


def text_folder(head: Path) -> Path:
    """Where training keeps a head's text."""
    return head.with_name(f"{head.name}.text")


def _model_name(model: GGUFFile) -> str:
    return model.text("general.name", model.path.stem)
