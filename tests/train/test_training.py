"""Training itself, on tiny models for a few seconds at a time."""

import json
import shutil
import signal
import subprocess
import sys
import time
import zlib
from types import SimpleNamespace

import numpy as np
import pytest

import dotspec
from dotspec import RequestError, hub
from dotspec.cli import main
from dotspec.gguf_loader import GGUFFile
from dotspec.models.trained_head import Card
from dotspec.train import Report, train_head
from dotspec.train.corpus import Corpus, row_type
from dotspec.train.head_file import read_head, write_head
from dotspec.train.prompts import Prompts, TrainingTask
from dotspec.train.writing import Writer
from tests.decoders.zoo import some_tokens
from tests.fixtures.comparing import INT8_LIMIT, error
from tests.fixtures.signals import allow_ctrl_c
from tests.fixtures.synthetic_gguf import build_model, write_model
from tests.train.heads import DEPTH, EVERY_FAMILY, engine_logits, expected_logits, write_random_head

pytestmark = pytest.mark.train
HEROES = ["Mira the fox", "Pip the hare", "Wren the crow", "Iris the goat", "Bram the toad", "Hana the mole"]
BRIEF = {"minutes": 0.03, "threads": 1}


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_the_torch_head_and_the_engines_agree_at_every_depth(tmp_path, monkeypatch, family):
    import torch

    from dotspec.train.network import Batch, Network

    path, prompt = write_model(tmp_path / "m.gguf", family), some_tokens(9)
    with dotspec.load(path, threads=1, mtp=False) as plain:
        head = write_random_head(tmp_path / "head.gguf", plain.model)
    with dotspec.load(path, head=head, threads=1) as engine:
        text = prompt + engine.generate(prompt, draft_tokens=0, max_tokens=13, ignore_eos=True).tokens
        chat = np.zeros(len(text), row_type(engine.model.dim))
        chat["token"], chat["hidden"] = text, engine.hidden(text)
        batch = Batch([chat[:5], chat], engine.model.embedding)  # the other chat must not show
        network = Network({name: torch.tensor(array) for name, array in read_head(head)[1].items()}, batch)
        rounds = engine_logits(engine, monkeypatch, prompt, text)
        starts = torch.tensor([5 + known - 1 for known in rounds])
        ys = [network.first_draft(starts)]
        for depth in range(1, DEPTH):
            ys.append(network.next_draft(ys[-1], starts, depth))
        logits = torch.stack(ys, 1).numpy() @ engine.model.output.matrix.tensor.floats().T
        for known, own in zip(rounds, logits, strict=True):
            assert error(own, rounds[known]) < INT8_LIMIT
            assert error(own, expected_logits(head, engine, text, known)) < 0.005


def test_written_chats_hold_the_engines_own_states_and_choices():
    with dotspec.load("fable", threads=1) as engine:
        tasks = [
            TrainingTask("ask", "Count from 3 to 9.", follow_up="Count from 1 to 4."),
            TrainingTask("open", "Tell"),
        ]
        prompts = Prompts()
        prompts.own, prompts.own_share = [*tasks, TrainingTask("read", "Mira was a fox. " * 20)], 1
        writer = Writer(engine, prompts)
        list(writer.write(8))
        chats = writer.take()
        assert len(chats) >= 8 and any(engine.tokenizer.decode(c["token"]).count("assistant") == 2 for c in chats)
        for chat in chats:
            tokens, taught = chat["token"].tolist(), chat["taught"]
            assert np.array_equal(chat["hidden"], engine.hidden(tokens).astype(np.float16))
            assert np.array_equal(chat["ids"][taught, 0], engine.logits(tokens).argmax(1)[taught])


def test_a_head_learns_and_its_stated_acceptance_is_the_engines(tmp_path):
    from dotspec.train.fitting import Fitter

    with dotspec.load("fable", threads=1, mtp=False) as engine:
        text, held_out = (Corpus(tmp_path / name, engine.model.dim, "") for name in ("text", "held"))
        for corpus, count, greedy in (text, 60, False), (held_out, 6, True):
            prompts = Prompts(seed=count)
            prompts.own, prompts.own_share = (
                [TrainingTask("ask", f"Tell me a story about {name}.") for name in HEROES],
                1,
            )
            list((writer := Writer(engine, prompts, greedy)).write(count))
            for chat in writer.take():
                corpus.add(chat, 1 << 30)
        fitter, card = Fitter(engine.model, text, None, []), Card.describe(engine.model)
        before = fitter.acceptance(held_out)
        for step in range(30):
            fitter.step(1 - step / 30)
        card.acceptance, card.favourites = fitter.acceptance(held_out), fitter.favourites.tolist()
        write_head(tmp_path / "head.gguf", card, fitter.arrays)
    assert card.acceptance[0] > max(before[0], 0.7) and card.acceptance[2] > before[2]
    with dotspec.load("fable", threads=1, head=tmp_path / "head.gguf") as engine:
        prompts = [
            chat["token"][: chat["taught"].argmax() + 1].tolist() for chat in map(held_out.__getitem__, range(6))
        ]
        replies = engine.generate_batch(prompts, drafter="mtp", draft_tokens=3, max_tokens=176)
    accepted = np.concatenate([reply.stats.accepted_per_round for reply in replies])
    assert [np.mean(accepted > at) for at in range(3)] == pytest.approx(card.acceptance, abs=0.06)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.skipif(sys.platform == "win32", reason="it sends signals")
