"""Many clients at once, some of them rude."""

import asyncio
import gc
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import psutil
import pytest

import dotspec
from dotspec.decoders.sequence import Sequence
from dotspec.engine.scheduler import Scheduler
from dotspec.server import Limits, create_app, exchange
from tests.server.live import CHAT, MESSAGES, RESPONSES, STORY, TEXT, refusal, running, user, wait_until

ENDLESS = {"messages": STORY, "ignore_eos": True, "temperature": 0}
QUESTIONS = ["Tell me a story about Mira the fox.", "Describe Émile the lynx as JSON.", "Tell me a story about Émile."]


def is_idle(live):
    return live.metric("dotspec_sequences") == 0 and live.engine._scheduler.idle


@pytest.fixture
def gate(monkeypatch):
    """The engine takes a step for each release, and `steps` lists their batch sizes."""
    gate, step = threading.Semaphore(0), Scheduler.step
    gate.steps = []

    def gated(scheduler, jobs):
        gate.steps.append(len(jobs))
        assert gate.acquire(timeout=60)
        step(scheduler, jobs)

    monkeypatch.setattr(Scheduler, "step", gated)
    return gate


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("steps", [0, 6], ids=["before the first token", "during the reply"])
def test_a_hang_up_frees_its_sequence(fable, gate, stream, steps):
    hang_ups = fable.metric("dotspec_requests_total", status="499")
    with fable.begin(CHAT, ENDLESS | {"stream": stream}):
        for _ in range(steps):
            gate.release()
        wait_until(lambda: len(gate.steps) == steps + 1)
        assert fable.metric("dotspec_sequences") == 1
    wait_until(lambda: fable.metric("dotspec_requests_total", status="499") == hang_ups + 1)
    gate.release(1000)
    wait_until(lambda: is_idle(fable))
    assert len(gate.steps) == steps + 1  # the step under way was its last


def test_a_full_queue_refuses_the_newcomer_and_cuts_nobody_off(gate):
    with running(dotspec.load("fable", threads=1), limits=Limits(queue=3)) as live, ThreadPoolExecutor() as pool:
        admitted = pool.submit(live.complete, ["The", "One day"], max_tokens=5)
        wait_until(lambda: live.metric("dotspec_sequences") == 2)
        with pytest.raises(openai.RateLimitError, match="busy") as raised:
            live.complete(["A", "B"])
        assert raised.value.response.headers["retry-after"] == "1"
        gate.release(1000)
        expected = [reply.text for reply in live.engine.generate_batch(["The", "One day"], max_tokens=5)]
        assert [choice.text for choice in admitted.result().choices] == expected
        assert len(live.complete(["A", "B", "C"], max_tokens=1).choices) == 3


