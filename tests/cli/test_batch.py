"""`batch`: every good line is answered once, whatever happens to the others or to the run."""

import contextlib
import csv
import json
import subprocess
import sys
import time
import tracemalloc

import openpyxl
import pytest

import dotspec
from dotspec.engine import Engine
from dotspec.locks import exclusive
from dotspec.results import Completion, Stats
from tests.cli.stories import CRAB, FOX, LYNX, ROOT
from tests.fixtures.synthetic_gguf import write_model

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
    def run(lines, *flags, name="in.jsonl", out=out, model="fable"):
        content = b"\n".join(line if isinstance(line, bytes) else json.dumps(line).encode() for line in lines)
        (tmp_path / name).write_bytes(content)
        return cli("batch", model, tmp_path / name, "--out", out, "--threads", 1, *flags)

    return run


@pytest.fixture
def asked(monkeypatch):
    """Each chat's messages and options. The model is replaced by one that repeats the last message."""

    def chat(engine, messages, **options):
        seen.append((messages, options))
        return Completion(messages[-1]["content"], "", [], [], "stop", None, Stats())

    seen = []
    monkeypatch.setattr(Engine, "chat", chat)
    return seen


def table(path):
    if path.suffix == ".xlsx":
        rows = list(openpyxl.load_workbook(path).active.iter_rows())
        assert all(cell.data_type != "f" for row in rows for cell in row)
        return [[cell.value or "" for cell in row] for row in rows]
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter="\t" if path.suffix == ".tsv" else ","))


def results(out):
    lines = list(map(json.loads, out.read_text().splitlines()))
    assert len({line["id"] for line in lines}) == len(lines)
    return {line["id"]: line for line in lines}


def test_a_result_is_runs_json_with_an_id(batch, cli, out):
    status, _, err = batch(GOOD, "--max-tokens", 200)
    found = results(out)
    assert status == 0 and "3 answered" in err and list(found) == ["fox", 2, 3]
    assert (found["fox"]["text"], found[2]["text"]) == (FOX["text"], CRAB["text"])
    assert found[3]["tokens"] == LYNX["output_ids"][:3]
    assert list(found[2]) == ["id", *json.loads(cli("run", "fable", "Hi", "--max-tokens", 1, "--json").out), "request"]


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
        "self": {"url": "/v1/completions", "body": {"prompt": "Hi", "self": 1}},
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


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx"])
def test_a_table_comes_back_with_its_columns_and_inert_answers(batch, asked, out, suffix):
    lines = [
        b",ID,Comment,Temperature,answer",
        b"0,0001,=1+{x},38,+1",
        b"1,0001,,39,",
        b'2,0003,"Zo\xc3\xab\n""2""",,-5',
    ]
    status, _, err = batch(
        lines, "--prompt", '{comment} {{a}} {"b": {"c": 1}}', name="in.csv", out=out.with_suffix(suffix)
    )
    assert status == 1 and 'line 3: It has nothing under "comment"' in err and 'not see "", "Temperature"' in err
    assert table(out.with_suffix(suffix)) == [
        ["", "ID", "Comment", "Temperature", "answer", "answer_2", "finish_reason_2"],
        ["0", "0001", "=1+{x}", "38", "+1", "'" * (suffix != ".xlsx") + '=1+{x} {a} {"b": {"c": 1}}', "stop"],
        ["1", "0001", "", "39", "", "", "error"],
        ["2", "0003", 'Zoë\n"2"', "", "-5", 'Zoë\n"2" {a} {"b": {"c": 1}}', "stop"],
    ]
    assert [options for _, options in asked] == [{"seed": 0}] * 2


