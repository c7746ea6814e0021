"""Idle connections are closed, and the log has a line for each request and no flood."""

import logging
import re
import socket
from contextlib import ExitStack

import pytest

import dotspec
from dotspec.server import body, connections
from dotspec.server.log import OnceAMinute
from tests.server.live import CHAT, STORY, TEXT, running, wait_until

HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.fixture(scope="module")
def live(tiny):
    with running(dotspec.load(tiny, backend="numpy")) as live:
        yield live


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.2)
    monkeypatch.setattr(connections, "CHECK_SECONDS", 0.02)


def connect(live):
    return socket.create_connection(("127.0.0.1", live.port), timeout=30)


def read_to_end(connection):
    with connection.makefile("rb") as file:
        return file.read()


@pytest.mark.parametrize("sent", [b"", HEALTH[:20], HEALTH + HEALTH[:20]], ids=["nothing", "half", "one and a half"])
def test_a_connection_without_a_request_is_closed(live, impatient, sent):
    with connect(live) as connection:
        connection.sendall(sent)
        assert read_to_end(connection).count(b"200 OK") == sent.count(HEALTH)


def test_a_request_under_way_is_not_idle_until_its_body_stalls(live, impatient, monkeypatch):
    with live.begin(TEXT, {"prompt": "a", "max_tokens": 1}, withheld=1) as slow, connect(live) as idle:
        assert read_to_end(idle) == b""
        slow.sendall(b"}")
        assert read_to_end(slow).startswith(b"HTTP/1.1 200")
    monkeypatch.setattr(body, "BODY_SILENCE_SECONDS", 0.05)
    with live.begin(TEXT, {"prompt": "a"}, withheld=1) as stalled:
        assert read_to_end(stalled).startswith(b"HTTP/1.1 408")


def test_the_oldest_idle_connections_make_room(live, monkeypatch):
    monkeypatch.setattr(connections, "IDLE_SECONDS", 300)
    monkeypatch.setattr(connections, "max_connections", lambda: 4)
    with ExitStack() as stack:
        busy = stack.enter_context(live.begin(TEXT, {"prompt": "a", "max_tokens": 1}, withheld=1))
        wait_until(lambda: live.metric("dotspec_sequences") == 1)
        idle = [stack.enter_context(connect(live)) for _ in range(8)]
        assert [read_to_end(connection) for connection in idle[:5]] == [b""] * 5
        idle[-1].sendall(HEALTH)
        busy.sendall(b"}")
        assert idle[-1].recv(12) == busy.recv(12) == b"HTTP/1.1 200"


def test_a_complaint_is_logged_once_a_minute():
    def passes(line, seconds):
        return once.filter(logging.makeLogRecord({"levelno": logging.ERROR, "lineno": line, "created": 1e9 + seconds}))

    once = OnceAMinute()
    assert [passes(1, 0), passes(1, 59), passes(2, 59), passes(1, 61)] == [True, False, True, True]


def test_each_request_gets_a_line_without_its_text(fable, caplog):
    caplog.set_level(logging.INFO, "dotspec.server")

    def logged(action):
        caplog.clear()
        result = action()
        wait_until(lambda: caplog.messages)
        (line,) = caplog.messages
        assert "Mira" not in line
        return line, result

    logged(fable.chat)
    line, reply = logged(lambda: fable.http.get("/health") and fable.chat(extra_body={"draft_tokens": 2}))
    usage = reply.usage
    assert usage.prompt_tokens_details.cached_tokens
    assert re.fullmatch(
        rf"POST {CHAT} 200 in [\d.]+ s: "
        rf"prompt {usage.prompt_tokens} tokens \({usage.prompt_tokens_details.cached_tokens} cached\) at \d+ tokens/s, "
        rf"reply {usage.completion_tokens} tokens at [\d.]+ tokens/s, "
        rf"{reply.timings['draft_n_accepted']} of {reply.timings['draft_n']} drafts accepted",
        line,
    )
    assert (
        " 400 unsupported_parameter in "
        in logged(lambda: fable.http.post(CHAT, json={"messages": STORY, "Mira": 1}))[0]
    )
    assert logged(lambda: fable.http.get("/a%0Ab?Mira"))[0].startswith("GET /a%0Ab 404 in ")

    def hang_up():
        with fable.chat(stream=True, extra_body={"ignore_eos": True}) as stream:
            next(stream)

    assert re.search(r" 499 in .*: reply \d+ tokens, unfinished", logged(hang_up)[0])
