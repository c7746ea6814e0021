"""Runs the command inside the test's own process, which saves half a second each time."""

import sys
from typing import NamedTuple

import pytest

from dotspec.cli import main
from dotspec.kernels import compiler, tuner


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(compiler, "on_compile", compiler.on_compile)  # put back afterwards
    monkeypatch.setattr(tuner, "on_tune", tuner.on_tune)
    for name in ("FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE", "DOTSPEC_API_KEY"):
        monkeypatch.delenv(name, raising=False)

    def run(*arguments, stdin=b""):
        (tmp_path / "stdin").write_bytes(stdin)
        with (tmp_path / "stdin").open() as file, monkeypatch.context() as patch:
            patch.setattr(sys, "stdin", file)
            status = main([str(argument) for argument in arguments])
        return Result(status, *capsys.readouterr())

    return run
