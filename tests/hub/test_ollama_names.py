"""`ollama:NAME:TAG`, in a folder laid out as Ollama's is."""

import hashlib
import json

import pytest

import dotspec
from dotspec.hub import companion, ollama, resolve
from tests.fixtures.synthetic_gguf import write_assistant, write_model

LIBRARY = "registry.ollama.ai/library"


def blob(folder, content):
    digest = hashlib.sha256(content).hexdigest()
    (folder / f"blobs/sha256-{digest}").write_bytes(content)
    return f"sha256:{digest}"


@pytest.fixture
def pull(tmp_path, monkeypatch):
    folder = tmp_path / ".ollama/models"
    (folder / "blobs").mkdir(parents=True)
    monkeypatch.setenv("OLLAMA_MODELS", str(folder))

    def write(name, store="manifests", **contents):
        layers = [
            {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": blob(folder, content)}
            for kind, content in contents.items()
        ]
        manifest = folder / store / name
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


def test_the_new_store_comes_first(pull):
    pull(f"{LIBRARY}/m/latest", model=b"old")
    pull("ollama.com/library/m/latest", "manifests-v2", model=b"new")
    pull("hf.co/owner/repo/latest", "manifests-v2", model=b"hub")
    for name in "m", "library/m", "ollama.com/library/m:latest", f"{LIBRARY}/m":
        assert resolve(f"ollama:{name}").read_text() == "new"
    assert resolve("ollama:hf.co/owner/repo").read_text() == "hub"
    with pytest.raises(dotspec.ModelError, match=r"It has: hf.co/owner/repo:latest, m:latest\.$"):
        resolve("ollama:other")


def test_a_list_of_manifests_gives_the_gguf_that_was_pulled(pull):
    manifest = pull("ollama.com/library/m/latest", "manifests-v2", model=b"gguf")
    pulled = {"runner": "ggml", "digest": blob(manifest.parents[4], manifest.read_bytes())}
    mlx, absent = ({"runner": runner, "digest": f"sha256:{'0' * 64}"} for runner in ("mlx", "llamacpp"))
    for entry in pulled, {"runner": "llamacpp", **json.loads(manifest.read_bytes())}:
        manifest.write_text(json.dumps({"manifests": [mlx, absent, entry]}))
        assert resolve("ollama:m").read_text() == "gguf"
    manifest.write_text(json.dumps({"manifests": [mlx, absent]}))
    with pytest.raises(dotspec.ModelError, match="--runner llamacpp"):
        resolve("ollama:m")


def test_the_modelfile_becomes_keys(pull, tmp_path):
    own = {"general.sampling.temp": 1.0, "general.sampling.top_k": 20, "tokenizer.chat_template": None}
    parameters = {
        "temperature": 0,
        "stop": ["END"],
        "presence_penalty": 1.5,
        "seed": -1,
        "num_predict": 9,
        "num_ctx": 2,
    }
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ahoy"}]
    pull(
        f"{LIBRARY}/m/latest",
        model=write_model(tmp_path / "a", metadata=own).read_bytes(),
        system="Sé breve.".encode(),
        params=json.dumps(parameters).encode(),
        messages=json.dumps(messages).encode(),
        template=b"<|im_start|>user\n{{ .Prompt }}<|im_end|>",
    )
    with dotspec.load("ollama:m", backend="numpy") as engine:
        keys = engine.model.weights.file.metadata
        prompt = engine.tokenizer.decode(engine.render([{"role": "system", "content": "S"}, messages[0]]))
    sampling = {key.rpartition(".")[2]: value for key, value in keys.items() if key.startswith("general.sampling.")}
    assert sampling == {"temp": 0, "top_k": 20, "stop": ["END"], "penalty_presence": 1.5, "max_tokens": 9}
    assert (keys["general.system_prompt"], keys["general.messages"]) == ("Sé breve.", messages)
    assert prompt.endswith("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n")


@pytest.mark.parametrize("layer", [{"params": b"{"}, {"params": b"[1]"}, {"system": b"\xff"}, {"messages": b"[1]"}])
def test_a_damaged_modelfile(pull, tmp_path, layer):
    pull(f"{LIBRARY}/m/latest", model=write_model(tmp_path / "a").read_bytes(), **layer)
    with pytest.raises(dotspec.ModelError, match="ollama:m are damaged"):
        dotspec.load("ollama:m")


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
    gemma = write_model(tmp_path / "c", "gemma4").read_bytes()
    pull(f"{LIBRARY}/m/gemma", model=gemma, draft=write_assistant(tmp_path / "d").read_bytes())
    for tag in "head", "gemma":
        with dotspec.load(f"ollama:m:{tag}", backend="numpy") as engine:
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
