"""From the name that a user gives a model to a GGUF file on this machine.

A name is a path, "fable" for the bundled model, "ollama:NAME[:TAG]", "hf:OWNER/REPO[@REVISION][:QUANT]", or
"head:NAME" for a trained head in the store.
"""

import logging
import os
import re
from pathlib import Path
from typing import Any

from dotspec.convert.repository import REPOSITORY_ID, Repository
from dotspec.errors import ModelError
from dotspec.gguf_loader import split_names
from dotspec.hub import conversions, files, heads, ollama

FABLE = Path(__file__).parents[1] / "data" / "fable-q8_0.gguf"
# As other programs take them: hf.co/OWNER/REPO:QUANT, OWNER/REPO, or NAME:TAG.
_BARE_NAME = re.compile(r"(?!.*\.gguf$)((hf\.co/)?(?P<repository>\w[\w.-]*/\w[\w.:-]*)|\w[\w.:-]*)", re.ASCII)

Source = str | os.PathLike[str]


def resolve(model: Source) -> Path:
    """The model's file, downloaded or converted first if need be. A local file is not opened."""
    if name := _unprefixed(model, "ollama:"):
        return ollama.model_file(name)
    if name := _unprefixed(model, heads.PREFIX):
        return heads.named(name)
    if not is_hub_name(model):
        return _local_path(model)
    repository, quant = open_repository(str(model))
    if files.models(repository.files):
        return _download(repository, _choose(repository, quant))
    return conversions.converted(repository, quant)


def stored(model: str) -> Path | None:
    """The file of an `hf:` name if it is on this machine. Nothing is asked of the network, or converted."""
    repository, quant = open_repository(model, offline=True)
    matches = files.matching(repository.files, quant)
    if len(matches) == 1 and (snapshot := repository.cached(split_names(matches[0]))):
        return snapshot / matches[0]
    return conversions.existing(repository, quant)


def fetch(model: str, purpose: str) -> Path:
    """The file of an `hf:` name that the user did not type. A download is announced, with `purpose` after the name."""
    if path := stored(model):
        return path
    logging.getLogger("dotspec").warning(f"Downloading {model}, {purpose}")
    return resolve(model)


def companion(model: Source) -> Path | None:
    """The MTP side file or Gemma assistant published beside a model, downloaded. None if there is none."""
    if name := _unprefixed(model, "ollama:"):
        return ollama.head_file(name)
    if not is_hub_name(model):
        return None
    repository, quant = open_repository(str(model))
    if not any(map(files.is_drafter, files.gguf_files(repository.files))):
        return None
    drafter = files.drafter_for(repository.files, _choose(repository, quant))
    return _download(repository, drafter) if drafter else None


def short_name(model: Source) -> str:
    """What to call a model: OWNER/REPO, Ollama's NAME:TAG, or a file's name without its suffix."""
    if is_hub_name(model):
        return re.split("[:@]", str(model))[1]
    return _unprefixed(model, "ollama:") or Path(model).stem


def is_hub_name(model: object) -> bool:
    return str(model).startswith("hf:")


def open_repository(model: str, *, offline: bool = False) -> tuple[Repository, str]:
    """The repository in an `hf:` name, and what follows it after a colon."""
    name, _, quant = model.removeprefix("hf:").partition(":")
    if not REPOSITORY_ID.fullmatch(name):
        raise ModelError(
            f"{model!r} does not name a repository. Write hf:OWNER/REPO, with @REVISION or :QUANT if you like."
        )
    return Repository(name, offline=offline), quant


def apply_modelfile(model: object, metadata: dict[str, Any]) -> None:
    """Add an Ollama model's own settings to its file's keys. Other names have none."""
    if name := _unprefixed(model, "ollama:"):
        ollama.apply_modelfile(name, metadata)


def _unprefixed(model: object, prefix: str) -> str | None:
    is_name = str(model).startswith(prefix) and not os.path.isfile(str(model))
    return str(model).removeprefix(prefix) if is_name else None


def _local_path(model: Source) -> Path:
    if not isinstance(model, str | os.PathLike) or model == "":
        raise ModelError(f"{model!r} is not a model. Give the path of a GGUF file, hf:OWNER/REPO:QUANT, or fable.")
    if os.fspath(model) == "fable" and not os.path.isfile("fable"):
        return FABLE
    path = Path(os.path.expanduser(model))
    if re.match("https?://", str(model)):
        raise ModelError(f"{model} is a web address. Download the file first, or write hf:OWNER/REPO:QUANT.")
    if match := None if os.path.lexists(path) else _BARE_NAME.fullmatch(str(model)):
        meant = f"hf:{match['repository']}" if match["repository"] else f"ollama:{model}"
        raise ModelError(
            f"{model} does not exist. Did you mean {meant}? "
            "A model is the path of a GGUF file, hf:OWNER/REPO:QUANT, ollama:NAME:TAG, or fable."
        )
    return path


def _choose(repository: Repository, wanted: str) -> str:
    """The one file that `wanted` means."""
    matches = files.matching(repository.files, wanted)
    if len(matches) == 1:
        return matches[0]
    choices = (files.shortest_choice(repository.files, name) for name in matches or files.models(repository.files))
    advice = f"Write hf:{repository.name}:CHOICE with one of: {', '.join(choices)}."
    if matches:
        raise ModelError(f"hf:{repository.name} has {len(matches)} files that could be meant. {advice}")
    raise repository.lacks(f"file for {wanted!r}", advice)


def _download(repository: Repository, name: str) -> Path:
    return repository.download(split_names(name)) / name
