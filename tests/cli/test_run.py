"""`run`, `chat` and `demo`: what reaches the engine, and what comes back."""

import codecs
import dataclasses
import inspect
import json
import re
import sys
import time

import pytest

import dotspec
from dotspec.cli import flags
from dotspec.engine import Engine
from dotspec.engine.jobs import ReplyJob
from dotspec.options import Options
from tests.cli.stories import CRAB, FOX, HERON, LYNX
from tests.fixtures.synthetic_gguf import write_model


@pytest.fixture
def requests(monkeypatch):
    """The prompt and options of every stream."""
    seen, stream = [], Engine.stream

    def spy(engine, prompt, **options):
        seen.append((prompt, {name: value for name, value in options.items() if name != "prompt_progress"}))
        return stream(engine, prompt, **options)

    monkeypatch.setattr(Engine, "stream", spy)
    return seen


def test_only_the_answer_goes_to_stdout(cli):
    status, out, err = cli("run", "fable", FOX["question"], "--draft-tokens", 3)
    assert (status, out) == (0, FOX["text"] + "\n")
    assert "Loading fable" in err and re.search(r"71 tokens at .* mtp: \d+/\d+ accepted", err)


def test_json_is_the_completion(cli):
    reply = json.loads(cli("run", "fable", LYNX["question"], "--json", "--draft-tokens", 0, "--logprobs", 2).out)
    assert list(reply) == [field.name for field in dataclasses.fields(dotspec.Completion)]
    assert (reply["text"], reply["tokens"], reply["stats"]["mode"]) == (LYNX["text"], LYNX["output_ids"], "plain")
    assert len(reply["logprobs"][0]["top"]) == 2


def test_every_option_and_load_argument_has_a_flag():
    assert vars(flags.Generating()).keys() == vars(Options()).keys() - {"prompt_progress"}
    loading = vars(flags.Loading()).keys() - {"no_draft", "no_head"}
    assert loading == inspect.signature(dotspec.load).parameters.keys() - {"model", "progress"}


def test_flags_reach_the_engine(cli, requests):
    given = "--top-k 5 --seed -3 --stop a --stop b --logit-bias 7=-inf --logit-bias 9=2 --ignore-eos --max-tokens 2"
    assert cli("run", "fable", "Hi", *given.split(), "--no-thinking", "--system", "Be brief.").status == 0
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    options = {"top_k": 5, "seed": -3, "stop": ["a", "b"], "logit_bias": {7: float("-inf"), 9: 2}}
    assert requests == [(messages, options | {"ignore_eos": True, "max_tokens": 2, "thinking": False})]


def test_a_lent_head_a_prediction_and_the_trace(cli, requests, tmp_path):
    (tmp_path / "story.txt").write_text(FOX["text"])
    command = "run", "fable", FOX["question"], "--trace", "--head", "fable", "--prediction", tmp_path / "story.txt"
    _, out, err = cli(*command)
    rounds = json.loads(cli(*command, "--draft-tokens", 2, "--json").out)["rounds"]
    assert out == FOX["text"] + "\n" and "round: " in err and requests[0][1]["prediction"] == FOX["text"]
    assert [token for round in rounds for token in round["tokens"]] == FOX["output_ids"][1:]


def test_a_reply_goes_on_from_its_beginning(cli):
    start = "Mira was a curious"
    assert start + cli("run", "fable", FOX["question"], "--continue-final-message", start).out == FOX["text"] + "\n"


def test_chat_keywords_and_the_prompts_logprobs(cli, requests):
    given = "--parse-special --thinking-budget 4 --reasoning-effort low --prompt-logprobs 1 --max-tokens 0"
    assert "'<|im_end|>' -" in cli("run", "fable", "Hi", *given.split()).err
    keywords = {"parse_special": True, "thinking_budget": 4, "reasoning_effort": "low"}
    assert requests[0][1] == keywords | {"prompt_logprobs": 1, "max_tokens": 0, "seed": 0}


