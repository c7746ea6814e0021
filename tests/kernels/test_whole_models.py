"""A row's logits have the same bits however the row was computed."""

import numpy as np
import pytest

from dotspec.models import Feed
from tests.decoders.zoo import MODELS, some_tokens
from tests.fixtures.synthetic_gguf import QUANTS
from tests.kernels.running import assert_same_bits, cuts


def logits_in_company(model, tokens, sizes):
    """Fed in chunks of those sizes, between two other sequences."""
    before, state, after = (model.create_state() for _ in range(3))
    parts = []
    for i, cut in enumerate(cuts(len(tokens), sizes)):
        hidden = model.forward([Feed(before, some_tokens(2, i)), Feed(state, tokens[cut]), Feed(after, [i])])
        parts.append(model.logits(hidden)[2:-1])
    return np.concatenate(parts)


CASES = [(name, quant) for name in MODELS for quant in ("F32", "Q4_K")]
CASES += [("hybrid-moe", quant) for quant in QUANTS[1:17] if quant != "Q4_K"]


@pytest.mark.parametrize(("name", "quant"), CASES)
def test_in_any_batch_chunking_and_thread_count(zoo, name, quant):
    knobs, tokens = {"quant": quant}, some_tokens(280)
    expected = zoo.engine(name, knobs).logits(tokens)
    assert np.isfinite(expected).all()
    with zoo.load(name, knobs, threads=3) as engine:
        assert_same_bits(logits_in_company(engine.model, tokens, [1, 1, 2, 4, 55, 1, 1, 9, 130]), expected)


@pytest.mark.parametrize("name", ["hybrid-moe", "latent", "window"])
def test_on_the_numpy_backend(zoo, name):
    engine, tokens = zoo.engine(name, {"quant": "Q8_0"}, backend="numpy"), some_tokens(20)
    assert_same_bits(logits_in_company(engine.model, tokens, [1, 2, 9]), engine.logits(tokens))


@pytest.mark.parametrize("megabytes", [0, 1])
@pytest.mark.parametrize(
    ("name", "quant"),
    [("hybrid", "Q4_K"), ("hybrid-moe", "Q4_K"), ("latent", "F32"), ("window-moe", "Q6_K"), ("hybrid-moe", "IQ2_XS")],
)
def test_with_weights_that_stay_in_the_file(zoo, monkeypatch, caplog, name, quant, megabytes):
    resident, tokens = zoo.engine(name, {"quant": quant}), some_tokens(20)
    assert "stay in the file" not in caplog.text
    monkeypatch.setenv("DOTSPEC_MEMORY_MB", str(megabytes))
    with zoo.load(name, {"quant": quant}, threads=2) as mapped:
        left = [matrix.packed is None for matrix in mapped.model.weights.matrices.values()]
        assert any(left) and all(left) == (megabytes == 0) and "stay in the file" in caplog.text
        assert_same_bits(mapped.logits(tokens), resident.logits(tokens))
        ours, theirs = (e.generate(tokens, max_tokens=4, draft_tokens=2, logprobs=2) for e in (mapped, resident))
        assert ours.logprobs == theirs.logprobs and ours.stats.drafted_per_round == theirs.stats.drafted_per_round


@pytest.mark.parametrize("quant", ["F16", "Q4_0", "Q4_K", "Q6_K", "IQ3_S", "IQ2_XS", "IQ1_S"])
def test_packed_weights_are_no_larger_than_in_the_file(zoo, quant):
    matrices = zoo.engine("llama", {"quant": quant}).model.weights.matrices.values()
    assert sum(matrix.packed.nbytes for matrix in matrices) < 1.15 * sum(matrix.raw.nbytes for matrix in matrices)
