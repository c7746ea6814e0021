import logging
from contextlib import ExitStack

import pytest

import dotspec
from tests.fixtures.synthetic_gguf import write_model
from tests.server.live import running
from tests.server.scripted import FORMS, REPLIES, TEMPLATE, write_scripted


@pytest.fixture(scope="module")
def fable():
    with running(dotspec.load("fable", threads=1)) as live:
        yield live


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny") / "model.gguf", "llama", layers=1)


def scripted(folder, form, calls):
    path = write_scripted(folder / "model.gguf", REPLIES | {"?": calls}, TEMPLATE.replace("FORM", form))
    return running(dotspec.load(path, threads=1, backend="numpy"))


@pytest.fixture(scope="module", params=FORMS)
def caller(request, tmp_path_factory):
    """A server whose model answers tools with two calls, in each form."""
    with scripted(tmp_path_factory.mktemp("scripted"), *FORMS[request.param]) as live:
        yield live


@pytest.fixture
def saying(tmp_path):
    """Starts a server whose model answers tools with the given text."""
    with ExitStack() as stack:
        yield lambda calls: stack.enter_context(scripted(tmp_path, FORMS["qwen3"][0], calls))


@pytest.fixture
def asked(monkeypatch):
    """The prompts and options that reach the engine."""
    seen, astream = [], dotspec.Engine.astream

    def spy(engine, prompt, **options):
        seen.append((prompt, options))
        return astream(engine, prompt, **options)

    monkeypatch.setattr(dotspec.Engine, "astream", spy)
    return seen


@pytest.fixture(autouse=True)
def nothing_is_logged_as_an_error(caplog):
    """An exception that escapes a request, or a task that is left behind, shows only in the log."""
    yield
    assert not [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]