def test_a_run_that_is_killed_leaves_a_head_and_goes_on_from_there(zoo, tmp_path, capsys, stop):
    model, out = str(zoo.path("llama", favourites=3)), tmp_path / "head.gguf"
    command = [sys.executable, "-m", "dotspec", "train-head", model, str(out), "--minutes", "1.5", "--threads", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=allow_ctrl_c) as process:
        while not out.exists():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.05)
        process.send_signal(stop)
        said = process.stderr.read()
    assert process.returncode == (130 if stop == signal.SIGINT else -stop)
    assert ("same command to go on" in said) == (stop == signal.SIGINT)
    with dotspec.load(model, head=out, threads=1) as engine:
        assert engine.generate("abc", max_tokens=9, draft_tokens=2).stats.mode == "mtp"
    (before, _), chats = read_head(out), set(tmp_path.rglob("*.chat"))

    assert main(["train-head", model, str(out), "--minutes", "0.1", "--threads", "1"]) == 0
    after, shown = read_head(out)[0], capsys.readouterr().out
    assert chats < set(tmp_path.rglob("*.chat")) and after.tokens_written > before.tokens_written > 0
    assert after.tokens_trained > before.tokens_trained and sum(after.acceptance) > sum(before.acceptance) - 0.1
    assert "by position" in shown and ("does not pay" in shown) != ("times as fast" in shown)
    assert main(["inspect", model, "--head", str(out), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["head"]["trained_head"]["acceptance"] == after.acceptance


def test_a_model_with_no_chat_template_learns_the_users_text_within_the_disk_budget(tmp_path):
    file, reports = build_model("llama", layers=2), []
    del file.metadata["tokenizer.chat_template"]
    (tmp_path / "notes.txt").write_text("zebra crossing " * 20)
    given = {"text": tmp_path / "notes.txt", "prompts": ["abc", "xyz"] * 20, "disk_mb": 1, "progress": reports.append}
    report = train_head(file.write(tmp_path / "m.gguf"), tmp_path / "new/head.gguf", **BRIEF | given)
    assert report.stage == "done" and len(report.acceptance) == 3 and reports[-1].stage == "timing"
    assert 0 < sum(path.stat().st_size for path in tmp_path.rglob("*.chat")) <= 1e6


def test_too_little_disk_and_another_models_head_are_refused_before_any_work(zoo, tmp_path, monkeypatch):
    out = write_random_head(tmp_path / "head.gguf", zoo.engine("llama").model)
    content = out.read_bytes()
    with pytest.raises(RequestError, match=r"trained on another file.*--force"):
        train_head(zoo.path("llama", seed=9), out, **BRIEF)
    with pytest.raises(RequestError, match="the model itself"):
        train_head(zoo.path("llama"), zoo.path("llama"), force=True, **BRIEF)
    with pytest.raises(RequestError, match="Prompt 2 is too long"):
        train_head(zoo.path("llama"), out, prompts=["a", "x y " * 3000], **BRIEF)
    with monkeypatch.context() as patch, pytest.raises(RequestError, match="too little free disk"):
        patch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1 << 20))
        train_head(zoo.path("llama"), out, **BRIEF)
    assert out.read_bytes() == content and list(tmp_path.iterdir()) == [out]
    train_head(zoo.path("window"), out, force=True, **BRIEF)
    assert read_head(out)[0].model_architecture == "gemma4"


@pytest.mark.parametrize(
    ("speedup", "said"), [(0.9, "does not pay"), (1.02, "does not pay"), (1.3, "1.30 times as fast")]
)
def test_the_command_says_plainly_whether_the_head_pays(tmp_path, monkeypatch, capsys, speedup, said):
    (out := tmp_path / "head.gguf").touch()
    monkeypatch.setattr("dotspec.train.train_head", lambda *_, **__: Report("done", 1, 1, [0.5], speedup, out))
    assert main(["train-head", "fable", str(out)]) == 0 and said in capsys.readouterr().out


def texts(folder):
    """What the chats in a folder say. The synthetic vocabulary's first tokens are the bytes."""
    chats = (np.fromfile(path, row_type(64))["token"] for path in folder.rglob("*.chat"))
    return b"".join(bytes(chat[chat < 256].tolist()) for chat in chats)


@pytest.mark.parametrize("restart", ["force", "delete the head"])
def test_own_text_is_private_and_a_new_head_does_not_learn_it(zoo, tmp_path, restart):
    model, out = zoo.path("llama"), tmp_path / "head.gguf"
    train_head(model, out, text=[f"{number}: 4417 1234" * 3 for number in range(60)], **BRIEF)
    assert b"4417 1234" in texts(tmp_path)
    if sys.platform != "win32":
        assert not [path for path in tmp_path.glob("head.gguf.text/*/**/*") if path.stat().st_mode & 0o077]
    if restart != "force":
        out.unlink()
    train_head(model, out, force=restart == "force", **BRIEF)
    assert texts(tmp_path) and b"4417 1234" not in texts(tmp_path)


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such permissions")
def test_text_that_others_could_read_is_kept_and_made_private(tmp_path):
    (folder := tmp_path / "training").mkdir(0o755)
    (folder / f"{zlib.crc32(b'digest'):08x}-0123456789abcdef.chat").write_bytes(bytes(5 * (69 + 2 * 64)))
    assert Corpus(folder, 64, "digest").tokens == 5 and folder.stat().st_mode & 0o777 == 0o700


def test_a_head_goes_into_the_store_and_a_second_run_on_it_is_refused(zoo, tmp_path, monkeypatch):
    def train_again(report):
        if not refused:
            with pytest.raises(RequestError, match="Another run"):
                train_head(model, force=True, **BRIEF)
            refused.append(report.path)

    model, refused = zoo.path("llama"), []
    monkeypatch.setenv("DOTSPEC_HOME", str(tmp_path))
    report = train_head(model, progress=train_again, **BRIEF)
    assert hub.stored_heads(GGUFFile(model)) == [report.path] == refused
    assert sorted(path.suffix for path in (tmp_path / "heads").iterdir()) == [".gguf", ".text"]
