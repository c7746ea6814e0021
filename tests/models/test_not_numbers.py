"""NaN and infinity end in a ModelError: at load if the weights hold them, else at the first token that they reach."""

import re

import gguf
import numpy as np
import pytest

import dotspec
from dotspec.gguf_tensor import Tensor
from dotspec.models import Feed
from tests.fixtures.synthetic_gguf import QUANTS, VOCAB_SIZE, build_model, random_blocks

BAD = ord("!")  # the token whose embedding is NaN


def floats_of(file, name):
    tensor = file.tensors[name]
    return tensor if isinstance(tensor, np.ndarray) else tensor.data.view(np.float32)


@pytest.mark.parametrize("quant", [*QUANTS, "TQ1_0", "TQ2_0"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_block_is_refused_exactly_if_it_decodes_to_nan(quant):
    """Each aligned run of four bytes in turn has all of its bits set."""
    kind = gguf.GGMLQuantizationType[quant]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    rng = np.random.default_rng(0)
    sound = random_blocks(kind, (3, weights), rng, 0.1) if quant in QUANTS else np.zeros((3, size), np.uint8)
    refused = 0
    for at in range(0, size, 2):
        data = sound.copy()
        data[2, at : at + 4] = 255
        tensor = Tensor("w", kind, (3, weights), data)
        if np.isfinite(gguf.dequantize(data, kind)).all():
            tensor.check_finite(data)
        else:
            refused += 1
            with pytest.raises(dotspec.ModelError, match="'w' holds NaN"):
                tensor.check_finite(data)
    assert refused


@pytest.mark.parametrize("backend", ["numba", "numpy"])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("blk.1.attn_v.weight", np.nan),
        ("blk.0.ssm_a", -np.inf),
        ("blk.2.ffn_down_exps.weight", np.inf),
        ("blk.4.nextn.eh_proj.weight", np.nan),
        ("output_norm.weight", np.nan),
    ],
)
def test_a_damaged_tensor_is_named_at_load(tmp_path, name, value, backend):
    file = build_model("qwen35moe")
    floats_of(file, name).flat[-1] = value
    with pytest.raises(dotspec.ModelError, match=re.escape(name)):
        dotspec.load(file.write(tmp_path / "m.gguf"), backend=backend)


class AlwaysBad:
    def propose(self, tokens, k):
        return [BAD] * k


@pytest.mark.parametrize("backend", ["numba", "numpy"])
@pytest.mark.parametrize("family", ["qwen35moe", "llama", "gemma4", "deepseek2"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_reaches_the_rows_after_it_and_no_other(tmp_path, family, backend):
    """The embedding table stays in the file, so only the rows in use are ever read."""
    file = build_model(family, output=True, heads=0)
    floats_of(file, "token_embd.weight")[BAD, 3] = np.nan
    options = {"max_tokens": 12, "ignore_eos": True, "logit_bias": {BAD: -100}}
    with dotspec.load(file.write(tmp_path / "m.gguf"), backend=backend, threads=1, cache_bytes=0) as engine:
        model = engine.model
        hidden = model.forward([Feed(model.create_state(), tokens) for tokens in ([1, 2, BAD, 3, 4], [5, 6])])
        assert np.isfinite(hidden).all(1).tolist() == [True, True, False, False, False, True, True]
        with pytest.raises(dotspec.ModelError):
            engine.generate([1, BAD, *range(60, 90)], **options)
        plain = engine.generate([1, 2], draft_tokens=0, **options)
        drafted = engine.generate([1, 2], drafter=AlwaysBad(), draft_tokens=3, **options)
    assert drafted.tokens == plain.tokens and drafted.stats.drafted


@pytest.mark.parametrize("name", ["attn_q", "attn_k", "attn_v", "ffn_up"])
@pytest.mark.parametrize("quant", ["F32", "Q8_0"])
def test_finite_weights_that_overflow(tmp_path, name, quant):
    huge = np.full((128 if name == "attn_q" else 96 if name == "ffn_up" else 64, 64), 3e38, np.float32)
    path = build_model("llama", quant=quant, tensors={f"blk.1.{name}.weight": huge}).write(tmp_path / "m.gguf")
    with dotspec.load(path, threads=1) as engine, pytest.raises(dotspec.ModelError):
        engine.generate(list(range(VOCAB_SIZE // 10)), max_tokens=2)
