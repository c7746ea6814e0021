"""The server's page, followed as a reader would: in a process of its own, until Ctrl-C. Only the port differs."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest

from tests.cli.stories import FOX
from tests.fixtures.signals import allow_ctrl_c
from tests.server.live import CHAT, STORY, Live, refusal
from tests.server.manual import CLIENT, PAGE, SERVE, changed

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")


@contextmanager
def serving(*arguments):
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=allow_ctrl_c) as process:
        try:
            yield next(found[1] for line in process.stderr if (found := re.search(r" at (http://\S+)/v1", line)))
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_the_command_and_its_client(capsys, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("DOTSPEC_API_KEY", raising=False)
    command = changed(re.search(r"^dotspec serve .*", PAGE, re.MULTILINE)[0], "8080", "0")
    with serving("-m", *command.split()) as url:
        exec(changed(CLIENT, "http://127.0.0.1:8080", url), {})
    # The sampled reply and its accepted drafts, then the greedy one.
    assert re.fullmatch(r".+ [1-9]\d*\n" + re.escape(FOX["text"]), capsys.readouterr().out, re.DOTALL)


# A pass that never ends, and a request that is never done being prepared.
STUCK = """
import sys, threading
import dotspec
from dotspec.cli import main
from dotspec.engine.scheduler import Scheduler

def stuck(*_, **__):
    print("stuck", file=sys.stderr, flush=True)
    threading.Event().wait()

Scheduler.step = dotspec.Engine.render = stuck
sys.exit(main(["serve", sys.argv[1], "--port", "0", "--backend", "numpy"]))
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["Ctrl-C", "SIGTERM"])
def test_the_command_ends_whatever_is_under_way(tiny, tmp_path, number):
    command, environment = [sys.executable, "-c", STUCK, tiny], os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            live = Live(None, next(int(m[1]) for line in process.stderr if (m := re.search(r":(\d+)/v1", line))))
            with (
                live.begin(CHAT, {"messages": STORY}, withheld=5),
                live.begin("/tokenize", {"messages": STORY}),
                live.begin(CHAT, {"messages": STORY}) as waiting,
            ):
                said = ""
                while said.count("stuck") < 2:
                    said += process.stderr.readline()
                process.send_signal(number)
                assert process.wait(30) == 0 and "Traceback" not in process.stderr.read()
                assert waiting.recv(12) == b"HTTP/1.1 503"
        finally:
            process.kill()
    assert not list(tmp_path.iterdir())


def test_serving_from_python():
    with serving("-c", changed(SERVE, "8080", "0")) as url, httpx.Client(base_url=url, trust_env=False) as http:
        body = {"messages": STORY, "temperature": 0}
        refusal(http.post(CHAT, json=body), 401)
        reply = http.post(CHAT, json=body, headers={"Authorization": "Bearer secret"}, timeout=300).json()
    assert reply["choices"][0]["message"]["content"] == FOX["text"]
