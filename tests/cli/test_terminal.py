"""The command as a real process: terminals, pipes and signals."""

import io
import json
import os
import re
import select
import signal
import subprocess
import sys

import pytest

from dotspec.cli import terminal
from tests.cli.stories import FOX, HERON, ROOT
from tests.fixtures.signals import allow_ctrl_c
from tests.fixtures.synthetic_gguf import write_model

COMMAND = [sys.executable, "-m", "dotspec"]
ENDLESS = ["--ignore-eos", "--max-tokens", "30000"]
PIPES = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": ROOT}
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and terminals")


@pytest.mark.parametrize("arguments", [["--version"], ["--help"], ["run", "--help"]])
def test_help_does_not_import_the_engine(arguments):
    done = subprocess.run([sys.executable, "-X", "importtime", *COMMAND[1:], *arguments], **PIPES, check=True)
    assert b"dotspec" in done.stdout and b"typer" in done.stderr
    assert not re.search(rb"\| +(numba|numpy)\n", done.stderr)


def test_model_text_and_metadata_cannot_control_the_terminal(cli, tmp_path):
    hostile = "a\x1b]0;title\x07\x9b2J[red]"
    model = write_model(tmp_path / "model.gguf", metadata={"general.name": hostile})
    foreign = write_model(tmp_path / "foreign.gguf", metadata={"general.architecture": hostile})
    escapes = ["run", model, "Hi", "--logit-bias", "27=1000", "--max-tokens", 2, "--backend", "numpy"]
    refusal = ["run", "fable", "Hi", "--chat-template", f"{{{{ raise_exception({hostile!r}) }}}}"]
    for arguments in (escapes, [*escapes, "--thinking"], refusal, ["inspect", model], ["inspect", foreign]):
        _, out, err = cli(*arguments)
        assert r"\x1b" in out + err and not re.search("[\x1b\x07\x9b]", out + err)
    assert "[red]" in cli("inspect", model).out
    assert json.loads(cli(*escapes, "--json").out)["text"] == "\x1b\x1b"


def test_a_locale_that_is_not_utf8():
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONIOENCODING": "ascii"}
    done = subprocess.run([*COMMAND, "run", "fable", HERON["question"]], **PIPES, env=environment, check=True)
    assert done.stdout.splitlines() == HERON["text"].encode("ascii", "backslashreplace").splitlines()


@pytest.mark.parametrize(("chosen", "expected"), [("", "é鹭".encode()), ("cp1252", b"\xe9\\u9e6d")])
def test_redirected_output_on_windows_is_utf8_unless_chosen(monkeypatch, chosen, expected):
    file = io.TextIOWrapper(io.BytesIO(), "cp1252")
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONIOENCODING", chosen)
        patch.setattr(sys, "platform", "win32")
        patch.setattr(sys, "stdout", file)
        patch.setattr(sys, "stderr", io.StringIO())
        terminal.prepare()
        terminal.write("é鹭")
    assert file.buffer.getvalue() == expected


@posix
@pytest.mark.parametrize("ending", ["closed pipe", "Ctrl-C"])
def test_an_early_end_is_quiet(ending):
    with subprocess.Popen([*COMMAND, "run", "fable", "Hi", *ENDLESS], **PIPES, preexec_fn=allow_ctrl_c) as process:
        assert process.stdout.read(1)
        if ending == "Ctrl-C":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
        assert process.wait(60) == (130 if ending == "Ctrl-C" else 1)
        assert not re.search(rb"Traceback|Error|Exception", process.stderr.read())


def test_a_silent_pipe_is_waited_for_with_a_word():
    command = [*COMMAND, "run", "fable", "Count", "--raw", "--max-tokens", "3"]
    with subprocess.Popen(command, **PIPES | {"stdin": subprocess.PIPE}) as process:
        assert b"--no-stdin" in process.stderr.readline()
        out, err = process.communicate(b" 1234567890" * 3)
    assert process.returncode == 0 and out and int(re.search(rb"prompt (\d+)", err)[1]) > 30


@posix
def test_chat_at_a_terminal():
    keyboard, screen = os.openpty()

    def wait_for(text):
        shown = b""
        while text.encode() not in shown:
            assert select.select([keyboard], [], [], 120)[0], shown
            shown += os.read(keyboard, 1)

    streams = dict.fromkeys(("stdin", "stdout", "stderr"), screen)
    command = [*COMMAND, "chat", "fable", "--context", "30000", *ENDLESS]
    process = subprocess.Popen(command, **streams, cwd=ROOT, preexec_fn=allow_ctrl_c)
    try:
        wait_for("> ")
        os.write(keyboard, FOX["question"].encode() + b"\n")
        wait_for("curious fox")
        process.send_signal(signal.SIGINT)
        wait_for("[stopped]")
        wait_for("> ")
        os.write(keyboard, b"/ex")
        wait_for("/ex")
        while not select.select([keyboard], [], [], 0.2)[0]:  # readline misses a signal that comes while it echoes
            process.send_signal(signal.SIGINT)
        wait_for("> ")
        os.write(keyboard, b"/exit\n")  # not /ex/exit
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(keyboard)
        os.close(screen)
