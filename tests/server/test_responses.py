"""/v1/responses, read by the official client and checked against its types."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from dotspec.chat.messages import clean_messages
from tests.server.live import RESPONSES, STORY, refusal, user
from tests.server.scripted import CALLS, NO_THINKING, QUESTION, TOOLS

FUNCTIONS = [{"type": "function", "parameters": None, "strict": None} | tool["function"] for tool in TOOLS]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def whole(live, **fields):
    response = live.http.post(RESPONSES, json={"temperature": 0} | fields)
    assert response.status_code == 200, response.text
    return Response.model_validate(response.json())


def streamed(live, **fields):
    """The last event's response, once all the events are seen to be valid, in order, and to add up to it."""
    events = [EVENT.validate_python(data) for data in live.events(RESPONSES, {"temperature": 0} | fields)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[0].type == "response.created"
    response = events[-1].response
    assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
    for index, item in enumerate(response.output):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert (own[0].type, own[0].item.id) == ("response.output_item.added", item.id)
        assert "".join(event.delta for event in own if event.type.endswith(".delta")) == said(item)
    return response


def said(item):
    return item.content[0].text if hasattr(item, "content") else getattr(item, "arguments", None) or item.input


BOTH = pytest.mark.parametrize("ask", [whole, streamed])


@BOTH
def test_text_and_usage(fable, ask):
    expected = fable.engine.chat(STORY)
    reply = ask(fable, input=STORY[0]["content"])
    assert (reply.output_text, reply.status, reply.model) == (expected.text, "completed", "owner/model")
    usage, prompt = reply.usage, expected.stats.prompt_tokens
    assert (usage.input_tokens, usage.input_tokens_details.cached_tokens) == (prompt, prompt)
    assert (usage.output_tokens, usage.total_tokens) == (len(expected.tokens), prompt + len(expected.tokens))
    cut = ask(fable, input=STORY, max_output_tokens=3)
    assert (cut.status, cut.incomplete_details.reason, cut.usage.output_tokens) == (
        "incomplete",
        "max_output_tokens",
        3,
    )


@BOTH
def test_thinking_and_calls(caller, ask):
    reply = ask(caller, input=QUESTION, reasoning={"effort": "high"})
    assert [(item.type, said(item)) for item in reply.output] == [
        ("reasoning", "Let me see."),
        ("message", "I know it"),
    ]
    assert 0 < reply.usage.output_tokens_details.reasoning_tokens <= reply.usage.output_tokens
    calls = ask(caller, input=QUESTION, tools=FUNCTIONS).output
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
    assert len({call.call_id for call in calls}) == 2
    for choice in (
        {"type": "function", "name": "clock"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "clock"}]},
    ):
        reply = ask(
            caller, input=QUESTION, tools=FUNCTIONS, tool_choice=choice, parallel_tool_calls=False, **NO_THINKING
        )
        assert [call.name for call in reply.output if call.type == "function_call"] == ["clock"]


def test_arguments_arrive_in_pieces(caller):
    events = caller.events(RESPONSES, {"input": QUESTION, "tools": FUNCTIONS, "temperature": 0, "draft_tokens": 0})
    assert sum(e["type"] == "response.function_call_arguments.delta" and e["output_index"] == 0 for e in events) > 1


@BOTH
def test_a_call_that_is_cut_short_is_never_complete(caller, ask):
    for count in range(1, 9):
        reply = ask(caller, input=QUESTION, tools=FUNCTIONS, max_output_tokens=count)
        assert reply.status == "incomplete"
        for call in (item for item in reply.output if item.type == "function_call"):
            assert (call.name, json.loads(call.arguments)) in CALLS


def test_a_schema_through_the_clients_parser(fable):
    class Animal(pydantic.BaseModel):
        name: Literal["Émile"]

    question = "Describe Émile the lynx as JSON."
    reply = fable.client.responses.parse(model="any", input=question, text_format=Animal, temperature=0)
    assert reply.output_parsed.name == "Émile"