def test_the_files_sampling_settings_fill_in_what_is_left_out(cli, requests, tmp_path):
    model = write_model(tmp_path / "m.gguf", metadata={"general.sampling.temp": 0.6, "general.sampling.top_k": 20})
    given = "--no-thinking", "--top-k", 5, "--max-tokens", 1, "--backend", "numpy"
    assert "settings: temperature 0.6." in cli("run", model, "Hi", *given).err
    cli("chat", model, *given, stdin=b"Hi")
    cli("run", model, "Hi", *given, "--no-recommended", "--seed", 3)
    cli("chat", model, *given, "--temperature", 0, stdin=b"Hi")
    assert [(options.get("temperature"), options.get("seed")) for _, options in requests] == [
        (0.6, 0),
        (0.6, None),
        (None, 3),
        (0, None),
    ]
    assert {options["top_k"] for _, options in requests} == {5}


def test_a_reply_that_thinks_is_sampled_and_still_repeats(cli, requests, tmp_path):
    command = "run", write_model(tmp_path / "m.gguf"), "Hi", "--max-tokens", 9, "--backend", "numpy"
    first, second = (cli(*command, "--thinking").err.splitlines()[:-1] for _ in range(2))
    cli(*command, "--no-thinking")
    assert first == second
    assert [(options.get("temperature"), options.get("top_p")) for _, options in requests[1:]] == [
        (0.6, 0.95),
        (None,) * 2,
    ]


def test_the_models_stop_strings_join_the_users(cli, requests, tmp_path):
    model = write_model(tmp_path / "m.gguf", metadata={"general.sampling.stop": ["END"]})
    cli("run", model, "Hi", "--stop", "x", "--no-recommended", "--max-tokens", 0, "--backend", "numpy")
    assert requests[0][1]["stop"] == ["END", "x"]


@pytest.mark.parametrize("more", [[], ["--json"]])
def test_a_long_prefill_shows_its_progress(cli, monkeypatch, more):
    def slowly(job, hidden, real=ReplyJob.note_rows):
        time.sleep(0.1)
        real(job, hidden)

    monkeypatch.setattr(ReplyJob, "note_rows", slowly)
    monkeypatch.setattr("dotspec.cli.session.PREFILL_QUIET_SECONDS", 0.001)
    monkeypatch.setattr("dotspec.cli.terminal.QUIET_SECONDS", 0.01)
    assert re.search(r"prompt: \d\d%", cli("run", "fable", FOX["text"] * 9, "--max-tokens", 1, *more).err)
    monkeypatch.setattr("dotspec.cli.session.PREFILL_QUIET_SECONDS", 1000)
    assert "Prefill" not in cli("run", "fable", "Hi", "--max-tokens", 1, *more).err


def test_no_draft_and_no_head_reach_load():
    assert flags.Loading().arguments_for({"draft_tokens": 2}) == {}
    assert flags.Loading(draft="a").arguments_for({"draft_tokens": 0}) == {"draft": "a", "head": None}
    assert flags.Loading(no_draft=True, no_head=True, mtp=False).arguments() == {
        "draft": None,
        "head": None,
        "mtp": False,
    }


def test_a_raw_prompt_keeps_its_last_newline(cli):
    prompt = f"<|im_start|>user\r\n{FOX['question']}<|im_end|>\r\n<|im_start|>assistant\r\n"
    reply = json.loads(cli("run", "fable", "-", "--raw", "--json", stdin=prompt.encode()).out)
    assert (reply["stats"]["prompt_tokens"], reply["text"]) == (len(FOX["prompt_ids"]), FOX["text"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_prompt_files_and_stdin_in_any_unicode_encoding(cli, requests, tmp_path, encoding):
    saved = "\r\n  Zoë\r\n苍鹭 🍵\r\n".encode(encoding)
    (tmp_path / "prompt.txt").write_bytes(saved)
    cli("run", "fable", "--max-tokens", 0, "--prompt-file", tmp_path / "prompt.txt")
    cli("run", "fable", "--max-tokens", 0, stdin=saved)
    assert [messages[0]["content"] for messages, _ in requests] == ["  Zoë\n苍鹭 🍵"] * 2


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ("Hello\nПривет, мир".encode("cp1251"), "line 2, is not UTF-8 text: it has the byte 0xcf"),
        (b"One stray zero\0\n", "the byte 0x00"),
        (codecs.BOM_UTF16_LE + b"H\0i", "not valid UTF-16"),
        (b" \r\n", "prompt is empty"),
    ],
)
def test_text_that_cannot_be_read_is_not_guessed_at(cli, saved, cause):
    status, out, err = cli("run", "fable", stdin=saved)
    assert (status, out) == (1, "") and cause in err


