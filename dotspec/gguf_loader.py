"""A GGUF model as checked metadata and memory-mapped tensors.

Opening a file reads its header and nothing else; the operating system pages weights in as they are touched. Model code
asks for each key by type and each tensor by shape, so a file that disagrees fails here, by name, before a kernel sees
it. The loader also says where the trunk ends and the MTP head begins: the head is stored as extra blocks after the
last layer, marked by their `nextn.*` tensors.
"""

import hashlib
import math
import os
import re
import reprlib
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from dotspec import gguf_ollama
from dotspec.errors import ModelError
from dotspec.gguf_header import read_header, unsupported_type
from dotspec.gguf_tensor import Mapping, Tensor, can_decode

ASSISTANTS = ("gemma4-assistant", "gemma4_assistant")  # Gemma 4's drafter, in llama.cpp's dialect and a fork's
SPLIT_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
MAX_BLOCKS = 4096  # far above any model, and small enough to loop over

_REQUIRED: Any = object()
_BLOCK_TENSOR = re.compile(r"blk\.(\d+)\.(nextn\.)?")
_HEAD_TENSORS = ("nextn.eh_proj.weight", "nextn.enorm.weight", "nextn.hnorm.weight", "attn_norm.weight")
_PROJECTOR = "a vision projector (mmproj), not a language model. Give the main GGUF file that it was published with."
_NOT_MODELS = {  # by general.type or general.architecture
    "clip": _PROJECTOR,
    "mmproj": _PROJECTOR,
    "projector": _PROJECTOR,
    "adapter": "a LoRA adapter, not a whole model. Merge it into its base model first (llama-export-lora does that).",
    "imatrix": "an importance matrix for quantizing, not a model. Give the model's own GGUF file.",
}


def split_names(name: str) -> list[str]:
    """The names of all parts, given that of any one: `x-00002-of-00003.gguf` has three, and `x.gguf` only itself."""
    match = SPLIT_SUFFIX.search(name)
    if match is None or not 1 <= int(match[1]) <= int(match[2]):
        return [name]
    return [f"{name[: match.start()]}-{number:05}-of-{match[2]}.gguf" for number in range(1, int(match[2]) + 1)]


class _Part:
    """One mapped file. Most models have a single part."""

    def __init__(self, path: Path) -> None:
        self.path = path
        mapping = self.mapping = _map(path)
        header = read_header(path, mapping.content)
        self.size = len(mapping.content)
        self.metadata = header.metadata
        self.tensors = []
        for entry in header.tensors:
            data = np.frombuffer(mapping.content, np.uint8, entry.size, header.data_start + entry.offset)
            data = data.reshape(*entry.shape[:-1], -1)
            self.tensors.append(Tensor(entry.name, entry.type, entry.shape, data, mapping))

    def split_key(self, name: str, default: int) -> int:
        value = self.metadata.get(f"split.{name}", default)
        if type(value) is not int:
            raise ModelError(f"{self.path} is damaged: split.{name} is not a number. Download it again.")
        return value


def _map(path: Path) -> Mapping:
    try:
        if path.is_dir():
            raise ModelError(f"{path} is a folder, not a GGUF file. {_folder_advice(path)}")
        if not path.exists():
            raise ModelError(f"{path} does not exist. Give the path of a GGUF file, hf:OWNER/REPO:QUANT, or fable.")
        if not path.is_file():  # opening a pipe would wait for ever
            raise ModelError(f"{path} is a pipe or a device, which cannot be mapped. Save the model to a file first.")
        if path.stat().st_size == 0:
            raise ModelError(f"{path} is empty. Download it again.")
        return Mapping(path)
    except (OSError, ValueError) as error:
        raise ModelError(f"Cannot read {path}: {error}. Check the path and its permissions.") from error


def _folder_advice(folder: Path) -> str:
    if names := sorted(path.name for path in folder.glob("*.gguf")):
        return f"Name one of the files in it: {', '.join(names[:10])}."
    if any(folder.glob("*.safetensors")):
        return f"Convert its safetensors first: dotspec convert {folder} OUT.gguf"
    return "Give the path of a .gguf file."


