"""A repository of safetensors is converted on first use. The GGUF file is kept, as COMMIT/QUANT.gguf in its store."""

import contextlib
import logging
import os
from pathlib import Path

from dotspec.convert import QUANTS, convert
from dotspec.convert.repository import Repository
from dotspec.convert.source import download_checkpoint, source_files
from dotspec.locks import exclusive

DEFAULT_QUANT = "Q8_0"


def existing(repository: Repository, quant: str) -> Path | None:
    quant = quant.upper() or DEFAULT_QUANT
    paths = (folder / f"{quant}.gguf" for folder in repository.copies(repository.store))
    return next((path for path in paths if quant in QUANTS and path.is_file()), None)


def converted(repository: Repository, quant: str) -> Path:
    quant = quant.upper() or DEFAULT_QUANT
    if not existing(repository, quant):
        if not any(name.endswith(".safetensors") for name in repository.files):
            raise repository.lacks("GGUF model or safetensors")
        if quant not in QUANTS:
            raise repository.lacks("GGUF files", f"Its safetensors can be converted to one of: {', '.join(QUANTS)}.")
        with exclusive(repository.store / quant, wait=True):
            if not existing(repository, quant) and not _reuse_earlier(repository, quant):
                _convert(repository, quant)
    repository.record_commit(repository.store)
    path = existing(repository, quant)
    assert path
    return path


def _reuse_earlier(repository: Repository, quant: str) -> bool:
    """Most commits change only the model's card. Then the earlier file gets a second name, with no download."""
    for earlier in repository.store.glob(f"*/{quant}.gguf") if repository.commit else ():
        if repository.unchanged_since(earlier.parent.name, source_files(repository)):
            path = repository.store / str(repository.commit) / earlier.name
            with contextlib.suppress(OSError):  # a few file systems have no hard links
                path.parent.mkdir(exist_ok=True)
                os.link(earlier, path)
                return True
    return False


def _convert(repository: Repository, quant: str) -> None:
    from huggingface_hub.utils import tqdm  # slow to import

    with download_checkpoint(repository) as folder:
        logging.getLogger("dotspec").info(f"Converting hf:{repository.name} to {quant}. This is done once.")
        commit = repository.commit or folder.name  # offline, the folder is a snapshot in the hub's cache
        with tqdm(desc="Converting", unit="B", unit_scale=True, disable=None, leave=False) as bar:  # on a terminal

            def progress(done: int, total: int) -> None:
                bar.total = total
                bar.update(done - bar.n)

            convert(folder, repository.store / commit / f"{quant}.gguf", quant=quant, progress=progress, overwrite=True)
