"""The store: downloads that go on, what is kept, and `pull`, `list` and `rm`."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir

import dotspec
from dotspec.errors import ModelError
from dotspec.gguf_loader import GGUFFile
from dotspec.hub import FABLE, companion, fetch, head_path, resolve, stored, stored_heads
from dotspec.hub.heads import text_folder
from dotspec.locks import exclusive
from tests.fixtures import checkpoints
from tests.train.heads import write_random_head

CONTENT = bytes(range(256)) * 40
NAME = "hf:owner/repo:Q8_0"


@pytest.fixture
def listed(cli):
    return lambda: {item["name"]: (item["kind"], item["bytes"]) for item in json.loads(cli("list", "--json").out)}


def break_after(hub, count, suffix=".gguf"):
    """The first such download ends after so many bytes, and later ones send nothing."""
    sizes = iter([count])
    hub.tamper = lambda name, body: body[: next(sizes, 0)] if name.endswith(suffix) else body


def interrupted(hub):
    hub.files = {"M-Q8_0.gguf": CONTENT}
    break_after(hub, 3000)
    with pytest.raises(ModelError, match="check the connection"):
        resolve(NAME)
    hub.tamper, hub.starts = lambda name, body: body, []


@pytest.mark.parametrize("honours_range", [True, False])
def test_a_broken_download_goes_on_where_it_stopped(hub, listed, honours_range):
    interrupted(hub)
    assert listed() == {NAME: ("unfinished", 3000)} and stored(NAME) is None
    hub.honours_range = honours_range
    assert resolve(NAME).read_bytes() == CONTENT and hub.starts == [3000 * honours_range]
    assert listed() == {NAME: ("model", len(CONTENT))}


def test_a_connection_that_keeps_breaking_still_gets_there(hub):
    hub.files = {"M-Q8_0.gguf": CONTENT}
    hub.tamper = lambda name, body: body[:4000]
    assert resolve(NAME).read_bytes() == CONTENT and hub.starts == [0, 4000, 8000]


def test_a_download_is_checked_against_its_hash(hub, tmp_path, listed):
    interrupted(hub)
    next(tmp_path.glob("hub/*/blobs/*")).write_bytes(b"x" * 3000)
    assert resolve(NAME).read_bytes() == CONTENT and hub.starts == [3000, 0]
    hub.files = {"M-F16.gguf": CONTENT[1:]}
    hub.tamper = lambda name, body: body[::-1]
    with pytest.raises(ModelError, match="arrived damaged"):
        resolve("hf:owner/repo")
    assert list(listed()) == [NAME]


def test_the_hubs_client_and_dotspec_share_their_files(hub):
    ours = resolve(NAME)
    assert Path(hf_hub_download("owner/repo", ours.name, local_files_only=True)) == ours
    theirs = Path(hf_hub_download("owner/repo", "M-F16.gguf"))
    hub.files["NEWS.md"] = b"a later commit"
    assert resolve("hf:owner/repo:F16").samefile(theirs) and len(hub.sent) == 2
    cache = scan_cache_dir(constants.HF_HUB_CACHE)
    assert [repository.repo_id for repository in cache.repos] == ["owner/repo"] and not cache.warnings


def test_without_links_a_file_is_stored_once(hub, tmp_path, monkeypatch, cli):
    def refuse(*_):
        raise OSError("A required privilege is not held by the client")

    monkeypatch.setattr(Path, "symlink_to", refuse)
    assert resolve(NAME).read_text() == "M.q8_0.gguf" and not list(tmp_path.glob("hub/*/blobs/*"))
    assert cli("rm", NAME).status == 0 and not list(tmp_path.glob("hub/models*"))


def test_a_file_too_large_for_http_is_left_to_the_hubs_client(hub, monkeypatch):
    monkeypatch.setattr(constants, "MAX_HTTP_DOWNLOAD_SIZE", 1)
    with pytest.raises(ModelError, match="hf_xet"):  # which the stand-in does not speak
        resolve(NAME)


def test_a_name_from_the_hub_cannot_leave_the_cache(hub):
    hub.publish(["../../../M-Q8_0.gguf", "/M-Q8_0.gguf"])
    with pytest.raises(ModelError, match="no GGUF model"):
        resolve(NAME)


def test_stored_asks_nothing_and_fetch_says_what_it_downloads(hub, tmp_path, caplog, monkeypatch):
    hub.publish_checkpoint(tmp_path / "source", checkpoints.config())
    assert stored("hf:owner/repo") is None
    path = fetch("hf:owner/repo", "which drafts.")
    monkeypatch.setattr("huggingface_hub.HfApi.model_info", lambda *_, **__: pytest.fail("the hub was asked"))
    assert stored("hf:owner/repo") == fetch(NAME, "again.") == path and stored("hf:owner/repo:F16") is None
    assert caplog.messages == ["Downloading hf:owner/repo, which drafts."]


def test_a_conversion_goes_on_from_its_download_and_is_made_once(hub, tmp_path, listed):
    hub.publish_checkpoint(tmp_path / "source", checkpoints.config())
    break_after(hub, 3000, ".safetensors")
    with pytest.raises(ModelError, match="check the connection"):
        resolve(NAME)
    assert list(listed()) == ["hf:owner/repo:unfinished"]
    hub.tamper, hub.starts = lambda name, body: body, []
    with ThreadPoolExecutor(2) as pool:
        (path,) = set(pool.map(resolve, [NAME, NAME]))
    assert hub.starts == [3000, 0] and listed() == {NAME: ("conversion", path.stat().st_size)}

    hub.files["README.md"] = b"a better card"
    assert resolve(NAME).samefile(path) and len(hub.starts) == 2 and list(listed()) == [NAME]
    old = hub.commit
    hub.files["generation_config.json"] = b'{"top_k": 7}'
    assert GGUFFile(resolve(NAME)).metadata["general.sampling.top_k"] == 7
    assert list(listed()) in ([NAME, f"hf:owner/repo@{commit}:Q8_0"] for commit in (old, path.parent.name))


def test_another_programs_safetensors_are_used_and_go_only_by_name(hub, tmp_path, cli, listed):
    hub.publish_checkpoint(tmp_path / "source", checkpoints.config())
    theirs = [Path(hf_hub_download("owner/repo", name)) for name in hub.files if name.endswith(".safetensors")]
    size = sum(path.stat().st_size for path in theirs)
    assert listed() == {}
    resolve(NAME)
    assert len(set(hub.sent)) == len(hub.sent) and listed()["hf:owner/repo:safetensors"] == ("safetensors", size)
    status, _, err = cli("rm", "hf:owner/repo")
    assert status == 0 and "dotspec rm hf:owner/repo:safetensors" in err
    assert cli("rm", "hf:owner/repo").status == 1 and all(path.is_file() for path in theirs)
    assert cli("rm", "hf:owner/repo:safetensors").status == 0
    assert not [path for path in tmp_path.glob("[ah]*/[dm]*/**/*") if path.is_file()]


def test_a_conversion_of_the_first_release_is_found(hub, tmp_path, listed):
    hub.publish_checkpoint(tmp_path / "source", checkpoints.config())
    path = tmp_path / "assets/dotspec/owner--repo" / hub.commit / "Q8_0.gguf"
    path.parent.mkdir(parents=True)
    shutil.copy(FABLE, path)
    assert stored(NAME) == resolve(NAME) == path and list(listed()) == [NAME] and not hub.sent


def test_rm_removes_just_what_is_named(hub, cli, listed, tmp_path):
    resolve("hf:owner/repo:BF16")
    resolve(NAME)
    companion(NAME)
    old = hub.commit
    hub.files["M.q8_0.gguf"] = b"mended"
    resolve(NAME)
    drafter, earlier = "hf:owner/repo:mtp-M-Q8_0.gguf", f"hf:owner/repo@{old}:Q8_0"
    assert listed() == {
        NAME: ("model", 6),
        "hf:owner/repo:BF16": ("model", 62),
        earlier: ("model", 11),
        drafter: ("drafter", 15),
    }
    assert "0.0 MB  drafter" in cli("list").out
    for name in ("hf:owner/repo", "hf:owner/repo:F16", "hf:owner/other", "fable", FABLE, "head:x", "ollama:x"):
        assert cli("rm", name).status == 1 and len(listed()) == 4
    assert cli("rm", earlier, "hf:owner/repo:bf16").status == 0 and listed().keys() == {NAME, drafter}
    assert len(list(tmp_path.glob("hub/*/blobs/*"))) == 2
    assert drafter in cli("rm", "hf:owner/repo").err and cli("rm", drafter).status == 0
    assert "empty" in cli("list").err


def test_rm_takes_an_unfinished_download(hub, cli, listed):
    interrupted(hub)
    assert cli("rm", NAME).status == 0 and listed() == {}


def test_pull_downloads_what_then_runs_offline(hub, cli):
    hub.files = {"fable-Q8_0.gguf": FABLE.read_bytes()}
    status, out, _ = cli("pull", "hf:owner/repo")
    hub.stop()
    assert status == 0 and str(stored(NAME)) in out
    assert cli("run", "hf:owner/repo", "Count from 3 to 9.", "--max-tokens", 4).out.startswith("3, 4")


def test_a_paired_draft_model_is_listed_as_a_drafter(hub, tmp_path, listed):
    path = tmp_path / "assets/dotspec/HuggingFaceTB--SmolLM2-135M-Instruct/abc/Q8_0.gguf"
    path.parent.mkdir(parents=True)
    path.write_text("GGUF")
    assert listed() == {"hf:HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0": ("drafter", 4)}


def test_heads_are_found_by_shape_listed_with_their_text_and_removed(hub, zoo, cli, listed):
    llama, twin, other = (GGUFFile(path) for path in (zoo.path("llama"), zoo.path("llama", seed=9), zoo.path("window")))
    head = head_path(llama)
    text_folder(head).mkdir(parents=True)
    (text_folder(head) / "a.chat").write_bytes(b"12345")
    name = f"head:{head.stem}"
    assert listed() == {name: ("unfinished", 5)}
    write_random_head(head, zoo.engine("llama").model)
    with dotspec.load(twin.path, head=None, backend="numpy") as engine:
        write_random_head(head_path(twin), engine.model)
    head.with_name("damaged.gguf").write_text("GGUF")
    assert stored_heads(llama) == [head, head_path(twin)] == stored_heads(twin)[::-1] and stored_heads(other) == []
    assert listed()[name] == ("head", head.stat().st_size + 5) and resolve(name) == head
    with exclusive(head):
        assert "Another run" in cli("rm", name).err
    assert cli("rm", name).status == 0 and not list(head.parent.glob(f"*{head.stem}*"))
