"""DeepSeek-V3/R1 and GLM-4.7-Flash (`deepseek2`): latent attention, and experts chosen in groups.

The cache holds one small *latent* per token in place of every head's keys and values. Queries are carried into that
latent space, attention runs there with a single KV head, and each head's result is carried back out.
"""

import math

import numpy as np
from gguf import GGMLQuantizationType

from dotspec.gguf_loader import Tensor
from dotspec.kernels.attention import WIDEST_HEAD, attend, remember
from dotspec.kernels.elementwise import copy
from dotspec.kernels.matmul import make_jobs, matmul
from dotspec.kernels.matrix import Matrix
from dotspec.kernels.tape import Tape
from dotspec.kv_cache import Layout
from dotspec.models.base import Model
from dotspec.nn.experts import Experts, GroupedRouter, RoutedExperts
from dotspec.nn.layers import (
    Block,
    FeedForward,
    Layer,
    Linear,
    Norm,
    head_width,
    layer_value,
    project,
    split_heads,
)
from dotspec.nn.rope import Rope
from dotspec.nn.weights import Weights


class LatentAttention:
    def __init__(self, weights: Weights, layout: Layout) -> None:
        file = weights.file
        self.heads = heads = file.integer("attention.head_count")
        self.rank = rank = head_width(weights, "attention.kv_lora_rank")
        turned = file.integer("rope.dimension_count", maximum=WIDEST_HEAD - rank)
        suffix = "_mla" if file.has_key("attention.key_length_mla") else ""
        key_width = file.integer(f"attention.key_length{suffix}", minimum=turned + 1)
        value_width = file.integer(f"attention.value_length{suffix}")
        self.plain = key_width - turned  # the part of a query that rope leaves alone

        self.q_up: tuple[Norm, Linear] | None = None
        if weights.has("attn_q_a"):
            q_rank = file.integer("attention.q_lora_rank")
            self.q = Linear(weights, "attn_q_a", q_rank)
            q_norm = Norm.read(weights, "attn_q_a_norm", q_rank)
            self.q_up = q_norm, Linear(weights, "attn_q_b", heads * key_width, q_rank)
        else:
            self.q = Linear(weights, "attn_q", heads * key_width)
        self.kv = Linear(weights, "attn_kv_a_mqa", rank + turned)
        self.kv_norm = Norm.read(weights, "attn_kv_a_norm", rank)
        if weights.has("attn_k_b"):
            self.k_b = weights.matrix("attn_k_b", heads, rank, self.plain)
            self.v_b = weights.matrix("attn_v_b", heads, value_width, rank)
            weights.ignore("attn_kv_b")
        else:
            self.k_b, self.v_b = self._split_legacy(weights, value_width)
        self.output = Linear(weights, "attn_output", weights.dim, heads * value_width)

        self.rope = Rope(weights, turned, file.number("rope.freq_base", 10000), adjacent=True)
        factor = self.rope.stretch(weights, linear=False, yarn=True)  # engines disagree on what linear means here
        self.scale = key_width**-0.5
        if factor != 1:
            self.scale *= (1 + file.number("rope.scaling.yarn_log_multiplier") * math.log(factor)) ** 2
        self.slot = layout.claim_attention(1, rank + turned, 0)  # the latent in the key is the value too

    def _split_legacy(self, weights: Weights, value_width: int) -> tuple[Matrix, Matrix]:
        """Older files keep both in `attn_kv_b`, with the key part the other way round."""
        both = weights.tensor("attn_kv_b", self.heads * (self.plain + value_width), self.rank)
        keys = both.floats().reshape(self.heads, -1, self.rank)[:, : self.plain].swapaxes(1, 2).copy()
        values = both.data.reshape(self.heads, self.plain + value_width, -1)[:, self.plain :]
        k_b = Tensor(f"{both.name}:k", GGMLQuantizationType.F32, keys.shape, keys.view(np.uint8))
        v_b = Tensor(f"{both.name}:v", both.type, (self.heads, value_width, self.rank), values, both.mapping)
        return weights.adopt(k_b), weights.adopt(v_b)

    def __call__(self, tape: Tape, x: np.ndarray, add_to: np.ndarray | None = None) -> np.ndarray:
        q, kv = project(tape, x, self.q, self.kv)
        self._write(tape, kv)
        q = split_heads(self.q_up[1](tape, self.q_up[0](tape, q)) if self.q_up else q, self.heads)
        latent = tape.empty(len(x), self.heads, self.slot.key_width)
        _per_head(tape, q[..., : self.plain], self.k_b, latent[..., : self.rank])
        self.rope(tape, copy(tape, q[..., self.plain :], latent[..., self.rank :]))
        mixed = tape.empty(len(x), self.heads, self.v_b.rows)
        _per_head(tape, attend(tape, latent, self.slot, self.scale, self.rank), self.v_b, mixed)
        return self.output(tape, mixed.reshape(len(x), -1), add_to)

    def remember(self, tape: Tape, x: np.ndarray) -> None:
        self._write(tape, self.kv(tape, x))

    def _write(self, tape: Tape, kv: np.ndarray) -> None:
        latent, turned = np.split(kv[:, None], [self.rank], axis=-1)
        self.kv_norm(tape, latent, out=latent)
        self.rope(tape, turned)
        remember(tape, kv[:, None], latent[..., :0], self.slot)


def _per_head(tape: Tape, x: np.ndarray, stack: Matrix, out: np.ndarray) -> None:
    """out[:, h] = stack[h] times x[:, h]."""
    jobs = np.array(make_jobs([(head, len(x)) for head in range(stack.count)]))
    matmul(tape, x.swapaxes(0, 1), [stack], [out.swapaxes(0, 1)], jobs=jobs)


def read_ffn(weights: Weights, index: int, sigmoid_by_default: bool) -> Layer:
    if index < weights.file.integer("leading_dense_block_count", 0, minimum=0):
        return FeedForward(weights, layer_value(weights, "feed_forward_length", index))
    experts = Experts(weights, GroupedRouter(weights, sigmoid=sigmoid_by_default))
    shared = FeedForward(weights, weights.file.integer("expert_shared_count") * experts.width, suffix="_shexp")
    return RoutedExperts(weights, experts, shared)


class DeepSeek2(Model):
    def read_block(self, weights: Weights, index: int, layout: Layout) -> Block:
        tempered = any(weights.file.has_key(f"attention.temperature_{part}") for part in ("scale", "length"))
        weights.require(not tempered, "attention temperature (Mistral Large) is not supported")
        is_glm = self.vocab_size == 154880 and weights.file.trunk_blocks in (47, 48)  # its early files omit the gating
        ffn = read_ffn(weights, index, sigmoid_by_default=is_glm)
        mixer = LatentAttention(weights, layout)
        return Block(Norm.read(weights, "attn_norm"), mixer, Norm.read(weights, "ffn_norm"), ffn)
