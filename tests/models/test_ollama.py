"""A file in Ollama's dialect computes what the same weights do in llama.cpp's.

The dialect is written here as Ollama's llama/compat/llama-ollama-compat.cpp describes it.
"""

import numpy as np
import pytest

import dotspec
from tests.fixtures.synthetic_gguf import Blocks, build_model
from tests.fixtures.synthetic_tokenizer import TOKENS

PROMPT = list(b"Once upon a time")
RMS_EPSILON = "attention.layer_norm_rms_epsilon"
UNNAMED = {"tokenizer.ggml.pre": "default"}
HEAD_PARTS = {
    "eh_proj": "fc",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "shared_head_norm": "norm",
    "embed_tokens": "embed_tokens",
    "shared_head_head": "shared_head.head",
}


def outputs(file, path):
    """The trunk's logits, and then the head's."""
    with dotspec.load(file.write(path), backend="numpy") as engine:
        model, rows = engine.model, [engine.logits(PROMPT)]
        if model.supports_mtp:
            rows.append(model.forward_mtp(model.create_mtp_state(), PROMPT[1:], engine.hidden(PROMPT[:-1])))
        return np.concatenate(rows)


def move_head_to_mtp(file):
    file.edit({"{arch}.block_count": 4, "{arch}.nextn_predict_layers": None}, {})
    for name in [name for name in file.tensors if name.startswith("blk.4.")]:
        tensor, part = file.tensors.pop(name), name.split(".")[-2]
        if part.endswith("_exps"):
            for expert, data in enumerate(tensor.data):
                new = f"mtp.layers.0.mlp.experts.{expert}.{part.split('_')[1]}_proj.weight"
                file.tensors[new] = Blocks(data, tensor.type)
        else:
            new = f"mtp.{HEAD_PARTS[part]}.weight" if part in HEAD_PARTS else f"mtp.layers.0.{part}.weight"
            file.tensors[new] = tensor - 1 if part.endswith("norm") else tensor


@pytest.mark.parametrize("backend", ["numpy", "numba"])
def test_a_moved_head_drafts_as_before(tmp_path, backend):
    file, stats = build_model("qwen35moe", quant="Q8_0", experts=12, favourites=3), []
    for name in "ab":
        with dotspec.load(file.write(tmp_path / name), backend=backend, mtp=True) as engine:
            stats.append(engine.generate(PROMPT, max_tokens=16, drafter="mtp", draft_tokens=2).stats)
        if name == "a":
            move_head_to_mtp(file)
    assert stats[0].accepted_per_round == stats[1].accepted_per_round and stats[0].accepted


@pytest.mark.parametrize(
    "knobs", [{}, {"family": "qwen35moe", "experts": 12}, {"embed_tokens": True, "shared_head_head": True}]
)
def test_qwens_head_in_mtp_tensors(tmp_path, knobs):
    file = build_model(**knobs)
    expected = outputs(file, tmp_path / "a")
    move_head_to_mtp(file)
    file.edit({"{arch}.attention.head_count_kv": [0, 2, 0, 2]}, {})
    assert len(expected) > len(PROMPT)
    np.testing.assert_allclose(outputs(file, tmp_path / "b"), expected, atol=5e-3)


@pytest.mark.parametrize(
    "lost", ["mtp.fc.weight", *(f"mtp.layers.0.mlp.experts.{n}.up_proj.weight" for n in (0, 5, 7))]
)
def test_a_head_that_lacks_a_part_is_left_out(tmp_path, lost):
    file = build_model("qwen35moe")
    expected = outputs(file, tmp_path / "a")[: len(PROMPT)]
    move_head_to_mtp(file)
    del file.tensors[lost]
    np.testing.assert_array_equal(outputs(file, tmp_path / "b"), expected)


def test_gemma4s_expert_scales_and_vision_tower(tmp_path):
    file = build_model("gemma4", experts=8)
    expected = outputs(file, tmp_path / "a")
    file.tensors = {n.replace("down_exps.scale", "gate_inp.per_expert_scale"): t for n, t in file.tensors.items()}
    file.normal("model.vision_tower.std_bias", 8, std=1)
    np.testing.assert_array_equal(outputs(file, tmp_path / "b"), expected)


