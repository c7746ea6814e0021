"""Files that would compute something else than they say are refused at load, with the cause named."""

import re

import numpy as np
import pytest

import dotspec
from tests.fixtures.comparing import VARIANTS
from tests.fixtures.synthetic_gguf import VOCAB_SIZE, Blocks, build_assistant, build_model, write_assistant, write_model


def assert_refused(cause, path, draft=None):
    with pytest.raises(dotspec.DotspecError) as refusal:
        dotspec.load(path, draft=draft)
    message = str(refusal.value).replace(str(path.parent), "")  # the folder is named after the test
    assert re.search(cause, message), message


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("qwen35", "blk.0.ffn_up.scale"),
        ("qwen35", "blk.1.attn_output.input_scale"),
        ("qwen35moe", "blk.0.ffn_down_exps.scale"),
        ("llama", "blk.0.attn_sinks.weight"),
        ("llama", "blk.0.attn_rel_b.weight"),
        ("gemma4", "blk.0.altup_router.weight"),
        ("deepseek2", "blk.0.indexer.proj.weight"),
    ],
)
def test_an_unknown_tensor(tmp_path, family, name):
    assert_refused(re.escape(name), write_model(tmp_path / "m.gguf", family, tensors={name: np.ones(8, np.float32)}))


@pytest.mark.parametrize("name", ["llama4", "deepseek4", "gemma4_mtp", "mamba"])
def test_an_unknown_architecture(tmp_path, name):
    assert_refused(name, write_model(tmp_path / "m.gguf", "deepseek2", metadata={"general.architecture": name}))


