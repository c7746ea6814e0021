"""The real app under the real uvicorn, on a free loopback port."""

import json
import re
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import anthropic
import httpx
import openai
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from dotspec.server import create_app
from dotspec.server.connections import watched_config
from dotspec.server.listening import listen

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"


def user(content: Any) -> list[dict[str, Any]]:
    return [{"role": "user", "content": content}]


STORY = user("Tell me a story about Mira the fox.")


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


class Live:
    def __init__(self, engine: Any, port: int, server: Any = None) -> None:
        self._server = server
        self.engine, self.port, self.url = engine, port, f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=300, trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key="secret",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    @cached_property
    def anthropic(self) -> anthropic.Anthropic:
        http = anthropic.DefaultHttpxClient(trust_env=False)
        return anthropic.Anthropic(base_url=self.url, api_key="secret", max_retries=0, http_client=http)

    def events(self, path: str, fields: dict[str, Any]) -> list[Any]:
        """The data of a stream's events, whose names, if they have any, must be their types."""
        response = self.http.post(path, json=fields | {"stream": True})
        assert response.status_code == 200, response.text
        found = re.findall(r"^(?:event: (.*)\n)?data: (\{.*)\n\n", response.text, re.MULTILINE)
        assert all(name == json.loads(data).get("type", "") for name, data in found)
        return [json.loads(data) for _, data in found]

    def chat(self, messages: Any = STORY, **fields: Any) -> Any:
        return self.client.chat.completions.create(model="any", messages=messages, **{"temperature": 0} | fields)

    def complete(self, prompt: Any, **fields: Any) -> Any:
        return self.client.completions.create(model="any", prompt=prompt, **{"temperature": 0} | fields)

    def metric(self, name: str, **labels: str) -> float:
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return sum(s.value for family in families for s in family.samples if (s.name, s.labels) == (name, labels))

    def cut_off(self) -> None:
        """Stop listening and drop every connection, as a killed server does."""
        listener = self._server.servers[0]
        listener.get_loop().call_soon_threadsafe(listener.close)
        for connection in list(self._server.server_state.connections):
            listener.get_loop().call_soon_threadsafe(connection.transport.abort)

    def begin(self, path: str, fields: dict[str, Any], withheld: int = 0) -> socket.socket:
        """Send a request, less its last `withheld` bytes, on a connection that the caller can drop."""
        body = json.dumps(fields).encode()
        request = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        connection.sendall(request[: len(request) - withheld])
        return connection


@contextmanager
def running(engine: Any, **settings: Any) -> Iterator[Live]:
    """Serves `engine`, and closes it afterwards."""
    app = create_app(engine, **{"name": "owner/model"} | settings)
    server = uvicorn.Server(watched_config(app, log_config=None))
    with engine, listen("127.0.0.1", 0) as listener:
        live = Live(engine, listener.getsockname()[1], server)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with live.http, live.client:
                yield live
        finally:
            server.should_exit = True
            thread.join(30)


def refusal(response: httpx.Response, status: int = 400) -> dict[str, Any]:
    """The error in a response, which must have this status and OpenAI's shape."""
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error
