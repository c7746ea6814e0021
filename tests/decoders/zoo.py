"""Synthetic models by name, each written once."""

from pathlib import Path

import numpy as np

import dotspec
from tests.fixtures.synthetic_gguf import GEMMA4_SIZES, write_assistant, write_model

MODELS = {
    "hybrid": {"family": "qwen35"},
    "hybrid-1": {"family": "qwen35", "value_heads_per_key": 1, "state_size": 20, "shared_head_norm": False},
    "hybrid-3": {"family": "qwen35", "value_heads_per_key": 3, "heads": 2, "shared_head_head": True},
    "hybrid-moe": {"family": "qwen35moe"},
    "latent": {"family": "deepseek2", "layers": 2, "groups": 2},
    "window": {"family": "gemma4"},
    "window-moe": {"family": "gemma4", **GEMMA4_SIZES["26B-A4B"], "window": 70},
    "llama": {"family": "llama", "layers": 2},
    "qwen2": {"family": "qwen2", "layers": 2},
    "qwen3": {"family": "qwen3", "layers": 2, "head_width": 24},
    "mamba": {"family": "nemotron_h_moe", "layers": 3, "latent_width": 32},
}
WITH_HEADS = [name for name, knobs in MODELS.items() if knobs["family"] not in ("llama", "qwen2", "qwen3")]


def some_tokens(count: int, seed: int = 0) -> list[int]:
    """Lower-case letters."""
    return np.random.default_rng(seed).integers(ord("a"), ord("z") + 1, count).tolist()


class Zoo:
    def __init__(self, folder: Path) -> None:
        self.folder, self._paths, self._engines = folder, {}, {}

    def path(self, name: str, **knobs) -> Path:
        return self._write(write_model, MODELS[name] | knobs)

    def load(self, name: str, knobs: dict | None = None, **options):
        """A new engine. A Gemma 4 model gets its assistant, unless it is given another `draft`."""
        knobs = MODELS[name] | (knobs or {})
        if knobs["family"] == "gemma4" and "draft" not in options:
            options["draft"] = self._write(write_assistant, {key: knobs[key] for key in knobs.keys() - {"family"}})
        return dotspec.load(self._write(write_model, knobs), **{"threads": 1} | options)

    def engine(self, name: str, knobs: dict | None = None, **options):
        """A shared engine. It has no prefix cache, so every request is a cold one."""
        key = repr((name, knobs or {}, sorted(options.items())))
        if key not in self._engines:
            self._engines[key] = self.load(name, knobs, cache_bytes=0, **options)
        return self._engines[key]

    def _write(self, write, knobs: dict) -> Path:
        key = repr((write, sorted(knobs.items())))
        if key not in self._paths:
            self._paths[key] = write(self.folder / f"{len(self._paths)}.gguf", **knobs)
        return self._paths[key]