def test_glm4moelite_is_deepseek2(tmp_path):
    file = build_model("deepseek2", heads=0)
    expected = outputs(file, tmp_path / "a")
    keys = file.metadata
    for key in ("deepseek2.attention.key_length", "deepseek2.attention.value_length"):
        keys[key], keys[f"{key}_mla"] = keys[f"{key}_mla"], keys[key]
    file.edit({"{arch}.attention.head_count_kv": 4, "{arch}.expert_group_count": None, "tokenizer.ggml.pre": None}, {})
    file.metadata = {key.replace("deepseek2", "glm4moelite"): value for key, value in keys.items()}
    file.metadata["general.architecture"] = "glm4moelite"
    np.testing.assert_array_equal(outputs(file, tmp_path / "b"), expected)


@pytest.mark.parametrize("pre", [None, "default"])
def test_llama3_without_a_name_for_its_tokenizer(tmp_path, pre):
    file = build_model("llama", metadata={"tokenizer.ggml.pre": pre, "tokenizer.ggml.merges": ["h e"]})
    with pytest.raises(dotspec.ModelError, match="pre-tokenizer"):
        dotspec.load(file.write(tmp_path / "a"))
    file.metadata["tokenizer.ggml.tokens"] = [*TOKENS[:-1], "<|eot_id|>"]
    with dotspec.load(file.write(tmp_path / "b"), backend="numpy") as engine:
        assert engine.tokenizer.encode("Hello") == [TOKENS.index("Hello")]  # a whole word, which no merge reaches
        assert len(TOKENS) - 1 in engine.tokenizer.end_tokens


def _rename(entries, old, new):
    for name in [name for name in entries if old in name]:
        entries[name.replace(old, new)] = entries.pop(name)


# For each family: knobs, then the parts of names that Ollama spells differently, then the keys that it sets or lacks.
DIALECTS = {
    "gemma3": (
        {"context_length": 131072},
        {"freq_base_swa": "local.freq_base", "rope.freq_base": "rope.global.freq_base"},
        dict.fromkeys(f"gemma3.{key}" for key in ("rope.scaling.type", "rope.scaling.factor", RMS_EPSILON))
        | {"tokenizer.ggml.tokens": [*TOKENS, "<image_soft_token>"]},
    ),
    "gpt-oss": (
        {},
        {"gpt-oss.": "gptoss.", "attn_output": "attn_out", "sinks.weight": "sinks", "post_attention_norm": "ffn_norm"},
        {"general.architecture": "gptoss", "gptoss.rope.scaling.type": None, "gptoss.expert_feed_forward_length": None}
        | UNNAMED,
    ),
    "lfm2": ({}, {"token_embd_norm": "output_norm"}, {"lfm2.feed_forward_length": 144} | UNNAMED),
    "mistral3": (
        {},
        {"yarn_log_multiplier": "mscale_all_dim", "attention.temperature_scale": "rope.scaling_beta"},
        UNNAMED,
    ),
    "qwen2vl": ({}, {"qwen2vl.": "qwen25vl."}, {"general.architecture": "qwen25vl"}),
    "nemotron_h_moe": (
        {"latent_width": 32},
        {"latent_down": "latent_in", "latent_up": "latent_out"},
        {"nemotron_h_moe.moe_latent_size": None},
    ),
}


@pytest.mark.parametrize("family", DIALECTS)
def test_other_names_for_the_same_model(tmp_path, family):
    knobs, spellings, keys = DIALECTS[family]
    file = build_model(family, **knobs)
    expected = outputs(file, tmp_path / "a")
    for old, new in spellings.items():
        _rename(file.metadata, old, new)
        _rename(file.tensors, old, new)
    file.edit(keys, {"v.patch_embed.weight": np.zeros(8, np.float32)})
    np.testing.assert_array_equal(outputs(file, tmp_path / "b"), expected)
