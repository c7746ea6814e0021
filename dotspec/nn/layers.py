"""The parts that model families are wired from.

A layer is called with a tape and float32 rows (rows, dim), every sequence's tokens stacked. It writes its kernel calls
on the tape (kernels/tape.py), and returns the array that will hold its result. Given `add_to`, it adds its result to
that array instead: the residual stream.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from dotspec.kernels.attention import WIDEST_HEAD, Slot, attend, remember
from dotspec.kernels.elementwise import Op, combine, rms_norm
from dotspec.kernels.matmul import matmul
from dotspec.kernels.tape import Tape
from dotspec.kv_cache import Layout
from dotspec.nn.rope import Positions
from dotspec.nn.weights import Weights


class Layer(Protocol):
    def __call__(self, tape: Tape, x: np.ndarray, add_to: np.ndarray | None = None) -> np.ndarray: ...


def split_heads(x: np.ndarray, heads: int) -> np.ndarray:
    return x.reshape(len(x), heads, -1)


class Norm:
    def __init__(self, weight: np.ndarray, eps: float) -> None:
        self.weight = weight
        self.eps = eps

    @classmethod
    def read(cls, weights: Weights, name: str, width: int | None = None) -> Norm:
        return cls(weights.floats(name, width or weights.dim), weights.eps)

    @classmethod
    def scaling(cls, factor: float, width: int, eps: float) -> Norm:
        return cls(np.full(width, factor, np.float32), eps)

    def __call__(self, tape: Tape, x: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        return rms_norm(tape, x, self.weight, self.eps, out)


class Linear:
    """A list of `outputs` stands for several layers whose rows the file stacks in one matrix."""

    def __init__(self, weights: Weights, name: str, outputs: int | list[int], inputs: int | None = None) -> None:
        *self.cuts, rows = np.cumsum(outputs).tolist()
        self.matrix = weights.matrix(name, rows, inputs or weights.dim)
        self.bias = weights.optional(f"{name}.bias", rows)

    def __call__(self, tape: Tape, x: np.ndarray, add_to: np.ndarray | None = None) -> np.ndarray:
        out = tape.empty(len(x), self.matrix.rows) if add_to is None else add_to
        matmul(tape, x, [self.matrix], [out], add=add_to is not None)
        return self.add_bias(tape, out)

    def add_bias(self, tape: Tape, out: np.ndarray) -> np.ndarray:
        return out if self.bias is None else combine(tape, Op.ADD, out, self.bias)


def read_linears(weights: Weights, fused: str, sizes: dict[str, int]) -> list[Linear]:
    """Layers on one input. The file has a matrix for each, or the one matrix `fused` for all."""
    if weights.has(fused):
        return [Linear(weights, fused, list(sizes.values()))]
    return [Linear(weights, name, size) for name, size in sizes.items()]


def project(tape: Tape, x: np.ndarray, *linears: Linear) -> list[np.ndarray]:
    """Several linear layers on one input, which is quantized once. A stacked matrix gives each of its parts."""
    outs = [tape.empty(len(x), linear.matrix.rows) for linear in linears]
    matmul(tape, x, [linear.matrix for linear in linears], outs)
    parts = []
    for linear, out in zip(linears, outs, strict=True):
        parts += np.split(linear.add_bias(tape, out), linear.cuts, axis=1)
    return parts


def head_width(weights: Weights, key: str, default: int | None = None) -> int:
    width = weights.file.integer(key) if default is None else weights.file.integer(key, default)
    weights.require(0 < width <= WIDEST_HEAD, f"{key} is {width}, and must be from 1 to {WIDEST_HEAD}")
    return width


def key_width(weights: Weights, index: int) -> int:
    return head_width(
        weights, "attention.key_length", weights.dim // layer_value(weights, "attention.head_count", index)
    )


class Attention:
    """Grouped-query attention. If `gated`, each query head is followed by a gate for its output.

    A family may change `scale`, `softcap`, `sinks` and `q_rope`; kernels/attention.py says what the first three do.
    """

    def __init__(
        self, weights: Weights, slot: Slot, heads: int, rope: Positions, *, normed: bool, gated: bool = False
    ) -> None:
        width = slot.key_width
        weights.require(heads % slot.heads == 0, f"head_count_kv does not divide {heads} heads")
        self.slot = slot
        self.heads = heads
        self.gated = gated
        self.q_rope = self.k_rope = rope
        self.scale = width**-0.5
        self.softcap = 0.0
        self.sinks: np.ndarray | None = None
        sizes = self.projections(weights, heads * width * (1 + gated), slot.heads * width)
        self.qkv = read_linears(weights, "attn_qkv", sizes)
        self.q_norm = Norm.read(weights, "attn_q_norm", width) if normed else None
        self.k_norm = Norm.read(weights, "attn_k_norm", width) if normed and "attn_k" in sizes else None
        self.output = Linear(weights, "attn_output", weights.dim, heads * width)

    def projections(self, weights: Weights, q_size: int, kv_size: int) -> dict[str, int]:
        return {"attn_q": q_size, "attn_k": kv_size, "attn_v": kv_size}

    def __call__(self, tape: Tape, x: np.ndarray, add_to: np.ndarray | None = None) -> np.ndarray:
        q, *kv = project(tape, x, *self.qkv)
        self.write(tape, *(split_heads(part, self.slot.heads) for part in kv))
        q, gate = np.split(split_heads(q, self.heads), [self.slot.key_width], axis=-1)
        q = self.q_rope(tape, self.q_norm(tape, q) if self.q_norm else q)
        mixed = attend(tape, q, self.slot, self.scale, softcap=self.softcap, sinks=self.sinks)
        if self.gated:
            combine(tape, Op.SIGMOID, gate, mixed, out=mixed)
        return self.output(tape, mixed.reshape(len(x), -1), add_to)

    def remember(self, tape: Tape, x: np.ndarray) -> None:
        """Only fill the cache."""
        kv = project(tape, x, *self.qkv[1:]) if len(self.qkv) > 1 else project(tape, x, *self.qkv)[1:]
        self.write(tape, *(split_heads(part, self.slot.heads) for part in kv))

    def write(self, tape: Tape, *kv: np.ndarray) -> None:
        k, v = kv
        remember(tape, self.k_rope(tape, self.k_norm(tape, k) if self.k_norm else k), v, self.slot)


def read_attention(
    weights: Weights,
    index: int,
    layout: Layout,
    rope: Positions,
    *,
    normed: bool = False,
    gated: bool = False,
    window: int = 0,
) -> Attention:
    """Attention as the usual keys describe it."""
    heads = layer_value(weights, "attention.head_count", index)
    kv_heads = layer_value(weights, "attention.head_count_kv", index, heads)
    width = key_width(weights, index)
    weights.require(
        weights.file.integer("attention.value_length", width) == width, "key_length and value_length differ"
    )
    slot = layout.claim_attention(kv_heads, width, width, window)
    return Attention(weights, slot, heads, rope, normed=normed, gated=gated)


def has_attention(weights: Weights, index: int) -> bool:
    """Hybrids give their other layers no KV heads."""
    return weights.file.per_layer("attention.head_count_kv", index + 1)[index] > 0


def sliding_window(weights: Weights, index: int, period: int, default: int = 0) -> int:
    """How many positions a layer sees, or 0 for all. The last of each `period` layers sees all; with 0, none does.

    The file may give another period, or a flag for each layer.
    """
    file = weights.file
    key = "attention.sliding_window_pattern"
    if file.is_array(key):
        slides = bool(file.per_layer(key, index + 1)[index])
    else:
        period = file.integer(key, period, minimum=0)
        slides = period == 0 or (index + 1) % period != 0
    window = file.integer("attention.sliding_window", default, minimum=0)
    return window if slides else 0


def layer_value(weights: Weights, key: str, index: int, default: int | None = None) -> int:
    """A positive size that the file gives once or for each layer. An array may stop short of the head's blocks."""
    file = weights.file
    if default is not None and not file.has_key(key):
        return default
    listed = np.size(file.metadata.get(f"{file.architecture}.{key}", 0))
    in_head = 1 < listed <= index and weights.has("nextn.eh_proj")
    value = max(file.per_layer(key, listed)) if in_head else file.per_layer(key, index + 1)[index]
    weights.require(value > 0, f"{key} is 0 for block {index}")
    return value


