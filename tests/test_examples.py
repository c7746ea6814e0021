"""The programs in examples/ print what they promise, and the Python in the README and docs/ runs.

The blocks of a page run in order and share their names. One that follows the line `<!-- not run: REASON -->` is only
compiled. Those of SERVER.md need a server, and are run in tests/server.
"""

import ast
import json
import re
import runpy
from pathlib import Path

import pytest

import dotspec
from dotspec.sampler import Sampler
from tests.fixtures.pages import BLOCK

ROOT = Path(__file__).parents[1]
STORIES = [case["text"] for case in json.loads((ROOT / "fable/expected.json").read_text(encoding="utf-8"))]
MIRA, _, KENJI, _, EMILE = STORIES

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture
def run(capsys):
    def output_of(name):
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return output_of


def after(label, output):
    return re.search(rf"^{label}: +(.*)$", output, re.MULTILINE)[1]


def test_every_example_has_a_test():
    assert [path.name for path in ROOT.glob("examples/*.py") if f"test_{path.stem}" not in globals()] == []


def test_one_round(run):
    output = run("one_round")
    draft, emitted = (ast.literal_eval(after(label, output)) for label in ("draft", "accept"))
    *accepted, correction = emitted
    assert len(draft) == 3 and output.count("verify:") == 4
    assert 0 < len(accepted) < 3 and draft[: len(accepted)] == accepted and draft[len(accepted)] != correction
    assert f"keeps {len(emitted)} of its 4 new rows" in output
    assert MIRA.startswith(after("so far", output) + "".join(emitted))
    assert output.endswith(f"in the end: {MIRA}\n")


def test_mtp_in_numpy(run):
    assert run("mtp_in_numpy").startswith(f"{MIRA}\n")
    example = runpy.run_path(str(ROOT / "examples/mtp_in_numpy.py"))
    model = example["Model"](ROOT / "fable/fable-f16.gguf")  # where the engine rounds no activations
    with dotspec.load(ROOT / "fable/fable-f16.gguf") as engine:
        for question, depth in ("Tell me a story about Kenji the crab.", 3), ("Describe Émile the lynx as JSON.", 5):
            prompt = engine.render([{"role": "user", "content": question}])
            reply = engine.generate(prompt, drafter="mtp", draft_tokens=depth)
            assert example["decode_with_mtp"](model, prompt, depth) == (reply.tokens, reply.stats.accepted_per_round)
            assert 0 < reply.stats.accepted < reply.stats.drafted


def test_custom_drafter(run):
    output = run("custom_drafter")
    passes = {mode: int(after(mode, output).split()[0]) for mode in ("plain", "lookup", "custom", "mtp")}
    assert passes["mtp"] < passes["custom"] < passes["lookup"] <= passes["plain"]
    accepted, drafted = map(int, re.search(r"(\d+) of (\d+)", after("custom", output)).groups())
    assert 15 < accepted < drafted
    assert output.count("same tokens: True") == 3


def test_stream_chat(run):
    output = run("stream_chat")
    assert f"\n{KENJI}\n" in output and "\nZoë was a" in output
    first, second = ([*map(int, counts)] for counts in re.findall(r"\[stop; (\d+) of (\d+) prompt", output))
    assert first[0] == 0 and first[1] < second[0] < second[1]


def test_json_output(run):
    pytest.importorskip("llguidance")
    output = run("json_output")
    assert after("free", output) == EMILE
    held = json.loads(after("held", output))
    assert held.pop("trait") in ("shy", "clever") and held == {"name": "Émile", "animal": "lynx"}
    assert re.search(r"; [1-9]\d* of \d+ drafts accepted", output)


def test_batch(run):
    *replies, verdict = run("batch").splitlines()
    heroes = [re.fullmatch(r"(\w+) was a \w+ (\w+) who lived [\w ]+", reply).groups() for reply in replies]
    assert heroes == [("Mira", "fox"), ("Zoë", "heron"), ("Kenji", "crab"), ("Tobin", "mole")]
    assert verdict == "same as one at a time: True"


def test_tool_loop(run, monkeypatch):
    """On a stand-in that writes a call and then an answer, so that the real parser and template are used."""
    engine, chat, prompts = dotspec.load("fable"), dotspec.Engine.chat, []
    replies = ['<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>', "Sunny."]

    def scripted(self, messages, **options):
        prompts.append(self.tokenizer.decode(self.render(messages, **options)))
        tokens = iter([*self.tokenizer.encode(replies.pop(0)), self.tokenizer.eos])
        monkeypatch.setattr(Sampler, "pick", lambda *_: next(tokens))
        return chat(self, messages, draft_tokens=0, **options)

    monkeypatch.setattr(dotspec, "load", lambda name: engine, raising=False)
    monkeypatch.setattr(dotspec.Engine, "chat", scripted)
    assert run("tool_loop") == "Sunny.\n"
    assert "The weather in a city now." in prompts[0] and "It is 21 °C and sunny in Oslo." in prompts[1]


def run_page(page):
    text, names = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == text.count("```python"), "a block is indented or left open, and would go untested"
    try:
        for block in blocks:
            lines_above = "\n" * text.count("\n", 0, block.start("code"))  # so that a traceback gives the page's line
            code = compile(lines_above + block["code"], str(page), "exec")
            if not block["skip"] and page.name != "SERVER.md":
                exec(code, names)
    finally:
        for value in names.values():
            if isinstance(value, dotspec.Engine):
                value.close()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_python_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page)


def test_a_page_fails_at_its_first_broken_block(tmp_path):
    page, skip = tmp_path / "page.md", "<!-- not run: it divides by zero -->\n"
    page.write_text(f"```python\nx = 1\n```\n{skip}```python\n1 / 0\n```\n```python\nraise KeyError(x)\n```\n{skip}")
    with pytest.raises(KeyError, match="1"):
        run_page(page)
    page.write_text(f"{skip}```python\n1 /\n```\n")
    with pytest.raises(SyntaxError):
        run_page(page)
