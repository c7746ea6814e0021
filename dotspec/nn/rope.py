"""Rotary positions, and the ways in which files stretch them to a longer context."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from dotspec.kernels.elementwise import rotate
from dotspec.kernels.tape import Tape
from dotspec.nn.weights import Weights

Positions = Callable[[Tape, np.ndarray], np.ndarray]  # marks queries or keys (rows, heads, width) with their position


def no_rope(tape: Tape, x: np.ndarray) -> np.ndarray:
    return x


class Rope:
    """Rotates the first `width` values of a head: pairs (i, i + width / 2), or adjacent ones."""

    def __init__(self, weights: Weights, width: int, base: float, adjacent: bool = False) -> None:
        weights.require(width % 2 == 0 and base > 1, f"rope has {width} dimensions and base {base}")
        self.width = width
        self.base = base
        self.adjacent = adjacent
        self.frequencies = (base ** -(np.arange(0, width, 2) / width)).astype(np.float32)
        self.magnitude = 1.0  # a factor on the rotated values

    def __call__(self, tape: Tape, x: np.ndarray) -> np.ndarray:
        return rotate(tape, x, self.frequencies, self.adjacent, self.magnitude)

    def divide_by_file(self, weights: Weights) -> Rope:
        """Apply the file's divisors, which carry Llama 3's scaling, Gemma 4's still dimensions, or LongRoPE.

        LongRoPE has one set for short texts and one for long. As in llama.cpp the engine's context picks the set, and
        not the text's length, so a row never depends on what follows it.
        """
        weights = weights.block(None)
        name = "rope_freqs"
        if weights.has("rope_factors_long") or weights.file.text("rope.scaling.type", "") == "longrope":
            sets = "rope_factors_short", "rope_factors_long"
            weights.require(all(map(weights.has, sets)), f"longrope needs both {' and '.join(sets)}")
            weights.ignore(*sets)
            name = sets[weights.context > weights.file.integer("rope.scaling.original_context_length")]
        divisors = weights.optional(name, self.width // 2)
        if divisors is not None:
            weights.require(bool((divisors > 0).all()), f"{name} holds a divisor that is not positive")
            self.frequencies /= divisors
        return self

    def stretch(self, weights: Weights, *, linear: bool = True, yarn: bool = False, truncate: bool = True) -> float:
        """Apply the file's linear or YaRN scaling to the frequencies, and return YaRN's factor."""
        file = weights.file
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
            """The pair that makes so many turns over the trained context."""
            turns = file.number(f"rope.scaling.{key}", default) or default
            return self.width * math.log(trained / (2 * math.pi * turns)) / (2 * math.log(self.base))

        # Fast pairs keep their frequency, slow ones are divided by the factor, and a ramp joins the two.
        low = max(pair_that_turns("yarn_beta_fast", 32), 0)
        high = min(pair_that_turns("yarn_beta_slow", 1), self.width - 1)
        if file.flag("rope.scaling.yarn_truncate", truncate):
            low, high = math.floor(low), math.ceil(high)
        ramp = np.clip((np.arange(self.width // 2) - low) / max(high - low, 0.001), 0, 1)
        self.frequencies *= 1 - ramp + ramp / factor
        return factor


def read_rope(
    weights: Weights, head_width: int, *, adjacent: bool = False, base: float = 1e4, truncate: bool = True
) -> Rope:
    """Rope as the usual keys describe it. `base` and `truncate` are a family's defaults."""
    file = weights.file
    width = file.integer("rope.dimension_count", head_width)
    weights.require(width <= head_width, f"rope.dimension_count is {width}, and a head only {head_width} wide")
    # Sections turn by an image's time, height and width, which in text are all the position. A fourth would not turn.
    sections = np.ravel(file.metadata.get(f"{file.architecture}.rope.dimension_sections", [])).tolist()
    weights.require(not any(sections[3:]), "rope.dimension_sections has a fourth section")
    rope = Rope(weights, width, file.number("rope.freq_base", base), adjacent).divide_by_file(weights)
    growth = 0.1 * math.log(rope.stretch(weights, yarn=True, truncate=truncate))
    rope.magnitude = (1 + growth) / (1 + growth * file.number("rope.scaling.yarn_log_multiplier", 0))
    # Below 1 this key is vLLM's own correction, which transformers and llama.cpp leave out too.
    stated = file.number("rope.scaling.yarn_attn_factor", 0)
    is_usual = stated < 1 or math.isclose(stated, rope.magnitude, rel_tol=1e-3)
    weights.require(is_usual, "dotspec does not apply the key rope.scaling.yarn_attn_factor")
    rope.magnitude *= file.number("rope.scaling.attn_factor", 1) or 1
    return rope