class FeedForward:
    """down(activation(gate x) * up x). A squared ReLU has no gate. If `fused`, ffn_up starts with the gate's rows."""

    def __init__(
        self, weights: Weights, width: int, activation: Op = Op.SILU, suffix: str = "", *, fused: bool = False
    ) -> None:
        parts = ["up"] if fused or activation == Op.SQUARED_RELU else ["gate", "up"]
        self.gate_up = [Linear(weights, f"ffn_{part}{suffix}", [width, width] if fused else width) for part in parts]
        self.down = Linear(weights, f"ffn_down{suffix}", weights.dim, width)
        self.activation = activation

    def __call__(self, tape: Tape, x: np.ndarray, add_to: np.ndarray | None = None) -> np.ndarray:
        gate_up = project(tape, x, *self.gate_up)
        return self.down(tape, combine(tape, self.activation, gate_up[0], gate_up[-1]), add_to)


@dataclass
class Block:
    """The usual pre-norm block. It works on the residual stream in place."""

    mixer_norm: Norm
    mixer: Layer  # attention, or a recurrence
    ffn_norm: Norm
    ffn: Layer

    def __call__(self, tape: Tape, x: np.ndarray) -> None:
        self.mixer(tape, self.mixer_norm(tape, x), add_to=x)
        self.ffn(tape, self.ffn_norm(tape, x), add_to=x)


BlockReader = Callable[[Weights, int, Layout], Block]  # a family's way to build block i
