"""Ollama's own files name some keys and tensors in their own way. They get llama.cpp's names as the file is opened.

Each rule acts only on what it recognises, so other files pass through unchanged, and so does damage, which the checks
that follow then name.
"""

import re
from dataclasses import replace
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType

from dotspec.gguf_tensor import Tensor

_RENAMED = {".ssm_dt": ".ssm_dt.bias", ".ffn_gate_inp.per_expert_scale": ".ffn_down_exps.scale"}  # by their endings
_HEAD_PARTS = {  # which all of the head's blocks share
    "mtp.fc.weight": "eh_proj",
    "mtp.pre_fc_norm_embedding.weight": "enorm",
    "mtp.pre_fc_norm_hidden.weight": "hnorm",
    "mtp.embed_tokens.weight": "embed_tokens",
    "mtp.shared_head.head.weight": "shared_head_head",
    "mtp.shared_head.norm.weight": "shared_head_norm",
    "mtp.norm.weight": "shared_head_norm",
}
_HEAD_LAYER = re.compile(r"mtp\.layers\.(\d{1,2})\.(.+)")


def translate(metadata: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Change a file's keys and tensors in place."""
    architecture = metadata.get("general.architecture")
    for old, new in _RENAMED.items():
        for name in [name for name in tensors if name.endswith(old)]:
            _put(tensors, name.removesuffix(old) + new, tensors.pop(name))
    if architecture == "llama":
        _name_llama3_tokenizer(metadata)
    elif architecture == "glm4moelite":
        _glm_as_deepseek2(metadata)
    elif architecture in ("qwen35", "qwen35moe", "qwen3next") and not any(".nextn." in name for name in tensors):
        _head_as_blocks(tensors, metadata.get(f"{architecture}.expert_count"))


def _put(tensors: dict[str, Tensor], name: str, tensor: Tensor) -> None:
    tensors.setdefault(name, replace(tensor, name=name))


def _name_llama3_tokenizer(metadata: dict[str, Any]) -> None:
    tokens = metadata.get("tokenizer.ggml.tokens")
    pre = str(metadata.get("tokenizer.ggml.pre", ""))
    if pre in ("", "default") and isinstance(tokens, list) and "<|eot_id|>" in tokens:
        metadata["tokenizer.ggml.pre"] = "llama-bpe"


def _glm_as_deepseek2(metadata: dict[str, Any]) -> None:
    """GLM-4.7-Flash. Its `key_length` and `value_length` are a head's, and the `_mla` ones the latent's."""
    for key in [key for key in metadata if key.startswith("glm4moelite.")]:
        value = metadata.pop(key)
        if not key.endswith("_mla"):
            metadata[key.replace("glm4moelite", "deepseek2", 1)] = value
    metadata.setdefault("deepseek2.expert_gating_func", 2)  # sigmoid
    metadata |= {"general.architecture": "deepseek2", "tokenizer.ggml.pre": "glm4"}


def _head_as_blocks(tensors: dict[str, Tensor], expert_count: Any) -> None:
    """Qwen's MTP head lies in `mtp.*` much as in the checkpoint: its norms less 1, and its experts one by one."""
    first = len({name.split(".")[1] for name in tensors if name.startswith("blk.")})
    layers = list(filter(None, map(_HEAD_LAYER.fullmatch, tensors)))
    moves = [(match[0], f"blk.{first + int(match[1])}.{match[2]}") for match in layers if ".experts." not in match[0]]
    for layer in {0, *(int(match[1]) for match in layers)}:
        block = f"blk.{first + layer}"
        moves += [(old, f"{block}.nextn.{new}.weight") for old, new in _HEAD_PARTS.items() if old in tensors]
        for part in ("gate", "up", "down"):
            experts = _take_numbered(tensors, f"mtp.layers.{layer}.mlp.experts.{{}}.{part}_proj.weight")
            if len({(e.type, e.shape) for e in experts}) == 1 and np.array_equal(len(experts), expert_count):
                _put(tensors, f"{block}.ffn_{part}_exps.weight", _stack(experts))
    for old, new in moves:
        _put(tensors, new, _plus_one(tensors[old]) if new.endswith("norm.weight") else tensors[old])
    for old, _ in moves:
        tensors.pop(old, None)


def _plus_one(norm: Tensor) -> Tensor:
    if norm.type.name not in ("F32", "F16", "BF16"):
        return norm
    return replace(norm, type=GGMLQuantizationType.F32, data=(norm.floats() + 1).view(np.uint8), mapping=None)


def _take_numbered(tensors: dict[str, Tensor], pattern: str) -> list[Tensor]:
    taken: list[Tensor] = []
    while pattern.format(len(taken)) in tensors:
        taken.append(tensors.pop(pattern.format(len(taken))))
    return taken


def _stack(experts: list[Tensor]) -> Tensor:
    """A copy, since they are not evenly spaced in the file."""
    data = np.stack([expert.data for expert in experts])
    for expert in experts:
        expert.release()
    return replace(experts[0], shape=(len(experts), *experts[0].shape), data=data, mapping=None)
