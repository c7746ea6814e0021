"""Conversion without oracles: layouts that must agree, what is refused, and what a failure leaves behind."""

import json
import os
import subprocess
import sys
import tracemalloc

import gguf
import numpy as np
import pytest
from tokenizers import normalizers, pre_tokenizers, processors

from dotspec.convert import checkpoint, convert, writer
from dotspec.errors import ModelError, RequestError
from dotspec.gguf_loader import GGUFFile
from dotspec.tokenizer import Tokenizer
from tests.fixtures import checkpoints

CONFIG = checkpoints.config()
QWEN2_SPLIT = checkpoints.QWEN35_SPLIT.replace(r"[\p{L}\p{M}]", r"\p{L}").replace(r"\p{M}", "")
LLAMA3_SPLIT = QWEN2_SPLIT.replace(r"|\p{N}|", r"|\p{N}{1,3}|")


@pytest.fixture
def source(tmp_path):
    return checkpoints.write(tmp_path / "source", CONFIG)


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "model.gguf"


def contents(folder, quant="F16"):
    file = GGUFFile(convert(folder, folder / "model.gguf", quant=quant))
    keys = {key: str(value) for key, value in file.metadata.items() if key != "general.name"}
    return keys | {name: (t.type, t.shape, t.data.tobytes()) for name, t in file.tensors.items()}


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_head_is_kept(source, out):
    file, stored = GGUFFile(convert(source, out, quant="F16")), checkpoints.weights(CONFIG)
    assert (file.integer("block_count"), file.integer("nextn_predict_layers"), file.head_blocks) == (5, 1, range(4, 5))
    assert len(file.tensors) == len(stored)
    assert np.array_equal(file.tensor("blk.4.nextn.eh_proj.weight").floats(), stored["mtp.fc.weight"])
    for ours, theirs in [
        ("enorm", "pre_fc_norm_embedding"),
        ("hnorm", "pre_fc_norm_hidden"),
        ("shared_head_norm", "norm"),
    ]:
        assert np.array_equal(file.tensor(f"blk.4.nextn.{ours}.weight").floats(), stored[f"mtp.{theirs}.weight"] + 1)


@pytest.mark.parametrize("heads", [0, 2])
def test_tensors_decide_the_number_of_heads(tmp_path, out, heads):
    tensors = checkpoints.weights(CONFIG | {"mtp_num_hidden_layers": heads})
    file = GGUFFile(convert(checkpoints.write(tmp_path, CONFIG, tensors), out))
    assert (file.integer("block_count"), len(file.head_blocks)) == (4 + heads, heads)


def test_storage_does_not_change_the_result(source, tmp_path, monkeypatch):
    expected, tensors = contents(source, "Q4_0"), checkpoints.weights(CONFIG)
    monkeypatch.setattr(checkpoint, "SLAB_VALUES", 500)
    assert contents(checkpoints.write(tmp_path / "f32", CONFIG, dtype="F32", shards=3), "Q4_0") == expected
    assert contents(checkpoints.write(tmp_path / "f16", CONFIG, dtype="F16"), "Q4_0") == expected

    head = {name: tensors.pop(name) for name in list(tensors) if name.startswith("mtp.")}
    tensors = {name.replace("model.", "model.language_model."): value for name, value in tensors.items()}
    tensors["model.visual.patch_embed.proj.weight"] = np.zeros((2, 3, 2, 4, 4), np.float32)
    multimodal = checkpoints.write(tmp_path / "vision", {"model_type": "qwen3_5", "text_config": CONFIG}, tensors)
    checkpoints.write_safetensors(multimodal / "mtp.safetensors", head)
    assert contents(multimodal, "Q4_0") == expected


def test_fused_and_separate_experts_agree(tmp_path):
    config = checkpoints.config("qwen3_5_moe_text")
    fused = checkpoints.write(tmp_path / "fused", config, checkpoints.weights(config, fused_experts=True))
    assert contents(fused) == contents(checkpoints.write(tmp_path / "separate", config))


@pytest.mark.parametrize(("quant", "limit"), [("Q8_0", 0.01), ("q4_0", 0.12)])
def test_quantized_tensors_are_near_the_f16_ones(tmp_path, quant, limit):
    source = checkpoints.write(tmp_path, CONFIG | {"tie_word_embeddings": True})
    exact, file = (GGUFFile(convert(source, tmp_path / f"{q}.gguf", quant=q)) for q in ("F16", quant))
    for name, tensor in exact.tensors.items():
        assert np.linalg.norm(file.tensor(name).floats() - tensor.floats()) <= limit * np.linalg.norm(tensor.floats())
    names = ["blk.3.attn_output", "token_embd", "blk.0.ssm_conv1d", "output_norm"]
    assert [file.tensor(f"{name}.weight").type.name for name in names] == [quant.upper(), "Q8_0", "F32", "F32"]
    assert "output.weight" not in file.tensors


