"""Qwen3.5 and 3.6, dense (`qwen35`) and with experts (`qwen35moe`).

Three blocks in four mix tokens with a gated delta net, a recurrence of fixed size. The fourth uses gated attention,
and so does the MTP block.
"""

import numpy as np

from dotspec.kernels.delta_net import WIDEST_STATE, convolve, delta_rule, gates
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
    layer_value,
    project,
    read_attention,
    read_linears,
    split_heads,
)
from dotspec.nn.weights import Weights


class DeltaNet:
    def __init__(self, weights: Weights, layout: Layout) -> None:
        file = weights.file
        self.key_heads, self.heads = file.integer("ssm.group_count"), file.integer("ssm.time_step_rank")
        width, taps = file.integer("ssm.state_size", maximum=WIDEST_STATE), file.integer("ssm.conv_kernel", maximum=64)
        inner, channels = self.heads * width, (2 * self.key_heads + self.heads) * width
        weights.require(width % 4 == 0, f"ssm.state_size is {width}, which is no multiple of 4")
        weights.require(self.heads % self.key_heads == 0, "ssm.time_step_rank is no multiple of ssm.group_count")
        weights.require(file.integer("ssm.inner_size", inner) == inner, f"ssm.inner_size should be {inner}")
        reordered = file.flag("ssm.v_head_reordered", True) or self.heads == self.key_heads
        weights.require(reordered, "ssm.v_head_reordered is false, and that order of value heads is not supported")
        self.width, self.projections = width, self.read_projections(weights, channels, inner)
        self.taps = weights.floats("ssm_conv1d", channels, taps).T.copy()
        self.rate = weights.floats("ssm_a", self.heads)
        self.bias = weights.floats("ssm_dt.bias", self.heads)
        # Keys get length 1, and queries 1 / sqrt(width). Both are RMS norms in disguise.
        self.q_norm = Norm.scaling(1 / width, width, 1e-6 / width)
        self.k_norm = Norm.scaling(width**-0.5, width, 1e-6 / width)
        self.norm = Norm.read(weights, "ssm_norm", width)
        self.output = Linear(weights, "ssm_out", weights.dim, inner)
        self.layer = layout.claim_recurrent(self.heads, width, channels, taps)

    def __call__(self, tape: Tape, x: np.ndarray, add_to: np.ndarray | None = None) -> np.ndarray:
        qkv, gate, beta, decay = self.inputs(tape, x)
        qkv = split_heads(convolve(tape, qkv, self.taps, self.layer), 2 * self.key_heads + self.heads)
        q, k, v = np.split(qkv, [self.key_heads, 2 * self.key_heads], axis=1)
        gates(tape, decay, beta, self.rate, self.bias)
        q, k = self.normed(tape, q, k)
        read = delta_rule(tape, q, k, v, decay, beta, self.layer)
        gated = combine(tape, Op.SILU, gate, self.norm(tape, read).reshape(gate.shape))
        return self.output(tape, gated, add_to)

    # The steps in which Qwen3-Next differs.

    def read_projections(self, weights: Weights, channels: int, inner: int) -> list[Linear]:
        wide = read_linears(weights, "attn_qkv_gate", {"attn_qkv": channels, "attn_gate": inner})
        return wide + read_linears(weights, "ssm_beta_alpha", {"ssm_beta": self.heads, "ssm_alpha": self.heads})

    def inputs(self, tape: Tape, x: np.ndarray) -> list[np.ndarray]:
        return project(tape, x, *self.projections)

    def normed(self, tape: Tape, q: np.ndarray, k: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.q_norm(tape, q), self.k_norm(tape, k)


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
            mixer = read_attention(weights, index, layout, normed=True, gated=True)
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
