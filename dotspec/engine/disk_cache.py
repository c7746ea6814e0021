"""Snapshots on disk, for later processes.

A snapshot is a JSON file that names its arrays, and each array is a file. Every file is named by the SHA-256 of its
bytes. So snapshots along one text share their pages, a damaged or half-written file gives itself away, and processes
need no lock: two that write one name write the same bytes, and a file that has gone is only a miss.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from dotspec.errors import RequestError
from dotspec.kernels.cache import build_name
from dotspec.kernels.tape import aligned_zeros

MOST_FILES = 8192  # each save lists them all
MOST_LABELS = 256  # the most recently used snapshots of a model; every new prompt is compared with each
_OURS = re.compile(r"([0-9a-f]{16}-)?[0-9a-f]{64}")  # a snapshot's name starts with its model's key
_BINARY = getattr(os, "O_BINARY", 0)


@dataclass(frozen=True, eq=False)
class Label:
    """What it takes to choose a snapshot without loading it."""

    tokens: np.ndarray
    salt: str  # a digest of the request's
    mode: str  # the drafter whose state it holds, or "plain"
    trunk_rewinds: bool
    drafter_rewinds: bool


def model_key(facts: Iterable[object]) -> str:
    """Covers all that a state's bits depend on: these facts about the model, our source, the compiler and the CPU."""
    source = [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    return _digest(b"".join(source) + repr([*facts, build_name(), np.__version__]).encode())[:16]


class DiskCache:
    def __init__(self, parent: Path, budget: int, key: str) -> None:
        self.folder = _private_folder(parent)
        self.budget = budget
        self.key = key
        self._labels: dict[str, Label] = {}  # by the snapshot's name
        self._arrays: WeakValueDictionary[str, np.ndarray] = WeakValueDictionary()  # those in memory too, by name

    def labels(self) -> list[Label]:
        names = [name for _, _, name in self._files(self.key)[:MOST_LABELS]]
        found = ((name, self._labels.get(name) or self._read_label(name)) for name in names)
        self._labels = {name: label for name, label in found if label}
        return list(self._labels.values())

    def load(self, label: Label) -> Any:
        """The parts that were saved, or None if any file is damaged or gone."""

        def decode(value: dict[str, Any]) -> Any:
            if "array" not in value:
                return value
            name = value["array"]
            if (array := self._arrays.get(name)) is None:
                array = self._arrays[name] = self._read(name, aligned_zeros(value["shape"], value["type"]))
            if [list(array.shape), array.dtype.str] == [value["shape"], value["type"]]:
                return array  # itself, for a page is known to be shared by its identity
            return np.frombuffer(array, value["type"]).reshape(value["shape"])

        name = next(name for name, known in self._labels.items() if known is label)
        try:
            return json.loads(self._read(name).tobytes(), object_hook=decode)["parts"]
        except OSError:
            self._remove(name)
            return None

    def save(self, label: Label, parts: Any) -> None:
        """`parts` is JSON, but for arrays, which must never change again. A full disk only loses the snapshot."""
        known = {id(array): name for name, array in self._arrays.items()}
        files: dict[str, np.ndarray] = {}

        def encode(array: np.ndarray) -> dict[str, Any]:
            name = known.get(id(array)) or _digest(array)
            files[name] = self._arrays[name] = array
            return {"array": name, "type": array.dtype.str, "shape": array.shape}

        whole = {"label": vars(label) | {"tokens": label.tokens.tolist()}, "parts": parts}
        text = json.dumps(whole, default=encode).encode()
        name = f"{self.key}-{_digest(text)}"
        files[name] = np.frombuffer(text, np.uint8)  # last, so that nobody finds it before its arrays
        with contextlib.suppress(OSError, RequestError):
            _private_folder(self.folder.parent)  # it may have been deleted, to empty it
            if self._make_room(files):
                now = time.time_ns()
                for each, array in files.items():
                    self._write(each, array)
                    os.utime(self.folder / each, ns=(now, now - 1000 * (each == name)))  # so it goes before its arrays

    def _read_label(self, name: str) -> Label | None:
        try:
            fields = json.loads(self._read(name).tobytes())["label"]
        except OSError:
            return None
        return Label(**fields | {"tokens": np.array(fields["tokens"])})

    def _read(self, name: str, into: np.ndarray | None = None) -> np.ndarray:
        with (self.folder / name).open("rb") as file:
            data = np.empty(os.fstat(file.fileno()).st_size, np.uint8) if into is None else into
            file.readinto(data.reshape(-1).view(np.uint8).data)
        if not name.endswith(_digest(data)):
            self._remove(name)  # or `_write` would take it for sound
            raise OSError(f"{name} is damaged")
        return data

    def _write(self, name: str, array: np.ndarray) -> None:
        with open(os.open(self.folder / name, os.O_WRONLY | os.O_CREAT | _BINARY, 0o600), "wb") as file:
            if os.fstat(file.fileno()).st_size != array.nbytes:
                file.write(array.reshape(-1).view(np.uint8).data)
                file.truncate()

    def _make_room(self, new: dict[str, np.ndarray]) -> bool:
        """Remove the least recently used files until the new ones fit. Returns whether they do."""
        old = self._files()
        available = shutil.disk_usage(self.folder).free + sum(size for _, size, _ in old)
        room = min(self.budget, available // 2)  # other programs need the disk too
        total = sum(array.nbytes for array in new.values())
        fits = total <= room and len(new) <= MOST_FILES
        kept = new if fits else {}
        total = total if fits else 0
        for count, (_, size, name) in enumerate((file for file in old if file[2] not in kept), len(kept)):
            total += size
            if total > room or count >= MOST_FILES:
                self._remove(name)
        return fits

    def _files(self, prefix: str = "") -> list[tuple[int, int, str]]:
        """The time, size and name of each, the most recently used first."""
        files = []
        with contextlib.suppress(OSError), os.scandir(self.folder) as listing:
            for file in listing:
                if file.name.startswith(prefix) and _OURS.fullmatch(file.name):
                    with contextlib.suppress(OSError):
                        files.append((file.stat().st_mtime_ns, file.stat().st_size, file.name))
        return sorted(files, reverse=True)

    def _remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            (self.folder / name).unlink()


def _digest(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()


def _private_folder(parent: Path) -> Path:
    """Snapshots hold the user's prompts, and one that somebody else planted could change a reply."""
    user = os.getuid() if hasattr(os, "getuid") else None
    folder = parent / ("prompts" if user is None else f"prompts-{user}")
    try:
        parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        if user is not None and folder.lstat().st_uid != user:
            raise PermissionError(f"{folder} belongs to another user")
        folder.chmod(0o700)
    except (OSError, ValueError) as error:
        raise RequestError(f"cache_dir cannot be {parent}: {error}. Choose a folder of your own.") from None
    return folder
