"""The official client against a live server, with the library as the oracle."""

import json
import re

import jsonschema
import numpy as np
import pydantic
import pytest

import dotspec
from dotspec.server import Limits
from dotspec.server.app import POSTS
from tests.fixtures.synthetic_gguf import END_TOKEN, write_model
from tests.server.live import CHAT, STORY, TEXT, refusal, running, user

DESCRIBE = user("Describe Émile the lynx as JSON.")


def test_a_chat_reply_is_the_librarys(fable):
    expected = fable.engine.chat(STORY, draft_tokens=3)
    reply = fable.chat(extra_body={"draft_tokens": 3})
    type(reply).model_validate(reply.to_dict())  # the client itself checks nothing
    assert (reply.model, reply.choices[0].message.role) == ("owner/model", "assistant")
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (expected.text, "stop")
    prompt, completion = expected.stats.prompt_tokens, len(expected.tokens)
    assert reply.usage.to_dict() == {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": prompt},
    }
    timings = reply.timings
    assert (timings["draft_n"], timings["draft_n_accepted"]) == (expected.stats.drafted, expected.stats.accepted)
    assert (timings["cache_n"], timings["prompt_n"], timings["predicted_n"]) == (prompt, 0, completion)
    assert timings["draft_n_accepted"] > 0 and timings["draft_mode"] == "mtp"


def test_a_stream_joins_to_the_whole_reply(fable):
    whole = fable.chat(DESCRIBE, logprobs=True, top_logprobs=2)
    stream = fable.chat(DESCRIBE, logprobs=True, top_logprobs=2, stream=True, stream_options={"include_usage": True})
    *events, last = stream
    for event in [*events, last]:
        type(event).model_validate(event.to_dict())
    choices = [event.choices[0] for event in events]
    assert choices[0].delta.role == "assistant" and len({event.id for event in [*events, last]}) == 1
    assert "".join(choice.delta.content or "" for choice in choices) == whole.choices[0].message.content
    assert [entry for choice in choices for entry in choice.logprobs.content] == whole.choices[0].logprobs.content
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + ["stop"]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_events_on_the_wire(fable):
    response = fable.http.post(CHAT, json={"messages": STORY, "stream": True, "max_tokens": 5, "temperature": 0})
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    last = json.loads(events[-1].removeprefix("data: "))
    assert last["timings"]["predicted_n"] == 5 and "usage" not in last


def test_chat_logprobs(fable):
    expected = fable.engine.chat(DESCRIBE, logprobs=3)
    entries = fable.chat(DESCRIBE, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    assert [entry.logprob for entry in entries] == [entry.logprob for entry in expected.logprobs]
    assert [top.logprob for top in entries[4].top_logprobs] == [logprob for _, logprob in expected.logprobs[4].top]
    assert b"".join(bytes(entry.bytes) for entry in entries[:-1]).decode().endswith(expected.text)


def test_completion_logprobs(fable):
    expected = fable.engine.generate("Once upon a", max_tokens=6, logprobs=2, ignore_eos=True)
    choice = fable.complete("Once upon a", max_tokens=6, logprobs=2, extra_body={"ignore_eos": True}).choices[0]
    scores = choice.logprobs
    assert scores.token_logprobs == [entry.logprob for entry in expected.logprobs]
    assert "".join(scores.tokens) == choice.text == expected.text
    assert scores.text_offset == [len("".join(scores.tokens[:i])) for i in range(6)]
    assert [list(top.values()) for top in scores.top_logprobs] == [[p for _, p in e.top] for e in expected.logprobs]


@pytest.mark.parametrize("as_tokens", [False, True])
@pytest.mark.parametrize("count", [None, 1, 3])
def test_every_form_of_prompt(fable, as_tokens, count):
    texts = ["Once upon a", "Mira the fox", "One day"][: count or 1]
    expected = [fable.engine.generate(text, max_tokens=8) for text in texts]
    prompts = [fable.engine.tokenizer.prompt(text) for text in texts] if as_tokens else texts
    prompt = prompts if count else prompts[0]
    reply = fable.complete(prompt, max_tokens=8)
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(e.text for e in expected))
    assert reply.usage.total_tokens == sum(e.stats.prompt_tokens + len(e.tokens) for e in expected)
    streamed = [""] * len(texts)
    for event in fable.complete(prompt, max_tokens=8, stream=True):
        streamed[event.choices[0].index] += event.choices[0].text
    assert streamed == [e.text for e in expected]


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"max_completion_tokens": 7, "max_tokens": 3}, {"max_tokens": 7}),
        ({"max_tokens": 0}, None),
        ({"stop": [" the", "zebra"]}, None),
        ({"temperature": 3, "seed": 5, "top_k": 20, "top_p": 0.9, "min_p": 1e-6, "max_tokens": 30}, None),
        ({"presence_penalty": 30, "frequency_penalty": 1, "repeat_penalty": 1.2, "max_tokens": 60}, None),
        ({"logit_bias": {"70": 100}, "max_tokens": 4}, None),
        ({"regex": "(yes|no)", "drafter": "lookup"}, None),
    ],
)
def test_options_reach_the_engine(fable, fields, options):
    expected = fable.engine.chat(STORY, **options or fields)
    assert expected.text != fable.engine.chat(STORY).text
    choice = fable.chat(extra_body=fields).choices[0]
    assert (choice.message.content, choice.finish_reason) == (expected.text, expected.finish_reason)


