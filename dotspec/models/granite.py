"""IBM's Granite (`granite`, `granitemoe`, `granitehybrid`): `llama` with four scalars, and Mamba-2 in most layers of
the hybrid.

Two of the scalars cost nothing at run time. A block adds r times each branch to the residual stream. We keep the
stream divided by r, so blocks add their branches as they are, and only the epsilon of the norms that read it changes.
The logits' divisor goes into the final norm.
"""

import numpy as np

from dotspec.kernels.tape import Backend
from dotspec.kv_cache import Layout
from dotspec.models.llama import Llama
from dotspec.nn.experts import Experts, RoutedExperts
from dotspec.nn.layers import Attention, FeedForward, Layer, has_attention
from dotspec.nn.recurrent import Mamba2
from dotspec.nn.rope import Positions, no_rope
from dotspec.nn.weights import Weights


class Granite(Llama):
    def __init__(self, weights: Weights, backend: Backend) -> None:
        super().__init__(weights, backend)
        file = weights.file
        residual_scale = file.number("residual_scale", 1) or 1
        self.embedding_scale = (file.number("embedding_scale", 1) or 1) / residual_scale
        for norm in [self.output_norm, *(norm for block in self.blocks for norm in (block.mixer_norm, block.ffn_norm))]:
            norm.eps /= residual_scale**2
        self.output_norm.weight /= file.number("logit_scale", 1) or 1

    def embed(self, tokens: list[int]) -> list[np.ndarray]:
        return [self.embedding.rows(tokens) * self.embedding_scale]

    def read_attention(self, weights: Weights, index: int, layout: Layout) -> Attention:
        attention = super().read_attention(weights, index, layout)
        attention.scale = weights.file.number("attention.scale", 0) or attention.scale
        return attention

    def read_rope(self, weights: Weights, index: int) -> Positions:
        has_rope = weights.file.flag("rope.scaling.finetuned", True)  # llama.cpp borrows this key as the switch
        return super().read_rope(weights, index) if has_rope else no_rope

    def read_ffn(self, weights: Weights, index: int) -> Layer:
        if not weights.has("ffn_up_shexp"):
            return super().read_ffn(weights, index)
        shared = FeedForward(weights, weights.file.integer("expert_shared_feed_forward_length"), suffix="_shexp")
        return RoutedExperts(weights, Experts(weights), shared)


class GraniteHybrid(Granite):
    def read_mixer(self, weights: Weights, index: int, layout: Layout) -> Layer:
        return self.read_attention(weights, index, layout) if has_attention(weights, index) else Mamba2(weights, layout)