def test_memory_does_not_hold_a_whole_tensor(tmp_path, out, monkeypatch):
    config = checkpoints.config("llama", num_hidden_layers=1)
    tensors, inner = checkpoints.weights(config), 1 << 15
    for name in [name for name in tensors if ".mlp." in name]:
        tensors[name] = np.ones((64, inner) if "down" in name else (inner, 64), np.float32)
    source = checkpoints.write(tmp_path, config | {"intermediate_size": inner}, tensors)
    monkeypatch.setattr(checkpoint, "SLAB_VALUES", 1 << 15)
    tracemalloc.start()
    convert(source, out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 64 * inner * 4 / 2


def test_progress_counts_up_to_its_total(source, out):
    calls = []
    file = GGUFFile(convert(source, out, progress=lambda *call: calls.append(call)))
    total = sum(tensor.data.nbytes for tensor in file.tensors.values())
    assert calls == sorted(calls) and calls[0] == (0, total) and calls[-1] == (total, total)


def test_tokenizer_is_carried_over(source, out):
    edit(source / "tokenizer_config.json", added_tokens_decoder={"281": {"content": "<|late|>", "special": True}})
    (source / "generation_config.json").write_text('{"eos_token_id": [277, 278]}')
    metadata = GGUFFile(convert(source, out)).metadata
    ours, text = Tokenizer(metadata), "<|im_start|>the lazy fox's 12 é🦊<think>\n\n<|im_end|>"
    assert ours.encode(text) == checkpoints.tokenizer().encode(text).ids
    assert (ours.eos, ours.end_tokens, ours.add_bos, len(ours)) == (278, {277, 278}, False, checkpoints.VOCAB)
    assert metadata["tokenizer.ggml.token_type"][276:283].tolist() == [1, 3, 3, 4, 5, 3, 5]
    assert metadata["tokenizer.chat_template"] == checkpoints.TEMPLATE


def test_template_and_bos_in_their_other_places(source, out):
    tokenizer = checkpoints.tokenizer()
    bos = processors.TemplateProcessing(single="<|im_start|> $A", special_tokens=[("<|im_start|>", 277)])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), bos])
    tokenizer.save(str(source / "tokenizer.json"))
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    edit(source / "tokenizer_config.json", chat_template=named)
    file = GGUFFile(convert(source, out))
    assert Tokenizer(file.metadata).prompt("") == [277] and file.text("tokenizer.chat_template") == "plain"
    assert file.text("tokenizer.chat_template.tool_use") == "tools"
    (source / "chat_template.jinja").write_text("é", encoding="utf-8")
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates/rag.jinja").write_text("documents")
    file = GGUFFile(convert(source, out.with_name("other.gguf")))
    assert (file.text("tokenizer.chat_template"), file.text("tokenizer.chat_template.rag")) == ("é", "documents")
    assert file.metadata["tokenizer.chat_templates"] == ["tool_use", "rag"]


def test_the_authors_sampling_settings_are_copied(source, out):
    settings = {"temperature": 1, "top_k": 20, "top_p": 0.5, "repetition_penalty": 1.25, "min_p": None}
    (source / "generation_config.json").write_text(json.dumps(settings))
    fields = gguf.GGUFReader(convert(source, out)).fields
    assert {key[17:]: (f.contents(), f.types[0].name) for key, f in fields.items() if "sampling" in key} == {
        "temp": (1, "FLOAT32"),
        "top_k": (20, "INT32"),
        "top_p": (0.5, "FLOAT32"),
        "penalty_repeat": (1.25, "FLOAT32"),
    }


def test_a_file_that_windows_holds_mapped_loses_neither_model(source, out, monkeypatch):
    def refuse(staged, target):
        raise PermissionError(13, "Access is denied")

    out.write_text("loaded")
    monkeypatch.setattr(type(out), "replace", refuse)
    with pytest.raises(ModelError, match="in use") as refusal:
        convert(source, out, overwrite=True)
    (kept,) = set(out.parent.glob("*.gguf")) - {out}
    assert out.read_text() == "loaded" and str(kept) in str(refusal.value) and GGUFFile(kept).head_blocks


BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False)


