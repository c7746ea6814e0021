"""A head's training text on disk: a file for each chat, loaded only while it is used.

The folder is a cache. Deleting it loses no head, and the next run writes new text. The chats may hold the user's own
documents, so only their owner can read them.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import zlib
from pathlib import Path

import numpy as np

TOP = 8  # how many of the trunk's likeliest tokens a row keeps


def row_type(dim: int) -> np.dtype:
    """A token and the trunk's state after it. A `taught` row has the trunk's choices for the next token too."""
    choices = [("taught", "?"), ("ids", "<i4", TOP), ("logits", "<f4", TOP)]
    return np.dtype([("token", "<i4"), *choices, ("hidden", "<f2", dim)])


class Corpus:
    def __init__(self, folder: Path, dim: int, source: str) -> None:
        """`source` says where the chats come from. Those in the folder that came from elsewhere are dropped."""
        self.folder = folder
        self.row = row_type(dim)
        self.tag = f"{zlib.crc32(source.encode()):08x}"
        with contextlib.suppress(OSError):  # it may not exist yet, and some file systems have no permissions
            folder.chmod(0o700)
        for path in folder.glob("*.chat"):
            if not path.name.startswith(self.tag) or path.stat().st_size < 4 * self.row.itemsize:
                path.unlink()
        self.paths = sorted(folder.glob("*.chat"), key=lambda path: path.stat().st_mtime)  # the oldest first
        self.size = sum(path.stat().st_size for path in self.paths)  # bytes

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> np.ndarray:
        """Any whole rows make a chat, so a file that a crash cut short does no harm."""
        return np.fromfile(self.paths[index], self.row)

    @property
    def tokens(self) -> int:
        return self.size // self.row.itemsize

    def add(self, chat: np.ndarray, budget: int) -> None:
        """The oldest chats make way, so that all fit in so many bytes."""
        while self.paths and self.size + chat.nbytes > budget:
            self._drop_oldest()
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        path = self.folder / f"{self.tag}-{secrets.token_hex(8)}.chat"
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(chat.tobytes())
        self.paths.append(path)
        self.size += chat.nbytes

    def clear(self) -> None:
        while self.paths:
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        path = self.paths.pop(0)
        self.size -= path.stat().st_size
        path.unlink()
