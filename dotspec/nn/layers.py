"""The parts that model families are wired from.

A layer is called with a tape and float32 rows (rows, dim), every sequence's tokens stacked. It writes its kernel calls
on the tape (kernels/tape.py), and returns the array that will hold its result. Given `add_to`, it adds its result to
that array instead: the residual stream.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from dotspec.kernels.attention import WIDEST_HEAD, Slot, attend, remember
from dotspec.kernels.elementwise import Op, combine, rms_norm, rotate
from dotspec.kernels.matmul import matmul
from dotspec.kernels.tape import Tape
from dotspec.kv_cache import Layout
from dotspec.nn.weights import Weights


class Layer(Protocol):
    def __call__(self, tape: Tape, x: np.ndarray, add_to: np.ndarray | None = None) -> np.ndarray: ...


def split_heads(x: np.ndarray, heads: int) -> np.ndarray:
    return x.reshape(len(x), heads, -1)


class Norm:
    def __init__(self, weight: np.ndarray, eps: float) -> None:
        self.weight, self.eps = weight, eps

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


class Rope:
    """Rotary positions on the first `width` values of a head: pairs (i, i + width / 2), or adjacent ones."""

    def __init__(self, weights: Weights, width: int, base: float, adjacent: bool = False) -> None:
        weights.require(width % 2 == 0 and base > 1, f"rope has {width} dimensions and base {base}")
        self.width, self.base, self.adjacent = width, base, adjacent
        self.frequencies = (base ** -(np.arange(0, width, 2) / width)).astype(np.float32)

    def divide_by_file(self, weights: Weights) -> Rope:
        """Apply `rope_freqs`, the divisors that carry Llama 3's scaling and Gemma 4's still dimensions."""
        divisors = weights.block(None).optional("rope_freqs", self.width // 2)
        if divisors is not None:
            weights.require(bool((divisors > 0).all()), "rope_freqs holds a divisor that is not positive")
            self.frequencies /= divisors
        return self

    def stretch(self, weights: Weights, *, linear: bool = True, yarn: bool = False) -> float:
        """Apply the file's scaling to a longer context, and return YaRN's factor."""
        file = weights.file
        weights.require(file.number("rope.scaling.attn_factor", 1) == 1, "rope.scaling.attn_factor is not supported")
        kind = file.text("rope.scaling.type", "linear")
        factor = file.number("rope.scaling.factor", file.number("rope.scale_linear", 1)) or 1
        if kind == "none" or factor == 1:
            return 1
        weights.require({"linear": linear, "yarn": yarn}.get(kind, False), f"{kind} rope scaling is not supported here")
        if kind == "linear":
            self.frequencies /= factor
            return 1
        trained = file.integer("rope.scaling.original_context_length")

        def pair_that_turns(key: str, default: int) -> float:
            turns = file.number(f"rope.scaling.{key}", default) or default
            return self.width * math.log(trained / (2 * math.pi * turns)) / (2 * math.log(self.base))

        low = max(math.floor(pair_that_turns("yarn_beta_fast", 32)), 0)
        high = min(math.ceil(pair_that_turns("yarn_beta_slow", 1)), self.width - 1)
        ramp = np.clip((np.arange(self.width // 2) - low) / max(high - low, 0.001), 0, 1)
        self.frequencies *= 1 - ramp + ramp / factor
        return factor

    def __call__(self, tape: Tape, x: np.ndarray) -> np.ndarray:
        return rotate(tape, x, self.frequencies, self.adjacent) if self.width else x


def head_width(weights: Weights, key: str, default: int | None = None) -> int:
    width = weights.file.integer(key) if default is None else weights.file.integer(key, default)
    weights.require(0 < width <= WIDEST_HEAD, f"{key} is {width}, and must be from 1 to {WIDEST_HEAD}")
    return width


class Attention:
    """Grouped-query attention. If `gated`, each query head is followed by a gate for its output."""

    def __init__(
        self, weights: Weights, slot: Slot, heads: int, rope: Rope, *, normed: bool, gated: bool = False
    ) -> None:
        width, kv_heads = slot.key_width, slot.heads
        weights.require(0 < kv_heads <= heads and heads % kv_heads == 0, f"head_count_kv does not divide {heads} heads")
        weights.require(rope.width <= width, f"rope.dimension_count is {rope.width}, and a head only {width} wide")
        self.slot, self.heads, self.rope, self.gated = slot, heads, rope, gated
        self.scale = width**-0.5
        sizes = self.projections(weights, heads * width * (1 + gated), kv_heads * width)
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
        q = self.rope(tape, self.q_norm(tape, q) if self.q_norm else q)
        mixed = attend(tape, q, self.slot, self.scale)
        if self.gated:
            combine(tape, Op.SIGMOID, gate, mixed, out=mixed)
        return self.output(tape, mixed.reshape(len(x), -1), add_to)

    def remember(self, tape: Tape, x: np.ndarray) -> None:
        """Only fill the cache."""
        kv = project(tape, x, *self.qkv[1:]) if len(self.qkv) > 1 else project(tape, x, *self.qkv)[1:]
        self.write(tape, *(split_heads(part, self.slot.heads) for part in kv))

    def write(self, tape: Tape, *kv: np.ndarray) -> None:
        k, v = kv
        remember(tape, self.rope(tape, self.k_norm(tape, k) if self.k_norm else k), v, self.slot)


def read_attention(
    weights: Weights, index: int, layout: Layout, *, normed: bool, gated: bool = False, adjacent: bool = False
) -> Attention:
    """Attention as the usual keys describe it."""
    file = weights.file
    heads = layer_value(weights, "attention.head_count", index)
    kv_heads = layer_value(weights, "attention.head_count_kv", index, heads)
    width = head_width(weights, "attention.key_length", weights.dim // heads)
    weights.require(file.integer("attention.value_length", width) == width, "key_length and value_length differ")
    turned = head_width(weights, "rope.dimension_count", width)
    rope = Rope(weights, turned, file.number("rope.freq_base", 10000), adjacent).divide_by_file(weights)
    factor = rope.stretch(weights, yarn=turned == width)
    slot = layout.claim_attention(kv_heads, width, width)
    attention = Attention(weights, slot, heads, rope, normed=normed, gated=gated)
    attention.scale *= (1 + 0.1 * math.log(factor)) ** 2
    return attention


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
    """down(activation(gate x) * up x)."""

    def __init__(self, weights: Weights, width: int, activation: Op = Op.SILU, suffix: str = "") -> None:
        self.gate, self.up = Linear(weights, f"ffn_gate{suffix}", width), Linear(weights, f"ffn_up{suffix}", width)
        self.down = Linear(weights, f"ffn_down{suffix}", weights.dim, width)
        self.activation = activation

    def __call__(self, tape: Tape, x: np.ndarray, add_to: np.ndarray | None = None) -> np.ndarray:
        gate, up = project(tape, x, self.gate, self.up)
        return self.down(tape, combine(tape, self.activation, gate, up), add_to)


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
