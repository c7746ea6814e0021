"""Names become files. The hub is a stand-in on loopback, reached through the real huggingface_hub client."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download

from dotspec.convert import convert
from dotspec.errors import ModelError
from dotspec.gguf_loader import GGUFFile
from dotspec.hub import FABLE, companion, resolve, short_name
from tests.fixtures import checkpoints
from tests.hub.stand_in import PUBLISHED, SPLIT


def test_local_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    assert resolve("~/a.gguf") == tmp_path / "a.gguf"
    Path("fable").mkdir()  # as in a checkout
    assert resolve("fable") == FABLE
    Path("fable").rmdir()
    Path("fable").touch()
    assert resolve("fable") == Path("fable")
    assert companion("fable") is None and companion(tmp_path / "a.gguf") is None


@pytest.mark.parametrize(
    ("name", "meant"), [("llama3.2:1b", "ollama:llama3.2:1b"), ("a/b", "hf:a/b"), ("hf.co/a/b:Q8_0", "hf:a/b:Q8_0")]
)
def test_another_programs_name_is_pointed_to_ours(name, meant):
    with pytest.raises(ModelError, match=f"Did you mean {meant}"):
        resolve(name)


@pytest.mark.parametrize(
    "name", ["", None, "hf:", "hf:repo", "hf:a/b/c", "hf:../x:Q8_0", "hf:a/b@../c", "https://hub.invalid/m.gguf"]
)
def test_malformed_names(hub, name):
    with pytest.raises(ModelError, match="hf:OWNER/REPO"):
        resolve(name)


@pytest.mark.parametrize(
    ("quant", "files"),
    [
        ("Q4_K_M", ["M-Q4_K_M.gguf"]),
        ("ud-q4_k_m", ["M-UD-Q4_K_M.gguf"]),
        ("Q4_K_XL", ["M-UD-Q4_K_XL.gguf"]),
        ("Q8_0", ["M.q8_0.gguf"]),
        ("F16", ["M-F16.gguf"]),
        ("BF16", SPLIT),
        ("M-BF16-00002-of-00002.gguf", SPLIT),
        ("mtp-M-Q4_0.gguf", ["mtp-M-Q4_0.gguf"]),
    ],
)
def test_downloads_just_the_chosen_model(hub, quant, files):
    path = resolve(f"hf:owner/repo:{quant}")
    assert path.read_text() == files[0] and hub.sent == files
    assert all(path.with_name(Path(name).name).is_file() for name in files)


def test_lists_the_choices(hub):
    choices = "one of: BF16, F16, IQ4_XS, Q4_K_M, UD-Q4_K_M, UD-Q4_K_XL, Q8_0."
    for name in ("hf:owner/repo", "hf:owner/repo:Q4_0", "hf:owner/repo:Q4_K"):
        with pytest.raises(ModelError, match=choices):
            resolve(name)
    hub.publish(["M-2B-Q8_0.gguf", "M-4B-Q8_0.gguf", "M-4B-F16.gguf"])
    with pytest.raises(ModelError, match=r"one of: M-2B-Q8_0\.gguf, M-4B-Q8_0\.gguf\."):
        resolve("hf:owner/repo:Q8_0")
    assert hub.sent == []
    assert resolve("hf:owner/repo:4B-Q8_0").name == "M-4B-Q8_0.gguf"


@pytest.mark.parametrize("files", [["M-MTP-Q8_0.gguf", "mmproj-M-Q8_0.gguf", "mtp-M.gguf"], ["M-assistant.gguf"]])
def test_a_lone_model_needs_no_quant(hub, files):
    hub.publish(files)
    assert resolve("hf:owner/repo").name == files[0]


@pytest.mark.parametrize(
    ("files", "quant", "expected"),
    [
        (PUBLISHED, "Q8_0", "mtp-M-Q8_0.gguf"),
        (PUBLISHED, "Q4_K_M", "mtp-M-Q4_0.gguf"),
        (PUBLISHED, "BF16", "mtp-M-F16.gguf"),
        (["M-Q6_K.gguf", "MTP/M-Q4_0.gguf", "MTP/M-Q8_0.gguf"], "Q6_K", "MTP/M-Q8_0.gguf"),
        (["g-2B-Q4_0.gguf", "g-2B-assistant-F16.gguf", "g-4B-assistant-Q4_0.gguf"], "Q4_0", "g-2B-assistant-F16.gguf"),
        (["M-Q8_0.gguf", "mmproj-F16.gguf", "dflash-M-Q8_0.gguf"], "Q8_0", None),
        (["M-assistant-Q8_0.gguf"], "Q8_0", None),
        (["model.safetensors"], "Q8_0", None),
    ],
)
def test_companion(hub, files, quant, expected):
    hub.publish(files)
    path = companion(f"hf:owner/repo:{quant}")
    assert (path and path.read_text()) == expected


@pytest.mark.parametrize("how", ["unreachable", "offline mode"])
def test_works_offline_afterwards(hub, how, monkeypatch):
    name = "hf:owner/repo:BF16"
    first = resolve(name), companion(name)
    sent = list(hub.sent)
    assert (resolve(name), companion(name)) == first and hub.sent == sent
    hub.publish([*PUBLISHED, "NEWS.md"])  # a later revision, from which only another file is fetched
    resolve("hf:owner/repo:Q8_0")
    hub.stop() if how == "unreachable" else monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert (resolve(name), companion(name)) == first
    with pytest.raises(ModelError, match=r"cache .* no file for 'IQ4_XS'.*(connection|HF_HUB_OFFLINE).*BF16, Q8_0"):
        resolve("hf:owner/repo:IQ4_XS")


def test_a_changed_file_is_fetched_again(hub):
    resolve("hf:owner/repo:F16")
    hub.files["M-F16.gguf"] = b"mended"
    assert resolve("hf:owner/repo:F16").read_bytes() == b"mended"


def test_all_parts_come_from_the_revision_that_was_listed(hub):
    hub.pushed_meanwhile = {SPLIT[1]: b"a later model's"}
    path = resolve("hf:owner/repo:BF16")
    assert path.with_name(Path(SPLIT[1]).name).read_text() == SPLIT[1]


def test_a_pinned_revision_online_and_offline(hub):
    old = hub.tags["v1.0"] = hub.tags["refs/pr/2"] = hub.commit
    hub.commits[old] = dict(hub.files)
    hub.files["M-F16.gguf"] = b"newer"
    for _ in ("online", "offline"):
        assert resolve("hf:owner/repo:F16").read_text() == "newer"
        for revision in ("v1.0", "refs/pr/2", old):
            assert resolve(f"hf:owner/repo@{revision}:F16").read_text() == "M-F16.gguf"
        hub.refusals["listing"] = 503, ""
    with pytest.raises(ModelError, match="local cache"):
        resolve("hf:owner/repo@v2:F16")


@pytest.mark.parametrize(
    ("stage", "status", "code", "advice"),
    [
        ("files", 403, "GatedRepo", "gated: accept its terms"),
        ("listing", 401, "GatedRepo", "gated: accept its terms"),
        ("files", 403, "", "token may read"),
        ("listing", 429, "", "rate limit"),
        ("files", 429, "", "rate limit"),
        ("listing", 503, "", "HTTP 503"),
    ],
)
def test_each_refusal_has_its_advice(hub, monkeypatch, stage, status, code, advice):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # the client backs off and tries again
    hub.refusals[stage] = status, code
    with pytest.raises(ModelError, match=advice):
        resolve("hf:owner/repo:Q8_0")


def test_short_names():
    names = ["hf:owner/repo@v1:Q8_0", "hf:owner/repo", "ollama:qwen3.5:2b", "fable", Path("a/m.q4.gguf")]
    assert list(map(short_name, names)) == ["owner/repo", "owner/repo", "qwen3.5:2b", "fable", "m.q4"]


def test_refusals(hub):
    with pytest.raises(ModelError, match="no such repository"):
        resolve("hf:owner/typo:Q8_0")
    with pytest.raises(ModelError, match="no such revision"):
        resolve("hf:owner/repo@typo:Q8_0")
    hub.publish(SPLIT[:1])
    with pytest.raises(ModelError, match=f"has no {SPLIT[1]}"):
        resolve("hf:owner/repo")
    hub.publish(["pytorch_model.bin"])
    with pytest.raises(ModelError, match="no GGUF model or safetensors"):
        resolve("hf:owner/repo")


def test_progress_goes_to_stderr(hub, tmp_path):
    settings = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "TQDM_POSITION": "-1"}  # draw without a terminal
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")} | settings
    code = "from dotspec.hub import resolve; resolve('hf:owner/repo:F16')"
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, check=True)
    assert result.stdout == b"" and b"M-F16.gguf" in result.stderr and b"100%" in result.stderr


def test_safetensors_are_converted_once(hub, tmp_path):
    hub.publish_checkpoint(tmp_path / "source", checkpoints.config())
    hub.files |= {"consolidated.safetensors": b"a second copy", "pytorch_model.bin": b"a third"}
    with pytest.raises(ModelError, match="F16, Q8_0, Q4_0"):
        resolve("hf:owner/repo:Q4_K_M")
    path = resolve("hf:owner/repo")
    made = path.stat().st_mtime_ns
    file = GGUFFile(path)
    assert file.head_blocks and file.tensor("output.weight").type.name == "Q8_0" and file.text("general.name") == "repo"
    assert "consolidated.safetensors" not in hub.sent and "pytorch_model.bin" not in hub.sent
    assert resolve("hf:owner/repo:q8_0") == path
    assert convert("hf:owner/repo", tmp_path / "out.gguf").read_bytes() == path.read_bytes()

    assert [file for file in tmp_path.glob("[ah]*/**/*") if file.is_file() and file.name != "main"] == [path]

    for name in hub.files:
        hf_hub_download("owner/repo", name)  # another program's
    hub.stop()
    assert GGUFFile(resolve("hf:owner/repo:F16")).tensor("output.weight").type.name == "F16"
    shutil.rmtree(tmp_path / "hub")
    assert resolve("hf:owner/repo") == path and path.stat().st_mtime_ns == made


def test_unknown_architecture_is_refused_before_its_weights_are_fetched(hub, tmp_path):
    hub.publish_checkpoint(tmp_path / "source", checkpoints.config("mamba"))
    with pytest.raises(ModelError, match="mamba"):
        resolve("hf:owner/repo")
    assert not any(name.endswith(".safetensors") for name in hub.sent)
    assert not list(tmp_path.glob("assets/**/*.json"))
