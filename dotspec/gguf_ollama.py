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

_ARCHITECTURES = {"gptoss": "gpt-oss", "qwen25vl": "qwen2vl", "glm4moelite": "deepseek2"}
_KEYS = {  # after the architecture's prefix
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
_TENSORS = {  # by their endings
    ".ssm_dt": ".ssm_dt.bias",
    ".ffn_gate_inp.per_expert_scale": ".ffn_down_exps.scale",
    ".ffn_latent_in.weight": ".ffn_latent_down.weight",
    ".ffn_latent_out.weight": ".ffn_latent_up.weight",
}
_GPT_OSS_TENSORS = {
    ".attn_out.weight": ".attn_output.weight",
    ".attn_out.bias": ".attn_output.bias",
    ".ffn_norm.weight": ".post_attention_norm.weight",
}
_PRE_TOKENIZERS = {"gpt-oss": "gpt-4o", "mistral3": "tekken", "lfm2": "lfm2", "lfm2moe": "lfm2"}  # where none is named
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
    stated = metadata.get("general.architecture")
    if not isinstance(stated, str):
        return
    if stated == "gemma3":
        _complete_gemma3(metadata, tensors)
    elif stated == "glm4moelite":
        _glm_as_deepseek2(metadata)
    elif stated == "gptoss":
        metadata.setdefault("gptoss.rope.scaling.type", "yarn")
        _rename(tensors, _GPT_OSS_TENSORS)
    elif stated.startswith("lfm2") and "output_norm.weight" in tensors:
        _complete_lfm2(metadata, tensors)
    elif stated == "nemotron_h_moe":
        for name in tensors:
            if name.endswith(".ffn_latent_in.weight"):
                metadata.setdefault("nemotron_h_moe.moe_latent_size", tensors[name].shape[0])
    elif stated in ("qwen35", "qwen35moe", "qwen3next") and not any(".nextn." in name for name in tensors):
        _head_as_blocks(tensors, metadata.get(f"{stated}.expert_count"))
    _rename(tensors, _TENSORS)

    architecture = metadata["general.architecture"] = _ARCHITECTURES.get(stated, stated)
    for key in [key for key in metadata if key.startswith(f"{stated}.")]:
        name = key.removeprefix(f"{stated}.")
        metadata.setdefault(f"{architecture}.{_KEYS.get(name, name)}", metadata.pop(key))
    _name_pre_tokenizer(metadata, architecture)


def _put(tensors: dict[str, Tensor], name: str, tensor: Tensor) -> None:
    tensors.setdefault(name, replace(tensor, name=name))


def _rename(tensors: dict[str, Tensor], endings: dict[str, str]) -> None:
    for old, new in endings.items():
        for name in [name for name in tensors if name.endswith(old)]:
            _put(tensors, name.removesuffix(old) + new, tensors.pop(name))


def _name_pre_tokenizer(metadata: dict[str, Any], architecture: str) -> None:
    tokens = metadata.get("tokenizer.ggml.tokens")
    if str(metadata.get("tokenizer.ggml.pre", "")) not in ("", "default") or not isinstance(tokens, list):
        return
    if architecture == "llama" and "<|eot_id|>" in tokens:
        metadata["tokenizer.ggml.pre"] = "llama-bpe"
    elif architecture in _PRE_TOKENIZERS:
        metadata["tokenizer.ggml.pre"] = _PRE_TOKENIZERS[architecture]


def _complete_gemma3(metadata: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Keys that its own engine never needed are missing, and the tokens go on past the embedding table."""
    signs = ("gemma3.mm.tokens_per_image", "gemma3.rope.local.freq_base", "tokenizer.ggml.add_padding_token")
    if not any(key in metadata for key in signs) and "gemma3.attention.layer_norm_rms_epsilon" in metadata:
        return
    metadata.setdefault("gemma3.attention.layer_norm_rms_epsilon", 1e-6)
    metadata.setdefault("tokenizer.ggml.add_space_prefix", False)
    if np.array_equal(metadata.get("gemma3.context_length", 0), 131072):  # the 4B, 12B and 27B
        metadata.setdefault("gemma3.rope.scaling.factor", 8.0)
    for key in ("tokenizer.ggml.tokens", "tokenizer.ggml.scores", "tokenizer.ggml.token_type"):
        if "token_embd.weight" in tensors and isinstance(metadata.get(key), list | np.ndarray):
            metadata[key] = metadata[key][: tensors["token_embd.weight"].shape[0]]


def _complete_lfm2(metadata: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """The final norm has the usual name, and `feed_forward_length` may be the figure from before LFM2's rounding."""
    _put(tensors, "token_embd_norm.weight", tensors.pop("output_norm.weight"))
    if gate := tensors.get("blk.0.ffn_gate.weight"):
        metadata[f"{metadata['general.architecture']}.feed_forward_length"] = gate.shape[0]


def _glm_as_deepseek2(metadata: dict[str, Any]) -> None:
    """GLM-4.7-Flash. Its `key_length` and `value_length` are a head's, and the `_mla` ones the latent's."""
    for part in ("key", "value"):
        metadata.pop(f"glm4moelite.attention.{part}_length_mla", None)
    metadata.setdefault("glm4moelite.expert_gating_func", 2)  # sigmoid
    metadata["tokenizer.ggml.pre"] = "glm4"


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