def test_a_workbook_keeps_its_numbers_and_json_becomes_columns(batch, asked, cli, out, tmp_path):
    book, sheet = openpyxl.Workbook(), out.with_suffix(".xlsx")
    book.active.append(["n", "prompt"])
    book.active.append([7, "a"])
    book.active["A2"].number_format = "0000"
    book.create_sheet("other").append(["prompt"])
    book.save(tmp_path / "in.xlsx")
    assert cli("batch", "fable", tmp_path / "in.xlsx", "--sheet", "Sheet", "--out", sheet).status == 0
    assert (
        table(sheet)[1] == [7, "a", "a", "stop"] and openpyxl.load_workbook(sheet).active["A2"].number_format == "0000"
    )
    for suffix in ".csv", ".json", ".xlsx":
        assert batch([{"text": "-5"}, {"text": "@a\x1b", "tags": [1]}], out=out.with_suffix(suffix)).status == 0
    assert table(out.with_suffix(".csv"))[1:] == [["-5", "", "-5", "stop"], ["'@a\x1b", "[1]", "'@a\x1b", "stop"]]
    assert table(sheet)[2][2] == "@a_x001B_" and len(asked) == 3  # the three share a journal
    assert [result["text"] for result in json.loads(out.with_suffix(".json").read_text())] == ["-5", "@a\x1b"]


@pytest.mark.parametrize(
    ("header", "flags", "cause"),
    [
        ("id;question", [], "--prompt 'Answer: {question}'"),
        ("Seed;prompt", [], "--option-column seed"),
        ("prompt;Prompt", [], "several columns"),
        ("id;comment", ["--prompt", "{coment}"], 'It starts with "id", "comment"'),
        ("id;comment", ["--prompt", "{id} {coment}"], "names {coment}"),
        ("id;comment", ["--prompt", "Classify this"], "names no column"),
        ("id;prompt", ["--option-column", "seed"], 'no column "seed"'),
        ("id;prompt", ["--option-column", "id"], "not an option"),
        ("id;prompt", ["--out", "a.ods"], "does not write .ods"),
    ],
)
def test_what_is_ambiguous_is_refused_before_the_model_loads(batch, out, header, flags, cause):
    status, _, err = batch([header.encode(), b"1;a"], *flags, name="in.csv", model="missing.gguf")
    assert status == 1 and cause in err and not out.exists()


def test_a_bad_flag_is_one_error_and_not_one_for_each_row(batch):
    status, _, err = batch(GOOD, "--drafter", "model")
    assert status == 1 and err.count("Error") == 1 and "Answering" not in err


def test_a_column_is_an_option_only_if_it_cannot_be_data_or_is_named(batch, asked):
    lines = [b"prompt,Temperature,top_k", b"a,0.5,3"]
    assert (
        'options come from "Temperature", "top_k"' in batch(lines, "--option-column", "temperature", name="a.csv").err
    )
    batch(lines, "--prompt", "{prompt}", name="a.csv")
    assert [options for _, options in asked] == [{"seed": 0, "temperature": 0.5, "top_k": 3}, {"seed": 0}]


@pytest.mark.parametrize("record", [{"text": "a"}, {"prompt": "a", "city": "Oslo"}])
def test_a_data_sets_field_is_an_option_only_if_it_is_named(batch, asked, record):
    status, _, err = batch([record | {"temperature": 38}], model="missing.gguf")
    assert status == 1 and '"temperature", which may be data' in err
    batch([record | {"temperature": 1, "top_k": 3}], "--option-column", "temperature")
    assert [options for _, options in asked] == [{"seed": 0, "temperature": 1, "top_k": 3}]


def test_openais_batch_files_and_data_sets(batch, asked, out):
    body = {"model": "gpt", "messages": GOOD[1]["messages"], "max_completion_tokens": 5, "logprobs": True}
    body["response_format"] = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "string"}}}
    turns = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
    lines = [
        {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body},
        {"id": "b", "conversations": turns},
        {"custom_id": "c", "url": "/v1/embeddings", "body": {"input": "Hi"}},
    ]
    status, _, err = batch(lines, "--parallel", 1, "--system", "Be brief.", name="requests.txt")
    system = {"role": "system", "content": "Be brief."}
    assert status == 1 and "line 3: Its url" in err and list(results(out)) == ["a", "b"]
    assert asked == [
        ([system, *body["messages"]], {"seed": 0, "max_tokens": 5, "logprobs": 0, "json_schema": {"type": "string"}}),
        ([system, {"role": "user", "content": "Hi"}], {"seed": 0}),
    ]


