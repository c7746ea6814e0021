"""The NumPy references and the engine agree with llama.cpp on the very same files.

This is the evidence that the synthetic files are laid out as published ones are. It was gathered with build 9222 as
"programs" and llama-cpp-python 0.3.38 as "python". qwen3next, qwen3moe and glm4moe were run with "programs" only.
"""

import re

import numpy as np
import pytest

import dotspec
from tests.fixtures import llama_cpp_runner as llama_cpp
from tests.fixtures import reference
from tests.fixtures.comparing import DRAFTERS, FLOAT_LIMIT, INT8_LIMIT, VARIANTS, clear_prompt, error, write_pair
from tests.fixtures.synthetic_gguf import QUANTS, build_model, write_model

pytestmark = pytest.mark.oracle

# llama.cpp cannot open Ollama's files, and it ignores a deepseek2 file's YaRN betas, Phi-3's window and gpt-oss's
# exact YaRN ramp, all of which transformers honours.
KNOWN = [name for name in VARIANTS if not name.endswith(("ollama", "yarn-betas", "phi3-window", "gpt-oss"))]
NEWER_THAN_9222 = [name for name in KNOWN if re.search("recurrent|fused-qkv|fused-delta|nemotron", name)]
TRUNKS = [(name, "python") for name in KNOWN] + [(name, "programs") for name in KNOWN if name not in NEWER_THAN_9222]

_STRETCH = {"rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 128}
RARE_KEYS = {
    "linear": {"rope.scaling.type": "linear", **_STRETCH},
    "yarn": {"rope.scaling.type": "yarn", **_STRETCH},
    "no-scaling": {"rope.scaling.type": "none", **_STRETCH},
    "untyped-scaling": _STRETCH,
    "old-linear": {"rope.scale_linear": 4.0},
    "rope-magnitude": {"rope.scaling.attn_factor": 1.5},
    "score-scale": {"attention.scale": 0.05},
    "expert-scale": {"expert_weights_scale": 2.0},
    "bidirectional": {"attention.causal": False},
}
RARE_CASES = [(case, family) for case in RARE_KEYS for family in ("llama", "qwen35moe", "gemma4", "deepseek2")]


def write_variant(folder, variant, build):
    knobs = VARIANTS[variant]
    if build == "programs" and variant.startswith(("deepseek2", "qwen3next")):  # build 9222 knows no NextN block there
        knobs = knobs | {"heads": 0}
    return write_model(folder / "m.gguf", **knobs)


@pytest.mark.parametrize(("variant", "build"), TRUNKS)
def test_reference_trunk(tmp_path, variant, build):
    path = write_variant(tmp_path, variant, build)
    tokens = clear_prompt(path)
    assert error(reference.logits(path, tokens), llama_cpp.logits(path, tokens, build)) < FLOAT_LIMIT


@pytest.mark.parametrize(("variant", "build"), TRUNKS)
def test_engine_trunk(tmp_path, variant, build):
    path = write_variant(tmp_path, variant, build)
    tokens = clear_prompt(path, 40)
    with dotspec.load(path) as engine:
        assert error(engine.logits(tokens), llama_cpp.logits(path, tokens, build)) < FLOAT_LIMIT


@pytest.mark.parametrize("quant", QUANTS)
def test_reference_reads_random_blocks_as_llama_cpp_does(tmp_path, quant):
    path, tokens = write_model(tmp_path / "m.gguf", quant=quant, layers=2), list(b"Once upon")
    assert error(reference.logits(path, tokens), llama_cpp.logits(path, tokens)) < INT8_LIMIT


# It runs one NextN head at most in these families, and opens neither the fork's dialect nor centroids.
@pytest.mark.parametrize(
    "drafter",
    [name for name in DRAFTERS if not any(word in name for word in ("heads", "fork", "centroids", "nemotron"))],
)
def test_reference_drafts(tmp_path, drafter):
    path, draft = write_pair(tmp_path, **DRAFTERS[drafter])
    tokens = clear_prompt(path, 20)  # past gemma4's window
    ours = reference.draft_logits(path, tokens, 4, draft)
    assert error(ours, llama_cpp.draft_logits(path, tokens, ours.argmax(axis=1).tolist(), draft)) < FLOAT_LIMIT


def test_nemotrons_drafts(tmp_path):
    """llama.cpp ends this head with a LayerNorm, where NVIDIA's code has an RMS norm. They agree on rows of mean 0."""
    file = build_model("nemotron_h_moe")
    for name in "nextn.eh_proj", "attn_output", "ffn_down_exps", "ffn_down_shexp":
        matrix = file.tensors[f"blk.4.{name}.weight"].data.view(np.float32)
        matrix -= matrix.mean(-2, keepdims=True)
    path = file.write(tmp_path / "m.gguf")
    tokens = clear_prompt(path, 20)
    ours = reference.draft_logits(path, tokens, 4)
    assert error(ours, llama_cpp.draft_logits(path, tokens, ours.argmax(axis=1).tolist())) < FLOAT_LIMIT


@pytest.mark.parametrize(("case", "family"), RARE_CASES)
def test_a_rare_key_is_honoured_or_refused(tmp_path, family, case):
    """The references know none of these keys. Ignoring one that llama.cpp obeys would give wrong text in silence."""
    metadata = {f"{family}.{key}": value for key, value in RARE_KEYS[case].items()}
    path = write_model(tmp_path / "m.gguf", family, heads=0, experts_used=8, metadata=metadata)  # no routing ties
    tokens = list(b"Once upon a time, a fox")
    try:
        engine = dotspec.load(path)
    except dotspec.DotspecError as refusal:
        assert any(word in str(refusal) for word in ("rope", *RARE_KEYS[case]))
        return
    with engine:
        assert error(engine.logits(tokens), llama_cpp.logits(path, tokens, "python")) < FLOAT_LIMIT
