"""The loader reads what gguf's own writer wrote, finds the head, and names what is wrong with anything else."""

import json
import mmap
import os
import random
import struct
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType

from dotspec import gguf_header
from dotspec.errors import ModelError
from dotspec.gguf_loader import GGUFFile, Tensor
from dotspec.hub import FABLE

FABLE_F16 = Path(__file__).parents[1] / "fable" / "fable-f16.gguf"
MATRIX = np.random.default_rng(0).normal(size=(6, 64)).astype(np.float32)
NEXTN = ("nextn.eh_proj.weight", "nextn.enorm.weight", "nextn.hnorm.weight")


def write(path, keys=(), tensors=(), architecture="test", **options):
    """`tensors` maps a name to an array, or to (bytes, type)."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in dict(keys).items():
        kind = GGUFValueType.INT64 if type(value) is int else GGUFValueType.get_type(value)
        writer.add_key_value(key if key.startswith(("general.", "tokenizer.")) else f"test.{key}", value, kind)
    for name, value in dict(tensors).items():
        data, kind = value if isinstance(value, tuple) else (value, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.fixture
def sound(tmp_path):
    keys = {"block_count": 1, "scale": 0.5, "flags": [True, False], "tokenizer.ggml.tokens": ["a", "bé", ""]}
    tensors = {"first": MATRIX[:2, :8], "other": (gguf.quantize(MATRIX[:1], Type.Q8_0), Type.Q8_0)}
    return write(tmp_path / "sound.gguf", keys, tensors).read_bytes()


def patched(content, after, skip, code, value):
    """Overwrite a number that lies `skip` bytes past the text `after`."""
    content = bytearray(content)
    struct.pack_into(code, content, content.index(after) + len(after) + skip, value)
    return bytes(content)


def refusal(path, content=None):
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(ModelError) as caught:
        GGUFFile(path)
    message = str(caught.value).replace(str(path.parent), "")
    del caught  # its traceback keeps the file mapped, and Windows does not let a mapped file be replaced
    return message


def test_agrees_with_the_reference_reader():
    file, reader = GGUFFile(FABLE), gguf.GGUFReader(FABLE)
    expected = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    assert {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in file.metadata.items()} == expected
    assert list(file.tensors) == [tensor.name for tensor in reader.tensors]
    for tensor in reader.tensors:
        assert np.array_equal(file.tensor(tensor.name).floats(), gguf.dequantize(tensor.data, tensor.tensor_type))
    assert (file.architecture, file.size) == ("qwen35", FABLE.stat().st_size)


def test_bundled_fable_is_the_quantized_recipe_model():
    bundled, original = GGUFFile(FABLE), GGUFFile(FABLE_F16)
    assert bundled.tensors.keys() == original.tensors.keys()
    for name, tensor in bundled.tensors.items():
        assert tensor.data.tobytes() == gguf.quantize(original.tensor(name).floats(), tensor.type).tobytes()
    assert (bundled.trunk_blocks, bundled.head_blocks) == (4, range(4, 5))


@pytest.mark.parametrize("kind", [Type.F32, Type.F16, Type.BF16, Type.Q8_0, Type.Q4_0, Type.Q5_1], ids=lambda t: t.name)
def test_floats_and_rows(path, kind):
    stored = gguf.quantize(MATRIX, kind)
    tensor = GGUFFile(write(path, tensors={"w": (stored, kind)})).tensor("w", 6, 64)
    expected = gguf.dequantize(stored, kind)
    assert np.array_equal(tensor.floats(), expected)
    assert tensor.floats().flags.writeable and not tensor.data.flags.writeable
    assert np.array_equal(tensor.rows([5, 0, 5]), expected[[5, 0, 5]])
    assert tensor.rows([]).shape == (0, 64)
    tensor.rows([5])[:] = 0  # a caller's own copy, though the row is kept for the next
    for ids in ([5], [5, 0] * 20):
        assert np.array_equal(tensor.rows(ids), expected[ids])


def test_integer_tensors(path):
    file = GGUFFile(write(path, tensors={"order": np.array([3, 262143, 0], np.int32)}))
    assert file.tensor("order", 3).floats().tolist() == [3, 262143, 0]


def test_tensor_checks_shapes_and_records_use(path):
    file = GGUFFile(write(path, tensors={"matrix": MATRIX, "row": MATRIX[:1], "vector": MATRIX[0]}))
    for name, shape in [("matrix", (64, 6)), ("matrix", (64,)), ("matrix", (None, 32)), ("vector", (64, 1))]:
        with pytest.raises(ModelError, match=f"'{name}' has shape"):
            file.tensor(name, *shape)
    with pytest.raises(ModelError, match="'absent' is missing"):
        file.tensor("absent", 1)
    assert file.used == set()
    assert file.tensor("matrix", None, 64).shape == (6, 64)
    assert file.tensor("row", 64).floats().shape == (64,)
    assert file.tensor("vector", 1, 1, 64).data.shape == (1, 1, 256)
    assert file.used == {"matrix", "row", "vector"}


def test_release_keeps_the_values(path, monkeypatch):
    tensor = GGUFFile(write(path, tensors={"w": MATRIX})).tensor("w")
    tensor.release(tensor.data[2:5])
    tensor.release(tensor.data.copy())
    tensor.release()
    monkeypatch.delattr(mmap, "MADV_DONTNEED", raising=False)
    tensor.release()
    in_memory = Tensor("w", Type.F32, MATRIX.shape, MATRIX.copy().view(np.uint8))
    in_memory.release()
    assert np.array_equal(tensor.floats(), MATRIX) and np.array_equal(in_memory.floats(), MATRIX)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's count of resident pages")
def test_release_drops_the_pages(path):
    def resident_kib():
        return int(Path("/proc/self/smaps").read_text().partition(str(path))[2].partition("Rss:")[2].split()[0])

    tensor = GGUFFile(write(path, tensors={"w": np.ones((4096, 1024), np.float32)})).tensor("w")
    tensor.floats()
    before = resident_kib()
    tensor.release(tensor.data[:2048])
    assert 0.3 * before < resident_kib() < 0.7 * before


def test_getters(path):
    keys = {"n": 3, "x": 0.5, "on": True, "each": [2, 0, 4], "mask": [True, False], "general.name": "é"}
    file = GGUFFile(write(path, keys))
    assert (file.integer("n"), file.number("x"), file.flag("on"), file.text("general.name")) == (3, 0.5, True, "é")
    assert type(file.number("n")) is float
    assert [file.per_layer(key, 2) for key in ("n", "each", "mask")] == [[3, 3], [2, 0], [1, 0]]
    assert [file.integer("no", 0), file.number("no", None), file.per_layer("no", 2, 7)] == [0, None, [7, 7]]
    assert file.has_key("n") and not file.has_key("test.n")
    with pytest.raises(ModelError, match=r"model\.gguf: key 'test\.no' is missing"):
        file.integer("no")


@pytest.mark.parametrize(
    ("getter", "value"),
    [
        *(("integer", value) for value in (0, 2**31, 2.0, True, "2", [2])),
        *(("number", value) for value in (-1.0, float("nan"), float("inf"), "1", [1.0])),
        *(("flag", value) for value in (2, "true", [True])),
        *(("text", value) for value in (1, ["a"])),
        *(("per_layer", value) for value in (-1, [1], [1, -1], [1.0, 1.0], ["a", "b"], 1.0)),
    ],
)
def test_getters_refuse_wrong_values(path, getter, value):
    file = GGUFFile(write(path, {"key": value}))
    with pytest.raises(ModelError, match=r"'test\.key' is .*; expected"):
        getattr(file, getter)("key", 2)


def blocks(layers=(), heads=(), recurrent=()):
    names = [f"blk.{block}.attn_norm.weight" for block in (*layers, *heads)]
    names += [f"blk.{block}.{name}" for block in heads for name in NEXTN]
    return dict.fromkeys(names + [f"blk.{block}.ssm_a" for block in recurrent], MATRIX[0])


@pytest.mark.parametrize(
    ("count", "declared", "tensors", "heads", "reason"),
    [
        (5, 1, blocks(range(4), [4]), 1, None),
        (6, 2, blocks(range(4), [4, 5]), 2, None),
        (6, 2, blocks(range(4), [4]), 1, None),
        (5, None, blocks(range(4), [4]), 1, None),
        (4, None, blocks(range(4), [4]), 1, None),
        (4, 0, blocks(range(4), [4]), 1, None),
        (4, 1, blocks(range(4), [4]), 1, None),
        (4, None, blocks(range(4)), 0, "has no MTP head"),
        (5, 1, blocks(range(4)), 0, "lacks its tensors"),
        (4, 1, blocks(range(4)), 0, "lacks its tensors"),
        (4, 1, blocks(range(4), recurrent=range(3)), 0, "lacks its tensors"),
        (5, 1, blocks(range(5), recurrent=range(3)), 0, "lacks its tensors"),
        (6, 2, blocks(range(4), [5]), 0, "lacks its tensors"),
        (5, 1, blocks(range(5)) | {f"blk.4.{NEXTN[0]}": MATRIX}, 0, "lacks blk.4.nextn.enorm.weight"),
        (4, None, blocks([0, 1, 3], [2]), 0, "has no MTP head"),
    ],
)
def test_trunk_ends_where_the_tensors_say(path, count, declared, tensors, heads, reason):
    keys = {"block_count": count} | ({} if declared is None else {"nextn_predict_layers": declared})
    file = GGUFFile(write(path, keys, tensors))
    assert (file.trunk_blocks, list(file.head_blocks), file.is_side_file) == (4, list(range(4, 4 + heads)), False)
    assert file.no_head_reason is None if reason is None else reason in file.no_head_reason


@pytest.mark.parametrize("count", [4, 5])
def test_side_file(path, count):
    file = GGUFFile(write(path, {"block_count": count, "nextn_predict_layers": 1}, blocks(heads=[4])))
    assert (file.trunk_blocks, file.head_blocks, file.is_side_file) == (4, range(4, 5), True)


@pytest.mark.parametrize(("count", "declared"), [(2**31 - 1, 0), (0, 0), (2, 2), (2, -1)])
def test_impossible_block_counts(path, count, declared):
    file = GGUFFile(write(path, {"block_count": count, "nextn_predict_layers": declared}))
    with pytest.raises(ModelError, match=r"block_count|nextn_predict_layers"):
        _ = file.trunk_blocks


@pytest.fixture
def parts(path):
    write(path, {"n": 7}, {f"w{i}": MATRIX + i for i in range(5)}, split_max_tensors=2)
    return sorted(path.parent.glob("model-*"))


def test_any_part_opens_the_set(parts):
    assert len(parts) == 3
    for part in parts:
        file = GGUFFile(part)
        assert (file.integer("n"), file.size) == (7, sum(other.stat().st_size for other in parts))
        assert all(np.array_equal(file.tensor(f"w{i}").floats(), MATRIX + i) for i in range(5))


def test_incomplete_sets(parts):
    assert "does not fit" in refusal(parts[2], parts[1].read_bytes())
    parts[1].unlink()
    assert "Missing: model-00002-of-00003.gguf" in refusal(parts[0])
    assert "name does not lead to the others" in refusal(parts[0].rename(parts[0].with_name("renamed.gguf")))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"GG", "cut off"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0", "LFS pointer"),
        (json.dumps({"error": "Entry not found"}).encode(), "JSON"),
        (struct.pack("<Q", 60) + b'{"w":', "safetensors"),
        (b"PK\x03\x04" + bytes(30), "zip"),
        (b"tjgg\x03\0\0\0", "old GGML"),
        (b"GGUF\0\0\0\x03" + bytes(16), "big-endian"),
        (b"GGUF\x01\0\0\0" + bytes(16), "version 1"),
        (b"\x1b[2J" + bytes(30), "not a GGUF"),
    ],
)
def test_foreign_files(path, content, cause):
    message = refusal(path, content)
    assert cause in message and message.isprintable()


def test_things_that_are_not_files(path):
    assert "does not exist" in refusal(path)
    path.mkdir()
    assert "folder" in refusal(path)
    (path / "model.safetensors").touch()
    assert "dotspec convert" in refusal(path)
    (path / "inner.gguf").touch()
    assert "inner.gguf" in refusal(path)
    if hasattr(os, "mkfifo"):
        os.mkfifo(path / "fifo")
        assert "pipe" in refusal(path / "fifo")


def test_gguf_files_that_are_not_models(path):
    assert "vision projector" in refusal(write(path, architecture="clip"))
    assert "LoRA" in refusal(write(path, {"general.type": "adapter"}))


@pytest.mark.parametrize(
    ("after", "skip", "code", "value", "cause"),
    [
        (b"GGUF", 4, "<Q", 2**60, "tensors"),
        (b"GGUF", 12, "<Q", 2**60, "keys"),
        (b"GGUF", 20, "<Q", 2**64 - 1, "cut off"),
        (b"test.scale", 0, "<I", 13, "value type 13"),
        (b"test.flags", 4, "<I", 9, "neither numbers nor strings"),
        (b"test.flags", 8, "<Q", 2**62, "cut off"),
        (b"ggml.tokens", 8, "<Q", 2**62, "cut off"),
        (b"ggml.tokens", 16, "<Q", 2**64 - 1, "cut off"),
        (b"first", 0, "<I", 2**31, "axes"),
        (b"first", 4, "<Q", 0, "cannot hold"),
        (b"other", 4, "<Q", 33, "cannot hold"),
        (b"other", 12, "<Q", 2**63, "cut off"),
        (b"other", 24, "<Q", 2**63, "cut off"),
        (b"other", 24, "<Q", 65, "alignment"),
        (b"other", 24, "<Q", 32, "overlaps"),
    ],
)
def test_damaged_numbers(path, sound, after, skip, code, value, cause):
    assert cause in refusal(path, patched(sound, after, skip, code, value))


def test_duplicates_and_alignment(path, sound):
    assert "tensor 'first' occurs twice" in refusal(path, sound.replace(b"other", b"first"))
    assert "key 'test.scale' occurs twice" in refusal(path, sound.replace(b"test.flags", b"test.scale"))
    for alignment in (0, 1, 24, "32"):
        assert "alignment" in refusal(write(path, {"general.alignment": alignment}))


@pytest.mark.parametrize("limit", ["MAX_HEADER_BYTES", "MAX_STRINGS"])
def test_counts_that_fit_the_file_are_still_bounded(path, monkeypatch, limit):
    monkeypatch.setattr(gguf_header, limit, 1000)
    assert "damaged" in refusal(write(path, {"words": ["a"] * 1001}))


def test_unsupported_types_are_not_called_damage(path, sound):
    message = refusal(path, patched(sound, b"other", 20, "<I", 144))
    assert "unsupported type number 144" in message and "damaged" not in message
    for code, name in (31, "Q4_0_4_4"), (42, "Q2_0"), (43, "F8_E4M3"):
        assert f"unsupported type {name}." in refusal(path, patched(sound, b"other", 20, "<I", code))
    file = GGUFFile(write(path, tensors={"w": (np.zeros((1, 292), np.uint8), Type.Q8_K)}))
    with pytest.raises(ModelError, match="'w' has the unsupported type Q8_K"):
        file.tensor("w")


def test_vocabulary_only_with_invalid_utf8(path):
    write(path, {"tokenizer.ggml.tokens": [b"ok", b"\xff\xfe"]})
    file = GGUFFile(path)
    assert file.metadata["tokenizer.ggml.tokens"] == ["ok", "\ufffd\ufffd"] and file.tensors == {}


def test_every_cut_is_noticed(path, sound):
    padding = -2 * 34 % 32
    for length in range(1, len(sound) - padding):
        assert "cut off" in refusal(path.with_name(f"{length}.gguf"), sound[:length])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # mutated scales are often infinite
def test_mutated_headers_load_or_raise_model_error(tmp_path, sound):
    rng, loaded = random.Random(0), 0
    cases = int(os.environ.get("DOTSPEC_HEADER_FUZZ_CASES", "2000"))
    for case in range(cases):
        content = bytearray(sound)
        for _ in range(rng.randint(1, 3)):
            number = rng.choice([0, 1, 8, 9, 2**31, 2**63, 2**64 - 1, rng.randrange(48), rng.getrandbits(64)])
            at, size = rng.randrange(len(content)), rng.choice([1, 4, 8])
            content[at : at + rng.choice([size, size, size, 0])] = number.to_bytes(8, "little")[:size]
        path = tmp_path / f"{case}.gguf"
        path.write_bytes(content)
        try:
            file = GGUFFile(path)
            assert all(file.tensor(name).floats().shape == tensor.shape for name, tensor in file.tensors.items())
            assert bool(file.head_blocks) == (file.no_head_reason is None)
            loaded += 1
        except ModelError:
            pass
    assert 0 < loaded < cases