@pytest.mark.parametrize(
    ("family", "keys", "cause"),
    [
        ("deepseek2", {"attention.temperature_scale": 0.1, "attention.temperature_length": 8192}, "temperature"),
        ("deepseek2", {"expert_gating_func": 7}, "expert_gating_func"),
        ("deepseek2", {"expert_group_count": 3}, "group"),
        ("deepseek2", {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}, "linear rope scaling"),
        ("deepseek2", {"rope.scaling.factor": 4.0}, "linear rope scaling"),
        ("deepseek2", {"rope.scale_linear": 4.0}, "linear rope scaling"),
        ("llama", {"rope.scaling.type": "longrope", "rope.scaling.factor": 4.0}, "longrope"),
        ("llama", {"rope.scaling.type": "longrope"}, "rope_factors_long"),
        ("llama", {"attention.sliding_window": 16}, "sliding_window"),
        ("mistral3", {"rope.scaling.yarn_attn_factor": 1.5}, "yarn_attn_factor"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gpt-oss", {"swiglu_clamp_exp": 5.0}, "swiglu_clamp_exp"),
        ("granitehybrid", {"ssm.group_count": 3}, "ssm.group_count"),
        ("nemotron_h", {"ssm.inner_size": 130}, "ssm.inner_size"),
        ("lfm2", {"shortconv.l_cache": 65}, "shortconv.l_cache"),
        ("qwen3vl", {"rope.dimension_sections": [4, 4, 4, 4]}, "dimension_sections"),
        ("llama", {"logit_scale": 8.0}, "llama.logit_scale"),
        ("llama", {"attention.clamp_kqv": 8.0}, "clamp_kqv"),
        ("llama", {"attention.max_alibi_bias": 8.0}, "max_alibi_bias"),
        ("qwen3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("qwen3moe", {"norm_top_k_prob": False}, "norm_top_k_prob"),
        ("qwen35moe", {"swiglu_clamp_exp": [0.0, 0.0, 7.0, 0.0]}, "swiglu_clamp_exp"),
        ("gemma4", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma4", {"hidden_activation": "relu"}, "hidden_activation"),
        ("qwen35", {"attention.head_count_kv": 3}, "head_count_kv"),
        ("qwen35", {"rope.dimension_count": 64}, "rope.dimension_count is 64"),
        ("qwen35", {"ssm.state_size": None}, "ssm.state_size"),
        ("qwen35moe", {"expert_used_count": 9}, "expert_used_count"),
        ("gemma4", {"attention.sliding_window_pattern": [True, False]}, "sliding_window_pattern"),
        ("gemma4", {"attention.shared_kv_layers": 6}, "shared_kv_layers"),
    ],
)
def test_a_key_that_cannot_be_honoured(tmp_path, family, keys, cause):
    metadata = {f"{family}.{key}": value for key, value in keys.items()}
    assert_refused(cause, write_model(tmp_path / "m.gguf", family, metadata=metadata))


def test_keys_that_change_nothing_are_no_obstacle(tmp_path):
    keys = {"logit_scale": 1.0, "attention.clamp_kqv": 0.0, "attention.rope_pattern": [True] * 4, "vision.depth": 27}
    keys["attention.sliding_window"] = 512  # the whole context
    metadata = {f"llama.{key}": value for key, value in keys.items()} | {"quantize.imatrix.file": "x"}
    dotspec.load(write_model(tmp_path / "m.gguf", "llama", metadata=metadata), backend="numpy").close()


def test_rotated_weights(tmp_path):
    rotated = {"metadata": {"prism.hadamard.version": 1}}
    assert_refused("prism.hadamard.version", write_model(tmp_path / "r.gguf", **rotated))
    side_file = write_model(tmp_path / "d.gguf", side_file=True, **rotated)
    assert_refused("prism.hadamard.version", write_model(tmp_path / "m.gguf", heads=0), side_file)


@pytest.mark.parametrize(
    "variant",
    ["qwen35moe", "llama-biases", "llama-3", "gemma4-split-experts", "deepseek2", "gpt-oss", "nemotron_h", "lfm2"],
)
def test_each_tensor_with_a_wrong_shape(tmp_path, variant):
    file = build_model(**VARIANTS[variant] | {"layers": 2, "shared_kv_layers": 0})
    kinds = {re.sub(r"^blk\.\d+\.", "", name): name for name in file.tensors}
    for name in kinds.values():
        tensor = file.tensors[name]
        values = tensor.data.view(np.float32) if isinstance(tensor, Blocks) else tensor
        file.tensors[name] = np.concatenate([values, values], axis=-1)
        assert_refused(re.escape(name), file.write(tmp_path / f"{len(list(tmp_path.iterdir()))}.gguf"))
        file.tensors[name] = tensor


@pytest.mark.parametrize("name", ["token_embd.weight", "blk.0.ssm_out.weight", "blk.3.attn_q_norm.weight"])
def test_a_missing_tensor(tmp_path, name):
    assert_refused(re.escape(name), write_model(tmp_path / "m.gguf", tensors={name: None}))


def test_a_drafter_given_as_the_model(tmp_path):
    assert_refused("draft", write_model(tmp_path / "a.gguf", side_file=True))
    assert_refused("draft", write_assistant(tmp_path / "b.gguf"))
    assert_refused("draft", write_assistant(tmp_path / "c.gguf", dialect="gemma4_assistant"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"width": 128}, "128"),
        ({"head_width": 16}, "key_length|head|attn_q"),
        ({"kv_heads": 1}, "head"),
        ({"window": 16}, "window"),
        ({"dialect": "gemma4_mtp"}, "gemma4_mtp"),
        ({"tensors": {"d2t": np.arange(100, dtype=np.int64)}}, "d2t"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_an_assistant_that_does_not_fit(tmp_path, options, cause):
    assert_refused(cause, write_model(tmp_path / "m.gguf", "gemma4"), write_assistant(tmp_path / "d.gguf", **options))


def test_an_assistant_whose_ordering_leaves_the_vocabulary(tmp_path):
    file = build_assistant(centroids=43)
    file.tensors["masked_embd_ordering"][5] = VOCAB_SIZE
    assert_refused("ordering", write_model(tmp_path / "m.gguf", "gemma4"), file.write(tmp_path / "d.gguf"))


def test_an_assistant_beside_another_family(tmp_path):
    assert_refused("gemma4|Gemma", write_model(tmp_path / "m.gguf", "llama"), write_assistant(tmp_path / "d.gguf"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"width": 128}, "128"),
        ({"family": "deepseek2"}, "deepseek2"),
        ({"tensors": {"d2t": np.arange(100, dtype=np.int64)}}, "d2t"),
    ],
    ids=["width", "family", "trimmed"],
)
def test_a_side_file_that_does_not_fit(tmp_path, options, cause):
    side_file = write_model(tmp_path / "d.gguf", side_file=True, **options)
    assert_refused(cause, write_model(tmp_path / "m.gguf", heads=0), side_file)