@pytest.mark.parametrize(
    ("steps", "whole_words", "name"),
    [
        (checkpoints.split_then_bytes(checkpoints.QWEN35_SPLIT), False, "qwen35"),
        (checkpoints.split_then_bytes(QWEN2_SPLIT), False, "qwen2"),
        (checkpoints.split_then_bytes(LLAMA3_SPLIT), True, "llama-bpe"),
        (pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), BYTES]), False, "smollm"),
        (BYTES, False, "gpt-2"),
        (checkpoints.split_then_bytes(QWEN2_SPLIT), True, None),
        (checkpoints.split_then_bytes(r"\w+"), False, None),
        (pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=False), BYTES]), False, None),
        (pre_tokenizers.ByteLevel(add_prefix_space=True), False, None),
        (pre_tokenizers.Metaspace(), False, None),
    ],
)
def test_pre_tokenizer_is_recognised_or_refused(source, out, steps, whole_words, name):
    tokenizer = checkpoints.tokenizer()
    tokenizer.pre_tokenizer, tokenizer.normalizer = steps, normalizers.NFC()
    tokenizer.model.ignore_merges = whole_words
    tokenizer.save(str(source / "tokenizer.json"))
    if name:
        assert GGUFFile(convert(source, out)).text("tokenizer.ggml.pre") == name
    else:
        with pytest.raises(ModelError, match=r"pre-tokenizer that dotspec does not know|not byte-level"):
            convert(source, out)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2"}, "model_type is 'gpt2'"),
        ({"quantization_config": {"bits": 4}}, "already quantized"),
        ({"hidden_act": "gelu"}, "activation"),
        ({"hidden_size": None}, "hidden_size is None"),
        ({"hidden_size": 128}, "embed_tokens.weight the shape"),
        ({"num_hidden_layers": 2**31 - 1}, "lacks the tensor layers.4"),
        ({"num_hidden_layers": 3}, "no place for: layers.3"),
        ({"linear_num_value_heads": 2**30}, "in_proj_qkv.weight the shape"),
        ({"linear_num_value_heads": 3}, "multiple"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "yarn"),
        ({"rope_parameters": {"partial_rotary_factor": 1e30}}, "partial_rotary_factor"),
    ],
)
def test_wrong_settings(source, out, changes, cause):
    edit(source / "config.json", **changes)
    with pytest.raises(ModelError, match=cause):
        convert(source, out)
    assert os.listdir(out.parent) == []


SHARD = "model-00002-of-00002.safetensors"


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", lambda data: data[:-1], "not valid JSON"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", lambda data: b"{}", "not a valid tokenizer"),
        (SHARD, None, f"lacks {SHARD}"),
        (SHARD, lambda data: data[:-1], "cut off"),
        (SHARD, lambda data: b"", "cut off"),
        (SHARD, lambda data: data.replace(b'"shape"', b'"shapf"'), "damaged"),
        (SHARD, lambda data: data.replace(b'"BF16"', b'"I8"  '), "type I8"),
        (SHARD, lambda data: b"version https://git-lfs.github.com/spec/v1", "LFS pointer"),
        (SHARD, lambda data: data[:-2] + b"\xff\x7f", "NaN"),
        ("model.safetensors.index.json", lambda data: data.replace(b"model-", b"../model-"), "own folder"),
    ],
)
def test_damaged_files_harm_nothing(tmp_path, out, name, damage, cause):
    path = checkpoints.write(tmp_path / "source", CONFIG, shards=2) / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    out.write_bytes(b"earlier")
    with pytest.raises(ModelError, match=cause):
        convert(path.parent, out, overwrite=True)
    assert os.listdir(out.parent) == [out.name] and out.read_bytes() == b"earlier"


def test_wrong_arguments(source, out):
    with pytest.raises(RequestError, match="F16, Q8_0, Q4_0"):
        convert(source, out, quant="Q4_K_M")
    with pytest.raises(RequestError, match="is a folder"):
        convert(source, out.parent, overwrite=True)
    with pytest.raises(ModelError, match="is a file"):
        convert(source / "model.safetensors", out)
    with pytest.raises(ModelError, match="neither a folder nor a repository"):
        convert(source / "absent", out)
    with pytest.raises(ModelError, match="Cannot convert"):
        convert(source, source / "config.json" / "model.gguf")


@pytest.mark.parametrize("nameless", [True, False], ids=["default", "portable"])
def test_an_existing_file_is_replaced_only_by_request_and_whole(source, out, monkeypatch, nameless):
    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    if not nameless:
        monkeypatch.setattr(writer, "_open_nameless", lambda folder: None)
    with pytest.raises(RequestError, match="already exists"):  # it appears while the conversion runs
        convert(source, out, progress=lambda *_: out.write_bytes(b"earlier"))
    with pytest.raises(RequestError, match="already exists"):
        convert(source, out)
    with pytest.raises(KeyboardInterrupt):
        convert(source, out, overwrite=True, progress=interrupt)
    assert os.listdir(out.parent) == [out.name] and out.read_bytes() == b"earlier"
    assert GGUFFile(convert(source, out, overwrite=True)).head_blocks
    assert os.listdir(out.parent) == [out.name]


def test_sudden_death_leaves_nothing_and_torch_is_never_imported(source, out):
    if (probe := writer._open_nameless(out.parent)) is None:
        pytest.skip("this file system has no nameless files")
    probe.close()
    code = (
        "import os, sys; from dotspec.convert import convert; convert(*sys.argv[1:], "
        "progress=lambda done, total: done == total and os._exit(7 + ('torch' in sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code, source, out]).returncode == 7
    assert os.listdir(out.parent) == []


def test_rotated_weights_are_refused(source, out):
    (source / "hadamard_packing.json").write_text("{}")
    with pytest.raises(ModelError, match="hadamard_packing"):
        convert(source, out)


def test_every_end_token_is_kept(source, out):
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 2, 3, 4]}))
    assert Tokenizer(GGUFFile(convert(source, out)).metadata).end_tokens > {1, 2, 3, 4}
