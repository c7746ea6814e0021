"""The plain transformer, `llama`, and the families that differ from it in a few lines."""

import functools

import numpy as np

from dotspec.kernels.elementwise import scale_by_position
from dotspec.kernels.tape import Tape
from dotspec.kv_cache import Layout
from dotspec.models.base import Model
from dotspec.nn.experts import Experts, RoutedExperts
from dotspec.nn.layers import (
    Attention,
    Block,
    FeedForward,
    Layer,
    Norm,
    key_width,
    layer_value,
    read_attention,
    sliding_window,
)
from dotspec.nn.rope import Positions, no_rope, read_rope
from dotspec.nn.weights import Weights


class Llama(Model):
    """With `expert_count` it is Mixtral."""

    adjacent_rope = True  # the converter permutes llama's query and key rows
    normed_heads = False
    ffn_norm_name = "ffn_norm"

    def read_block(self, weights: Weights, index: int, layout: Layout) -> Block:
        return Block(
            Norm.read(weights, "attn_norm"),
            self.read_mixer(weights, index, layout),
            Norm.read(weights, self.ffn_norm_name),
            self.read_ffn(weights, index),
        )

    def read_mixer(self, weights: Weights, index: int, layout: Layout) -> Layer:
        return self.read_attention(weights, index, layout)

    def read_attention(self, weights: Weights, index: int, layout: Layout) -> Attention:
        rope = self.read_rope(weights, index)
        return read_attention(
            weights, index, layout, rope, normed=self.normed_heads, window=self.window(weights, index)
        )

    def read_rope(self, weights: Weights, index: int) -> Positions:
        return read_rope(weights, key_width(weights, index), adjacent=self.adjacent_rope)

    def window(self, weights: Weights, index: int) -> int:
        return 0

    def read_ffn(self, weights: Weights, index: int) -> Layer:
        if weights.file.integer("expert_count", 0, minimum=0):
            return RoutedExperts(weights, Experts(weights))
        return FeedForward(weights, layer_value(weights, "feed_forward_length", index))


class SmolLM3(Llama):
    """Every fourth layer has no rope."""

    def read_rope(self, weights: Weights, index: int) -> Positions:
        has_rope = weights.file.per_layer("attention.rope_pattern", index + 1, int(index % 4 != 3))[index]
        return super().read_rope(weights, index) if has_rope else no_rope


class Mistral3(Llama):
    """Past the trained context its queries grow, which keeps attention as sharp over more keys."""

    def read_attention(self, weights: Weights, index: int, layout: Layout) -> Attention:
        attention = super().read_attention(weights, index, layout)
        if growth := weights.file.number("attention.temperature_scale", 0):
            trained = weights.file.integer("rope.scaling.original_context_length")
            attention.q_rope = functools.partial(_tempered, attention.q_rope, growth, trained)
        return attention


def _tempered(rope: Positions, growth: float, trained: int, tape: Tape, q: np.ndarray) -> np.ndarray:
    return scale_by_position(tape, rope(tape, q), growth, trained)


class Phi3(Llama):
    """Phi-3 and Phi-4. `ffn_up` holds the gate's rows too, and a window applies to every layer."""

    adjacent_rope = False

    def window(self, weights: Weights, index: int) -> int:
        return sliding_window(weights, index, period=0)

    def read_ffn(self, weights: Weights, index: int) -> Layer:
        return FeedForward(weights, layer_value(weights, "feed_forward_length", index), fused=True)


class Qwen2(Llama):
    """Also the text of Qwen2-VL. Its rope has sections for time, height and width, and in text all are the position."""

    adjacent_rope = False


class Qwen3(Qwen2):
    """Dense or with experts, and also the text of Qwen3-VL."""

    normed_heads = True
