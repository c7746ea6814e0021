"""Everything that takes disk space for dotspec, for `list` and `rm`.

GGUF files lie in the hub's cache, which other programs share. Nothing there is ever removed but the item that was
named. Conversions lie in dotspec's folder of the hub's assets cache, and trained heads in the user's data folder.
"""

import contextlib
import dataclasses
import shutil
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub

from dotspec.convert.repository import PARTIAL, REPOSITORY_ID, Repository, store_folder
from dotspec.convert.source import SCRATCH
from dotspec.errors import ModelError
from dotspec.gguf_loader import split_names
from dotspec.hub import files, heads
from dotspec.hub.names import is_hub_name, open_repository
from dotspec.locks import exclusive

# Each of these is a kind of item, and also stands in a name where a quantization would.
SAFETENSORS = "safetensors"
UNFINISHED = "unfinished"


@dataclasses.dataclass
class StoredItem:
    kind: str  # "model", "drafter", "conversion", "head", SAFETENSORS or UNFINISHED
    paths: list[Path]  # files and folders, of which the first stands for all
    file: str = ""  # its name in its repository
    commit: str = ""
    name: str = ""  # as `rm` takes it

    def __post_init__(self) -> None:
        inside = [each for path in self.paths if path.is_dir() for each in path.rglob("*") if not each.is_symlink()]
        statuses = [path.stat() for path in (*self.paths, *inside) if path.is_file()]
        self.inodes = {(status.st_dev, status.st_ino): status.st_size for status in statuses}
        self.size = sum(self.inodes.values())


def list_items() -> list[StoredItem]:
    """Safetensors are shown only where they have been converted, as dotspec does not read those again."""
    folders = [*Path(huggingface_hub.constants.HF_HUB_CACHE).glob("models--*"), *store_folder().glob("*")]
    ids = {folder.name.removeprefix("models--").replace("--", "/") for folder in folders}
    found = []
    for name in sorted(filter(REPOSITORY_ID.fullmatch, ids), key=str.lower):
        items = _distinct(_repository_items(Repository(name, offline=True)))
        is_converted = any(item.kind == "conversion" for item in items)
        found += [item for item in items if item.kind != SAFETENSORS or is_converted]
    return found + _head_items()


def remove(name: str) -> tuple[list[StoredItem], list[StoredItem]]:
    """Delete what a name stands for, in every revision unless it names one.

    Returns what went, and what is left of the same repository.
    """
    if not is_hub_name(name):
        return [_remove_head(name)], []
    repository, wanted = open_repository(name, offline=True)
    chosen = _choose(repository, wanted)
    _remove_from_hub_cache(repository, [item for item in chosen if item.kind not in ("conversion", UNFINISHED)])
    for item in chosen:
        if item.kind in ("conversion", UNFINISHED):
            _delete(item)
    for folder in (repository.cache, repository.store):
        if not any(path.is_file() and "refs" not in path.relative_to(folder).parts for path in folder.rglob("*")):
            shutil.rmtree(folder, ignore_errors=True)
    return _distinct(chosen), _distinct(_repository_items(repository))


def _choose(repository: Repository, wanted: str) -> list[StoredItem]:
    items = _repository_items(repository)
    stored = ", ".join(item.name for item in _distinct(items))
    if "@" in repository.name:
        folders = [*repository.copies(repository.cache / "snapshots"), *repository.copies(repository.store)]
        items = [item for item in items if item.commit in {folder.name for folder in folders}]
    names = [item.file for item in items]
    matches = [wanted] if wanted in names else files.matching(names, wanted)
    if not matches and not wanted and UNFINISHED in names:
        matches = [UNFINISHED]
    if len(matches) == 1:
        return [item for item in items if item.file == matches[0]]
    problem = "could mean several files" if matches else "is not in the store"
    advice = f"Name one of: {stored}." if stored else "`dotspec list` shows what is."
    raise ModelError(f"hf:{repository.name}{wanted and ':'}{wanted} {problem}. {advice}")


def _repository_items(repository: Repository) -> list[StoredItem]:
    """An item for each file in each revision. The copy that a name without a revision means comes first."""
    whole = Repository(repository.id, offline=True)
    items = list(_scan(whole))
    names = [item.file for item in items]
    seen = set()
    for item in items:
        revision = f"@{item.commit}" if item.commit and item.file in seen else ""
        item.name = f"hf:{whole.id}{revision}:{files.shortest_choice(names, item.file)}"
        seen.add(item.file)
    return items


def _scan(repository: Repository) -> Iterator[StoredItem]:
    for snapshot in repository.copies(repository.cache / "snapshots"):
        names = sorted(path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file())
        for name in files.gguf_files(names):
            parts = [snapshot / part for part in split_names(name) if part in names]
            yield StoredItem("drafter" if files.is_drafter(name) else "model", parts, name, snapshot.name)
        if shards := [snapshot / name for name in names if name.endswith(".safetensors")]:
            yield StoredItem(SAFETENSORS, shards, SAFETENSORS, snapshot.name)
    for folder in repository.copies(repository.store):
        for path in sorted(folder.glob("*.gguf")):
            yield StoredItem("conversion", [path], path.name, folder.name)
    for path in sorted(repository.cache.glob(f"blobs/*{PARTIAL}")):  # HASH.NAME, and the suffix
        yield StoredItem(UNFINISHED, [path], split_names(path.stem.partition(".")[2])[0])
    if (repository.store / SCRATCH).is_dir():
        yield StoredItem(UNFINISHED, [repository.store / SCRATCH], UNFINISHED)


def _distinct(items: list[StoredItem]) -> list[StoredItem]:
    """Revisions share the files that did not change between them."""
    first: dict[object, StoredItem] = {}
    for item in items:
        first.setdefault((item.file, *item.inodes), item)
    return list(first.values())


def _head_items() -> list[StoredItem]:
    """A head counts with its training text, which is all that there is of one that was stopped early."""
    paths = {path.with_name(path.name.removesuffix(".text")) for path in heads.folder().glob("*.gguf*")}
    items = []
    for path in sorted(path for path in paths if path.suffix == ".gguf"):
        kind = "head" if path.is_file() else UNFINISHED
        items.append(StoredItem(kind, [path, heads.text_folder(path)], name=heads.PREFIX + path.stem))
    return items


def _remove_head(name: str) -> StoredItem:
    for item in _head_items():
        if name in (item.name, str(item.paths[0])):
            _delete(item)
            return item
    advice = "`dotspec list` shows what is."
    if name.startswith("ollama:"):
        advice = "Use `ollama rm`."
    elif REPOSITORY_ID.match(name) and not Path(name).exists():
        advice = f"Did you mean hf:{name}?"
    raise ModelError(f"{name} is not in the store. {advice}")


def _remove_from_hub_cache(repository: Repository, items: list[StoredItem]) -> None:
    """The hub's client knows which blobs other files share."""
    paths = {path.parent.resolve() / path.name for item in items for path in item.paths}
    if not paths:
        return
    cache = huggingface_hub.scan_cache_dir(repository.cache.parent)
    cached = (file for each in cache.repos for revision in each.revisions for file in revision.files)
    cache.delete_files(*(file for file in cached if file.file_path in paths)).execute()
    if any(path.exists() for path in paths):
        raise ModelError(f"Cannot remove {min(paths)}: it is protected or in use, or its folder is damaged.")


def _delete(item: StoredItem) -> None:
    with exclusive(item.paths[0]):  # refused while it is being downloaded or trained
        for path in item.paths:
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