def test_unfinished_bodies_count_and_give_way(tiny):
    with running(dotspec.load(tiny, backend="numpy"), limits=Limits(queue=3)) as live, ExitStack() as stack:
        stalled = []
        for count in 1, 2, 3:
            stalled.append(stack.enter_context(live.begin(TEXT, {"prompt": "a", "max_tokens": 1}, withheld=1)))
            wait_until(lambda count=count: live.metric("dotspec_sequences") == count)
        assert len(live.complete(["A", "B"], max_tokens=1).choices) == 2
        stalled[2].sendall(b"}")
        assert [connection.recv(12) for connection in stalled] == [b"HTTP/1.1 429", b"HTTP/1.1 429", b"HTTP/1.1 200"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_reader_who_stalls_counts_and_gives_way(fable, monkeypatch, stream):
    monkeypatch.setattr(exchange, "READER_SECONDS", 0)
    monkeypatch.setattr(exchange, "LARGE_BODY", 100)
    app = create_app(fable.engine, name="m", limits=Limits(queue=1))

    async def post(send):
        body = [json.dumps({"prompt": "The", "max_tokens": 20, "stream": stream}).encode()]

        async def receive():
            return {"type": "http.request", "body": body.pop()} if body else await asyncio.Future()

        await app({"type": "http", "method": "POST", "path": TEXT, "headers": [], "query_string": b""}, receive, send)

    async def main():
        stalled, sent = asyncio.Event(), asyncio.Queue()

        async def unread(message):
            if message["type"] == "http.response.body":
                stalled.set()
                await asyncio.Future()

        first = asyncio.create_task(post(unread))
        await stalled.wait()
        await post(sent.put)
        await first  # it ends, though its client never reads
        return (await sent.get())["status"]

    assert asyncio.run(asyncio.wait_for(main(), 60)) == 200


def test_slow_preparations_hold_up_nobody_and_count_until_they_end(fable, monkeypatch):
    release, entered, astream = threading.Event(), [], fable.engine.astream

    def slow(prompt, **options):
        if prompt == "slow":
            entered.append(prompt)
            assert release.wait(60)
        return astream(prompt, **options)

    monkeypatch.setattr(fable.engine, "astream", slow)
    hang_ups = fable.metric("dotspec_requests_total", status="499")
    connections = [fable.begin(TEXT, {"prompt": "slow"}) for _ in range(40)]  # more than any pool has threads
    wait_until(lambda: len(entered) == 40)
    assert fable.http.get("/health").status_code == 200 and fable.complete("The", max_tokens=2).choices[0].text
    for connection in connections:
        connection.close()
    wait_until(lambda: fable.metric("dotspec_requests_total", status="499") == hang_ups + 40)
    assert fable.metric("dotspec_sequences") == 40
    release.set()
    wait_until(lambda: is_idle(fable))


@pytest.mark.parametrize(
    ("path", "fields", "ping"),
    [
        (CHAT, {"messages": STORY}, ": ping"),
        (RESPONSES, {"input": STORY}, "event: response.in_progress"),
        (MESSAGES, {"messages": STORY}, "event: ping"),
    ],
)
def test_a_stream_pings_while_its_prompt_is_read(fable, gate, monkeypatch, path, fields, ping):
    monkeypatch.setattr(exchange, "PING_SECONDS", 0.01)
    with fable.http.stream("POST", path, json=fields | {"stream": True, "max_tokens": 2}, timeout=30) as response:
        lines = response.iter_lines()
        assert all(ping in lines for _ in range(3))
        gate.release(1000)
        assert "error" not in "".join(lines).replace('"error":null', "")


def turn(live, number):
    """One client's request. Returns its messages, options and text if it stayed for the reply."""
    rng = random.Random(number)
    messages = [{"role": "system", "content": f"Reader {number}"}] * rng.randrange(2) + user(rng.choice(QUESTIONS))
    options = {"temperature": rng.choice([0, 1, 2]), "seed": number, "max_tokens": rng.randrange(1, 60)}
    fields = options | {"draft_tokens": rng.choice([0, 1, 3, "auto"]), "drafter": rng.choice(["mtp", "lookup"])}
    match number % 8:
        case 0:
            refusal(live.http.post(rng.choice([CHAT, TEXT]), content=rng.choice([b"{", b'{"n": 0}', b"[" * 5000])))
        case 1:
            live.begin(CHAT, ENDLESS, withheld=rng.choice([0, 10])).close()
        case 2:
            with live.chat(messages, stream=True, extra_body={"ignore_eos": True}) as stream:
                next(stream)
        case 3 | 4:
            events = live.chat(messages, stream=True, extra_body=fields)
            return messages, options, "".join(event.choices[0].delta.content or "" for event in events)
        case _:
            return messages, options, live.chat(messages, extra_body=fields).choices[0].message.content


def crowd(live, numbers):
    """Run the turns on 32 clients, and return those that finished."""
    with ThreadPoolExecutor(32) as pool:
        finished = list(filter(None, pool.map(lambda number: turn(live, number), numbers)))
    wait_until(lambda: is_idle(live))
    assert len(finished) == sum(number % 8 > 2 for number in numbers)
    assert live.metric("dotspec_requests_total", status="500") == 0
    return finished


def assert_solo(finished):
    """Each reply is that of a lone, cold, plain run."""
    with dotspec.load("fable", threads=1, cache_bytes=0) as solo:
        for messages, options, text in finished:
            assert text == solo.chat(messages, draft_tokens=0, **options).text


def test_32_clients_each_get_their_solo_reply(fable, gate):
    with ThreadPoolExecutor(1) as pool:
        clients = pool.submit(crowd, fable, range(64))
        try:  # a quick engine could serve slow clients one by one
            wait_until(lambda: sum(not job.cancelled for job in list(fable.engine._scheduler._inbox)) > 16)
        finally:
            gate.release(100_000)
        finished = clients.result()
    assert max(gate.steps) > 4  # they did share passes
    assert_solo(finished)


@pytest.mark.slow
def test_memory_levels_off():
    sizes, finished = [], []
    with running(dotspec.load("fable", threads=1)) as live:
        for first in range(0, 1000, 100):
            finished += crowd(live, range(first, first + 100))
            gc.collect()
            assert not any(type(item) is Sequence for item in gc.get_objects())
            sizes.append(psutil.Process().memory_info().rss >> 20)
    print("MiB after each 100 turns:", sizes)
    # The first 500 turns fill the caches. A size also depends on the last batch, so compare the floors.
    assert min(sizes[-2:]) - min(sizes[3:5]) < 16, sizes
    assert_solo(finished)
