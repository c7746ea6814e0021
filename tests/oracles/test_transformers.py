"""The NumPy references and the engine agree with transformers on the same random weights."""

import numpy as np
import pytest

import dotspec
from tests.fixtures import reference
from tests.fixtures.comparing import DRAFTERS, FLOAT_LIMIT, VARIANTS, WITHOUT_TWIN, clear_prompt, error, write_pair
from tests.fixtures.synthetic_gguf import write_model

pytestmark = pytest.mark.oracle

FLOAT32_LIMIT = 2e-5
TWINNED = [name for name in VARIANTS if name not in WITHOUT_TWIN]


@pytest.fixture(scope="module")
def twin():
    from tests.fixtures import transformers_twin

    return transformers_twin


@pytest.mark.parametrize("variant", TWINNED)
def test_reference_trunk(tmp_path, twin, variant):
    weights = reference.read(write_model(tmp_path / "m.gguf", **VARIANTS[variant]))
    tokens = clear_prompt(weights)
    assert error(reference.logits(weights, tokens), twin.logits(weights, tokens)) < FLOAT32_LIMIT


@pytest.mark.parametrize("variant", TWINNED)
def test_engine_trunk(tmp_path, twin, variant):
    path = write_model(tmp_path / "m.gguf", seed=1, **VARIANTS[variant])
    weights = reference.read(path)
    tokens = clear_prompt(weights)
    with dotspec.load(path) as engine:
        assert error(engine.logits(tokens), twin.logits(weights, tokens)) < FLOAT_LIMIT


@pytest.mark.parametrize("drafter", ["deepseek2", "glm4moe", "qwen3next"])
def test_reference_nextn_drafts(tmp_path, twin, drafter):
    weights = reference.read(write_model(tmp_path / "m.gguf", **DRAFTERS[drafter]))
    tokens = clear_prompt(weights)
    ours = reference.draft_logits(weights, tokens, 4)
    assert error(ours, twin.nextn_draft_logits(weights, tokens, ours.argmax(axis=1).tolist())) < FLOAT32_LIMIT


@pytest.mark.parametrize("drafter", [name for name in DRAFTERS if name.startswith("gemma4")])
def test_reference_assistant_drafts(tmp_path, twin, drafter):
    """Inside the window only: past it, transformers shows the assistant more keys than llama.cpp and dotspec do."""
    weights, draft = map(reference.read, write_pair(tmp_path, **DRAFTERS[drafter]))
    tokens = clear_prompt(weights, weights.keys["attention.sliding_window"])
    ours = reference.draft_logits(weights, tokens, 4, draft)
    theirs = twin.assistant_draft_logits(weights, draft, tokens, ours.argmax(axis=1).tolist())
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