def test_it_resumes_by_what_was_asked_and_loses_no_result(batch, asked, out, tmp_path):
    def newly_asked(prompts, *flags, **more):
        asked.clear()
        assert batch(prompts, "--parallel", 1, *flags, **more).status == 0
        assert [(line["id"], line["text"]) for line in results(out).values()] == list(enumerate(prompts, 1))
        return [(messages[-1]["content"], options["seed"]) for messages, options in asked]

    assert newly_asked(["a", "b", "a"]) == [("a", 0), ("b", 0), ("a", 1)]
    out.chmod(0o600)
    archive = tmp_path / "out.jsonl.earlier"
    assert newly_asked(["c", "a", "a"], "--draft-tokens", 2) == [("c", 0)]
    assert [line["text"] for line in results(archive).values()] == ["b"]
    assert newly_asked(["b"]) == [] and archive.stat().st_mode == out.stat().st_mode
    for flags in ["--max-tokens", 9], ["--system", "Hi"], ["--context", 99], ["--no-thinking"]:
        assert newly_asked(["b"], *flags) == [("b", 0)]
    assert newly_asked(["b"], model=write_model(tmp_path / "other.gguf")) == [("b", 0)]
    assert newly_asked(["a", "b", "c"]) == []
    assert len({json.loads(line)["request"] for line in archive.read_text().splitlines()}) == 9


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv"])
def test_results_of_the_first_release_are_kept_where_they_still_answer(batch, out, tmp_path, suffix):
    old = (ROOT / "tests/cli/results_1.jsonl").read_bytes()  # of FOX, CRAB and LYNX, at 20 tokens
    out.with_suffix(suffix).write_bytes(old)
    lines = [FOX["question"], FOX["question"].replace("Mira", "Hana"), {"prompt": LYNX["question"], "max_tokens": 21}]
    status, _, err = batch(lines, "--max-tokens", 20, out=out.with_suffix(suffix))
    journal = out if suffix == ".jsonl" else tmp_path / "out.journal.jsonl"
    found, first = results(journal), json.loads(old.splitlines()[0])
    assert status == 0 and "2 answered, 1 there already" in err and first.items() < found[1].items()
    assert found[2]["text"].startswith("Hana") and len(found[3]["tokens"]) == 21
    assert journal.with_name(f"{journal.name}.earlier").read_bytes() == old


@pytest.mark.parametrize("edit", ["prompt", "end"])
def test_a_result_of_the_first_release_never_stands_for_another_reply(batch, out, edit):
    old = json.loads((ROOT / "tests/cli/results_1.jsonl").read_text().splitlines()[0])
    if edit == "prompt":
        old["stats"]["prompt_tokens"] += 1
    else:  # as if an edit of the prompt changed only the last of the reply
        old |= {"tokens": [*old["tokens"][:-1], 5], "text": old["text"].replace("key", "spoon")}
    out.write_text(json.dumps(old) + "\n")
    assert "1 answered, 0 there already" in batch([FOX["question"]], "--max-tokens", 20).err
    assert results(out)[1]["tokens"] == FOX["output_ids"][:20] and results(out)[1]["stats"]["prompt_tokens"] == 17
    assert results(out.with_name("out.jsonl.earlier")) == {1: old}


def test_the_output_keeps_cells_that_the_prompt_tidies(batch, asked, out):
    cells = [" 007 ", "  Zoe\u0308\xa0! "]
    batch([b"id,prompt", ",".join(cells).encode()], name="in.csv", out=out.with_suffix(".csv"))
    assert table(out.with_suffix(".csv"))[1] == [*cells, "Zoë !", "stop"]


