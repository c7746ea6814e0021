"""/v1/messages, read by the official client and checked against its types."""

import json

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from dotspec.chat.messages import clean_messages
from tests.server.live import MESSAGES, STORY, user
from tests.server.scripted import CALLS, NO_THINKING, QUESTION, WEATHER

TOOLS = [
    {"name": "weather", "input_schema": WEATHER},
    {"name": "clock", "input_schema": {"type": "object", "additionalProperties": False}},
]
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


def whole(live, messages, extra=None, **fields):
    request = {"model": "any", "max_tokens": 500, "extra_body": {"temperature": 0} | (extra or {})} | fields
    return Message.model_validate(live.anthropic.messages.create(messages=messages, **request).to_dict())


def streamed(live, messages, extra=None, **fields):
    request = {"model": "any", "max_tokens": 500, "extra_body": {"temperature": 0} | (extra or {})} | fields
    with live.anthropic.messages.stream(messages=messages, **request) as stream:
        return stream.get_final_message()


BOTH = pytest.mark.parametrize("ask", [whole, streamed])


@BOTH
def test_text_and_usage(fable, ask):
    expected = fable.engine.chat(STORY, thinking=False)
    reply, prompt = ask(fable, STORY), expected.stats.prompt_tokens
    assert ([block.text for block in reply.content], reply.stop_reason) == ([expected.text], "end_turn")
    usage = reply.usage
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (0, prompt, len(expected.tokens))
    assert fable.anthropic.messages.count_tokens(model="any", messages=STORY).input_tokens == prompt
    assert ask(fable, STORY, max_tokens=3).stop_reason == "max_tokens"
    stopped = ask(fable, STORY, stop_sequences=["zebra", " who"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " who")
    assert stopped.content[0].text == expected.text.partition(" who")[0]


@BOTH
def test_a_last_assistant_message_is_continued(fable, ask):
    story = whole(fable, STORY).content[0].text
    start = story.partition(" who")[0]
    assert start + ask(fable, [*STORY, {"role": "assistant", "content": start}]).content[0].text == story


@BOTH
def test_thinking_and_calls(caller, ask):
    thought, answer = ask(caller, QUESTION, thinking={"type": "enabled", "budget_tokens": 1024}).content
    assert (thought.thinking, answer.text) == ("Let me see.", "I know it") and thought.signature
    reply = ask(caller, QUESTION, tools=TOOLS)
    assert ([(call.name, call.input) for call in reply.content], reply.stop_reason) == (CALLS, "tool_use")
    one = {"type": "auto", "disable_parallel_tool_use": True}
    assert len(ask(caller, QUESTION, tools=TOOLS, tool_choice=one).content) == 1
    named = ask(caller, QUESTION, NO_THINKING, tools=TOOLS, tool_choice=one | {"type": "tool", "name": "clock"})
    assert [call.name for call in named.content] == ["clock"]
    assert ask(caller, QUESTION, tools=TOOLS, tool_choice={"type": "none"}).content[0].type == "text"


@pytest.mark.parametrize("stream", [False, True])
def test_the_clients_tool_runner_falls_back_from_a_thread(saying, stream):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        return {"Oslo": "wet"}[city]

    live = saying('<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>')
    runner = live.anthropic.beta.messages.tool_runner(
        model="any", max_tokens=99, messages=QUESTION, tools=[weather], stream=stream
    )
    assert runner.until_done().content[0].text == "Take a coat"


def test_events_on_the_wire(caller):
    request = {"messages": QUESTION, "tools": TOOLS, "temperature": 0, "draft_tokens": 0}
    events = [EVENT.validate_python(data) for data in caller.events(MESSAGES, request)]
    counted = caller.http.post(f"{MESSAGES}/count_tokens", json=request).json()["input_tokens"]
    assert events[0].message.usage.input_tokens == counted
    assert [event.type for event in events[-2:]] == ["message_delta", "message_stop"]
    pieces = [event.delta.partial_json for event in events if event.type == "content_block_delta" and event.index == 0]
    assert len(pieces) > 1 and json.loads("".join(pieces)) == CALLS[0][1]


def test_a_history_like_claude_codes_becomes_these_messages(caller, asked):
    def text(words):
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}

    request = {
        "system": [text("x-anthropic-billing-header: cch=1;"), text("Be brief."), text("Be kind.")],
        "messages": [
            *user([text("Fix "), text("it.")]),
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm.", "signature": "x"},
                    text("Looking."),
                    {"type": "tool_use", "id": "a", "name": "clock", "input": {}},
                ],
            },
            *user(
                [{"type": "tool_result", "tool_use_id": "a", "content": [text("stuck")], "is_error": True}, text("So?")]
            ),
            {"role": "system", "content": "Hurry."},
        ],
        "tools": TOOLS,
        "max_tokens": 2,
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "metadata": {"user_id": "u"},
    }
    assert caller.http.post(f"{MESSAGES}?beta=true", json=request).status_code == 200
    messages, options = asked[0]
    call = {"id": "a", "type": "function", "function": {"name": "clock", "arguments": {}}}
    assert clean_messages(messages) == [
        {"role": "system", "content": "Be brief.\n\nBe kind."},
        *user("Fix \nit."),
        {
            "role": "assistant",
            "content": "Looking.",
            "reasoning_content": "Hm.",
            "thinking": "Hm.",
            "tool_calls": [call],
        },
        {"role": "tool", "tool_call_id": "a", "content": "Error: stuck"},
        *user("So?"),
        {"role": "system", "content": "Hurry."},
    ]
    assert (options["thinking"], options["reasoning_effort"], options["continue_final_message"]) == (
        True,
        "high",
        False,
    )


def test_a_schema(fable):
    schema = {
        "type": "object",
        "properties": {"legs": {"const": 4}},
        "required": ["legs"],
        "additionalProperties": False,
    }
    reply = whole(fable, STORY, output_config={"format": {"type": "json_schema", "schema": schema}})
    assert json.loads(reply.content[0].text) == {"legs": 4}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"mcp_servers": [{}]}, "mcp_servers"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "context_management"),
        ({"messages": user([{"type": "image", "source": {}}])}, "image"),
        ({"messages": user("a " * 40000)}, "prompt is too long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_have_the_protocols_shape(fable, fields, named):
    with pytest.raises(anthropic.BadRequestError) as raised:
        whole(fable, STORY, fields)
    body = raised.value.body
    assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")
    assert named in body["error"]["message"]


def test_an_error_after_the_stream_began(fable):
    with pytest.raises(anthropic.APIStatusError, match="no token"):
        streamed(fable, STORY, {"regex": "a", "logit_bias": {fable.engine.tokenizer.encode("a")[0]: -1e38}})
