"""`inspect`, `bench`, `convert` and `serve`, and the manual's snippets."""

import dataclasses
import json
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest

import dotspec
from dotspec.engine import Engine
from dotspec.kernels import tuner
from dotspec.kernels.kernel import Kernel
from dotspec.kernels.matrix import Matrix
from dotspec.kernels.settings import Reading, Tuning
from tests.cli.stories import CRAB, FOX, HERON, LYNX, MOLE, ROOT
from tests.fixtures import checkpoints, reference
from tests.fixtures.reference_math import softmax
from tests.fixtures.synthetic_gguf import FAMILIES, write_assistant, write_model
from tests.fixtures.synthetic_tokenizer import FIRST_SPECIAL


@pytest.fixture
def inspect(cli):
    return lambda *arguments: json.loads(cli("inspect", *arguments, "--json").out)


@pytest.mark.parametrize("family", FAMILIES)
def test_inspect_reads_no_matrix_and_compiles_nothing(cli, monkeypatch, tmp_path, family):
    monkeypatch.delattr(Matrix, "pack")
    monkeypatch.delattr(Kernel, "address")
    status, out, _ = cli("inspect", write_model(tmp_path / "model.gguf", family))
    assert status == 0 and f"{family} model" in out and "Memory" in out


def test_inspect_says_how_a_model_speculates(cli, inspect, tmp_path):
    trunk, side = write_model(tmp_path / "a.gguf", heads=0), write_model(tmp_path / "b.gguf", side_file=True)
    assert inspect("fable")["speculation"] == {
        "drafters": ["mtp", "lookup"],
        "default": "mtp",
        "reason": "the model has an MTP head",
        "no_mtp_reason": None,
    }
    assert "the file has no MTP head" in cli("inspect", trunk).out
    assert inspect(trunk, "--draft", side)["speculation"]["default"] == "mtp"
    paired = inspect(trunk, "--draft", trunk)
    assert paired["speculation"]["default"] == "model"
    assert paired["memory"]["parts"]["weights"] == 2 * inspect(trunk)["memory"]["parts"]["weights"]


def test_inspect_describes_what_cannot_run(cli, tmp_path):
    side, assistant = write_model(tmp_path / "a.gguf", side_file=True), write_assistant(tmp_path / "b.gguf")
    for file, kind in ((side, "MTP side file"), (assistant, "Gemma 4 assistant")):
        status, out, err = cli("inspect", file)
        assert status == 0 and kind in out and "--draft" in err
    status, out, err = cli("inspect", write_model(tmp_path / "c.gguf", metadata={"general.architecture": "mamba"}))
    assert status == 1 and "mamba model" in out and "dotspec runs" in err
    status, out, err = cli("inspect", "fable", "--draft", side)
    assert status == 1 and "Drafter" in out and "Error" in err


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_the_memory_estimate_is_within_15_percent(cli, inspect):
    arguments = ["run", "fable", FOX["text"] * 28, "--max-tokens", "40"]
    tokens = json.loads(cli(*arguments, "--json").out)["stats"]["prompt_tokens"] + 40  # and the kernels are now cached
    program = "import sys, dotspec.cli; dotspec.cli.main(sys.argv[1:]); print(open('/proc/self/status').read())"
    done = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, check=True, cwd=ROOT)
    peak = 1024 * int(re.search(rb"VmHWM:\s+(\d+)", done.stdout)[1])
    assert inspect("fable", "--context", tokens)["memory"]["bytes"] == pytest.approx(peak, rel=0.15)


def test_bench_counts_agree_with_the_known_acceptance(cli):
    status, out, _ = cli("bench", "fable", "--draft", "fable", "--draft-tokens", 3, "--json")
    result = json.loads(out)
    assert status == 0 and result["matched"] and "fable's own" in result["note"]
    plain, mtp, model, _ = (result["modes"][name] for name in ("plain", "mtp", "model", "lookup"))
    replies = FOX, HERON, CRAB, MOLE, LYNX
    assert plain["tokens"] == sum(len(reply["output_ids"]) for reply in replies)
    rounds = np.concatenate([reply["accepted_per_round"]["3"] for reply in replies])
    expected = [np.mean(rounds > position) for position in range(3)]  # PyTorch's; at Q8_0 a near tie may go either way
    assert [p["accepted"] / p["drafted"] for p in mtp["by_position"]] == pytest.approx(expected, abs=0.04)
    assert model["acceptance"] > 0.95 and plain["acceptance"] is None  # only drafts past the end token miss
    assert mtp["speedup"] == pytest.approx(mtp["decode_speed"] / plain["decode_speed"])
    assert [cost["rows"] for cost in result["row_costs"]] == list(range(1, 9))


