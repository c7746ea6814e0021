"""Every template of a folder such as llama.cpp's models/templates, named by DOTSPEC_TEMPLATES."""

import os
import re
from pathlib import Path

import pytest

from dotspec.chat import ReplyForm
from tests.chat.histories import TOOLS, check_whole_and_unforged, reread_by_turn, template_of
from tests.chat.writing import calls_in, read

FOLDER = os.environ.get("DOTSPEC_TEMPLATES")
NOT_FOR_CHAT = "-tts|translategemma"
PATHS = (
    [path for path in sorted(Path(FOLDER).glob("*.jinja")) if not re.search(NOT_FOR_CHAT, path.name)] if FOLDER else []
)
pytestmark = [pytest.mark.oracle, pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)]


def test_the_model_reads_the_whole_conversation_and_nothing_more(path):
    check_whole_and_unforged(path.read_text("utf-8"), range(int(os.environ.get("DOTSPEC_HISTORIES", 14))))


def test_a_tool_loop_reads_little_twice(path):
    most = 700 if "command-r-plus" in path.name else 40  # it ends each prompt with its instructions
    assert max(reread_by_turn(path.read_text("utf-8"))) < most


def test_the_calls_in_a_prompt_are_read_back(path):
    template, tokenizer = template_of(path.read_text("utf-8"))
    tools = [{"name": "tide", "parameters": {"properties": {"port": {"type": "string"}, "days": {"type": "integer"}}}}]
    wanted = [("tide", {"days": 2, "port": port}) for port in ("Oban & <Mull>", "3.10")]
    calls = [{"function": {"name": name, "arguments": arguments}} for name, arguments in wanted]
    results = [{"role": "tool", "content": "Low"}] * 2
    messages = [{"role": "user", "content": "Asked"}, {"role": "assistant", "tool_calls": calls}, *results]
    prompt = template.render(messages, tools=tools + TOOLS[1:])
    text = tokenizer.decode(prompt.tokens).partition("Asked")[2]
    if prompt.form.harmony:
        text = text.partition("<|end|>")[2]
    form = ReplyForm(calls=prompt.form.calls, harmony=prompt.form.harmony)
    assert calls_in(read(text, form, [])) == wanted
