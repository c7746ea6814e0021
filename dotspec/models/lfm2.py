"""Liquid's LFM2, dense (`lfm2`) and with experts (`lfm2moe`). Most layers mix tokens with a gated short convolution."""

import numpy as np

from dotspec.kernels.elementwise import Op, combine
from dotspec.kernels.tape import Tape
from dotspec.kv_cache import Layout
from dotspec.models.llama import Qwen3
from dotspec.nn.experts import Experts, GroupedRouter, RoutedExperts
from dotspec.nn.layers import FeedForward, Layer, Linear, has_attention, layer_value, project, sliding_window
from dotspec.nn.recurrent import Convolution
from dotspec.nn.weights import Weights


class ShortConvolution:
    """out_proj(c * convolve(b * v)), where b, c and v are projections of the input."""

    def __init__(self, weights: Weights, layout: Layout) -> None:
        self.in_proj = Linear(weights, "shortconv.in_proj", [weights.dim] * 3)
        self.convolution = Convolution(weights, layout, "shortconv.conv", "shortconv.l_cache", weights.dim, silu=False)
        self.out_proj = Linear(weights, "shortconv.out_proj", weights.dim)

    def __call__(self, tape: Tape, x: np.ndarray, add_to: np.ndarray | None = None) -> np.ndarray:
        b, c, v = project(tape, x, self.in_proj)
        mixed = self.convolution(tape, combine(tape, Op.MULTIPLY, b, v))
        return self.out_proj(tape, combine(tape, Op.MULTIPLY, mixed, c), add_to)


class Lfm2(Qwen3):
    output_norm_name = "token_embd_norm"  # a misnomer that llama.cpp keeps

    def read_mixer(self, weights: Weights, index: int, layout: Layout) -> Layer:
        if has_attention(weights, index):
            return self.read_attention(weights, index, layout)
        return ShortConvolution(weights, layout)

    def window(self, weights: Weights, index: int) -> int:
        return sliding_window(weights, index, period=0)


class Lfm2Moe(Lfm2):
    def read_ffn(self, weights: Weights, index: int) -> Layer:
        if index < weights.file.integer("leading_dense_block_count", 0, minimum=0):
            return FeedForward(weights, layer_value(weights, "feed_forward_length", index))
        return RoutedExperts(weights, Experts(weights, GroupedRouter(weights, sigmoid=True, normalise=True)))
