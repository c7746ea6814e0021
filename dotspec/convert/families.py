"""Which checkpoint tensor becomes which GGUF tensor, and which settings become which keys.

Most tensors are only renamed. The exceptions follow llama.cpp, so that either engine opens the result:

- llama and smollm3: query and key rows are interleaved, because its rope turns adjacent pairs.
- Qwen3.5: norms get the 1 that transformers adds at run time, `A_log` becomes -exp(A_log), and value heads are
  reordered so that head h reads key head h mod Hk. The MTP head becomes an extra block after the trunk.

The plan is driven by config.json. A tensor that it calls for and the checkpoint lacks is an error, and so is one left
over, which would have changed the math.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dotspec.convert.checkpoint import Config, Stored
from dotspec.errors import ModelError

ARCHITECTURES = {  # by config.json's model_type
    "llama": "llama",
    "smollm3": "smollm3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_5": "qwen35",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe": "qwen35moe",
    "qwen3_5_moe_text": "qwen35moe",
}
ROTATION_MANIFEST = "hadamard_packing.json"
_TEXT_PREFIX = re.compile(r"^(model\.)?(language_model\.)?")
_IGNORED = re.compile(r"^visual\.|\.rotary_emb\.inv_freq$")


@dataclass(frozen=True)
class Planned:
    name: str
    shape: tuple[int, ...]
    slabs: Iterable[np.ndarray]  # float32 rows in order, read only when iterated


def architecture(config: Config) -> str:
    kind = str(config.values.get("model_type"))
    if kind not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise config.refuse(f"model_type is {kind!r}, not one of {known}. Use a published GGUF of this model")
    if "quantization_config" in config.values:
        raise config.refuse("its weights are already quantized. Convert the original BF16 or F16 model")
    if config.path.with_name(ROTATION_MANIFEST).exists():
        raise config.refuse(f"by {ROTATION_MANIFEST} its weights are rotated, which is not supported")
    return ARCHITECTURES[kind]


class Plan:
    """The GGUF file to be: `keys` (without the architecture's prefix) and `tensors`. Making it reads no weights."""

    def __init__(self, config: Config, stored: dict[str, Stored]) -> None:
        self.architecture = architecture(config)
        self.keys: dict[str, Any] = {}
        self.tensors: list[Planned] = []
        self._left = {_TEXT_PREFIX.sub("", name): tensor for name, tensor in stored.items()}
        self._hybrid = self.architecture.startswith("qwen35")
        self._is_llama = self.architecture in ("llama", "smollm3")
        tied = config.values.get("tie_word_embeddings")  # a multimodal model's outer setting wins
        self.config = config = config.merged("text_config")
        if config.values.get("hidden_act", "silu") != "silu" or config.values.get("use_sliding_window"):
            raise config.refuse("an activation other than silu, or a sliding window, is not part of this architecture")

        self.vocab = config.size("vocab_size")
        self._width = config.size("hidden_size")
        self._heads = config.size("num_attention_heads")
        self._kv_heads = config.size("num_key_value_heads", self._heads)
        self._head_width = config.size("head_dim", self._width // self._heads)
        self._take("embed_tokens.weight", "token_embd.weight", (self.vocab, self._width))
        self._norm("norm", "output_norm", self._width)
        if tied or (config.values.get("tie_word_embeddings") and "lm_head.weight" not in self._left):
            self._left.pop("lm_head.weight", None)
        else:
            self._linear("lm_head", "output", self.vocab, self._width)

        layers = config.size("num_hidden_layers")
        recurrent = []
        for layer in range(layers):
            recurrent.append(self._hybrid and f"layers.{layer}.linear_attn.A_log" in self._left)
            self._block(f"layers.{layer}", f"blk.{layer}", recurrent[-1])
        heads = self._mtp_head(layers) if self._hybrid else 0
        self._rope()
        if left := [name for name in self._left if not _IGNORED.search(name)]:
            raise ModelError(
                f"{config.path.parent} has tensors that a {self.architecture} file has no place for: "
                f"{', '.join(left[:5])}. Convert the original model, with any adapter merged in."
            )

        self.keys |= {
            "block_count": layers + heads,
            "context_length": config.size("max_position_embeddings"),
            "embedding_length": self._width,
            "attention.head_count": self._heads,
            "attention.head_count_kv": self._kv_heads,
            "attention.key_length": self._head_width,
            "attention.value_length": self._head_width,
            "attention.layer_norm_rms_epsilon": config.number("rms_norm_eps", 1e-6),
        }
        if heads:
            self.keys["nextn_predict_layers"] = heads
        if self.architecture == "smollm3":
            self.keys["attention.rope_pattern"] = _rope_pattern(config, layers)
        if self._hybrid:
            interval = self.keys["full_attention_interval"] = [*recurrent, False].index(False) + 1
            if recurrent != [(layer + 1) % interval != 0 for layer in range(layers)]:
                self.keys["attention.recurrent_layers"] = recurrent + [False] * heads

    # Parts of the network. `source` and `target` are the part's name in the checkpoint and in the GGUF file.

    def _block(self, source: str, target: str, recurrent: bool) -> None:
        self._norm(f"{source}.input_layernorm", f"{target}.attn_norm", self._width)
        if recurrent:
            self._delta_net(f"{source}.linear_attn", target)
        else:
            self._attention(f"{source}.self_attn", target)
        ffn_norm = "post_attention_norm" if self._hybrid else "ffn_norm"
        self._norm(f"{source}.post_attention_layernorm", f"{target}.{ffn_norm}", self._width)
        if self.architecture == "qwen35moe":
            self._experts(f"{source}.mlp", target)
        else:
            inner = self.keys["feed_forward_length"] = self.config.size("intermediate_size")
            self._feed_forward(f"{source}.mlp", target, inner)

    def _attention(self, source: str, target: str) -> None:
        width = self._width
        head = self._head_width
        queries = self._heads * head
        keys = self._kv_heads * head
        gated = 2 if self._hybrid else 1  # each query head is followed by its output gate
        for part, size in (("q", gated * queries), ("k", keys)):
            rows = self._interleaved(f"{source}.{part}_proj.weight", size) if self._is_llama else None
            self._linear(f"{source}.{part}_proj", f"{target}.attn_{part}", size, width, rows=rows)
            if self._hybrid or self.architecture == "qwen3":
                self._norm(f"{source}.{part}_norm", f"{target}.attn_{part}_norm", head)
        self._linear(f"{source}.v_proj", f"{target}.attn_v", keys, width)
        self._linear(f"{source}.o_proj", f"{target}.attn_output", width, queries)

    def _interleaved(self, source: str, size: int) -> np.ndarray:
        """In each head, rows i and i + D/2 become rows 2i and 2i + 1."""
        self._check(source, (size, self._width))
        if self._head_width % 2:
            raise self.config.refuse("rope needs heads of even width")
        return np.arange(size).reshape(-1, 2, self._head_width // 2).swapaxes(1, 2).ravel()

    def _delta_net(self, source: str, target: str) -> None:
        size = self.config.size
        width = self._width
        key_heads = size("linear_num_key_heads")
        value_heads = size("linear_num_value_heads")
        state = size("linear_key_head_dim")
        taps = size("linear_conv_kernel_dim")
        if size("linear_value_head_dim") != state or value_heads % key_heads:
            raise self.config.refuse("DeltaNet's value heads must be a multiple of its key heads, and as wide")
        inner = value_heads * state
        first_value = 2 * key_heads * state
        channels = first_value + inner
        self._check(f"{source}.in_proj_qkv.weight", (channels, width))
        self.keys |= {
            "ssm.conv_kernel": taps,
            "ssm.state_size": state,
            "ssm.group_count": key_heads,
            "ssm.time_step_rank": value_heads,
            "ssm.inner_size": inner,
        }

        # With r value heads to a key head, head g·r + j moves to j·Hk + g.
        heads = np.arange(value_heads).reshape(key_heads, -1).T.ravel()
        values = (heads[:, None] * state + np.arange(state)).ravel()
        qkv = np.concatenate([np.arange(first_value), first_value + values])
        self._linear(f"{source}.in_proj_qkv", f"{target}.attn_qkv", channels, width, rows=qkv)
        self._linear(f"{source}.in_proj_z", f"{target}.attn_gate", inner, width, rows=values)
        self._linear(f"{source}.in_proj_a", f"{target}.ssm_alpha", value_heads, width, rows=heads)
        self._linear(f"{source}.in_proj_b", f"{target}.ssm_beta", value_heads, width, rows=heads)
        self._take(f"{source}.conv1d.weight", f"{target}.ssm_conv1d.weight", (channels, taps), rows=qkv)
        self._take(f"{source}.dt_bias", f"{target}.ssm_dt.bias", (value_heads,), lambda x: x[:, heads])
        self._take(f"{source}.A_log", f"{target}.ssm_a", (value_heads,), lambda x: -np.exp(x[:, heads]))
        self._take(f"{source}.norm.weight", f"{target}.ssm_norm.weight", (state,))  # the one norm without the 1
        self._take(f"{source}.out_proj.weight", f"{target}.ssm_out.weight", (width, inner), lambda x: x[:, values])

    def _feed_forward(self, source: str, target: str, inner: int, suffix: str = "") -> None:
        self._linear(f"{source}.gate_proj", f"{target}.ffn_gate{suffix}", inner, self._width)
        self._linear(f"{source}.up_proj", f"{target}.ffn_up{suffix}", inner, self._width)
        self._linear(f"{source}.down_proj", f"{target}.ffn_down{suffix}", self._width, inner)

    def _experts(self, source: str, target: str) -> None:
        size = self.config.size
        width = self._width
        count = size("num_experts")
        inner = size("moe_intermediate_size")
        shared = size("shared_expert_intermediate_size")
        self.keys |= {
            "expert_count": count,
            "expert_used_count": size("num_experts_per_tok"),
            "expert_feed_forward_length": inner,
            "expert_shared_feed_forward_length": shared,
        }
        self._linear(f"{source}.gate", f"{target}.ffn_gate_inp", count, width)
        self._take(f"{source}.shared_expert_gate.weight", f"{target}.ffn_gate_inp_shexp.weight", (width,))
        self._feed_forward(f"{source}.shared_expert", target, shared, "_shexp")

        shapes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
        slabs: dict[str, Iterable[np.ndarray]] = {}
        if f"{source}.experts.gate_up_proj" in self._left:  # already stacked, each expert's gate rows first
            fused = self._pop(f"{source}.experts.gate_up_proj", (count, 2 * inner, width))
            rows = np.arange(count * 2 * inner).reshape(count, 2, inner)
            slabs["gate"] = fused.slabs(rows[:, 0].ravel())
            slabs["up"] = fused.slabs(rows[:, 1].ravel())
            slabs["down"] = self._pop(f"{source}.experts.down_proj", (count, width, inner)).slabs()
        else:
            for part, shape in shapes.items():
                experts = [self._pop(f"{source}.experts.{i}.{part}_proj.weight", shape) for i in range(count)]
                slabs[part] = itertools.chain.from_iterable(map(Stored.slabs, experts))
        for part, shape in shapes.items():
            self.tensors.append(Planned(f"{target}.ffn_{part}_exps.weight", (count, *shape), slabs[part]))

    def _mtp_head(self, layers: int) -> int:
        """Add the head's blocks, and count them. Many fine-tunes declare a head and have none, so tensors decide."""
        count = len({name.split(".")[2] for name in self._left if name.startswith("mtp.layers.")})
        common = {name: t for name, t in self._left.items() if re.match(r"mtp\.(?!layers\.)", name)}
        for index in range(count):
            target = f"blk.{layers + index}"
            self._block(f"mtp.layers.{index}", target, recurrent=False)
            self._left |= common  # the checkpoint has these once, and GGUF has them in every block
            self._linear("mtp.fc", f"{target}.nextn.eh_proj", self._width, 2 * self._width)
            self._norm("mtp.pre_fc_norm_embedding", f"{target}.nextn.enorm", self._width)
            self._norm("mtp.pre_fc_norm_hidden", f"{target}.nextn.hnorm", self._width)
            self._norm("mtp.norm", f"{target}.nextn.shared_head_norm", self._width)
        return count

    def _rope(self) -> None:
        rope = self.config.merged("rope_scaling").merged("rope_parameters")  # before and since transformers 5
        base = rope.number("rope_theta", 10000.0)
        turned = int(self._head_width * (rope.number("partial_rotary_factor", 0.25) if self._hybrid else 1))
        if turned % 2 or not 0 < turned <= self._head_width:
            raise rope.refuse(f"head_dim and partial_rotary_factor make rope turn {turned} values of each head")
        self.keys |= {"rope.freq_base": base, "rope.dimension_count": turned}
        if self._hybrid:
            sections = rope.values.get("mrope_section", [11, 11, 10])
            if not isinstance(sections, list) or not all(type(n) is int and 0 <= n <= 4096 for n in sections):
                raise rope.refuse(f"mrope_section is {sections!r}; expected a list of sizes")
            self.keys["rope.dimension_sections"] = [*sections, 0, 0, 0, 0][:4]

        kind = rope.values.get("rope_type", rope.values.get("type", "default"))
        if kind == "llama3" and self._is_llama:
            self.tensors.append(Planned("rope_freqs.weight", (turned // 2,), [_llama3_divisors(rope, base, turned)]))
        elif kind != "default":
            raise rope.refuse(f"rope scaling of type {kind!r} is not converted. Use a published GGUF of this model")

    # Single tensors

    def _linear(self, source: str, target: str, outputs: int, inputs: int, rows: np.ndarray | None = None) -> None:
        self._take(f"{source}.weight", f"{target}.weight", (outputs, inputs), rows=rows)
        if f"{source}.bias" in self._left:
            self._take(f"{source}.bias", f"{target}.bias", (outputs,), lambda x: x if rows is None else x[:, rows])

    def _norm(self, source: str, target: str, size: int) -> None:
        self._take(f"{source}.weight", f"{target}.weight", (size,), lambda x: x + 1 if self._hybrid else x)

    def _take(
        self,
        source: str,
        target: str,
        shape: tuple[int, ...],
        change: Callable[[np.ndarray], np.ndarray] = np.asarray,
        rows: np.ndarray | None = None,
    ) -> None:
        """Plan one tensor: its `rows` in that order, each slab passed through `change`. A vector is one row."""
        self.tensors.append(Planned(target, shape, map(change, self._pop(source, shape).slabs(rows))))

    def _pop(self, source: str, shape: tuple[int, ...]) -> Stored:
        self._check(source, shape)
        return self._left.pop(source)

    def _check(self, source: str, shape: tuple[int, ...]) -> None:
        """Axes of 1 do not count. Sizes from config.json pass this check before any array of that size is made."""
        if source not in self._left:
            raise ModelError(f"{self.config.path.parent} lacks the tensor {source}. Download all of its safetensors.")
        found = self._left[source].shape
        if [n for n in found if n != 1] != [n for n in shape if n != 1] or found[-1:] != shape[-1:]:
            raise self.config.refuse(f"it gives {source} the shape {shape}, and the checkpoint has {found}")


def _rope_pattern(config: Config, layers: int) -> list[bool]:
    """Whether each layer has rope. Despite its name, `no_rope_layers` holds 1 for those that do."""
    interval = config.size("no_rope_layer_interval", 4)
    flags = config.values.get("no_rope_layers", [(layer + 1) % interval != 0 for layer in range(layers)])
    if not isinstance(flags, list) or len(flags) < layers or not all(flag in (0, 1) for flag in flags):
        raise config.refuse(f"no_rope_layers is {flags!r}; expected 0 or 1 for each of {layers} layers")
    return [bool(flag) for flag in flags[:layers]]


def _llama3_divisors(rope: Config, base: float, width: int) -> np.ndarray:
    """Llama 3 slows its long waves by `factor`, leaves the short ones alone, and blends between the two."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    turns = rope.size("original_max_position_embeddings") * base ** (-np.arange(0, width, 2) / width) / (2 * math.pi)
    kept = np.interp(turns, [low, high], [0, 1])
    return (1 / (kept + (1 - kept) / rope.number("factor"))).astype(np.float32)[None]