def test_a_history_like_codexs_becomes_these_messages(caller, asked):
    def message(role, kind, text):
        return {"type": "message", "role": role, "content": [{"type": kind, "text": text}]}

    patch = {"type": "custom", "name": "patch", "description": "Edits.", "format": {"definition": "start: /.+/"}}
    request = {
        "instructions": "Be brief.",
        "input": [
            message("developer", "input_text", "No network."),
            message("user", "input_text", "Fix it."),
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}], "id": None},
            message("assistant", "output_text", "Looking."),
            {"type": "function_call", "namespace": "home", "name": "clock", "arguments": "{}", "call_id": "a"},
            {"type": "custom_tool_call", "name": "patch", "input": "+x", "call_id": "b"},
            {"type": "function_call_output", "call_id": "a", "output": "noon"},
            {"type": "custom_tool_call_output", "call_id": "b", "output": [{"type": "input_text", "text": "sunny"}]},
        ],
        "tools": [
            {"type": "namespace", "name": "home", "description": "", "tools": FUNCTIONS[1:]},
            patch,
            {"type": "web_search", "external_web_access": False},
        ],
        "reasoning": {"summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "store": False,
        "client_metadata": {"a": "b"},
        "prompt_cache_key": "k",
        "text": {"verbosity": "low"},
    }
    assert (
        caller.http.post(RESPONSES, json=request | {"temperature": 0}).json()["output"][0]["content"][0]["text"]
        == "Take a hat"
    )
    messages, options = asked[0]
    calls = [
        {"id": "a", "type": "function", "function": {"name": "home.clock", "arguments": {}}},
        {"id": "b", "type": "function", "function": {"name": "patch", "arguments": {"input": "+x"}}},
    ]
    assert clean_messages(messages) == [
        {"role": "system", "content": "Be brief."},
        {"role": "system", "content": "No network."},
        *user("Fix it."),
        {
            "role": "assistant",
            "content": "Looking.",
            "reasoning_content": "Hm.",
            "thinking": "Hm.",
            "tool_calls": calls,
        },
        {"role": "tool", "tool_call_id": "a", "content": "noon"},
        {"role": "tool", "tool_call_id": "b", "content": "sunny"},
    ]
    assert [tool["function"]["name"] for tool in options["tools"]] == ["home.clock", "patch"]
    assert "start: /.+/" in options["tools"][1]["function"]["description"]


@BOTH
def test_calls_of_custom_and_grouped_tools(saying, ask):
    calls = [("patch", {"input": '+ "x"\n'}), ("home.clock", {})]
    live = saying("".join(f"<tool_call>{json.dumps({'name': n, 'arguments': a})}</tool_call>" for n, a in calls))
    group = {"type": "namespace", "name": "home", "description": "", "tools": FUNCTIONS[1:]}
    patch, clock = ask(live, input="Go", tools=[{"type": "custom", "name": "patch"}, group]).output
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", '+ "x"\n')
    assert (clock.type, clock.namespace, clock.name) == ("function_call", "home", "clock")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        ({"text": {"format": {"type": "yaml"}}}, "text.format"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tools": [{"type": "file_search"}]}, "file_search"),
        ({"input": [{"type": "item_reference", "id": "x"}]}, "item_reference"),
        ({"input": user([{"type": "input_image", "image_url": "data:,"}])}, "input_image"),
        ({"input": []}, "input"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_named(fable, fields, named):
    assert named in refusal(fable.http.post(RESPONSES, json={"input": "Hi"} | fields))["message"]


def test_an_error_after_the_stream_began(fable):
    fields = {"regex": "a", "logit_bias": {fable.engine.tokenizer.encode("a")[0]: -1e38}}
    with pytest.raises(openai.APIError, match="no token"):
        list(fable.client.responses.create(model="any", input="Hi", stream=True, extra_body=fields))
    *_, error, failed = map(EVENT.validate_python, fable.events(RESPONSES, {"input": "Hi"} | fields))
    assert (error.type, failed.response.status) == ("error", "failed") and "no token" in failed.response.error.message