def _open_parts(path: Path) -> list[_Part]:
    given = _Part(path)
    count = given.split_key("count", 1)
    if count <= 1:
        return [given]
    paths = [path.with_name(name) for name in split_names(path.name)]
    if len(paths) != count:
        raise ModelError(
            f"{path} is one of {count} parts, and its name does not lead to the others. "
            f"Keep the parts in one folder under their first names, NAME-00001-of-{count:05}.gguf and so on."
        )
    if missing := [other.name for other in paths if not os.path.exists(other)]:
        raise ModelError(
            f"{path} is one of {count} parts. Missing: {', '.join(missing[:10])}. Download all into the same folder."
        )
    parts = [given if other == path else _Part(other) for other in paths]
    total = sum(len(part.tensors) for part in parts)
    for index, part in enumerate(parts):
        stated = part.split_key("no", -1), part.split_key("count", 1), part.split_key("tensors.count", total)
        if stated != (index, count, total):
            raise ModelError(
                f"{part.path} does not fit as part {index + 1} of this set of {count}. "
                "Download all parts again from one source."
            )
    return parts


class GGUFFile:
    """A model file, or a split set opened by the name of any part.

    The getters take a key without its architecture prefix ("embedding_length"), or a whole "general." or "tokenizer."
    key. A key is required unless a default is given.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        parts = _open_parts(self.path)
        self.size = sum(part.size for part in parts)
        # What tells these files from any others, and from themselves after a change.
        statuses = [part.mapping.status for part in parts]
        self.identity = [(each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in statuses]
        self.metadata: dict[str, Any] = parts[0].metadata
        self.used: set[str] = set()  # the names that `tensor` has handed out
        self.used_keys: set[str] = set()  # and the full names of the keys that the getters have
        self.tensors: dict[str, Tensor] = {}
        for part in parts:
            for tensor in part.tensors:
                if self.tensors.setdefault(tensor.name, tensor) is not tensor:
                    raise ModelError(
                        f"{part.path} is damaged: tensor {tensor.name!r} occurs twice. Download or convert it again."
                    )
        for key in ("general.type", "general.architecture"):
            if what := _NOT_MODELS.get(self.text(key, "")):
                raise ModelError(f"{self.path} is {what}")
        gguf_ollama.translate(self.metadata, self.tensors)
        self.architecture: str = self.text("general.architecture")

    def fingerprint(self) -> str:
        """A digest of the start of each tensor. Trained heads store it, so it must never change."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self.tensors.items()):
            digest.update(f"{name} {tensor.type.name}".encode() + tensor.data.reshape(-1)[:256].tobytes())
        return digest.hexdigest()

    # Metadata

    def has_key(self, key: str) -> bool:
        return self._full_key(key) in self.metadata

    def is_array(self, key: str) -> bool:
        return isinstance(self.metadata.get(self._full_key(key)), np.ndarray)

    def integer(self, key: str, default: Any = _REQUIRED, *, minimum: int = 1, maximum: int = 2**31 - 1) -> int:
        expected = f"an integer from {minimum:,} to {maximum:,}"
        return self._get(key, default, expected, lambda value: type(value) is int and minimum <= value <= maximum)

    def number(self, key: str, default: Any = _REQUIRED) -> float:
        expected = "a finite number, 0 or more"
        value = self._get(key, default, expected, lambda value: type(value) in (int, float) and 0 <= value < math.inf)
        return float(value) if self.has_key(key) else value

    def flag(self, key: str, default: Any = _REQUIRED) -> bool:
        value = self._get(key, default, "true or false", lambda value: isinstance(value, int) and value in (0, 1))
        return bool(value) if self.has_key(key) else value

    def text(self, key: str, default: Any = _REQUIRED) -> str:
        return self._get(key, default, "text", lambda value: isinstance(value, str))

    def per_layer(self, key: str, count: int, default: Any = _REQUIRED) -> list[int]:
        """A value for each of `count` layers, from a key that holds either one for all or an array."""

        def is_valid(value: Any) -> bool:
            if isinstance(value, np.ndarray) and value.dtype.kind in "biu" and len(value) >= count:
                return all(0 <= item < 2**31 for item in value[:count].tolist())
            return isinstance(value, int) and 0 <= value < 2**31

        value = self._get(key, default, f"an integer, 0 or more, or an array of at least {count} of them", is_valid)
        return [int(value)] * count if isinstance(value, int) else [int(item) for item in value[:count]]

    def _full_key(self, key: str) -> str:
        return key if key.startswith(("general.", "tokenizer.")) else f"{self.architecture}.{key}"

    def _get(self, key: str, default: Any, expected: str, is_valid: Callable[[Any], bool]) -> Any:
        key = self._full_key(key)
        if key not in self.metadata:
            if default is _REQUIRED:
                raise self._mismatch(f"key {key!r} is missing; expected {expected}")
            return default
        self.used_keys.add(key)
        value = self.metadata[key]
        if not is_valid(value):
            shown = value[:8].tolist() if isinstance(value, np.ndarray) else value
            raise self._mismatch(f"key {key!r} is {reprlib.repr(shown)}; expected {expected}")
        return value

    def _mismatch(self, cause: str) -> ModelError:
        return ModelError(f"{self.path}: {cause}. Try another GGUF of this model, or convert it again.")

    # Tensors

    def tensor(self, name: str, *shape: int | None) -> Tensor:
        """The named tensor in exactly `shape`, where None is any size. Leading axes of 1 come and go as needed."""
        if name not in self.tensors:
            raise self._mismatch(f"tensor {name!r} is missing")
        tensor = self.tensors[name]
        if not can_decode(tensor.type):
            raise unsupported_type(self.path, name, tensor.type.name)
        wanted = shape or tensor.shape
        fitted = ((1,) * len(wanted) + tensor.shape)[-len(wanted) :]
        sizes_agree = all(want is None or want == size for want, size in zip(wanted, fitted, strict=True))
        if not sizes_agree or math.prod(fitted) != math.prod(tensor.shape):
            expected = str(shape).replace("None", "any")
            raise self._mismatch(f"tensor {name!r} has shape {tensor.shape}; expected {expected}")
        self.used.add(name)
        return replace(tensor, shape=fitted, data=tensor.data.reshape(*fitted[:-1], -1))

    # Trunk and head

    @cached_property
    def trunk_blocks(self) -> int:
        """How many blocks the trunk runs: `block_count` minus `nextn_predict_layers`.

        Converters and fine-tuners leave either key out of step with the tensors, and then the tensors decide.
        """
        count = self.integer("block_count", maximum=MAX_BLOCKS)
        declared = self._declared_heads
        first = min((block for block, has_nextn in self._blocks.items() if has_nextn), default=0)
        if 0 < first <= count:
            ends_file = all(has_nextn for block, has_nextn in self._blocks.items() if block > first)
            follows_trunk = first - 1 in self._blocks or 0 not in self._blocks
            if ends_file and follows_trunk:
                return first
        if self._is_trunk_block(count - 1):  # so the count leaves the head out
            return count
        if declared >= count:
            raise self._mismatch(f"nextn_predict_layers is {declared}, which leaves none of {count} blocks as trunk")
        return count - declared

    @cached_property
    def head_blocks(self) -> range:
        """The MTP head's blocks. When empty, `no_head_reason` says why."""
        end = self.trunk_blocks
        while not self._missing_head_tensors(end):
            end += 1
        return range(self.trunk_blocks, end)

    @cached_property
    def no_head_reason(self) -> str | None:
        if self.head_blocks:
            return None
        if self._blocks.get(self.trunk_blocks):
            return f"the file's MTP head lacks {', '.join(self._missing_head_tensors(self.trunk_blocks))}"
        if self._declared_heads:
            return "the file declares an MTP head (nextn_predict_layers) but lacks its tensors"
        return "the file has no MTP head"

    @cached_property
    def is_side_file(self) -> bool:
        """Whether this is a head without its trunk, to be paired with the model's own file."""
        return 0 not in self._blocks and any(self._blocks.values()) and bool(self.head_blocks)

    @property
    def _declared_heads(self) -> int:
        return self.integer("nextn_predict_layers", 0, minimum=0, maximum=MAX_BLOCKS)

    @cached_property
    def _blocks(self) -> dict[int, bool]:
        """Each block that has tensors, and whether a `nextn.*` one is among them."""
        blocks: dict[int, bool] = {}
        for match in filter(None, map(_BLOCK_TENSOR.match, self.tensors)):
            blocks[int(match[1])] = blocks.get(int(match[1]), False) or bool(match[2])
        return blocks

    def _is_trunk_block(self, block: int) -> bool:
        if block not in self._blocks or self._blocks[block]:
            return False
        # A head that lost only its nextn tensors looks like a layer. In Qwen's hybrids it gives itself away: it is
        # attention at a place where the pattern calls for a recurrent layer.
        is_qwen_hybrid = "blk.0.ssm_a" in self.tensors and "blk.0.ssm_d" not in self.tensors  # Mamba-2 has both
        if is_qwen_hybrid and f"blk.{block}.ssm_a" not in self.tensors:
            return (block + 1) % self.integer("full_attention_interval", 4) == 0
        return True

    def _missing_head_tensors(self, block: int) -> list[str]:
        names = (f"blk.{block}.{suffix}" for suffix in _HEAD_TENSORS)
        return [name for name in names if name not in self.tensors]
