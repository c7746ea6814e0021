"""The plain transformers: `llama`, `smollm3`, `qwen2`, `qwen3` and `qwen3moe`."""

import numpy as np

from dotspec.kernels.tape import Tape
from dotspec.kv_cache import Layout
from dotspec.models.base import Model
from dotspec.nn.experts import Experts
from dotspec.nn.layers import Block, FeedForward, Layer, Linear, Norm, Rope, layer_value, read_attention
from dotspec.nn.weights import Weights


class Llama(Model):
    adjacent_rope = True  # the converter permutes llama's query and key rows
    normed_heads = False

    def read_block(self, weights: Weights, index: int, layout: Layout) -> Block:
        return Block(
            Norm.read(weights, "attn_norm"),
            read_attention(weights, index, layout, normed=self.normed_heads, adjacent=self.adjacent_rope),
            Norm.read(weights, "ffn_norm"),
            self.read_ffn(weights, index),
        )

    def read_ffn(self, weights: Weights, index: int) -> Layer:
        dense = not weights.file.integer("expert_count", 0, minimum=0)
        weights.require(dense, "it has expert_count, and Mixtral-style experts are not supported")
        return FeedForward(weights, layer_value(weights, "feed_forward_length", index))


class SmolLM3(Llama):
    def read_block(self, weights: Weights, index: int, layout: Layout) -> Block:
        block = super().read_block(weights, index, layout)
        if not weights.file.per_layer("attention.rope_pattern", index + 1, int((index + 1) % 4 != 0))[index]:
            block.mixer.rope = Rope(weights, 0, 2)  # type: ignore[attr-defined]
        return block


class Qwen2(Llama):
    adjacent_rope = False


class Qwen3(Qwen2):
    normed_heads = True


class RoutedExperts:
    def __init__(self, weights: Weights) -> None:
        self.experts = Experts(weights)
        self.router = Linear(weights, "ffn_gate_inp", self.experts.count)

    def __call__(self, tape: Tape, x: np.ndarray, add_to: np.ndarray | None = None) -> np.ndarray:
        assert add_to is not None  # experts only ever add
        return self.experts(tape, x, self.router(tape, x), add_to)


class Qwen3Moe(Qwen3):
    def read_ffn(self, weights: Weights, index: int) -> Layer:
        return RoutedExperts(weights)
