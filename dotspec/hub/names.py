"""From the name a user gives a model to a GGUF file on this machine.

A name is a path, "fable" for the bundled model, "ollama:NAME[:TAG]", or "hf:OWNER/REPO[@REVISION][:QUANT]".

A repository on the hub usually holds one model in many quantizations, some split into parts, beside files that are not
the model: vision projectors, and drafters of several kinds. Only names can tell these apart before a download, so this
module reads names.
"""

from __future__ import annotations

import os
import re
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from dotspec.errors import ModelError
from dotspec.gguf_loader import SPLIT_SUFFIX, split_names
from dotspec.hub import ollama

if TYPE_CHECKING:
    from dotspec.convert.repository import Repository

FABLE = Path(__file__).parents[1] / "data" / "fable-q8_0.gguf"

_QUANT = re.compile(r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q|B?F|FP|MXFP|NVFP)(?P<bits>\d+)(?:_[A-Z0-9]+)*(?![A-Z0-9])")
_DRAFTER = re.compile(r"(^|/)mtp[-/]|assistant", re.IGNORECASE)
_OTHER_DRAFTER = re.compile(r"(?i:(^|/)(eagle3|dflash|dspark)[-/])|-(eagle3|dflash|dspark)-")  # dotspec runs none


def resolve(model: str | os.PathLike[str]) -> Path:
    """The model's file, downloaded or converted first if need be. A local path is returned unchecked."""
    if name := _ollama_name(model):
        return ollama.model_file(name)
    if not _is_hub_name(model):
        return _local_path(model)
    repository, quant = _open(str(model))
    if _models(repository):
        return _download(repository, _choose(repository, quant))
    return _converted(repository, (quant or "Q8_0").upper())


def companion(model: str | os.PathLike[str]) -> Path | None:
    """The MTP side file or Gemma assistant published beside a model, downloaded. None if there is none."""
    if name := _ollama_name(model):
        return ollama.head_file(name)
    if not _is_hub_name(model):
        return None
    repository, quant = _open(str(model))
    models = _models(repository)
    drafters = [name for name in _gguf_files(repository) if name not in models and not _OTHER_DRAFTER.search(name)]
    if not drafters:
        return None
    chosen = _choose(repository, quant)

    def distance(name: str) -> tuple[int, bool, int, int]:
        """A repository may hold several models, so the name counts first. Ties go to the finer quantization."""
        shared_words = len(_words(name) & _words(chosen))
        return -shared_words, _quant(name) != _quant(chosen), abs(_bits(name) - _bits(chosen)), -_bits(name)

    return _download(repository, min(drafters, key=distance))


def short_name(model: str | os.PathLike[str]) -> str:
    """What to call a model: OWNER/REPO, Ollama's NAME:TAG, or a file's name without its suffix."""
    if _is_hub_name(model):
        return re.split("[:@]", str(model))[1]
    return _ollama_name(model) or Path(model).stem


def _ollama_name(model: object) -> str | None:
    is_name = str(model).startswith("ollama:") and not os.path.isfile(str(model))
    return str(model).removeprefix("ollama:") if is_name else None


def _is_hub_name(model: object) -> bool:
    return str(model).startswith("hf:")


def _local_path(model: str | os.PathLike[str]) -> Path:
    if not isinstance(model, str | os.PathLike) or model == "":
        raise ModelError(f"{model!r} is not a model. Give the path of a GGUF file, hf:OWNER/REPO:QUANT, or fable.")
    if os.fspath(model) == "fable" and not os.path.isfile("fable"):
        return FABLE
    if re.match("https?://", str(model)):
        raise ModelError(f"{model} is a web address. Download the file first, or write hf:OWNER/REPO:QUANT.")
    return Path(os.path.expanduser(model))