def test_the_default_temperature_is_one(fable):
    texts = set()
    for seed in range(6):
        reply = fable.http.post(TEXT, json={"prompt": "The", "seed": seed, "max_tokens": 20}).json()
        texts.add(text := reply["choices"][0]["text"])
        assert text == fable.engine.generate("The", seed=seed, max_tokens=20, temperature=1).text
    assert len(texts) > 1


def test_recommended_settings_fill_in_what_is_left_out(tmp_path, asked):
    metadata = {"general.sampling.temp": 0.5, "general.sampling.top_k": 7}
    path = write_model(tmp_path / "model.gguf", "llama", layers=1, metadata=metadata)
    for recommended in False, True:
        with running(dotspec.load(path, backend="numpy"), recommended=recommended) as live:
            for fields in {}, {"top_k": -1, "temperature": 0}:
                live.http.post(TEXT, json={"prompt": "a", "max_tokens": 1} | fields).raise_for_status()
    assert [(o["temperature"], o.get("top_k")) for _, o in asked] == [(1, None), (0, 0), (0.5, 7), (0, 0)]


def test_other_servers_spellings(fable, asked):
    fields = {"seed": -1, "top_k": -1, "max_tokens": -1, "repetition_penalty": 1.1, "thinking_budget": -1}
    prediction = {"type": "content", "content": [{"type": "text", "text": "Mira "}, {"type": "text", "text": "was"}]}
    fable.chat(prediction=prediction, extra_body=fields)
    options = asked[0][1]
    assert [options[name] for name in ("seed", "top_k", "repeat_penalty", "thinking_budget")] == [None, 0, 1.1, None]
    assert options["max_tokens"] > fable.engine.model.context and options["prediction"] == "Mira was"


def test_choices_differ_and_repeat(fable):
    prompts, options = ["A fresh prompt", "Another"], {"temperature": 2, "max_tokens": 12}
    reply = fable.complete(prompts, n=3, seed=7, **options)
    expected = [fable.engine.generate(prompt, seed=7 + i, **options) for prompt in prompts for i in range(3)]
    assert [choice.text for choice in reply.choices] == [e.text for e in expected]
    assert len({choice.text for choice in reply.choices}) == 6
    assert reply.usage.prompt_tokens == reply.timings["prompt_n"] == sum(e.stats.prompt_tokens for e in expected[::3])
    streamed = ["", ""]
    for event in fable.chat(n=2, seed=7, stream=True, **options):
        streamed[event.choices[0].index] += event.choices[0].delta.content or ""
    assert streamed == [fable.engine.chat(STORY, seed=7 + i, **options).text for i in range(2)]


@pytest.mark.parametrize("max_tokens", [0, 2])
@pytest.mark.parametrize("as_tokens", [False, True])
def test_echo_scores_the_prompt(fable, max_tokens, as_tokens):
    text, engine = "Mira was a brave fox who", fable.engine
    reply = engine.generate(text, max_tokens=max_tokens)
    prompt = engine.tokenizer.prompt(text)
    tokens, request = prompt + reply.tokens, {"echo": True, "logprobs": 2, "max_tokens": max_tokens}
    logits = engine.logits(tokens[:-1]).astype(float)
    expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    choice = fable.complete(prompt if as_tokens else text, **request).choices[0]
    scores = choice.logprobs
    assert choice.text == "".join(scores.tokens) == text + reply.text
    assert scores.text_offset == [len("".join(scores.tokens[:i])) for i in range(len(tokens))]
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
    assert scores.token_logprobs[1:] == pytest.approx(expected[range(len(expected)), tokens[1:]], abs=1e-4)
    assert [max(top.values()) for top in scores.top_logprobs[1:]] == pytest.approx(expected.max(axis=1), abs=1e-4)
    events = [event.choices[0] for event in fable.complete(text, stream=True, **request)]
    assert [value for event in events for value in event.logprobs.token_logprobs] == scores.token_logprobs
    assert fable.complete(text, echo=True, max_tokens=max_tokens).choices[0].text == choice.text


