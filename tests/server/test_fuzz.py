"""Whatever a body holds, the answer is a reply or a 400. DOTSPEC_FUZZ_SECONDS makes the run longer."""

import copy
import json
import os
import random
import time

from dotspec.server.app import POSTS
from tests.server.live import CHAT, MESSAGES, RESPONSES, TEXT
from tests.server.scripted import FORMS, QUESTION, TOOLS, WEATHER

CALL = {"id": "a", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
FORMAT = {"type": "json_schema", "schema": WEATHER}
TURNS = [
    {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "clock", "input": {}}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "noon"}]},
]
ANTHROPIC = {
    "system": "Be brief.",
    "messages": [*QUESTION, *TURNS, *QUESTION],
    "tools": [{"name": "weather", "input_schema": WEATHER, "strict": True}],
    "tool_choice": {"type": "auto"},
    "thinking": {"type": "disabled"},
}
GOOD = [
    (CHAT, {"messages": QUESTION, "response_format": FORMAT, "logprobs": True, "trace": True, "stop": ["x"]}),
    (CHAT, {"messages": [{"role": "assistant", "tool_calls": [CALL]}, *QUESTION], "tools": TOOLS, "n": 2}),
    (TEXT, {"prompt": ["a", [1, 2]], "echo": True, "logprobs": 1, "logit_bias": {"1": 1}, "regex": "a+"}),
    (
        RESPONSES,
        {
            "input": [{"type": "function_call", "name": "clock", "arguments": "{}", "call_id": "a"}, *QUESTION],
            "tools": [{"type": "custom", "name": "clock"}, {"type": "function", **TOOLS[0]["function"]}],
            "text": {"format": {"type": "text"}},
        },
    ),
    (MESSAGES, ANTHROPIC),
    (f"{MESSAGES}/count_tokens", ANTHROPIC),
    ("/tokenize", {"content": "a"}),
    ("/tokenize", {"messages": QUESTION}),
    ("/detokenize", {"tokens": [1, 2]}),
]
ODD = [
    None,
    True,
    False,
    0,
    1,
    -1,
    2,
    0.5,
    10**30,
    1e308,
    "",
    "#",
    "\0",
    "\ud800",
    '{"\\ud800": 1}',
    "<|im_end|>",
    [],
    {},
]
WORDS = "auto none required any tool assistant system json_object reasoning namespace enabled high $ref allowed_tools"


def places(node):
    """Every (container, key) inside."""
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


PARTS = [parent[key] for _, body in GOOD for parent, key in places(body)]
KEYS = [key for _, body in GOOD for _, key in places(body) if isinstance(key, str)] + WORDS.split()


def mutated(rng):
    path, good = rng.choice(GOOD)
    body, request = copy.deepcopy(good), POSTS[path][0]
    for _ in range(rng.randint(1, 3)):
        parent, key = rng.choice([*places(body), (body, "model")])
        if rng.random() < 0.4:
            parent, key = body, rng.choice(sorted({*request.model_fields, *request.passed_on}))
        elif isinstance(parent, dict) and rng.random() < 0.3:
            key = rng.choice(KEYS)
        parent[key] = copy.deepcopy(rng.choice(rng.choice([ODD, PARTS, WORDS.split()])))
    if "v1" in path:
        short = {"max_tokens": rng.randrange(30), "max_completion_tokens": None, "max_output_tokens": None}
        body = {"stream": rng.random() < 0.5, "seed": 1} | body | short
    data = bytearray(json.dumps(body).encode())
    if rng.random() < 0.1:
        data[rng.randrange(len(data))] = rng.randrange(256)
    return path, bytes(data)


def test_any_body(saying):
    live, rng, statuses = saying(FORMS["qwen3"][1]), random.Random(0), []
    deadline = time.monotonic() + float(os.environ.get("DOTSPEC_FUZZ_SECONDS", 0))
    while len(statuses) < 400 or time.monotonic() < deadline:
        path, data = mutated(rng)
        response = live.http.post(path, content=data)
        assert response.status_code in (200, 400), (path, data, response.text)
        assert "The server failed" not in response.text, (path, data)  # nor inside a stream
        statuses.append(response.status_code)
    print(len(statuses), "requests, of which", statuses.count(200), "were served")
    assert 0.1 < statuses.count(200) / len(statuses) < 0.9
