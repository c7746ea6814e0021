"""The bytes of one GGUF file, turned into metadata and a table of where each tensor lies.

    "GGUF", version, tensor count, key count
    each key:     name, value type, value
    each tensor:  name, axis count, axes (fastest first), type, offset into the data
    padding up to `general.alignment`, then the data

Numbers are little-endian, and a string is a 64-bit length followed by UTF-8. Compiled kernels check no bounds, so every
count, length and offset is checked here against the size of the file. `gguf.GGUFReader` makes several NumPy arrays for
each string and takes seconds over a large vocabulary, hence a parser of our own.
"""

import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from dotspec.errors import ModelError

# Several times what any published file needs. They bound the time and memory that a damaged count can cost.
MAX_HEADER_BYTES = 128 << 20
MAX_ENTRIES = 1 << 17  # keys, and tensors
MAX_STRINGS = 1 << 22  # in all arrays together

_SCALARS: dict[int, str] = {  # codes that mean the same to `struct` and NumPy
    GGUFValueType.UINT8: "<B",
    GGUFValueType.INT8: "<b",
    GGUFValueType.UINT16: "<H",
    GGUFValueType.INT16: "<h",
    GGUFValueType.UINT32: "<I",
    GGUFValueType.INT32: "<i",
    GGUFValueType.UINT64: "<Q",
    GGUFValueType.INT64: "<q",
    GGUFValueType.FLOAT32: "<f",
    GGUFValueType.FLOAT64: "<d",
    GGUFValueType.BOOL: "<?",
}

# The types of ggml that the `gguf` package does not list, being retired or newer.
_OTHER_TYPES = {
    4: "Q4_2", 5: "Q4_3", 31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8",
    36: "IQ4_NL_4_4", 37: "IQ4_NL_4_8", 38: "IQ4_NL_8_8", 42: "Q2_0", 43: "F8_E4M3",
}  # fmt: skip


@dataclass(frozen=True)
class TensorEntry:
    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # NumPy order
    offset: int  # from the start of the data
    size: int  # bytes


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]  # arrays of numbers are NumPy arrays; arrays of strings are lists
    tensors: list[TensorEntry]
    data_start: int


