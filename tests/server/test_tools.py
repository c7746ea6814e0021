"""Tool calls and thinking, from a real engine on weights that spell them."""

import dataclasses
import json
from typing import Literal

import openai
import pydantic
import pytest

import dotspec
from tests.server.live import running
from tests.server.scripted import CALLS, FORMS, NO_THINKING, QUESTION, REPLIES, TEMPLATE, TOOLS, write_scripted


def calls_in(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]


def streamed(live, **fields):
    """The reply as the client's own accumulator puts it together."""
    with live.client.chat.completions.stream(model="any", messages=QUESTION, temperature=0, **fields) as stream:
        return stream.get_final_completion().choices[0]


def test_a_call_and_its_result(caller):
    choice = caller.chat(QUESTION, tools=TOOLS).choices[0]
    assert (calls_in(choice.message), choice.message.content, choice.finish_reason) == (CALLS, None, "tool_calls")
    for weather, advice in ("sunny", "Take a hat"), ("wet", "Take a coat"):
        result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": weather}
        answer = caller.chat([*QUESTION, choice.message, result], tools=TOOLS).choices[0]
        assert (answer.message.content, answer.finish_reason) == (advice, "stop")


def test_streamed_calls(caller):
    first, second = streamed(caller, tools=TOOLS), streamed(caller, tools=TOOLS)
    assert (calls_in(first.message), first.finish_reason) == (CALLS, "tool_calls") and not first.message.content
    assert len({call.id for choice in (first, second) for call in choice.message.tool_calls}) == 4


def test_fewer_calls_on_request(caller):
    assert calls_in(caller.chat(QUESTION, tools=TOOLS, parallel_tool_calls=False).choices[0].message) == CALLS[:1]
    message = caller.chat(QUESTION, tools=[*TOOLS, {"type": "custom"}], tool_choice="none").choices[0].message
    assert (message.content, message.tool_calls) == (REPLIES["#"], None)


class Place(pydantic.BaseModel):
    city: Literal["Oslo"]


class Trip(pydantic.BaseModel):
    to: Place  # a $ref in the schema


def test_a_demanded_call_follows_its_schema(caller):
    trip = openai.pydantic_function_tool(Trip)
    named = {"type": "function", "function": {"name": "Trip"}}
    for choice in (
        caller.chat(QUESTION, tools=[*TOOLS, trip], tool_choice=named, **NO_THINKING).choices[0],
        streamed(caller, tools=[trip], tool_choice="required", **NO_THINKING),
    ):
        assert (calls_in(choice.message), choice.finish_reason) == ([("Trip", {"to": {"city": "Oslo"}})], "tool_calls")
        assert not choice.message.content
    reply = caller.chat(QUESTION, tools=TOOLS[1:], tool_choice="required", **NO_THINKING)
    assert calls_in(reply.choices[0].message) == CALLS[1:]


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_a_call_that_is_cut_short_stays_text(caller, tool_choice):
    choice = caller.chat(QUESTION, tools=TOOLS, tool_choice=tool_choice, max_tokens=3, **NO_THINKING).choices[0]
    assert choice.message.content and (choice.message.tool_calls, choice.finish_reason) == (None, "length")


def test_a_template_without_a_call_form_takes_tools(tmp_path):
    path = write_scripted(tmp_path / "model.gguf", REPLIES, TEMPLATE.replace("FORM", "[CALL] NAME"))
    with running(dotspec.load(path, threads=1, backend="numpy")) as live:
        reply = live.chat(QUESTION, tools=TOOLS[1:], tool_choice="required", parallel_tool_calls=False, **NO_THINKING)
        assert calls_in(reply.choices[0].message) == CALLS[1:]


def test_thinking(tmp_path):
    template = "{% set enable_thinking = enable_thinking | default(true) %}" + TEMPLATE
    with running(dotspec.load(write_scripted(tmp_path / "model.gguf", REPLIES, template), backend="numpy")) as live:
        for message in live.chat().choices[0].message, streamed(live).message:
            assert (message.reasoning_content, message.content) == ("Let me see.", "I know it")
        for off in (
            {"chat_template_kwargs": {"enable_thinking": False}},
            {"thinking": False},
            {"reasoning_effort": "none"},
        ):
            message = live.chat(extra_body=off).choices[0].message
            assert message.to_dict() == {"role": "assistant", "content": REPLIES["#"]}


@pytest.mark.parametrize("form", FORMS)
def test_calls_and_thinking_may_end_anywhere_in_a_burst(form, tmp_path):
    shown, calls = FORMS[form]
    write_scripted(tmp_path / "model.gguf", REPLIES | {"?": calls}, TEMPLATE.replace("FORM", shown))
    with dotspec.load(tmp_path / "model.gguf", threads=1) as engine:
        for request in {"tools": TOOLS}, {"thinking": True}:
            plain = engine.chat(QUESTION, draft_tokens=0, **request)
            assert plain.tool_calls or plain.reasoning

            class Right:
                def propose(self, tokens, k, plain=plain):
                    return plain.tokens[len(tokens) - plain.stats.prompt_tokens :][:k]

            for depth in range(1, 9):
                reply = engine.chat(QUESTION, drafter=Right(), draft_tokens=depth, **request)
                assert reply.stats.accepted == reply.stats.drafted > 0
                assert dataclasses.replace(reply, stats=plain.stats) == plain