def test_bench_samples_under_one_seed_and_needs_no_template(cli, tmp_path):
    model = write_model(tmp_path / "model.gguf", "llama", quant="Q8_0", metadata={"tokenizer.chat_template": None})
    status, out, _ = cli("bench", model, "--max-tokens", 6, "--temperature", 1, "--repeats", 2)
    assert status == 0 and "chinese" in out and "Tokens matched" in out


@pytest.mark.parametrize(("flags", "calls"), [([], ["tune"]), (["--retune"], ["forget", "tune"])])
def test_bench_shows_the_tuning_and_can_time_it_again(cli, monkeypatch, flags, calls):
    def tune(backend, *_):
        seen.append("tune")
        backend.tuning = Tuning(Reading(3, 512, 1, 1 << 18), Reading(1, 8192, 2, 1 << 22), timed=True)

    seen = []
    monkeypatch.setattr("dotspec.engine.loading.tune", tune)
    monkeypatch.setattr(tuner, "forget", lambda: seen.append("forget"))
    status, out, _ = cli("bench", "fable", "--max-tokens", 2, *flags)
    table = " ".join(out.split("Reading memory (timed here")[1].split())
    assert status == 0 and seen == calls
    assert "one row 3 512 1 262144 more rows 1 8192 2 4194304" in table


def test_bench_fails_when_tokens_differ(cli, monkeypatch):
    def chat(engine, messages, real=Engine.chat, **options):
        reply = real(engine, messages, **options)
        return dataclasses.replace(reply, tokens=reply.tokens[::-1]) if options.get("drafter") == "mtp" else reply

    monkeypatch.setattr(Engine, "chat", chat)
    status, out, _ = cli("bench", "fable", "--max-tokens", 4)
    assert status == 1 and "DIFFERED from plain decoding in: mtp." in out


@pytest.mark.parametrize(("add_bos", "window"), [(False, 64), (False, 8), (True, 8)])
def test_perplexity_scores_every_token_but_the_first_once(cli, tmp_path, add_bos, window):
    model = write_model(tmp_path / "m.gguf", "llama", layers=2, metadata={"tokenizer.ggml.add_bos_token": add_bos})
    text, logprobs = b"0123456789,9876543210", []  # no merges, so its bytes are its ids
    tokens = [FIRST_SPECIAL] * add_bos + list(text)
    for at in range(1, len(tokens), window - 1):
        part = [tokens[0 if add_bos else at - 1], *tokens[at : at + window - 1]]
        logprobs += list(np.log(softmax(reference.logits(model, part[:-1])))[range(len(part) - 1), part[1:]])
    result = json.loads(
        cli("perplexity", model, "-", "--context", window, "--backend", "numpy", "--json", stdin=text).out
    )
    assert result["tokens"] == len(tokens) - 1
    assert result["perplexity"] == pytest.approx(np.exp(-np.mean(logprobs)), rel=0.002)


def test_perplexity_needs_a_text(cli):
    status, _, err = cli("perplexity", "fable", "-", "--backend", "numpy")
    assert status == 1 and "too short" in err


def test_convert_replaces_a_file_only_when_forced(cli, inspect, tmp_path):
    folder, out = checkpoints.write(tmp_path / "source", checkpoints.config()), tmp_path / "out.gguf"
    out.write_text("mine")
    status, _, err = cli("convert", folder, out)
    assert status == 1 and "--force" in err and out.read_text() == "mine"
    assert "with its MTP head" in cli("convert", folder, out, "--force", "--quant", "q4_0").out
    assert "Q4_0" in inspect(out)["types"]


def test_serve_passes_on_its_flags(cli, monkeypatch):
    pytest.importorskip("fastapi")
    from dotspec import server

    calls = []
    monkeypatch.setattr(server, "serve", lambda engine, **given: calls.append((engine.model.context, given)))
    monkeypatch.setenv("DOTSPEC_API_KEY", "secret")
    assert cli("serve", "fable", "--port", 9000, "--max-queue", 3, "--context", 99).status == 0
    expected = {"name": "fable", "host": "127.0.0.1", "port": 9000, "api_key": "secret"}
    assert calls == [(99, expected | {"limits": server.Limits(queue=3)})]


def test_serve_without_its_extra(cli, monkeypatch):
    monkeypatch.delitem(sys.modules, "dotspec.server", raising=False)
    monkeypatch.delitem(vars(dotspec), "server", raising=False)
    monkeypatch.setitem(sys.modules, "fastapi", None)
    status, _, err = cli("serve", "fable")
    assert status == 1 and "dotspec[server]" in err and "Loading" not in err


def test_the_manuals_snippets_run(cli):
    pytest.importorskip("llguidance")
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/CLI.md").read_text(encoding="utf-8"), re.DOTALL)
    lines = "".join(blocks).splitlines()
    assert len(lines) > 5
    for line in lines:
        echo, _, command = line.rpartition(" | ")
        status, out, err = cli(*shlex.split(command)[1:], stdin=" ".join(shlex.split(echo)[1:]).encode())
        assert status == 0 and out, (line, err)
