"""Bad input gets an OpenAI-shaped error that names its cause, and never a 500."""

import json
import re
import signal
import subprocess
import sys

import httpx
import openai
import pytest

import dotspec
from dotspec.server import Limits, serve
from dotspec.server.app import POSTS
from dotspec.server.protocols import completions
from tests.fixtures.signals import allow_ctrl_c
from tests.fixtures.synthetic_gguf import write_model
from tests.server.live import CHAT, STORY, TEXT, refusal, running, user

TOOL = {"type": "function", "function": {"name": "clock"}}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "a"', "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{"prompt": "a", "temperature": NaN}', "finite"),
        (b'{"prompt": "a", "temperature": 1e999}', "finite"),
        (b'{"prompt": "a", "logit_bias": {"1": -' + b"9" * 400 + b"}}", "finite"),
        (b'{"prompt": "\\ud800"}', "surrogate"),
        (b'{"prompt": "a", "\\udc00": 1}', "surrogate"),
        (b'{"prompt": ' + b"[" * 100 + b"]" * 100 + b"}", "nested"),
        (b"[" * 500_000, "nested"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_malformed_bodies(fable, body, cause):
    for path in POSTS:
        response = fable.http.post(path, content=body)
        assert response.status_code == 400 and cause in response.json()["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"n": 0}),
        (CHAT, {"n": 65}),
        (CHAT, {"verbosity": "low"}),
        (CHAT, {"mirostat": 2}),
        (CHAT, {"self": 1}),
        (CHAT, {"max_prompt_tokens": 10**6}),
        (CHAT, {"reasoning_effort": "some"}),
        (CHAT, {"temperature": -1}),
        (CHAT, {"max_completion_tokens": "many"}),
        (CHAT, {"stop": ["a"] * 65}),
        (CHAT, {"logprobs": 3}),
        (CHAT, {"top_logprobs": 3}),
        (CHAT, {"top_logprobs": 21, "logprobs": True}),
        (CHAT, {"logit_bias": {"99999999": 1}}),
        (CHAT, {"stream_options": {"continuous_usage_stats": True}}),
        (CHAT, {"response_format": {"type": "json_schema"}}),
        (CHAT, {"response_format": {"type": "json_object"}, "json_schema": {}}),
        (CHAT, {"json_schema": {"type": "colour"}}),
        (CHAT, {"regex": "(" * 5000}),
        (CHAT, {"tool_choice": "required"}),
        (CHAT, {"tool_choice": {"type": "function", "function": {"name": "other"}}, "tools": [TOOL]}),
        (CHAT, {"messages": "Hello"}),
        (CHAT, {"messages": [1, 2]}),
        (CHAT, {"messages": user([{"type": "image_url", "image_url": {"url": "data:,"}}])}),
        (TEXT, {"prompt": STORY}),
        (TEXT, {"prompt": [STORY]}),
        (TEXT, {"prompt": []}),
        (TEXT, {"prompt": ["a"] * 65}),
        (CHAT, {"echo": True}),
        (TEXT, {"prompt_logprobs": 1}),
        (TEXT, {"best_of": 2}),
        (TEXT, {"suffix": "end"}),
        (TEXT, {"tools": [TOOL]}),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_field_is_named(fable, path, fields, stream):
    good = {"messages": STORY} if path == CHAT else {"prompt": "The"}
    error = refusal(fable.http.post(path, json=good | {"stream": stream} | fields))
    assert next(iter(fields)) in error["message"]


def test_an_error_after_the_stream_began(fable):
    fields = {"regex": "a", "logit_bias": {fable.engine.tokenizer.encode("a")[0]: -1e38}}
    with pytest.raises(openai.BadRequestError, match="no token"):
        fable.complete("The", extra_body=fields)
    stream = fable.complete("The", stream=True, extra_body=fields)
    with pytest.raises(openai.APIError, match="no token"):
        list(stream)


def test_wrong_routes(fable):
    refusal(fable.http.post("/v1/embeddings"), 404)
    refusal(fable.http.get("/v1/models/other"), 404)
    refusal(fable.http.get(CHAT), 405)


def test_limits(tiny):
    with running(dotspec.load(tiny, backend="numpy"), limits=Limits(body_bytes=1000, prompt_tokens=20)) as live:
        body = json.dumps({"prompt": [1] * 20, "max_tokens": 1}).encode().ljust(1000)
        assert live.http.post(TEXT, content=body).status_code == 200
        assert "1,000 bytes" in refusal(live.http.post(TEXT, content=body + b" "), 413)["message"]
        refusal(live.http.post(TEXT, content=iter([body] * 2000)), 413)  # chunked
        with live.begin(TEXT, {"prompt": "a" * 5000}, withheld=4900) as connection:
            assert connection.recv(100).startswith(b"HTTP/1.1 413")
        for path, fields in (TEXT, {"prompt": [[1], [1] * 21]}), (CHAT, {"messages": STORY, "stream": True}):
            error = refusal(live.http.post(path, json=fields))
            assert error["code"] == "context_length_exceeded" and "limit is 20" in error["message"]
        assert refusal(live.http.post(TEXT, json={"prompt": "1" * 600}))["code"] == "context_length_exceeded"
        assert "MTP" in refusal(live.http.post(TEXT, json={"prompt": "a", "drafter": "mtp"}))["message"]
        live.engine.close()
        refusal(live.http.get("/health"), 503)
        refusal(live.http.post(TEXT, json={"prompt": "a"}), 503)
    with pytest.raises(dotspec.DotspecError, match="queue"):
        Limits(queue=0)


def test_a_reply_holds_only_so_many_logprobs(fable, monkeypatch):
    monkeypatch.setattr(completions, "MAX_LOGPROBS", 30)
    request = {"prompt": [1] * 10, "logprobs": 2, "max_tokens": 10, "ignore_eos": True}
    assert fable.http.post(TEXT, json=request).status_code == 200
    for more in {"max_tokens": 11}, {"echo": True}, {"echo": True, "n": 2, "stream": True}:
        assert "30 logprobs" in refusal(fable.http.post(TEXT, json=request | more))["message"]
    assert fable.events(TEXT, request | {"max_tokens": 11})[-1]["timings"]["predicted_n"] == 11


def test_a_strict_template_takes_any_system_messages(tiny):
    template = (
        "{% for m in messages %}{% if m.role == 'system' and not loop.first %}"
        "{{ raise_exception('System comes first.') }}{% endif %}{{ m.role + m.content }}{% endfor %}"
    )
    system, developer = ({"role": role, "content": "Be kind"} for role in ("system", "developer"))
    with running(dotspec.load(tiny, backend="numpy", chat_template=template)) as live:
        expected = live.chat([system, *user("Hi")], max_tokens=4).choices
        assert live.chat([developer, *user([{"type": "text", "text": "Hi"}])], max_tokens=4).choices == expected
        for messages in [system, system, *user("Hi")], [*user("Hi"), developer]:
            assert live.chat(messages, max_tokens=1).usage.completion_tokens == 1


@pytest.mark.parametrize(
    ("template", "cause"), [("{% if", "does not compile"), ("{{ ''.__class__.__mro__ }}", "unsafe")]
)
def test_a_bad_template_blocks_only_chat(tmp_path, template, cause):
    path = write_model(tmp_path / "model.gguf", "llama", layers=1, metadata={"tokenizer.chat_template": template})
    with running(dotspec.load(path, backend="numpy")) as live:
        assert cause in refusal(live.http.post(CHAT, json={"messages": STORY}))["message"]
        assert live.complete("a", max_tokens=3).choices[0].text == live.engine.generate("a", max_tokens=3).text


def test_a_busy_port(fable):
    with pytest.raises(dotspec.DotspecError, match=f"Port {fable.port} .* in use"):
        serve(fable.engine, name="fable", port=fable.port)


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_serve_listens_on_loopback_until_ctrl_c(tiny):
    code = (
        f"import dotspec.server as s, dotspec; s.serve(dotspec.load({str(tiny)!r}, backend='numpy'), name='m', port=0)"
    )
    command = [sys.executable, "-c", code]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=allow_ctrl_c) as process:
        try:
            url = re.fullmatch(r"Serving m at (http://127\.0\.0\.1:\d+/v1)\n", process.stderr.readline())[1]
            assert httpx.get(f"{url}/models", trust_env=False, timeout=60).json()["data"][0]["id"] == "m"
            process.send_signal(signal.SIGINT)
            assert (process.wait(60), process.stderr.read()) == (0, "")
        finally:
            process.kill()


def test_without_the_extra():
    code = "import sys; sys.modules['fastapi'] = None; import dotspec.server"
    last = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr.splitlines()[-1]
    assert "DotspecError" in last and "dotspec[server]" in last
