"""`batch`: every good line is answered once, whatever happens to the others or to the run."""

import json

import pytest

from dotspec.engine import Engine
from tests.cli.stories import CRAB, FOX, LYNX

GOOD = [
    {"prompt": FOX["question"], "id": "fox"},
    {"messages": [{"role": "user", "content": CRAB["question"]}]},
    {"prompt": LYNX["question"], "max_tokens": 3},
]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def batch(cli, tmp_path, out):
    def run(lines, *flags, name="in.jsonl"):
        content = b"\n".join(line if isinstance(line, bytes) else json.dumps(line).encode() for line in lines)
        (tmp_path / name).write_bytes(content)
        return cli("batch", "fable", tmp_path / name, "--out", out, "--threads", 1, *flags)

    return run


def results(out):
    lines = list(map(json.loads, out.read_text().splitlines()))
    assert len({line["id"] for line in lines}) == len(lines)
    return {line["id"]: line for line in lines}


def test_a_result_is_runs_json_with_an_id(batch, cli, out):
    status, _, err = batch(GOOD, "--max-tokens", 200)
    found = results(out)
    assert status == 0 and "3 answered" in err and next(iter(found)) == 3  # the short one ends first
    assert (found["fox"]["text"], found[2]["text"]) == (FOX["text"], CRAB["text"])
    assert found[3]["tokens"] == LYNX["output_ids"][:3]
    assert list(found[2]) == ["id", *json.loads(cli("run", "fable", "Hi", "--max-tokens", 1, "--json").out)]


def test_a_table_gives_ids_and_options_and_raw_skips_the_template(batch, cli, out):
    assert batch([b"id;note;prompt;max_tokens", b"a;x;Mira was a;4"], "--raw", name="in.csv").status == 0
    assert results(out)["a"]["text"] + "\n" == cli("run", "fable", "Mira was a", "--raw", "--max-tokens", 4).out


def test_bad_lines_are_named_and_the_rest_is_answered(batch, out):
    bad = {
        "not valid JSON": b'{"prompt": ',
        "0xeb": b'"Zo\xeb"',
        "max_tokens": {"prompt": "Hi", "max_token": 1},
        "role": {"messages": [{"content": "Hi"}]},
        "both": {"prompt": "Hi", "messages": []},
        "also that of": GOOD[0],
        "self": {"prompt": "Hi", "self": 1},
    }
    status, _, err = batch([GOOD[0], b"", *bad.values(), GOOD[2]], "--max-tokens", 3)
    assert status == 1 and results(out).keys() == {"fox", 10} and "2 answered, 0 there already, 7 bad" in err
    for number, cause in enumerate(bad, 3):
        assert any(f"line {number}: " in line and cause in line for line in err.splitlines()), cause


@pytest.mark.parametrize("kept", [0, 3, 40, -1], ids=["none", "a little", "more", "all but the newline"])
def test_it_resumes_after_a_torn_line(batch, out, kept):
    batch(GOOD, "--max-tokens", 3, "--parallel", 1)
    whole, (first, second, _) = results(out), out.read_bytes().splitlines(keepends=True)
    out.write_bytes(first + second[:kept])
    status, _, err = batch(GOOD, "--max-tokens", 3)
    assert status == 0 and f"{1 + (kept == -1)} there already" in err and out.read_bytes().startswith(first)
    assert {key: line["tokens"] for key, line in results(out).items()} == {k: v["tokens"] for k, v in whole.items()}


def test_ctrl_c_keeps_what_has_ended(batch, out, monkeypatch):
    def chat(engine, messages, real=Engine.chat, **options):
        if messages[0]["content"] == CRAB["question"]:
            raise KeyboardInterrupt
        return real(engine, messages, **options)

    monkeypatch.setattr(Engine, "chat", chat)
    assert batch(GOOD, "--parallel", 1).status == 130 and results(out).keys() == {"fox"}


@pytest.mark.parametrize("text", ["My notes", '{"id": 1, "prompt": "Hi"}', '{"id": 1, "prompt": "Hi"}\n'])
def test_another_kind_of_file_is_not_written_to(batch, out, text):
    out.write_text(text)
    status, _, err = batch(GOOD)
    assert status == 1 and "another --out" in err and out.read_text() == text
