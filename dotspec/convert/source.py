"""Where a checkpoint comes from: a folder on this machine, or a repository on the hub."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from dotspec.convert.checkpoint import INDEX, read_config, shard_names
from dotspec.convert.families import ROTATION_MANIFEST, architecture
from dotspec.convert.repository import REPOSITORY_ID, DownloadError, Repository
from dotspec.convert.vocabulary import NAMED_TEMPLATES
from dotspec.errors import ModelError
from dotspec.locks import exclusive

SCRATCH = "checkpoint"  # in a repository's store: what is downloaded only to be converted
_SMALL_FILES = (
    "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json",
    "chat_template.jinja", "chat_template.json", INDEX, ROTATION_MANIFEST,
)  # fmt: skip


@contextlib.contextmanager
def open_checkpoint(source: str | os.PathLike[str]) -> Iterator[Path]:
    """The folder that `source` names, or a download of the repository that it names, which goes afterwards."""
    text = os.fspath(source)
    folder = Path(os.path.expanduser(text))
    if folder.is_dir():
        yield folder
        return
    if folder.exists():
        raise ModelError(f"{text} is a file. Give the folder that holds config.json and the safetensors.")
    if not REPOSITORY_ID.fullmatch(text.removeprefix("hf:")):
        raise ModelError(f"{text} is neither a folder nor a repository. Give a model's folder, or OWNER/REPO.")
    with download_checkpoint(Repository(text.removeprefix("hf:"))) as folder:
        yield folder


@contextlib.contextmanager
def download_checkpoint(repository: Repository) -> Iterator[Path]:
    """Just what a conversion reads. An unknown architecture is refused before any weights are fetched.

    The download is deleted once it is converted or refused. After any other failure it waits for the next try.
    """
    if "config.json" not in repository.files or not any(name.endswith(".safetensors") for name in repository.files):
        raise repository.lacks("config.json with safetensors")
    small = _small_files(repository)
    snapshot = repository.cached(small)
    if snapshot and repository.cached(small + shard_names(snapshot, repository.files)) == snapshot:
        yield snapshot  # another program's download, which stays
        return
    scratch = repository.store / SCRATCH
    folder = scratch / str(repository.commit) / repository.id.partition("/")[2]  # the model is named for its folder
    with exclusive(scratch, wait=True):
        try:
            repository.download_to(folder, small)
            architecture(read_config(folder))
            repository.download_to(folder, shard_names(folder, repository.files))
            yield folder
        except ModelError as error:
            if not isinstance(error, DownloadError) and not isinstance(error.__cause__, OSError):
                shutil.rmtree(scratch, ignore_errors=True)
            raise
        shutil.rmtree(scratch, ignore_errors=True)


def source_files(repository: Repository) -> list[str]:
    """All that a conversion may read."""
    return _small_files(repository) + [name for name in repository.files if name.endswith(".safetensors")]


def _small_files(repository: Repository) -> list[str]:
    return [name for name in repository.files if name in _SMALL_FILES or name.startswith(f"{NAMED_TEMPLATES}/")]
