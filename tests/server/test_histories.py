"""What agents' loops put into a history, and what models get wrong in a call, on all three protocols."""

import json

import pytest

from tests.server.live import CHAT, MESSAGES, RESPONSES

ASK = {"role": "user", "content": "Look."}
HALF = "cut \ud83d"
CALL = {"id": "a", "type": "function", "function": {"name": "read", "arguments": '{"path": "a.p'}}
USE = {"type": "tool_use", "id": "a", "name": "read", "input": {"path": HALF}}
PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
HISTORIES = {
    CHAT: [
        ASK,
        {"role": "assistant", "content": " ", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "a", "content": HALF},
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]},
    ],
    MESSAGES: [
        ASK,
        {"role": "assistant", "content": [{"type": "server_tool_use", "id": "s", "input": {}}, USE]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [PICTURE]}, PICTURE]},
        {"role": "assistant", "content": [USE | {"name": None, "input": "{"}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": {"rows": 1}}]},
        {"role": "assistant", "content": None},
        {"role": "user", "content": [{"type": "text", "text": HALF}]},
        {"role": "assistant", "content": [USE]},
    ],
    RESPONSES: [
        ASK,
        {"type": "web_search_call", "status": "completed", "action": {"type": "search", "query": HALF}},
        {"type": "function_call", "call_id": "a", "name": "read", "arguments": ""},
        {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_image", "image_url": "data:,"}]},
        {"type": "function_call", "name": "read", "arguments": {}},
        {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]},
        {"type": "function_call_output", "output": ["a", 1]},
        {"type": "function_call_output", "call_id": "gone", "output": {"content": "No.", "success": False}},
    ],
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", HISTORIES)
def test_no_history_stops_an_agent(fable, asked, route, stream):
    body = {"input" if route == RESPONSES else "messages": HISTORIES[route], "max_tokens": 1, "stream": stream}
    kind = "custom" if route == MESSAGES else "function"
    tool = {"name": "read", "description": HALF, "input_schema": {}, "type": kind}
    body["tools"] = [tool]
    response = fable.http.post(route, content=json.dumps(body), headers={"content-type": "application/json"})
    assert response.status_code == 200, response.text
    prompt = fable.engine.tokenizer.decode(fable.engine.render(asked[0][0]))
    assert "[image omitted" in prompt and "cut \ufffd" in prompt


def test_a_users_image_is_refused_by_its_place_in_the_request(fable):
    sent = [{"role": "user", "content": [PICTURE]}]
    requests = {
        MESSAGES: {"system": "Be brief.", "messages": sent},
        RESPONSES: {"instructions": "Be brief.", "input": sent},
    }
    for (route, request), place in zip(requests.items(), ("messages[0]", "input[0]"), strict=True):
        response = fable.http.post(route, json=request)
        assert response.status_code == 400 and response.json()["error"]["message"].startswith(f"{place} has a part")


def test_a_malformed_call_is_never_sent_as_one(saying):
    written = '<tool_call>{"name": "read", "arguments": {"path": "notes", "lines": 1 2}}</tool_call>'
    live = saying(written)
    requests = {
        MESSAGES: {"messages": [ASK], "tools": [{"name": "read", "input_schema": {}}]},
        RESPONSES: {"input": [ASK], "tools": [{"type": "function", "name": "read"}]},
    }
    for route, request in requests.items():
        events = live.events(route, request | {"temperature": 0, "draft_tokens": 0})
        assert "tool_use" not in json.dumps(events) and "function_call" not in json.dumps(events)
        deltas = [event["delta"] for event in events if event["type"].endswith(("block_delta", "text.delta"))]
        assert "".join(delta if route == RESPONSES else delta["text"] for delta in deltas) == written


def test_an_unstreamed_reply_is_read_as_a_whole(saying):
    live = saying("Let me see.\n</think>\n\nNo tool fits")
    tool = {"type": "function", "name": "read", "input_schema": {}}
    chat = live.chat([ASK], tools=[{"type": "function", "function": tool}]).choices[0].message
    assert (chat.reasoning_content, chat.content) == ("Let me see.", "No tool fits")
    response = live.client.responses.create(model="any", input=[ASK], tools=[tool], temperature=0)
    assert [item.content[0].text for item in response.output] == ["Let me see.", "No tool fits"]
