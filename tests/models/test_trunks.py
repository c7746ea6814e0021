"""Every family, layout and weight type computes what the NumPy reference computes."""

import numpy as np
import pytest

import dotspec
from tests.fixtures import reference
from tests.fixtures.comparing import (
    FLOAT_LIMIT,
    INT8_LIMIT,
    VARIANTS,
    assert_greedy_under,
    clear_prompt,
    error,
)
from tests.fixtures.synthetic_gguf import QUANTS, build_model, write_model

BACKENDS = ("numba", "numpy")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_trunk_matches_the_reference(tmp_path, variant, backend):
    path = write_model(tmp_path / "m.gguf", **VARIANTS[variant])
    weights = reference.read(path)
    tokens = clear_prompt(weights)
    with dotspec.load(path, backend=backend) as engine:
        assert error(engine.hidden(tokens), reference.hidden(weights, tokens)) < FLOAT_LIMIT
        assert error(engine.logits(tokens), reference.logits(weights, tokens)) < FLOAT_LIMIT


@pytest.mark.parametrize("variant", ["qwen35", "llama-3", "gemma4-E2B", "deepseek2-v3"])
def test_a_long_prompt_and_its_reply_match_the_reference(tmp_path, variant):
    """Long enough for caches to grow, windows to wrap many times and the prompt to be read in chunks."""
    path = write_model(tmp_path / "m.gguf", **VARIANTS[variant] | {"dense_layers": 4, "heads": 0})
    prompt = np.random.default_rng(0).integers(0, 256, 300).tolist()
    with dotspec.load(path) as engine:
        reply = engine.generate(prompt, draft_tokens=0, ignore_eos=True, max_tokens=24).tokens
        expected = reference.logits(path, prompt + reply[:-1])
        assert error(engine.logits(prompt), expected[: len(prompt)]) < FLOAT_LIMIT
    assert_greedy_under(reply, expected[-24:])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("quant", QUANTS)
def test_each_weight_type_matches_the_reference(tmp_path, quant, backend):
    path, tokens = write_model(tmp_path / "m.gguf", quant=quant, layers=2, heads=0), list(b"Once upon")
    with dotspec.load(path, backend=backend) as engine:
        limit = FLOAT_LIMIT if quant in ("F32", "F16", "BF16") else INT8_LIMIT
        assert error(engine.logits(tokens), reference.logits(path, tokens)) < limit


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("quant", ["Q8_0", "Q4_K"])
@pytest.mark.parametrize(
    "variant",
    [
        "qwen35-fused-qkv",
        "qwen35-fused-delta-net",
        "qwen35moe-fused",
        "qwen3next-early-three-value-heads",
        "llama-biases",
        "gemma4-split-experts",
        "deepseek2",
        "deepseek2-legacy",
    ],
)
def test_quantized_stacks_and_fused_tensors_match_the_reference(tmp_path, variant, quant, backend):
    # Every expert is used, since int8 rounding would flip close choices.
    small = {"layers": 2, "shared_kv_layers": 0, "heads": 0, "experts": 3, "experts_used": 3}
    path, tokens = write_model(tmp_path / "m.gguf", quant=quant, **VARIANTS[variant] | small), list(b"Once upon")
    with dotspec.load(path, backend=backend) as engine:
        assert error(engine.logits(tokens), reference.logits(path, tokens)) < INT8_LIMIT


def test_early_glm_files_route_by_sigmoid_without_saying_so(tmp_path):
    """They are known by their vocabulary size and depth."""
    shape = {"layers": 47, "dense_layers": 46, "width": 32, "output": False, "heads": 0}
    shape["tensors"] = {"token_embd.weight": np.random.default_rng(0).standard_normal((154880, 32), np.float32)}
    stated = write_model(tmp_path / "stated.gguf", "deepseek2", **shape)
    silent = write_model(tmp_path / "silent.gguf", "deepseek2", metadata={"{arch}.expert_gating_func": None}, **shape)
    with dotspec.load(stated) as first, dotspec.load(silent) as second:
        np.testing.assert_array_equal(first.hidden([1, 2, 3]), second.hidden([1, 2, 3]))


def test_deepseek2_caches_its_latent_once(tmp_path):
    path = write_model(tmp_path / "m.gguf", **VARIANTS["deepseek2-published-head-sizes"])
    with dotspec.load(path, backend="numpy") as engine:
        assert engine.model.layout.bytes_for(1024) == 1024 * 2 * (512 + 64) * 2  # two layers of float16


def test_long_rope_takes_its_short_factors_in_a_short_context(tmp_path):
    file, tokens = build_model("phi3", long_rope=True), list(b"Once upon a time")
    path = file.write(tmp_path / "m.gguf")
    file.tensors["rope_factors_long.weight"] = file.tensors["rope_factors_short.weight"]
    for context, expected in (128, file.write(tmp_path / "short.gguf")), (129, path):
        with dotspec.load(path, context=context, backend="numpy") as engine:
            assert error(engine.logits(tokens), reference.logits(expected, tokens)) < FLOAT_LIMIT
