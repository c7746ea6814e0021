"""A model's view of its file: tensors by name and expected shape.

Building a model only checks and lists its matrices. They are read later, once every file is known to be sound.
"""

from __future__ import annotations

import copy
import re
from typing import Any

import numpy as np

from dotspec.errors import ModelError
from dotspec.gguf_loader import GGUFFile
from dotspec.gguf_tensor import Tensor
from dotspec.kernels.matrix import Matrix

_OTHER_MEDIA = re.compile(r"(v|a|mm|mtp|model\.vision_tower)\.")  # in Ollama's files: vision, audio, a head's leftovers
_BLOCK = re.compile(r"blk\.(\d+)\.")

# Keys that change the result and come with no tensor of their own, each with the values at which it does nothing.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    key: neutral
    for keys, neutral in {
        "embedding_scale residual_scale logit_scale attention.output_scale attention.value_scale": (0, 1),
        "attention.scale attention.clamp_kqv attention.qk_clip attention.max_alibi_bias": (0,),
        "attention.temperature_scale attention.log_scale_alpha attention.xsa_epsilon": (0,),
        "attention.sliding_window attention.shared_kv_layers": (0,),
        "attention.kv_source_layers attention.kv_source_map": (),
        "attention.rope_pattern rope.scaling.yarn_ext_factor": (1,),
        "rope.scaling.attn_factor rope.scaling.alpha": (0, 1),
        "attn_logit_softcapping router_logit_softcapping final_logit_softcapping final_logit_sigmoid_capping": (0,),
        "swiglu_clamp swiglu_clamp_exp swiglu_clamp_shexp": (0,),
        "expert_gating_func expert_group_count expert_weights_scale": (0, 1),
        "expert_weights_norm norm_top_k_prob": (1,),
        "use_parallel_residual swin_norm rescale_every_n_layers classifier_free_guidance ssm.dt_b_c_rms": (0,),
        "num_loops loop.count": (0, 1),
        "post_norm_epsilon ssm.norm_epsilon": (0,),
        "hidden_activation": (),
    }.items()
    for key in keys.split()
}
_ROTATED_WEIGHTS = "prism.hadamard."  # such keys say that the activations must be rotated before each matmul


class MissingTensor(ModelError):
    """Told apart from other faults because a head that lacks a tensor need not stop the trunk from loading."""


class Weights:
    def __init__(self, file: GGUFFile, context: int | None = None) -> None:
        """`context` replaces the length that the model was trained for."""
        self._context = context
        self.file = file
        self.prefix = ""
        self.matrices: dict[str, Matrix] = {}
        for key in file.metadata:
            self.require(not key.startswith(_ROTATED_WEIGHTS), f"dotspec does not undo the rotation in {key}")
        self.dim = file.integer("embedding_length")
        eps_key = "attention.layer_norm_rms_epsilon"
        if not file.has_key(eps_key) and file.has_key("attention.layer_norm_epsilon"):  # Nemotron-H's name for it
            eps_key = "attention.layer_norm_epsilon"
        self.eps = file.number(eps_key)

    @property
    def context(self) -> int:
        return self._context or self.file.integer("context_length")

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

    def per_head(self, name: str, heads: int) -> np.ndarray:
        """A number for each head, which Mamba's files store as a column."""
        is_column = self.tensor(name).shape == (heads, 1)
        return self.floats(name, heads, 1).ravel() if is_column else self.floats(name, heads)

    def optional(self, name: str, *shape: int) -> np.ndarray | None:
        return self.floats(name, *shape) if self.has(name) else None

    @property
    def active_parameters(self) -> int:
        """Of the matrices that one token goes through."""
        return sum(matrix.active * matrix.rows * matrix.columns for matrix in self.matrices.values())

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

    def refuse_unread_keys(self) -> None:
        """The same for keys. Most are only descriptions, so just those that are known to change the math count."""
        file = self.file
        has_experts = any("_exps." in name for name in file.used)
        for name, neutral in _NEUTRAL_VALUES.items():
            key = f"{file.architecture}.{name}"
            if key not in file.metadata or key in file.used_keys or (name.startswith("expert_") and not has_experts):
                continue
            if name == "attention.sliding_window" and file.integer(name, minimum=0) >= self.context:
                continue
            is_neutral = all(value in neutral for value in np.ravel(file.metadata[key]).tolist())
            self.require(is_neutral, f"dotspec does not apply the key {key}")

    def _full_name(self, name: str) -> str:
        """Names leave out ".weight"; the few tensors with another suffix, or none, are given whole."""
        name = self.prefix + name
        return name if name in self.file.tensors or name.endswith((".bias", ".scale")) else f"{name}.weight"
