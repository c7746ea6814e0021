"""What the server adds to a request: sampling settings, limits, and the rules of the prefix cache."""

import json
import uuid

import pytest

import dotspec
from dotspec.server import Limits, body
from tests.server.live import CHAT, MESSAGES, RESPONSES, TEXT, refusal, running, user

SECRET = [{"role": "system", "content": "Answer in few words, and kindly."}, *user("My PIN is 7391.")]
ROUTES = {CHAT: "messages", MESSAGES: "messages", RESPONSES: "input"}


@pytest.fixture(scope="module")
def live(tiny):
    with running(dotspec.load(tiny, backend="numpy", context=1 << 20)) as live:
        yield live


def post(live, path=CHAT, messages=SECRET, **fields):
    return live.http.post(path, json={ROUTES[path]: messages, "max_tokens": 1} | fields).raise_for_status().json()


def cached(live, messages=SECRET, **fields):
    return post(live, CHAT, messages, **fields)["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_reply_that_thinks_is_sampled_as_thinking_models_need(saying, asked):
    live = saying("Unused")
    for path in CHAT, RESPONSES:
        post(live, path, thinking=True)
    post(live, MESSAGES, thinking={"type": "adaptive"})
    post(live, thinking=True, temperature=0.2)
    assert [(options["temperature"], options["top_p"]) for _, options in asked] == [(0.6, 0.95)] * 3 + [(0.2, 0.95)]
    assert post(live, RESPONSES, thinking=True)["temperature"] == 0.6


def test_the_models_stop_strings_hold_beside_the_requests(tiny, asked, monkeypatch):
    monkeypatch.setattr(dotspec.Engine, "recommended", {"stop": ("END",), "temperature": 0.5})
    with running(dotspec.load(tiny, backend="numpy")) as live:
        for stop in None, "a", ["a", "b"]:
            post(live, stop=stop)
    assert [list(options["stop"]) for _, options in asked] == [["END"], ["END", "a"], ["END", "a", "b"]]


def test_the_limits_fit_the_advertised_context(live, asked):
    assert live.http.get("/v1/models").json()["data"][0]["max_model_len"] == 1 << 20
    post(live)
    assert asked[0][1]["max_prompt_tokens"] == 1 << 20
    with live.begin(TEXT, {}) as connection:
        connection.recv(10_000)
        connection.sendall(b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999999\r\n\r\n")
        said = b""
        while b"limit of" not in said:
            said += connection.recv(10_000) or pytest.fail("the connection closed")
    assert b"limit of 67,108,864 bytes" in said


def test_a_lower_prompt_limit_is_what_is_advertised(tiny):
    with running(dotspec.load(tiny, backend="numpy"), limits=Limits(prompt_tokens=20)) as live:
        assert live.http.get("/v1/models").json()["data"][0]["max_model_len"] == 20
        assert live.http.post("/tokenize", json={"content": "a"}).json()["max_model_len"] == 20


def test_a_body_of_countless_values_is_refused_unparsed(live, monkeypatch):
    monkeypatch.setattr(body, "MAX_VALUES", 100)
    assert "100 commas" in refusal(live.http.post(TEXT, json={"prompt": [[]] * 50}), 413)["message"]


def test_an_error_names_no_path_on_the_server(live, tiny):
    message = refusal(live.http.post(TEXT, json={"prompt": "a", "drafter": "mtp"}))["message"]
    assert "MTP" in message and str(tiny.parent) not in message


def test_cached_tokens_cannot_spell_out_a_prompt(live):
    cached(live)
    counts = {cached(live, [SECRET[0], *user(f"My PIN is {digit}")]) for digit in "1278"}
    assert len(counts) == 1 and counts != {0}
    for field in {"cache_reuse": "token"}, {"prompt_progress": 1}:
        assert refusal(live.http.post(CHAT, json={"messages": SECRET} | field))["param"] in field


@pytest.mark.parametrize("field", ["cache_salt", "user", "safety_identifier"])
def test_only_requests_with_one_salt_share_prefixes(live, field):
    assert [cached(live, **{field: field + name}) > 0 for name in "aba"] == [False, False, True]


def test_where_the_salt_comes_from(live, asked):
    post(live, cache_salt="salt", user="ann")
    post(live, RESPONSES, user="ann")
    post(live, MESSAGES, metadata={"user_id": "ann"})
    post(live, user=7)
    post(live, user="", metadata=[])
    assert [options["cache_salt"] for _, options in asked] == ["salt", "ann", "ann", "7", None]


@pytest.mark.parametrize("form", ["user_{}_account__session_{}", '{{"device_id":"{}","session_id":"{}"}}'])
def test_one_users_sessions_of_claude_code_share_a_salt(live, asked, form):
    for device in "aab":
        post(live, MESSAGES, metadata={"user_id": form.format(device, uuid.uuid4())})
    first, second, other = (options["cache_salt"] for _, options in asked)
    assert first == second != other


BREAKS = {"type": "object", "properties": {"days": {"not": {"const": 2}}}, "additionalProperties": True}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"days": 2}}\n</tool_call> And so on.'
STRICT = {
    CHAT: {"type": "function", "function": {"name": "weather", "parameters": BREAKS, "strict": True}},
    RESPONSES: {"type": "function", "name": "weather", "parameters": BREAKS, "strict": True},
    MESSAGES: {"name": "weather", "input_schema": BREAKS, "strict": True},
}


def test_a_call_that_breaks_its_schema_is_an_error_and_never_reaches_the_client(saying):
    live = saying(CALL)
    for path, tool in STRICT.items():
        fields = {ROUTES[path]: user("Hi"), "tools": [tool], "thinking": None, "temperature": 0}
        response = live.http.post(path, json=fields)
        assert response.status_code == 400 and json.loads(response.json()["error"]["text"]) == {"days": 2}
        events = live.events(path, fields)
        (error,) = [event["error"] for event in events if event.get("error")]
        assert "breaks its schema" in error["message"] and json.loads(error["text"]) == {"days": 2}
        assert not any(word in json.dumps(events) for word in ('tool_calls": [', "tool_use", "function_call"))