def test_trace(fable):
    expected = fable.engine.chat(DESCRIBE, draft_tokens=3, trace=True)
    request = {"messages": DESCRIBE, "temperature": 0, "draft_tokens": 3, "trace": True}
    whole = fable.http.post(CHAT, json=request).json()["choices"][0]["trace"]
    for first, *rounds in whole, [r for event in fable.events(CHAT, request) for r in event["choices"][0]["trace"]]:
        assert (first["tokens"], first["guesses"]) == (expected.tokens[:1], [])
        assert [r["tokens"] for r in rounds] == [r.tokens for r in expected.rounds]
        told = [(g["token"], g["source"], g["accepted"]) for r in rounds for g in r["guesses"]]
        assert told == [(g.token, g.source, g.accepted) for r in expected.rounds for g in r.guesses]
        assert expected.text in "".join(text for r in (first, *rounds) for text in r["texts"])


def test_tokens(tmp_path):
    metadata = {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.bos_token_id": END_TOKEN}
    path = write_model(tmp_path / "model.gguf", "llama", layers=1, metadata=metadata)
    with running(dotspec.load(path, backend="numpy"), limits=Limits(prompt_tokens=50)) as live:

        def tokens(**fields):
            return live.http.post("/tokenize", json=fields).json()["tokens"]

        plain, end = live.engine.tokenizer.encode("Zoë"), live.http.get("/tokenizer_info").json()["eos_token"]
        assert tokens(content="Zoë") == tokens(prompt="Zoë", add_special_tokens=False) == plain
        assert tokens(prompt="Zoë") == tokens(content="Zoë", add_special=True) == [END_TOKEN, *plain]
        assert tokens(content=end) == [live.engine.tokenizer.eos] != tokens(content=end, parse_special=False)
        assert tokens(messages=STORY) == live.engine.render(STORY) and tokens(content="") == []
        assert live.http.post("/detokenize", json={"tokens": plain}).json() == {"content": "Zoë", "prompt": "Zoë"}
        for path, fields, cause in (
            ("/tokenize", {}, "one of"),
            ("/tokenize", {"content": "1" * 100_000}, "200"),
            ("/tokenize", {"content": "a", "tools": []}, "needs messages"),
            ("/detokenize", {"tokens": [10**9]}, "out of range"),
            ("/detokenize", {"tokens": [1] * 201}, "200"),
        ):
            assert cause in refusal(live.http.post(path, json=fields))["message"]


def test_the_description_of_the_routes(fable):
    described = fable.http.get("/openapi.json").json()
    schemas = described["components"]["schemas"]
    assert set(re.findall(r"#/components/schemas/(\w+)", json.dumps(described))) <= schemas.keys()
    assert {"messages", "n", "draft_tokens"} <= schemas["ChatRequest"]["properties"].keys()
    for path, (request, _) in POSTS.items():
        assert request.__name__ in json.dumps(described["paths"][path]["post"]["requestBody"])
        example = schemas[request.__name__]["examples"][0] | ({"max_tokens": 1} if "v1" in path else {})
        assert fable.http.post(path, json=example).status_code == 200


def test_fields_that_ask_for_nothing(fable):
    idle = {
        "n": 1,
        "user": "me",
        "store": True,
        "prompt_cache_options": {},
        "parallel_tool_calls": True,
        "tools": [],
        "tool_choice": "auto",
    }
    idle |= {"metadata": {"a": "b"}, "logprobs": False, "stop": [], "audio": None, "response_format": {"type": "text"}}
    assert fable.chat(**idle).choices == fable.chat().choices
    plain = fable.complete("The", max_tokens=4)
    assert fable.complete("The", max_tokens=4, echo=False, best_of=1, n=1, logit_bias={}).choices == plain.choices


def test_a_schema_through_the_clients_parser(fable):
    class Animal(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=12)
        legs: int = pydantic.Field(ge=0, le=8)

    reply = fable.client.chat.completions.parse(model="any", messages=DESCRIBE, response_format=Animal, temperature=0)
    assert reply.choices[0].message.parsed.name == "Émile"


def test_json_object(fable):
    text = fable.chat(DESCRIBE, response_format={"type": "json_object"}).choices[0].message.content
    jsonschema.validate(json.loads(text), {"type": "object", "required": ["name"]})
    assert fable.chat(response_format={"type": "json_object"}, max_tokens=4).choices[0].message.content[0] == "{"


def test_models_health_and_metrics(fable):
    assert [model.id for model in fable.client.models.list()] == ["owner/model"]
    assert fable.client.models.retrieve("owner/model").max_model_len == fable.engine.model.context
    assert fable.http.get("/health").json() == {"status": "ok"}

    def counters():
        names = ("prompt", "generated", "drafted", "accepted")
        tokens = [fable.metric(f"dotspec_{name}_tokens_total") for name in names]
        requests = fable.metric("dotspec_requests_total", status="200")
        return [*tokens, requests, fable.metric("dotspec_first_token_seconds_count")]

    before, reply, after = counters(), fable.chat(extra_body={"draft_tokens": 2}), counters()
    drafts = [reply.timings["draft_n"], reply.timings["draft_n_accepted"]]
    expected = [reply.usage.prompt_tokens, reply.usage.completion_tokens, *drafts, 1, 1]
    assert [new - old for old, new in zip(before, after, strict=True)] == expected
