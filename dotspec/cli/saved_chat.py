"""A conversation on disk: a JSON list of OpenAI's messages. docs/CLI.md describes the format."""

import json
from pathlib import Path
from typing import Any

from dotspec.errors import RequestError
from dotspec.inputs import read_text
from dotspec.inputs.reader import json_fault
from dotspec.locks import replacing

History = list[dict[str, Any]]


def read_chat(file: str) -> History:
    """The body of a request is taken too. The engine checks what each message holds."""
    text = read_text(file)
    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{file} is not a saved chat, as it {json_fault(error)}") from None
    messages = found.get("messages") if isinstance(found, dict) else found
    if not isinstance(messages, list) or not all(isinstance(each, dict) and "role" in each for each in messages):
        raise RequestError(f'{file} is not a saved chat, which is a JSON list of messages that each have a "role".')
    return messages


def write_chat(file: str, messages: History) -> None:
    """A file is replaced only by a conversation that goes on from it. A new one is private."""
    path = Path(file).expanduser()
    if path.exists() and not _goes_on_from(file, messages):
        raise RequestError(f"{file} holds something else. Choose another name, or delete it first.")
    try:
        with replacing(path, mode=0o600) as out:
            out.write(json.dumps(messages, indent=2, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
    except OSError as error:
        raise RequestError(f"Cannot write {file}: {error.strerror}.") from None


def after_system(messages: History) -> History:
    return messages[1:] if messages and messages[0]["role"] in ("system", "developer") else messages


def _goes_on_from(file: str, messages: History) -> bool:
    if not Path(file).expanduser().is_file():
        return False
    try:
        text = read_text(file).lstrip()
        earlier = after_system(read_chat(file)) if text else []
    except RequestError:
        return False
    return not text.startswith("{") and after_system(messages)[: len(earlier)] == earlier