@pytest.mark.parametrize(("flags", "cause"), [([], 'only "question"'), (["--prompt", "{qestion}"], "names {qestion}")])
def test_records_that_all_lack_a_prompt_are_refused_before_the_model_loads(batch, flags, cause):
    status, _, err = batch([{"question": "Why?"}] * 3, *flags, model="missing.gguf")
    assert status == 1 and err.count("Error") == 1 and cause in err


def test_a_files_end_token_is_part_of_what_was_asked(batch, asked, tmp_path):
    for end in 5, 6:
        batch(["a"], model=write_model(tmp_path / f"{end}.gguf", metadata={"tokenizer.ggml.eos_token_id": end}))
    assert len(asked) == 2


def test_an_edited_table_the_input_and_a_busy_output_are_not_written_to(batch, asked, out, tmp_path):
    sheet = out.with_suffix(".csv")
    assert batch(["a"], out=sheet).status == batch(["b"], out=sheet).status == 0 and table(sheet)[1][1] == "b"
    sheet.write_text(edited := "prompt,answer\nb,my own\n")
    assert "edited since" in batch(["b"], out=sheet).err and sheet.read_text() == edited
    assert "is the input" in batch(["b"], out=tmp_path / "in.jsonl").err
    with exclusive(out):
        assert "Another run" in batch(["b"]).err and not out.exists()


def test_ctrl_c_writes_the_table_so_far(batch, asked, out, monkeypatch):
    def chat(engine, messages, real=Engine.chat, **options):
        if asked:
            raise KeyboardInterrupt
        return real(engine, messages, **options)

    monkeypatch.setattr(Engine, "chat", chat)
    assert batch(["a", "b"], "--parallel", 1, out=out.with_suffix(".csv")).status == 130
    assert table(out.with_suffix(".csv"))[1:] == [["a", "a", "stop"], ["b", "", ""]]


def test_a_kill_loses_no_finished_row(cli, tmp_path):
    (tmp_path / "in.txt").write_text("".join(f"Count from {number} to 99.\n" for number in range(40)))
    arguments = ["batch", "fable", f"{tmp_path}/in.txt", "--out", f"{tmp_path}/out.xlsx", "--max-tokens", "8"]
    journal = tmp_path / "out.journal.jsonl"
    with subprocess.Popen([sys.executable, "-m", "dotspec", *arguments, "--parallel", "1"], cwd=ROOT) as process:
        while not (journal.exists() and journal.read_bytes().count(b"\n")) and process.poll() is None:
            time.sleep(0.002)
        process.kill()
    finished = journal.read_bytes().splitlines(keepends=True)
    status, _, err = cli(*arguments)
    assert status == 0 and f"{len(finished)} there already" in err and len(table(tmp_path / "out.xlsx")) == 41
    assert set(finished) <= set(journal.read_bytes().splitlines(keepends=True))


def test_memory_does_not_grow_with_the_rows(cli, tmp_path, monkeypatch):
    def peak(count):
        (tmp_path / "in.csv").write_text("prompt\n" + "".join(f"{number}{'x' * 10_000}\n" for number in range(count)))
        tracemalloc.start()
        try:
            assert cli("batch", "fable", tmp_path / "in.csv", "--out", tmp_path / f"{count}.csv").status == 0
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    def load(*_, **__):
        tracemalloc.reset_peak()
        return contextlib.nullcontext(engine)

    with dotspec.load("fable", backend="numpy") as engine:
        monkeypatch.setattr(dotspec, "load", load, raising=False)
        monkeypatch.setattr(
            Engine, "chat", lambda *_, **__: Completion("x" * 10_000, "", [], [], "stop", None, Stats())
        )
        assert peak(100) > peak(400) - 2_000_000  # 300 more rows and answers are 6 MB
