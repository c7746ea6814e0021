"""A Hugging Face checkpoint on disk: its config.json, and its safetensors read a few rows at a time.

A safetensors file is a 64-bit length, that much JSON giving each tensor's type, shape and byte range, and then the
bytes. It is read here directly because the `safetensors` package needs torch for BF16, the type of most checkpoints.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dotspec.errors import ModelError

SLAB_VALUES = 1 << 20  # how much of a tensor is in memory at once

INDEX = "model.safetensors.index.json"
_DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


def read_json(path: Path, *, required: bool = True) -> dict[str, Any]:
    if not path.exists():
        if required:
            raise ModelError(f"{path.parent} has no {path.name}. Give a whole Hugging Face model folder.")
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON ({error}). Download it again.") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} does not hold a JSON object. Download it again.")
    return content


class Config:
    """Checked settings from config.json. A setting is required unless a default is given."""

    def __init__(self, path: Path, values: dict[str, Any]) -> None:
        self.path = path
        self.values = {key: value for key, value in values.items() if value is not None}

    def size(self, key: str, default: int | None = None) -> int:
        value = self.values.get(key, default)
        if type(value) is not int or not 0 < value < 2**31:
            raise self.refuse(f"{key} is {value!r}; expected a positive integer")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.values.get(key, default)
        if not isinstance(value, int | float) or not 0 < value < 1e38:
            raise self.refuse(f"{key} is {value!r}; expected a positive number")
        return float(value)

    def merged(self, key: str) -> "Config":
        """These settings with those of a nested section laid over them."""
        section = self.values.get(key, {})
        if not isinstance(section, dict):
            raise self.refuse(f"{key} is {section!r}; expected an object")
        return Config(self.path, self.values | Config(self.path, section).values)

    def refuse(self, cause: str) -> ModelError:
        return ModelError(f"Cannot convert {self.path}: {cause}.")


@dataclass(frozen=True)
class Stored:
    """Where one tensor lies."""

    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int

    def slabs(self, rows: np.ndarray | None = None) -> Iterator[np.ndarray]:
        """The given rows (default all) of the tensor seen as a matrix, in order, as float32 pieces."""
        height = math.prod(self.shape[:-1])
        width = self.shape[-1]
        rows = np.arange(height) if rows is None else rows
        step = max(1, SLAB_VALUES // width)
        for start in range(0, len(rows), step):
            # Mapped anew for each slab, so that pages already read do not add up in this process.
            matrix = np.memmap(self.path, _DTYPES[self.dtype], "r", self.offset, (height, width))
            slab = np.asarray(matrix[rows[start : start + step]])
            if self.dtype == "BF16":  # the upper half of a float32
                slab = (slab.astype(np.uint32) << 16).view(np.float32)
            yield slab.astype(np.float32, copy=False)


def read_config(folder: Path) -> Config:
    return Config(folder / "config.json", read_json(folder / "config.json"))


def read_tensors(folder: Path) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for name in shard_names(folder, [path.name for path in folder.iterdir()]):
        if not (folder / name).is_file():
            raise ModelError(f"{folder} lacks {name}, which {INDEX} lists. Download it into that folder.")
        shard = _read_shard(folder / name)
        if twice := sorted(shard.keys() & tensors.keys()):
            raise ModelError(f"{folder} holds {twice[0]} twice. Move away the safetensors that do not belong.")
        tensors |= shard
    return tensors


def shard_names(folder: Path, present: list[str]) -> list[str]:
    """The index's shards, or else the one usual file. A head is often added later, in a file that no index lists."""
    found = sorted(name for name in present if name.endswith(".safetensors") and "/" not in name)
    weight_map = read_json(folder / INDEX, required=False).get("weight_map", {})
    if not isinstance(weight_map, dict) or any(name != Path(str(name)).name for name in weight_map.values()):
        raise ModelError(f"{folder / INDEX} does not map tensors to files in its own folder. Download it again.")
    names = set(weight_map.values()) or ({"model.safetensors"} if "model.safetensors" in found else set(found))
    if not names:
        raise ModelError(f"{folder} has no safetensors files. Save the model in that format; pickles are not read.")
    return sorted(names | {name for name in found if "mtp" in name})


def _read_shard(path: Path) -> dict[str, Stored]:
    size = path.stat().st_size
    damaged = ModelError(f"{path} is cut off or damaged. Download it again.")
    with path.open("rb") as file:
        start = file.read(8)
        if start == b"version ":
            raise ModelError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in that folder.")
        length = int.from_bytes(start, "little")
        if 8 + length > min(size, _MAX_HEADER_BYTES):
            raise damaged
        header = file.read(length)

    tensors = {}
    try:
        for name, entry in json.loads(header).items():
            if name == "__metadata__":
                continue
            dtype = entry["dtype"]
            shape = tuple(entry["shape"])
            begin, end = entry["data_offsets"]
            if not all(type(number) is int and number >= 0 for number in (*shape, begin, end)):
                raise damaged
            if dtype not in _DTYPES:
                raise ModelError(f"{path}: {name} has type {dtype}. Convert the original BF16, F16 or F32 model.")
            if end - begin != math.prod(shape) * np.dtype(_DTYPES[dtype]).itemsize or 8 + length + end > size:
                raise damaged
            tensors[name] = Stored(path, dtype, shape, 8 + length + begin)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise damaged from error
    return tensors
