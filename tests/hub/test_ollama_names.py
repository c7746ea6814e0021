"""`ollama:NAME:TAG`, in a folder laid out as Ollama's is."""

import hashlib
import json

import pytest

import dotspec
from dotspec.hub import companion, ollama, resolve
from tests.fixtures.synthetic_gguf import write_model

LIBRARY = "registry.ollama.ai/library"


@pytest.fixture
def pull(tmp_path, monkeypatch):
    folder = tmp_path / ".ollama/models"
    (folder / "blobs").mkdir(parents=True)
    monkeypatch.setenv("OLLAMA_MODELS", str(folder))

    def write(name, **contents):
        layers = []
        for kind, content in contents.items():
            digest = hashlib.sha256(content).hexdigest()
            (folder / f"blobs/sha256-{digest}").write_bytes(content)
            layers.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
        manifest = folder / "manifests" / name
        manifest.parent.mkdir(parents=True, exist_ok=True)
        manifest.write_text(json.dumps({"schemaVersion": 2, "layers": layers}))
        return manifest

    return write


def test_names_are_completed_as_ollama_does(pull):
    places = {
        "qwen3.5": f"{LIBRARY}/qwen3.5/latest",
        "Qwen3.5:2b-q8_0": f"{LIBRARY}/qwen3.5/2b-Q8_0",
        "me/mine:v1": "registry.ollama.ai/me/mine/v1",
        "hf.co/owner/Repo-GGUF:Q4_K_M": "hf.co/owner/Repo-GGUF/Q4_K_M",
    }
    for name, place in places.items():
        pull(place, license=b"text", model=name.encode())
    assert [resolve(f"ollama:{name}").read_text() for name in places] == list(places)
    assert companion("ollama:qwen3.5") is None
    with pytest.raises(dotspec.ModelError, match=r"ollama pull qwen3.5:9b.* me/mine:v1"):
        resolve("ollama:qwen3.5:9b")


def test_the_default_folders(pull, tmp_path, monkeypatch):
    pull(f"{LIBRARY}/m/latest", model=b"found")
    monkeypatch.delenv("OLLAMA_MODELS")
    for home, service in (tmp_path, tmp_path / "none"), (tmp_path / "none", tmp_path / ".ollama/models"):
        monkeypatch.setenv("HOME", str(home))
        monkeypatch.setenv("USERPROFILE", str(home))
        monkeypatch.setattr(ollama, "_SERVICE_FOLDER", service)
        assert resolve("ollama:m").read_text() == "found"


def test_a_draft_layer_is_used_if_it_is_a_head(pull, tmp_path):
    trunk = write_model(tmp_path / "a", heads=0).read_bytes()
    pull(f"{LIBRARY}/m/head", model=trunk, draft=write_model(tmp_path / "b", side_file=True).read_bytes())
    pull(f"{LIBRARY}/m/other", model=trunk, draft=trunk)
    with dotspec.load("ollama:m:head", backend="numpy") as engine:
        assert engine.model.supports_mtp
    assert companion("ollama:m:other") is None


@pytest.mark.parametrize(
    ("layers", "cause"), [({"model": b"a", "adapter": b"b"}, "LoRA"), ({"tensor": b"a"}, "no GGUF")]
)
def test_a_model_that_is_not_one_file_is_refused(pull, layers, cause):
    pull(f"{LIBRARY}/m/latest", **layers)
    with pytest.raises(dotspec.ModelError, match=cause):
        resolve("ollama:m")


@pytest.mark.parametrize("text", ["", "[]", '{"layers": [{"digest": 5}]}'])
def test_a_damaged_manifest(pull, text):
    pull(f"{LIBRARY}/m/latest").write_text(text)
    with pytest.raises(dotspec.ModelError, match="damaged"):
        resolve("ollama:m")
