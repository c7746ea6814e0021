"""32 clients, a quarter of them misbehaving, against `dotspec serve fable` on a free loopback port.

Every good reply must equal its solo run, /health must answer within a second, and memory must level off.

    python -m benchmarks.soak --minutes 10
"""

import argparse
import collections
import json
import random
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import psutil

import dotspec

CHAT, TEXT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
QUESTIONS = ["Tell me a story about Mira the fox.", "Describe Émile the lynx as JSON.", "Tell me a story about Émile."]
HELLO = [{"role": "user", "content": "Hello"}]
CHAIN = {"$ref": "#/$defs/0", "$defs": {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(3000)} | {"3000": {}}}
OVERSIZED = [
    {"messages": [{"role": "user", "content": "a b c 1 " * 250_000}]},
    {"messages": HELLO, "json_schema": CHAIN},
    {"messages": HELLO, "regex": "(a|b)" * 10_000},
    {"messages": HELLO, "stop": [f" {i}" + "x" * 30_000 for i in range(64)]},
    {"messages": HELLO, "n": 8, "draft_tokens": 255, "drafter": "lookup", "logit_bias": {"70": 100}},
    {"messages": HELLO, "user": "x" * (3 << 20)},
]
ENDLESS = {"messages": HELLO, "stream": True, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
# Where a protocol's whole reply has its text, and where an event has a piece of it.
TEXT_OF = {
    CHAT: (lambda reply: reply["choices"][0]["message"]["content"], lambda e: e["choices"][0]["delta"].get("content")),
    RESPONSES: (lambda reply: reply["output"][0]["content"][0]["text"], lambda e: e.get("delta")),
    MESSAGES: (lambda reply: reply["content"][0]["text"], lambda e: e.get("delta", {}).get("text")),
}


class Soak:
    def __init__(self, port: int, pause: float) -> None:
        self.port, self.pause, self.over = port, pause, threading.Event()
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)
        self.replies: list[tuple[list[dict], dict, str]] = []
        self.misdeeds: collections.Counter[str] = collections.Counter()

    def good(self, rng: random.Random) -> None:
        while not self.over.wait(rng.uniform(0, 2 * self.pause)):
            system = [{"role": "system", "content": f"Reader {rng.randrange(1000)}"}] * rng.randrange(2)
            messages = [*system, {"role": "user", "content": rng.choice(QUESTIONS)}]
            options = {"temperature": rng.choice([0, 1]), "seed": rng.randrange(99), "max_tokens": rng.randrange(8, 50)}
            path, stream = rng.choice(list(TEXT_OF)), rng.random() < 0.5
            fields = {"input" if path == RESPONSES else "messages": messages, "stream": stream}
            response = self.http.post(path, json=fields | options | {"draft_tokens": rng.choice([0, 3, "auto"])})
            response.raise_for_status()
            whole, piece = TEXT_OF[path]
            events = map(json.loads, re.findall(r"^data: (\{.*)", response.text, re.MULTILINE))
            text = "".join(piece(event) or "" for event in events) if stream else whole(response.json())
            self.replies.append((messages, options, text))

    def bad(self, rng: random.Random) -> None:
        with ExitStack() as left_open:
            while not self.over.wait(rng.uniform(0, 4 * self.pause)):
                misdeed = rng.choice(
                    ["oversized", "oversized", "malformed", "hangs up", "never reads", "never finishes"]
                )
                if misdeed == "oversized":
                    status = self.http.post(CHAT, json=rng.choice(OVERSIZED) | {"max_tokens": 30}).status_code
                    misdeed += f" {status}"
                elif misdeed == "malformed":
                    misdeed += f" {self.http.post(TEXT, content=rng.choice([b'{', b'[' * 500_000])).status_code}"
                elif misdeed == "hangs up":
                    with self._send(ENDLESS, 0) as connection:
                        connection.recv(1)
                elif misdeed == "never reads":
                    left_open.enter_context(self._send(ENDLESS | {"max_tokens": 200}, 0))
                else:
                    left_open.enter_context(self._send({"user": "x" * 200_000}, 1))
                self.misdeeds[misdeed] += 1

    def _send(self, fields: dict, withheld: int) -> socket.socket:
        body = json.dumps(fields).encode()
        request = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect(("127.0.0.1", self.port))
        connection.sendall(request[: len(request) - withheld])
        return connection


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--pause", type=float, default=10, help="mean seconds between a good client's requests")
    given = parser.parse_args()
    command = [sys.executable, "-m", "dotspec", "serve", "fable", "--port", "0", "--threads", "1"]
    command += ["--max-body-bytes", str(2 << 20)]  # so that the last of OVERSIZED is refused
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server, ThreadPoolExecutor(33) as pool:
        soak = Soak(next(int(m[1]) for line in server.stderr if (m := re.search(r":(\d+)/v1", line))), given.pause)
        log, process, waits, sizes = pool.submit(server.stderr.read), psutil.Process(server.pid), [], []
        try:
            soak.http.post(CHAT, json={"messages": HELLO})  # compiles the kernels
            clients = [pool.submit(soak.good if i % 4 else soak.bad, random.Random(i)) for i in range(32)]
            start, busy = time.monotonic(), sum(process.cpu_times()[:2])
            while (asked := time.monotonic()) < start + 60 * given.minutes:
                soak.http.get("/health").raise_for_status()
                waits.append(time.monotonic() - asked)
                sizes.append(process.memory_info().rss >> 20)
                time.sleep(0.2)
            cores = (sum(process.cpu_times()[:2]) - busy) / (time.monotonic() - start)
            soak.over.set()
            for client in clients:
                client.result()
        finally:
            soak.over.set()
            server.send_signal(signal.SIGINT)
    with dotspec.load("fable", threads=1, cache_bytes=0) as solo:
        wrong = sum(text != solo.chat(messages, draft_tokens=0, **o).text for messages, o, text in soak.replies)
    tenths = [max(sizes[i * len(sizes) // 10 : (i + 1) * len(sizes) // 10]) for i in range(10)]
    print(f"{len(soak.replies):,} good replies, of which {wrong} differ from their solo runs")
    print(f"Misdeeds: {dict(sorted(soak.misdeeds.items()))}")
    print(f"/health: {len(waits):,} answers, the slowest in {max(waits):.2f} s")
    print(f"Peak MiB in each tenth of the run: {tenths}. The server used {cores:.2f} cores.")
    print(re.sub(r"(?m)^POST .*\n", "", log.result()), end="")  # less the line for each request
    failed = any(misdeed.endswith((" 500", " 503")) for misdeed in soak.misdeeds)
    sys.exit(bool(wrong or failed or max(waits) >= 1 or max(tenths[-3:]) > 1.1 * max(tenths[3:7])))


main()