def test_schemas_and_templates_are_text_or_files(cli, tmp_path):
    pytest.importorskip("llguidance")
    schema, file = '{"const": "Zoë"}', tmp_path / "my schema.json"
    file.write_text(schema, encoding="utf-16")
    for given in (schema, file):
        assert json.loads(cli("run", "fable", "Hi", "--json-schema", given).out) == "Zoë"
    assert cli("run", "fable", "Hi", "--grammar", 'root ::= "no"').out == "no\n"
    template = f"<|im_start|>user\n{FOX['question']}<|im_end|>\n<|im_start|>assistant{{{{ '\\n' }}}}"
    assert cli("run", "fable", "Hi", "--chat-template", template).out == FOX["text"] + "\n"


@pytest.mark.parametrize("named", [False, True])
def test_a_template_inside_tokenizer_config(cli, tmp_path, named):
    template = f"<|im_start|>user\n{FOX['question']}<|im_end|>\n<|im_start|>assistant{{{{ '\\n' }}}}"
    several = [{"name": "rag", "template": "x"}, {"name": "default", "template": template}]
    file = tmp_path / "tokenizer_config.json"
    file.write_text(json.dumps({"chat_template": several if named else template}))
    assert cli("run", "fable", "Hi", "--chat-template", file).out == FOX["text"] + "\n"
    file.write_text('{"model_max_length": 8}')
    status, _, err = cli("run", "fable", "Hi", "--chat-template", file)
    assert status == 1 and "chat_template.jinja" in err


def test_piped_text_is_appended_to_the_prompt(cli, requests, monkeypatch):
    command = "run", "fable", "Sum up:", "--max-tokens", 0
    for more in [], ["--stdin"], ["--no-stdin"]:
        assert "Windows" not in cli(*command, *more, stdin=b"A fox.\n").err
    cli(*command)
    assert [messages[0]["content"] for messages, _ in requests] == ["Sum up:\n\nA fox."] * 2 + ["Sum up:"] * 2
    cli(*command, "--raw", stdin=b" a fox\n")
    assert requests[-1][0] == "Sum up: a fox\n"
    monkeypatch.setattr("dotspec.cli.run.MOST_PIPED_BYTES", 3)
    assert "longer than 3 bytes" in cli(*command, stdin=b"A fox.").err


def test_thinking_goes_to_stderr(cli, tmp_path):
    model = write_model(tmp_path / "model.gguf")
    forced = ["--logit-bias", f"{ord('z')}=1000", "--max-tokens", 5, "--backend", "numpy"]
    _, out, err = cli("run", model, "Hi", "--thinking", *forced)
    assert out == "" and "zzzzz\n" in err
    assert cli("run", model, "Hi", "--no-thinking", *forced).out == "zzzzz\n"


def test_only_a_command_that_generates_advises_a_drafter_and_only_once(cli, tmp_path):
    model = write_model(tmp_path / "model.gguf", heads=0)
    assert cli("run", model, "Hi", "--max-tokens", 2).err.count("dotspec train-head") == 1
    for command in ["pull", model], ["inspect", model], ["perplexity", model, "-"]:
        status, _, err = cli(*command, stdin=b"Some text")
        assert status == 0 and "train-head" not in err


def test_a_fallback_says_why(cli):
    assert "mtp=False" in cli("run", "fable", "Hi", "--no-mtp", "--max-tokens", 2).err


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("run missing.gguf Hi", 1, "does not exist"),
        ("run missing.gguf Hi --top-p 2", 1, "top_p must be"),
        ("run fable Hi --drafter model", 1, "--draft"),
        ("run fable Hi --context 3", 1, "context of 3"),
        ("run fable Hi --json-schema shcema.json", 1, "Cannot read shcema.json"),
        ("run fable --prompt-file .", 1, "Cannot read"),
        ("run fable Hi --prompt-file x", 2, "not both"),
        ("run fable Hi --raw --system x", 2, "--raw"),
        ("run fable Hi --draft-tokens many", 2, "many"),
        ("run fable Hi --logit-bias 5", 2, "ID=BIAS"),
        ("run fable Hi --draft fable --no-draft", 2, "not both"),
        ("chat", 2, "MODEL"),
    ],
)
def test_bad_input(cli, arguments, status, cause):
    result = cli(*arguments.split())
    assert (result.status, result.out) == (status, "") and cause in result.err


