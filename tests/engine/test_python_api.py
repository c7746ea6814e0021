"""What makes the library pleasant: typed keywords, functions as tools, and results that go back into a history."""

import dataclasses
import functools
import json
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest

import dotspec
from dotspec import RequestError, SchemaError
from dotspec.chat import KEYWORDS
from dotspec.engine.functions import as_tools
from dotspec.keywords import ChatKeywords, GenerateOptions
from dotspec.options import Options
from tests.decoders.steering import finish
from tests.decoders.zoo import some_tokens

TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}<|im_start|>assistant\n"
THINKS = TURNS + "{% if enable_thinking is false or '/no_think' in messages[0].content %}<think></think>{% endif %}"


def user(text):
    return {"role": "user", "content": text}


def test_the_typed_keywords_are_the_real_ones():
    assert GenerateOptions.__annotations__.keys() == {field.name for field in dataclasses.fields(Options)}
    assert ChatKeywords.__annotations__.keys() == set(KEYWORDS)


def test_a_misspelled_or_mistyped_option_fails_mypy(tmp_path):
    pytest.importorskip("mypy")
    good = ['engine.chat("Hi", temperature=0.5, tools=[len], thinking=False).message', 'engine.generate([1], stop="a")']
    bad = ['engine.chat("Hi", temprature=0.5)', 'engine.stream("Hi", top_k="3")', 'engine.generate("Hi", tools=[])']
    bad += ['dotspec.lode("fable")']
    (tmp_path / "program.py").write_text("\n".join(["import dotspec", 'engine = dotspec.load("fable")', *good, *bad]))
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", str(tmp_path / "program.py")]
    output = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True).stdout
    failing = [int(line.split("program.py:")[1].split(":")[0]) for line in output.splitlines() if ": error:" in line]
    assert failing == [5, 6, 7, 8] and '"temprature"' in output