def _open(model: str) -> tuple[Repository, str]:
    from dotspec.convert.repository import REPOSITORY_ID, Repository  # huggingface_hub is slow to import

    name, _, quant = model.removeprefix("hf:").partition(":")
    if not REPOSITORY_ID.fullmatch(name):
        raise ModelError(
            f"{model!r} does not name a repository. Write hf:OWNER/REPO, with @REVISION or :QUANT if you like."
        )
    return Repository(name), quant


def _gguf_files(repository: Repository) -> list[str]:
    """Models and drafters. A split set goes by the name of its first part."""
    return sorted({split_names(name)[0] for name in repository.files if _is_language_model(name.lower())})


def _is_language_model(name: str) -> bool:
    is_importance_matrix = "imatrix" in name and not _quant(name)  # models made with one also carry the word
    return name.endswith(".gguf") and "mmproj" not in name and not is_importance_matrix


def _models(repository: Repository) -> list[str]:
    """Drafters count as models only where there is nothing else, as in a repository named by `draft=`."""
    files = _gguf_files(repository)
    return [name for name in files if not _DRAFTER.search(name) and not _OTHER_DRAFTER.search(name)] or files


def _choose(repository: Repository, wanted: str) -> str:
    """The one file that `wanted` means: a quantization, a file's name, or any other whole words of a name."""
    models = _models(repository)
    matches = models
    if wanted:
        first_part = split_names(wanted)[0]
        as_words = re.compile(rf"(^|[-_./]){re.escape(wanted)}([-./]|$)", re.IGNORECASE)
        matches = (
            [name for name in _gguf_files(repository) if name == first_part]
            or [name for name in _gguf_files(repository) if PurePosixPath(name).name == first_part]
            or [name for name in models if _quant(name) == wanted.upper()]
            or [name for name in models if as_words.search(name)]
        )
    if len(matches) == 1:
        return matches[0]

    quants = [_quant(name) for name in models]
    choices = (_quant(name) if _quant(name) and quants.count(_quant(name)) == 1 else name for name in matches or models)
    advice = f"Write hf:{repository.name}:CHOICE with one of: {', '.join(choices)}."
    if matches:
        raise ModelError(f"hf:{repository.name} has {len(matches)} files that could be meant. {advice}")
    raise repository.lacks(f"file for {wanted!r}", advice)


def _quant(name: str) -> str:
    """The quantization in a file's name, such as Q4_K_M or UD-Q4_K_XL. Empty if there is none."""
    return ["", *(match[0] for match in _QUANT.finditer(name.upper()))][-1]


def _bits(name: str) -> int:
    match = _QUANT.match(_quant(name))
    return int(match["bits"]) if match else 16


def _words(name: str) -> set[str]:
    return set(re.findall("[A-Z0-9]+", _QUANT.sub("", SPLIT_SUFFIX.sub(".gguf", name).upper())))


def _download(repository: Repository, name: str) -> Path:
    return repository.download(split_names(name)) / name


def _converted(repository: Repository, quant: str) -> Path:
    """A repository of safetensors is converted once per revision, into a cache that is safe to delete."""
    from huggingface_hub import constants
    from huggingface_hub.utils import tqdm

    from dotspec.convert import QUANTS, convert, download_checkpoint

    cache = Path(constants.HF_ASSETS_CACHE, "dotspec", repository.id.replace("/", "--"))
    for done in (folder / f"{quant}.gguf" for folder in repository.copies(cache)):
        if quant in QUANTS and done.is_file():
            return done
    if not any(name.endswith(".safetensors") for name in repository.files):
        raise repository.lacks("GGUF model or safetensors")
    if quant not in QUANTS:
        raise repository.lacks("GGUF files", f"Its safetensors can be converted to one of: {', '.join(QUANTS)}.")

    folder = download_checkpoint(repository)
    out = cache / folder.name / f"{quant}.gguf"  # a snapshot's folder is named for its revision
    with tqdm(desc=f"Converting to {quant}", unit="B", unit_scale=True, disable=None) as bar:  # on a terminal

        def progress(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        # Another process may finish the same conversion first, and its bytes are the same.
        return convert(folder, out, quant=quant, progress=progress, overwrite=True)
