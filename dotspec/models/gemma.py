"""Gemma 2 and Gemma 3 (`gemma2`, `gemma3`), text only.

A block has a norm after each branch as well as before it, and most layers see a sliding window.
"""

import math

import numpy as np

from dotspec.kernels.elementwise import Op, combine
from dotspec.kernels.tape import Backend, Tape
from dotspec.kv_cache import Layout
from dotspec.models.base import Model
from dotspec.nn.layers import Attention, FeedForward, Norm, key_width, layer_value, read_attention, sliding_window
from dotspec.nn.rope import Rope, read_rope
from dotspec.nn.weights import Weights


class GemmaBlock:
    def __init__(self, weights: Weights, index: int, attention: Attention) -> None:
        self.attn_norm = Norm.read(weights, "attn_norm")
        self.attention = attention
        self.post_attention_norm = Norm.read(weights, "post_attention_norm")
        self.ffn_norm = Norm.read(weights, "ffn_norm")
        self.ffn = FeedForward(weights, layer_value(weights, "feed_forward_length", index), Op.GELU)
        self.post_ffw_norm = Norm.read(weights, "post_ffw_norm")

    def __call__(self, tape: Tape, x: np.ndarray) -> None:
        combine(tape, Op.ADD, x, self.post_attention_norm(tape, self.attention(tape, self.attn_norm(tape, x))))
        combine(tape, Op.ADD, x, self.post_ffw_norm(tape, self.feed_forward(tape, x)))

    def feed_forward(self, tape: Tape, x: np.ndarray) -> np.ndarray:
        return self.ffn(tape, self.ffn_norm(tape, x))


class Gemma(Model):
    """What all generations share: embeddings are scaled up, and logits may be soft-capped."""

    default_softcap = 0

    def __init__(self, weights: Weights, backend: Backend) -> None:
        self.softcap = weights.file.number("final_logit_softcapping", self.default_softcap)
        super().__init__(weights, backend)

    def embed(self, tokens: list[int]) -> list[np.ndarray]:
        return [self.embedding.rows(tokens) * math.sqrt(self.dim)]

    def logits(self, hidden: np.ndarray) -> np.ndarray:
        logits = self.output(hidden)
        if self.softcap:
            logits /= self.softcap
            np.tanh(logits, out=logits)
            logits *= self.softcap
        return logits


class Gemma2(Gemma):
    default_softcap = 30

    def read_block(self, weights: Weights, index: int, layout: Layout) -> GemmaBlock:
        window = sliding_window(weights, index, period=2, default=4096)
        rope = read_rope(weights, key_width(weights, index))
        attention = read_attention(weights, index, layout, rope, window=window)
        attention.softcap = weights.file.number("attn_logit_softcapping", 50)
        _scale_as_27b(weights, attention, layers=46)
        return GemmaBlock(weights, index, attention)


class Gemma3(Gemma):
    def read_block(self, weights: Weights, index: int, layout: Layout) -> GemmaBlock:
        window = sliding_window(weights, index, period=6)
        width = key_width(weights, index)
        if window:  # such a layer has its own base, and is never stretched
            rope = Rope(weights, width, weights.file.number("rope.freq_base_swa", 1e4))
        else:
            rope = read_rope(weights, width, base=1e6)
        attention = read_attention(weights, index, layout, rope, normed=True, window=window)
        _scale_as_27b(weights, attention, layers=62)
        return GemmaBlock(weights, index, attention)


def _scale_as_27b(weights: Weights, attention: Attention, layers: int) -> None:
    """The 27B models scale their scores by another width than a head's. No key says so, so their depth must."""
    if weights.file.trunk_blocks == layers:
        attention.scale = (weights.dim / attention.heads) ** -0.5
