"""Qwen3.5 and 3.6, dense (`qwen35`) and with experts (`qwen35moe`).

Three blocks in four mix tokens with a gated delta net, a recurrence of fixed size. The fourth uses gated attention,
and so does the MTP block.
"""

import numpy as np

from dotspec.kernels.elementwise import Op, combine, sigmoid_twin
from dotspec.kernels.tape import Tape
from dotspec.kv_cache import Layout
from dotspec.models.base import Model
from dotspec.nn.experts import Experts
from dotspec.nn.layers import (
    Block,
    FeedForward,
    Layer,
    Linear,
    Norm,
    key_width,
    layer_value,
    project,
    read_attention,
    read_linears,
    split_heads,
)
from dotspec.nn.recurrent import Convolution, Recurrence
from dotspec.nn.rope import read_rope
from dotspec.nn.weights import Weights


class DeltaNet:
    grouped = False  # the converter reorders the value heads, so that head h reads key head h % key_heads

    def __init__(self, weights: Weights, layout: Layout) -> None:
        self.recurrence = recurrence = Recurrence(weights, layout, corrects=True, grouped=self.grouped)
        width = recurrence.key_width
        inner = recurrence.heads * width
        weights.require(recurrence.inner == inner, f"ssm.inner_size should be {inner}")
        reordered = weights.file.flag("ssm.v_head_reordered", True) or recurrence.heads == recurrence.key_heads
        weights.require(reordered, "ssm.v_head_reordered is false, and that order of value heads is not supported")
        self.projections = self.read_projections(weights)
        self.convolution = Convolution(weights, layout, "ssm_conv1d", "ssm.conv_kernel", recurrence.channels, silu=True)
        # Keys get length 1, and queries 1 / sqrt(width). Both are RMS norms with a constant weight.
        self.q_norm = Norm.scaling(1 / width, width, 1e-6 / width)
        self.k_norm = Norm.scaling(width**-0.5, width, 1e-6 / width)
        self.norm = Norm.read(weights, "ssm_norm", width)
        self.output = Linear(weights, "ssm_out", weights.dim, inner)

    def __call__(self, tape: Tape, x: np.ndarray, add_to: np.ndarray | None = None) -> np.ndarray:
        key_heads = self.recurrence.key_heads
        qkv, gate, beta, decay = self.inputs(tape, x)
        qkv = split_heads(self.convolution(tape, qkv), 2 * key_heads + self.recurrence.heads)
        q, k, v = np.split(qkv, [key_heads, 2 * key_heads], axis=1)
        mixed = self.recurrence(tape, self.q_norm(tape, q), self.k_norm(tape, k), v, decay, beta)
        gated = combine(tape, Op.SILU, gate, self.norm(tape, mixed).reshape(gate.shape))
        return self.output(tape, gated, add_to)

    # The steps in which Qwen3-Next differs.

    def read_projections(self, weights: Weights) -> list[Linear]:
        recurrence = self.recurrence
        wide = read_linears(weights, "attn_qkv_gate", {"attn_qkv": recurrence.channels, "attn_gate": recurrence.inner})
        return wide + read_linears(
            weights, "ssm_beta_alpha", {"ssm_beta": recurrence.heads, "ssm_alpha": recurrence.heads}
        )

    def inputs(self, tape: Tape, x: np.ndarray) -> list[np.ndarray]:
        return project(tape, x, *self.projections)


class ExpertsWithShared:
    """Routed experts, and one shared expert behind a sigmoid gate."""

    def __init__(self, weights: Weights) -> None:
        self.experts = Experts(weights)
        self.router = Linear(weights, "ffn_gate_inp", self.experts.count)
        self.shared_gate = Linear(weights, "ffn_gate_inp_shexp", 1)
        self.shared = FeedForward(weights, weights.file.integer("expert_shared_feed_forward_length"), suffix="_shexp")

    def __call__(self, tape: Tape, x: np.ndarray, add_to: np.ndarray | None = None) -> np.ndarray:
        logits, gate = project(tape, x, self.router, self.shared_gate)
        shared = self.shared(tape, x)
        tape.host(_scale_by_sigmoid, shared, gate)
        self.experts(tape, x, logits, add_to=shared)
        return shared if add_to is None else combine(tape, Op.ADD, add_to, shared)


def _scale_by_sigmoid(x: np.ndarray, gate: np.ndarray) -> None:
    x *= sigmoid_twin(gate)


class Qwen35(Model):
    delta_net = DeltaNet

    def read_block(self, weights: Weights, index: int, layout: Layout) -> Block:
        mixer: Layer
        if self.is_recurrent(weights, index):
            mixer = self.delta_net(weights, layout)
        else:
            rope = read_rope(weights, key_width(weights, index))
            mixer = read_attention(weights, index, layout, rope, normed=True, gated=True)
        ffn = self.read_ffn(weights, index)
        return Block(Norm.read(weights, "attn_norm"), mixer, Norm.read(weights, "post_attention_norm"), ffn)

    def read_ffn(self, weights: Weights, index: int) -> Layer:
        return FeedForward(weights, layer_value(weights, "feed_forward_length", index))

    @staticmethod
    def is_recurrent(weights: Weights, index: int) -> bool:
        file = weights.file
        if index >= file.trunk_blocks:
            return False
        if file.has_key("attention.recurrent_layers"):
            return bool(file.per_layer("attention.recurrent_layers", file.trunk_blocks)[index])
        kv_heads = file.per_layer("attention.head_count_kv", file.trunk_blocks, 1)
        if 0 in kv_heads:  # Ollama's way to say it
            return kv_heads[index] == 0
        return (index + 1) % file.integer("full_attention_interval", 4) != 0


class Qwen35Moe(Qwen35):
    def read_ffn(self, weights: Weights, index: int) -> Layer:
        return ExpertsWithShared(weights)
