"""A model's view of its file: tensors by name and expected shape.

Building a model only checks and lists its matrices. They are read later, once every file is known to be sound.
"""

from __future__ import annotations

import copy
import re

import numpy as np

from dotspec.errors import ModelError
from dotspec.gguf_loader import GGUFFile, Tensor
from dotspec.kernels.matrix import Matrix

_OTHER_MEDIA = re.compile(r"(v|a|mm|mtp|model\.vision_tower)\.")  # in Ollama's files: vision, audio, a head's leftovers
_BLOCK = re.compile(r"blk\.(\d+)\.")


class MissingTensor(ModelError):
    """Told apart from other faults because a head that lacks a tensor need not stop the trunk from loading."""


class Weights:
    def __init__(self, file: GGUFFile) -> None:
        self.file = file
        self.prefix = ""
        self.matrices: dict[str, Matrix] = {}
        self.dim = file.integer("embedding_length")
        self.eps = file.number("attention.layer_norm_rms_epsilon")

    def block(self, index: int | None) -> Weights:
        """The same weights with names relative to one block, or with None to the whole file."""
        view = copy.copy(self)
        view.prefix = "" if index is None else f"blk.{index}."
        return view

    def has(self, name: str) -> bool:
        return self._full_name(name) in self.file.tensors

    def tensor(self, name: str, *shape: int | None) -> Tensor:
        if not self.has(name):
            raise MissingTensor(f"{self.file.path} lacks the tensor {self._full_name(name)}. Try another GGUF.")
        return self.file.tensor(self._full_name(name), *shape)

    def floats(self, name: str, *shape: int) -> np.ndarray:
        return self.tensor(name, *shape).floats()

    def optional(self, name: str, *shape: int) -> np.ndarray | None:
        return self.floats(name, *shape) if self.has(name) else None

    def matrix(self, name: str, *shape: int | None, active: int | None = None) -> Matrix:
        return self.adopt(self.tensor(name, *shape), active)

    def adopt(self, tensor: Tensor, active: int | None = None) -> Matrix:
        """List a tensor, which may be a rearranged one, among the matrices to load."""
        self.require(not re.fullmatch(r"I\d+|F64", tensor.type.name), f"{tensor.name} has type {tensor.type.name}")
        return self.matrices.setdefault(tensor.name, Matrix(tensor, active))

    def ignore(self, *names: str) -> None:
        self.file.used.update(map(self._full_name, names))

    def require(self, condition: bool, fault: str) -> None:
        if not condition:
            raise ModelError(f"{self.file.path} cannot be run: {fault}.")

    def refuse_unread(self, blocks: range) -> None:
        """A tensor that nothing asked for may change the math, and ignoring it would give wrong text silently."""
        for name in self.file.tensors:
            block = _BLOCK.match(name)
            if name not in self.file.used and not _OTHER_MEDIA.match(name) and (not block or int(block[1]) in blocks):
                self.require(False, f"dotspec does not know what the tensor {name} does in {self.file.architecture}")

    def _full_name(self, name: str) -> str:
        """Names leave out ".weight"; the few tensors with another suffix, or none, are given whole."""
        name = self.prefix + name
        return name if name in self.file.tensors or name.endswith((".bias", ".scale")) else f"{name}.weight"
