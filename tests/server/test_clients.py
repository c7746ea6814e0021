"""The recipes of docs/CLIENTS.md, each in a process of its own. Only the port differs."""

import json
import os
import re
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import dotspec
from tests.fixtures.pages import BLOCK
from tests.server.live import running
from tests.server.manual import changed

PAGE = (Path(__file__).parents[2] / "docs/CLIENTS.md").read_text(encoding="utf-8")
NAMES = ("openai", "anthropic", "pydantic_ai", "agents")
RECIPES = dict(zip(NAMES, (block["code"] for block in BLOCK.finditer(PAGE)), strict=True))
RECIPES["pydantic_ai chat"] = RECIPES["pydantic_ai"].replace("OpenAIResponsesModel", "OpenAIChatModel")
ADDRESS = "http://127.0.0.1:8080"
# Nothing is to be sent anywhere but to the test's server.
PRIVATE = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "OTEL_SDK_DISABLED": "true", "HF_HUB_OFFLINE": "1", "no_proxy": "*"}

pytestmark = pytest.mark.clients


def run(package, *arguments, **keywords):
    if not find_spec(package):
        pytest.skip(f"needs {package}")
    environment = {key: value for key, value in os.environ.items() if not re.match("OPENAI|ANTHROPIC", key)} | PRIVATE
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, **keywords)
    assert done.returncode == 0, done.stderr
    return done.stdout


def follow(name, live):
    return run(name.split()[0], "-c", changed(RECIPES[name], ADDRESS, live.url))


@pytest.mark.parametrize("name", RECIPES)
def test_a_tool_loop(saying, name):
    live = saying('<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>')
    assert follow(name, live) == "Looking at Oslo\nTake a hat\n" * 2


@pytest.fixture(scope="module")
def smollm2():
    with running(dotspec.load(re.search(r"dotspec serve (\S+)", PAGE)[1], threads=1)) as live:
        yield live


@pytest.mark.slow
@pytest.mark.download
@pytest.mark.parametrize("name", NAMES)
def test_a_tool_loop_on_real_weights(smollm2, name):
    """The clients send no temperature, so the replies are sampled: only the shape of the loop is checked."""
    print(said := follow(name, smollm2))
    assert re.fullmatch(r"((Looking at Oslo.*\n)+(?!Looking)(.+\n+)+?){2}", said)


QUESTIONS = [
    {"question": "A baby fox is called a", "choices": ["kit", "calf", "tadpole"], "answer": 0},
    {"question": "Water freezes when it gets very", "choices": ["loud", "cold", "late at night"], "answer": 1},
    {"question": "The capital of Norway is", "choices": ["Zürich", "Rome", "Oslo"], "answer": 2},
    {"question": "Two and two make", "choices": ["twenty-two", "four", "a duck"], "answer": 1},
]


@pytest.mark.oracle
@pytest.mark.download
@pytest.mark.slow
def test_lm_eval_scores_as_transformers_does(tmp_path):
    import torch
    from huggingface_hub import snapshot_download
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from dotspec.convert import convert

    folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])
    convert(folder, tmp_path / "model.gguf", quant="F16")
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    task = {
        "task": "ours",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "questions.jsonl"}, "cache_dir": "cache"},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "ours.yaml").write_text(json.dumps(task))
    with running(dotspec.load(tmp_path / "model.gguf", threads=1)) as live:
        command = changed(
            changed(re.search("^lm_eval .*", PAGE, re.MULTILINE)[0], ADDRESS, live.url), "TASK", "ours.yaml"
        )
        run("lm_eval", "-m", *shlex.split(command), "--log_samples", "--output_path", "out", cwd=tmp_path)
    samples = [json.loads(line) for line in next(tmp_path.glob("out/**/samples_*")).read_text().splitlines()]

    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder).float()

    def score(question, choice):
        ids, start = tokenizer(f"{question} {choice}").input_ids, len(tokenizer(question).input_ids)
        with torch.no_grad():
            logprobs = model(torch.tensor([ids])).logits[0, start - 1 : -1].log_softmax(-1)
        return logprobs[range(len(logprobs)), ids[start:]].sum().item(), logprobs.argmax(-1).tolist() == ids[start:]

    assert [sample["doc"] for sample in samples] == QUESTIONS
    for sample, asked in zip(samples, QUESTIONS, strict=True):
        expected, greedy = zip(*(score(asked["question"], choice) for choice in asked["choices"]), strict=True)
        scores = [float(value) for value, _ in sample["filtered_resps"]]
        print(scores, expected)
        assert scores == pytest.approx(expected, abs=0.02)
        assert [str(flag) for _, flag in sample["filtered_resps"]] == list(map(str, greedy))
        assert sample["acc"] == (expected.index(max(expected)) == asked["answer"])
