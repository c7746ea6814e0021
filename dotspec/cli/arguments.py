"""Text that a command is given as an argument: itself, or the name of its file."""

import json
import os
import re

from dotspec.errors import RequestError
from dotspec.inputs.lines import checked, read_text

_FILE_NAME = re.compile(r"[\w./\\~:-]+|[^{\n=]*\.(json|gbnf|lark|jinja2?|j2|txt)")


def argument(text: str) -> str:
    """Text from the command line, where an ASCII locale leaves UTF-8 undecoded."""
    return checked(text.encode(errors="surrogateescape").decode(errors="surrogateescape"), "An argument")


def text_or_file(value: str | None) -> str | None:
    """The contents of the file that `value` names, or else `value`. A mistyped name is not taken for text."""
    if value is not None and (os.path.exists(os.path.expanduser(value)) or _FILE_NAME.fullmatch(value)):
        return read_text(value)
    return value and argument(value)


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