def test_text_is_one_user_message_and_a_reply_goes_back_into_the_history(zoo):
    engine = zoo.engine("llama")
    reply = engine.chat("Hi", max_tokens=5, logit_bias={97: 100})
    assert reply.tokens == engine.chat([user("Hi")], max_tokens=5, logit_bias={97: 100}).tokens
    assert reply.message == {"role": "assistant", "content": "aaaaa"} and reply.parsed is None
    assert "aaaaa" in engine.tokenizer.decode(engine.render([user("Hi"), reply.message, user("And?")]))
    calls = [{"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}]
    message = dataclasses.replace(reply, reasoning="Hm", tool_calls=calls).message
    assert (message["reasoning_content"], message["tool_calls"]) == ("Hm", calls)


def test_reprs_are_short(zoo):
    engine = zoo.engine("llama")
    options = {"max_tokens": 300, "logit_bias": {97: 100}, "logprobs": 3, "trace": True}
    reply, (*_, chunk) = engine.chat("Hi", **options), engine.stream("Hi", **options)
    assert max(len(repr(each)) for each in (engine, reply, reply.stats, chunk)) < 160
    assert repr(reply).endswith("aaa', finish_reason='length')") and "context=512" in repr(engine)
    assert engine.context == 512


class Place(pydantic.BaseModel):
    city: str


def forecast(place: Place, days: Annotated[int, pydantic.Field(le=7)] = 1, unit: Literal["C", "F"] = "C") -> str:
    """The weather ahead.

    Args:
        days: How far.
    """


def test_a_function_stands_for_its_schema(zoo):
    (tool,) = as_tools([forecast])
    function, parameters = tool["function"], tool["function"]["parameters"]
    assert (function["name"], function["description"]) == ("forecast", "The weather ahead.")
    assert parameters["required"] == ["place"] and parameters["properties"]["unit"]["enum"] == ["C", "F"]
    assert parameters["properties"]["days"] == {
        "type": "integer",
        "maximum": 7,
        "default": 1,
        "description": "How far.",
    }
    engine = zoo.engine("llama")
    assert engine.render("Hi", tools=[forecast]) == engine.render("Hi", tools=[json.loads(json.dumps(tool))])
    (bound,) = as_tools([functools.partial(forecast, Place(city="Oslo"))])
    assert list(bound["function"]["parameters"]["properties"]) == ["days", "unit"]


def by_position(a: int, /): ...
def opaque(engine: dotspec.DotspecError): ...


@pytest.mark.parametrize(("tool", "cause"), [(lambda: 0, "no name"), (by_position, "by name"), (opaque, "opaque")])
def test_a_function_without_a_schema_is_refused(zoo, tool, cause):
    with pytest.raises(RequestError, match=cause):
        zoo.engine("llama").chat("Hi", tools=[tool])


class Even(pydantic.BaseModel, extra="forbid"):
    n: Literal[1, 2]

    @pydantic.field_validator("n")
    @classmethod
    def is_even(cls, n):
        assert n == 2
        return n


def test_an_answer_is_parsed_or_is_an_error_on_every_path(zoo):
    pytest.importorskip("llguidance")
    engine = zoo.engine("llama")
    odd, even = ({"json_schema": Even, "logit_bias": {digit: 100, 32: -100, 10: -100}} for digit in b"12")
    assert engine.chat("Hi", **even).parsed == Even(n=2)
    assert engine.chat("Hi", **even | {"json_schema": Even.model_json_schema()}).parsed == {"n": 2}
    assert engine.chat("Hi", max_tokens=2, **even).parsed is None
    by_hand = functools.partial(finish, dotspec.decoders.SpeculativeDecoder(engine.model, None), [1])
    for call in (functools.partial(engine.chat, "Hi"), lambda **options: list(engine.stream("Hi", **options)), by_hand):
        with pytest.raises(SchemaError) as caught:
            call(**odd)
        assert json.loads(caught.value.text) == {"n": 1}


def test_a_breach_in_a_batch_loses_no_reply(zoo):
    pytest.importorskip("llguidance")
    verdicts = iter([True, False, True])

    class Moody(Even):
        @pydantic.model_validator(mode="after")
        def is_liked(self):
            assert next(verdicts)
            return self

    with pytest.raises(SchemaError, match=r"prompts\[1\]") as caught:
        zoo.engine("llama").generate_batch([[1]] * 3, json_schema=Moody, logit_bias={50: 100, 32: -100, 10: -100})
    assert [type(reply) for reply in caught.value.replies] == [dotspec.Completion, SchemaError, dotspec.Completion]
    assert [json.loads(reply.text) for reply in caught.value.replies] == [{"n": 2}] * 3


def test_the_prefill_reports_its_progress(zoo):
    engine, calls = zoo.engine("llama"), []
    engine.generate(some_tokens(300), max_tokens=1, prompt_progress=lambda *call: calls.append(call))
    assert calls == [(256, 300), (300, 300)]
    with pytest.raises(ZeroDivisionError):
        engine.generate("a", prompt_progress=lambda *call: 1 / 0)


def test_a_reply_that_will_think_is_sampled_by_default_unless_the_file_says_how(zoo):
    engine, sampled = zoo.engine("llama", chat_template=THINKS), {"temperature": 0.6, "top_p": 0.95}
    assert engine.default_options("Hi") == engine.default_options([user("Hi")], thinking=True) == sampled
    switched_off = [{"role": "system", "content": "/no_think"}, user("Hi")]
    assert engine.default_options() == engine.default_options("Hi", thinking=False) == {}
    assert engine.default_options(switched_off) == engine.default_options("Hi", reasoning_effort="none") == {}
    with zoo.load("llama", {"metadata": {"general.sampling.temp": 0.2}}, chat_template=THINKS) as own:
        assert own.default_options("Hi") == {"temperature": 0.2}
    with dotspec.load("fable", threads=1) as fable:
        assert fable.default_options("Hi") == {}


def test_a_models_own_system_message_and_examples_come_first(zoo, monkeypatch):
    engine = zoo.engine("llama", chat_template=TURNS)
    examples, system = [user("A"), {"role": "assistant", "content": "B"}], {"role": "system", "content": "Cook."}
    given = {"role": "system", "content": "Sail."}
    expected = [engine.render([first, *examples, user("Hi")]) for first in (system, given)]
    monkeypatch.setitem(engine.model.weights.file.metadata, "general.system_prompt", "Cook.")
    monkeypatch.setitem(engine.model.weights.file.metadata, "general.messages", examples)
    assert [engine.render("Hi"), engine.render([given, user("Hi")])] == expected
