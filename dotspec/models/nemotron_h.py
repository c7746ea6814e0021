"""NVIDIA's Nemotron-H, dense (`nemotron_h`) and with experts (`nemotron_h_moe`).

A trunk block has a single branch: Mamba-2, attention without rope, or a feed-forward network with a squared ReLU. The
MTP block is the usual pair, of attention and experts.
"""

from dataclasses import dataclass

import numpy as np

from dotspec.kernels.elementwise import Op, copy
from dotspec.kernels.tape import Tape
from dotspec.kv_cache import Layout
from dotspec.models.base import Model
from dotspec.nn.experts import Experts, GroupedRouter, RoutedExperts
from dotspec.nn.layers import Block, FeedForward, Layer, Linear, Norm, has_attention, read_attention
from dotspec.nn.recurrent import Mamba2
from dotspec.nn.rope import no_rope
from dotspec.nn.weights import Weights


@dataclass
class SingleBranch:
    norm: Norm
    mixer: Layer

    def __call__(self, tape: Tape, x: np.ndarray) -> None:
        self.mixer(tape, self.norm(tape, x), add_to=x)


class LatentExperts(Experts):
    """Experts that work in a narrower space than the residual stream."""

    def __init__(self, weights: Weights, router: GroupedRouter, latent: int) -> None:
        super().__init__(weights, router, Op.SQUARED_RELU, latent)
        self.narrow = Linear(weights, "ffn_latent_down", latent)
        self.widen = Linear(weights, "ffn_latent_up", weights.dim, latent)
        self.zeros = np.zeros(latent, np.float32)

    def __call__(self, tape: Tape, x: np.ndarray, logits: np.ndarray, add_to: np.ndarray) -> np.ndarray:
        total = copy(tape, self.zeros, tape.empty(len(x), len(self.zeros)))
        return self.widen(tape, super().__call__(tape, self.narrow(tape, x), logits, total), add_to)


def read_experts(weights: Weights) -> RoutedExperts:
    router = GroupedRouter(weights, sigmoid=True)
    latent = weights.file.integer("moe_latent_size", 0, minimum=0)
    experts = LatentExperts(weights, router, latent) if latent else Experts(weights, router, Op.SQUARED_RELU)
    shared_width = weights.file.integer("expert_shared_feed_forward_length")
    return RoutedExperts(weights, experts, FeedForward(weights, shared_width, Op.SQUARED_RELU, "_shexp"))


class NemotronH(Model):
    def read_block(self, weights: Weights, index: int, layout: Layout) -> Block | SingleBranch:
        norm = Norm.read(weights, "attn_norm")
        if index < weights.file.trunk_blocks:
            return SingleBranch(norm, self.read_branch(weights, index, layout))
        attention = read_attention(weights, index, layout, no_rope)
        return Block(norm, attention, Norm.read(weights, "post_attention_norm"), read_experts(weights))

    def read_branch(self, weights: Weights, index: int, layout: Layout) -> Layer:
        if weights.has("ffn_gate_inp"):
            return read_experts(weights)
        if weights.has("ffn_up"):  # the converter may give such a block a feed_forward_length of 0
            return FeedForward(weights, weights.tensor("ffn_up").shape[0], Op.SQUARED_RELU)
        if has_attention(weights, index):
            return read_attention(weights, index, layout, no_rope)
        return Mamba2(weights, layout)