def read_header(path: Path, content: mmap.mmap) -> Header:
    """Parse and check `content`. `path` is for messages."""
    if content[:4] != b"GGUF":
        raise ModelError(f"{path} is {_describe_foreign(content[:512])}")
    reader = _Reader(path, content)
    reader.check_version()
    tensor_count = reader.count("tensors")
    key_count = reader.count("keys")

    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        key = reader.string()
        if key in metadata:
            raise reader.damaged(f"key {key[:80]!r} occurs twice")
        metadata[key] = reader.value(key)
    tensors = [reader.tensor_entry() for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 8 or alignment.bit_count() != 1:
        raise reader.damaged("general.alignment is not a power of two of at least 8")
    data_start = reader.position + -reader.position % alignment

    end = 0
    for entry in sorted(tensors, key=lambda entry: entry.offset):
        if entry.offset % alignment:
            raise reader.damaged(f"tensor {entry.name!r} breaks the file's alignment of {alignment} bytes")
        if entry.offset < end:
            raise reader.damaged(f"tensor {entry.name!r} overlaps the one before it")
        end = entry.offset + entry.size
    if tensors and data_start + end > len(content):
        raise reader.cut_off("its tensors need", data_start + end)
    return Header(metadata, tensors, data_start)


def _describe_foreign(start: bytes) -> str:
    """What a file that is not GGUF seems to be, and what to do about it."""
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    fetch = "Download the file itself, or name the model as hf:OWNER/REPO:QUANT."
    convert = "Run `dotspec convert FOLDER OUT.gguf` on a folder with the model's safetensors and config.json."
    if start[8:9] == b"{" and start[4:8] == bytes(4):
        return f"a safetensors file, not GGUF. {convert}"
    if text.startswith(b"<"):
        return f"a web page, not a model. {fetch}"
    if text.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer, not the model it points to. Run `git lfs pull`, or download the file itself."
    if text.startswith(b"{"):
        return f"JSON text (a configuration, or a server's error), not a model. {fetch}"
    if start.startswith(b"PK\x03\x04"):
        return f"a zip archive or PyTorch checkpoint, not GGUF. Unpack it if it holds a GGUF file. {convert}"
    if start[:4] in (b"lmgg", b"fmgg", b"tjgg", b"algg"):
        return "in the old GGML format that came before GGUF. Get a GGUF file of this model."
    if b"GGUF".startswith(start):
        return "cut off after its first bytes. Download it again."
    return f"not a GGUF file: it begins with {start[:4]!r}. Give the path of a .gguf model."


class _Reader:
    """A position in the header. Each method consumes one thing, or raises ModelError."""

    def __init__(self, path: Path, content: mmap.mmap) -> None:
        self.path = path
        self.content = content
        self.position = 4  # past the magic
        self.limit = min(len(content), MAX_HEADER_BYTES)
        self.strings_left = MAX_STRINGS

    def damaged(self, cause: str) -> ModelError:
        return ModelError(f"{self.path} is damaged: {cause}. Download or convert it again.")

    def cut_off(self, subject: str, needed: int) -> ModelError:
        return ModelError(
            f"{self.path} is cut off or damaged: {subject} {needed:,} bytes and the file has {len(self.content):,}. "
            "Download it again."
        )

    def require(self, end: int) -> None:
        if end > len(self.content):
            raise self.cut_off("its header needs at least", end)
        if end > self.limit:
            raise self.damaged(f"its header claims to be over {MAX_HEADER_BYTES >> 20} MiB long")

    def take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        self.require(self.position)
        return self.content[start : self.position]

    def scalar(self, code: str) -> Any:
        return struct.unpack(code, self.take(struct.calcsize(code)))[0]

    def string(self) -> str:
        return self.take(self.scalar("<Q")).decode(errors="replace")

    def check_version(self) -> None:
        version = self.scalar("<I")
        if version and not version & 0xFFFF:
            raise ModelError(f"{self.path} is a big-endian GGUF file. Get the usual little-endian one.")
        if version not in (2, 3):
            raise ModelError(
                f"{self.path} is GGUF version {version}, and dotspec reads versions 2 and 3. "
                "Get a current conversion of the model."
            )

    def count(self, things: str) -> int:
        count = self.scalar("<Q")
        if count > MAX_ENTRIES:
            raise self.damaged(f"it claims {count:,} {things}")
        return count

    def value(self, key: str) -> Any:
        kind = self.scalar("<I")
        if kind in _SCALARS:
            return self.scalar(_SCALARS[kind])
        if kind == GGUFValueType.STRING:
            return self.string()
        if kind != GGUFValueType.ARRAY:
            raise self.damaged(f"key {key[:80]!r} has value type {kind}, which GGUF does not define")
        kind = self.scalar("<I")
        count = self.scalar("<Q")
        if kind == GGUFValueType.STRING:
            return self.strings(count)
        if kind == GGUFValueType.BOOL:
            return np.frombuffer(self.take(count), np.uint8) != 0
        if kind not in _SCALARS:
            raise self.damaged(f"key {key[:80]!r} is an array of neither numbers nor strings")
        return np.frombuffer(self.take(count * struct.calcsize(_SCALARS[kind])), _SCALARS[kind])

    def strings(self, count: int) -> list[str]:
        """`string`, unrolled: a vocabulary and its merges pass through this loop half a million times."""
        self.require(self.position + 8 * count)
        self.strings_left -= count
        if self.strings_left < 0:
            raise self.damaged(f"it claims more than {MAX_STRINGS:,} strings")
        content = self.content
        limit = self.limit
        end = self.position
        length_at = struct.Struct("<Q").unpack_from
        strings = []
        for _ in range(count):
            start = end + 8
            end = start + length_at(content, end)[0] if start <= limit else start
            if end > limit:
                break
            strings.append(content[start:end].decode("utf-8", "replace"))
        self.require(end)
        self.position = end
        return strings

    def tensor_entry(self) -> TensorEntry:
        name = self.string()
        axes = self.scalar("<I")
        if len(name) > 256 or axes > 4:
            raise self.damaged(f"the entry for tensor {name[:80]!r} has too long a name or more than 4 axes")
        shape = tuple(reversed([self.scalar("<Q") for _ in range(axes)])) or (1,)
        code = self.scalar("<I")
        offset = self.scalar("<Q")
        if code not in GGML_QUANT_SIZES:
            raise unsupported_type(self.path, name, _OTHER_TYPES.get(code, f"number {code}"))
        kind = GGMLQuantizationType(code)
        block_values, block_bytes = GGML_QUANT_SIZES[kind]
        if 0 in shape or shape[-1] % block_values:
            raise self.damaged(f"tensor {name!r} has shape {shape}, which type {kind.name} cannot hold")
        return TensorEntry(name, kind, shape, offset, math.prod(shape) // block_values * block_bytes)


def unsupported_type(path: Path, tensor: str, kind: str) -> ModelError:
    return ModelError(
        f"{path}: tensor {tensor!r} has the unsupported type {kind}. "
        "Use another quantization of this model, such as Q4_K_M or Q8_0."
    )