def test_chat_keeps_and_clears_its_history(cli, requests):
    lines = [HERON["question"], "", "Two\\", "lines", "/clear", CRAB["question"], "/exit", "Never read"]
    status, out, err = cli("chat", "fable", "--max-tokens", 90, stdin="\r\n".join(lines).encode("utf-16"))
    assert [[message["content"] for message in messages] for messages, _ in requests] == [
        [HERON["question"]],
        [HERON["question"], HERON["text"], "Two\nlines"],
        [CRAB["question"]],
    ]
    assert status == 0 and out.startswith(HERON["text"] + "\n") and out.endswith(CRAB["text"] + "\n")
    assert err.count("| prompt") == 3 and "cached" in err


def test_chat_drops_its_oldest_turns_when_the_context_fills(cli, requests, tmp_path):
    lines = [f"Count from {n} to 9." for n in range(9)]
    flags = "--context", 130, "--max-tokens", 8, "--ignore-eos", "--system", "Hi"
    status, _, err = cli("chat", "fable", *flags, stdin="\n".join([*lines, f"/save {tmp_path}/a"]).encode())
    assert len(json.loads((tmp_path / "a").read_bytes())) == 1 + 2 * 9
    assert status == 0 and err.count("[8 tokens") == 9 and 0 < err.count("oldest turns are dropped") < 5
    for turn, (messages, _) in enumerate(requests):
        asked = [message["content"] for message in messages if message["role"] == "user"]
        assert (
            messages[0]["content"] == "Hi" and asked == lines[: turn + 1][-len(asked) :] and len(asked) > min(turn, 1)
        )
    status, _, err = cli("chat", "fable", "--context", 20, stdin=b"Hi\n" + FOX["text"].encode())
    assert status == 1 and "context of 20" in err and "dropped" not in err


def test_a_saved_chat_goes_on_and_replaces_no_other_file(cli, requests, tmp_path):
    file = tmp_path / "my chat.json"
    flags = "--max-tokens", 90, "--draft-tokens", 0
    assert cli("chat", "fable", *flags, stdin=f"{HERON['question']}\n/save {file}".encode()).status == 0
    saved = [{"role": "user", "content": HERON["question"]}, {"role": "assistant", "content": HERON["text"]}]
    assert json.loads(file.read_bytes()) == saved and (sys.platform == "win32" or not file.stat().st_mode & 0o077)
    assert cli("chat", "fable", "--max-tokens", 1, "--resume", file, "--system", "Hi", stdin=b"More\n/save").status == 0
    asked = [{"role": "system", "content": "Hi"}, *saved, {"role": "user", "content": "More"}]
    assert requests[-1][0] == asked == json.loads(file.read_bytes())[:-1]
    content = file.read_bytes()
    status, _, err = cli("chat", "fable", "--resume", file, stdin=f"/clear\n/save {file}".encode())
    assert status == 1 and "holds something else" in err and file.read_bytes() == content


@pytest.mark.parametrize("content", ["Hi", '["Hi"]', '[{"role": "wizard", "content": "Hi"}]'])
def test_only_a_chat_is_resumed(cli, tmp_path, content):
    (tmp_path / "a.json").write_text(content)
    status, _, err = cli("chat", "fable", "--resume", tmp_path / "a.json")
    assert status == 1 and "a.json" in err


def test_a_command_is_not_sent_to_the_model(cli, requests):
    _, _, err = cli("chat", "fable", "--max-tokens", 0, stdin=b"/help\n/sav x\n/usr/bin is?\n//save me\n/BYE\nHi")
    assert [messages[-1]["content"] for messages, _ in requests] == ["/usr/bin is?", "/save me"]
    assert "--resume" in err and "Unknown command /sav" in err


def test_demo_marks_exactly_the_accepted_drafts(cli):
    status, out, _ = cli("demo")
    story = out.partition(FOX["question"])[2]
    assert status == 0 and FOX["text"] in story.replace("[", "").replace("]", "")
    assert story.strip().startswith("Mira [was a curious] fox [who lived by] the")
    assert f"took {len(FOX['accepted_per_round']['3'])} passes instead of 70" in out and "the same 71 tokens" in out


def test_demo_really_compares(cli, monkeypatch):
    chat = Engine.chat
    monkeypatch.setattr(Engine, "chat", lambda *a, **k: dataclasses.replace(chat(*a, **k), tokens=[1, 2]))
    status, out, err = cli("demo")
    assert status == 1 and "different tokens" in err and "the same" not in out
