"""Where a checkpoint comes from: a folder on this machine, or a repository on the hub."""

import os
from pathlib import Path

from dotspec.convert.checkpoint import INDEX, read_config, shard_names
from dotspec.convert.families import architecture
from dotspec.convert.repository import REPOSITORY_ID, Repository
from dotspec.convert.vocabulary import NAMED_TEMPLATES
from dotspec.errors import ModelError

_SMALL_FILES = (
    "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json",
    "chat_template.jinja", "chat_template.json", INDEX,
)  # fmt: skip


def find_checkpoint(source: str | os.PathLike[str]) -> Path:
    """The folder that `source` names, or a download of the repository that it names."""
    text = os.fspath(source)
    folder = Path(os.path.expanduser(text))
    if folder.is_dir():
        return folder
    if folder.exists():
        raise ModelError(f"{text} is a file. Give the folder that holds config.json and the safetensors.")
    if not REPOSITORY_ID.fullmatch(text.removeprefix("hf:")):
        raise ModelError(f"{text} is neither a folder nor a repository. Give a model's folder, or OWNER/REPO.")
    return download_checkpoint(Repository(text.removeprefix("hf:")))


def download_checkpoint(repository: Repository) -> Path:
    """Fetch just what a conversion reads. An unknown architecture is refused before any weights are fetched."""
    if "config.json" not in repository.files or not any(name.endswith(".safetensors") for name in repository.files):
        raise repository.lacks("config.json with safetensors")
    small = [name for name in repository.files if name in _SMALL_FILES or name.startswith(f"{NAMED_TEMPLATES}/")]
    folder = repository.download(small)
    architecture(read_config(folder))
    return repository.download(small + shard_names(folder, repository.files))
