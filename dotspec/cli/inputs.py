"""What a command is given: text in an argument, in a file or on stdin."""

import json
import os
import re
from typing import Any

from dotspec.cli.lines import checked, read_lines
from dotspec.cli.prompts import read_entries
from dotspec.errors import RequestError

_FILE_NAME = re.compile(r"[\w./\\~:-]+|[^{\n=]*\.(json|gbnf|lark|jinja2?|j2|txt)")


def argument(text: str) -> str:
    """Text from the command line, where an ASCII locale leaves UTF-8 undecoded."""
    return checked(text.encode(errors="surrogateescape").decode(errors="surrogateescape"), "An argument")


def read_text(path: str) -> str:
    return "".join(read_lines(path))


def text_or_file(value: str | None) -> str | None:
    """The contents of the file that `value` names, or else `value`. A mistyped name is not taken for text."""
    if value is not None and (os.path.exists(os.path.expanduser(value)) or _FILE_NAME.fullmatch(value)):
        return read_text(value)
    return value and argument(value)


def as_message(text: str) -> str:
    """Without the blank lines that files and `echo` put around it. The first line keeps its indent."""
    return re.sub(r"\A\s*\n", "", text).rstrip()


def chat_template(value: str | None) -> str | None:
    """Jinja source, given as such or inside the JSON of tokenizer_config.json or chat_template.json."""
    text = text_or_file(value)
    try:
        config = json.loads(text or "")
    except (ValueError, RecursionError):
        return text
    template = config.get("chat_template") if isinstance(config, dict) else None
    if isinstance(template, list):  # several, by name
        template = next(
            (t.get("template") for t in template if isinstance(t, dict) and t.get("name") == "default"), None
        )
    if not isinstance(template, str):
        raise RequestError(
            "--chat-template was given JSON that has no default chat_template. "
            "Newer models keep theirs in chat_template.jinja."
        )
    return template


def read_prompts(path: str) -> dict[str, str]:
    """Each entry's text, or a conversation's first question. They are numbered from 1, unless the file names them."""
    prompts = {}
    for count, entry in enumerate(read_entries(path), 1):
        try:
            prompts[entry.number if isinstance(entry.number, str) else str(count)] = _question(entry.fields())
        except RequestError as error:
            raise RequestError(f"{entry.where}: {error}") from None
    return prompts


def _question(fields: dict[str, Any]) -> str:
    messages = fields["messages"] if isinstance(fields.get("messages"), list) else []
    asked = [m.get("content") for m in messages if isinstance(m, dict) and m.get("role") == "user"]
    for text in (fields.get("prompt"), *asked):
        if isinstance(text, str) and text.strip():
            return as_message(text)
    raise RequestError("It has no user message that is plain text.")
