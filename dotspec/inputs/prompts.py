"""What a record asks, in the shapes that people keep prompts and data sets in. docs/CLI.md lists them."""

import dataclasses
import re
import unicodedata
from collections.abc import Callable
from typing import Any

from dotspec.errors import RequestError
from dotspec.inputs import openai_batch
from dotspec.inputs.reader import open_records
from dotspec.inputs.record import Record, no_prompts, quoted

COLUMNS = ("prompt", "instruction", "text")  # the first that a record has holds its prompt
_REPLIES = ("output", "response", "completion", "text")  # Alpaca's "text" repeats the question, so it is last
_CONVERSATIONS = ("messages", "conversations", "conversation")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant"}


@dataclasses.dataclass
class Question:
    keys: list[str]  # the record's fields that it was made from
    prompt: str | None = None
    messages: list[Any] | None = None  # a data set may have both
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    raw: bool = False  # the prompt is to be continued as it is


def as_message(text: str) -> str:
    """Without the blank lines that files and `echo` put around it, and with accents joined to their letters."""
    return unicodedata.normalize("NFC", re.sub(r"\A\s*\n", "", text).rstrip())


def tidied(text: str) -> str:
    """A record's text without the stray and no-break spaces of copied cells. Several lines keep their indent."""
    text = as_message(text.replace("\xa0", " "))
    return text if "\n" in text else text.lstrip()


def question(record: Record) -> Question:
    fields = record.fields()
    if isinstance(fields.get("body"), dict) and "url" in fields:
        request = openai_batch.request_of(fields["url"], fields["body"])
        prompt = request.pop("prompt", None)
        return Question(["method", "url", "body"], prompt, request.pop("messages", None), request, raw=bool(prompt))
    for key in _CONVERSATIONS:
        if isinstance(fields.get(key), list):
            return Question([key, "prompt"], fields.get("prompt"), list(map(_message, fields[key])))
    if isinstance(fields.get("turns"), list) and fields["turns"] and "prompt" not in fields:  # MT-Bench
        keys = ["turns"]
        parts = fields["turns"][:1]
    else:
        keys = [key for key in COLUMNS if key in fields][:1]
        if keys == ["instruction"]:  # Alpaca, and Dolly
            keys += [key for key in ("input", "context") if isinstance(fields.get(key), str)]
        parts = [fields[key] for key in keys]
    if not keys:
        raise RequestError(f'It has no "prompt" or "messages", only {quoted(list(fields))}.')
    if not all(isinstance(part, str) for part in parts) or not "".join(parts).strip():
        raise RequestError(f'Its "{keys[0]}" is empty, or is not text.')
    return Question(keys, "\n\n".join(filter(None, parts)))


def _message(turn: Any) -> Any:
    if isinstance(turn, dict) and isinstance(turn.get("from"), str) and "value" in turn:  # ShareGPT
        return {"role": _SHAREGPT_ROLES.get(turn["from"], turn["from"]), "content": turn["value"]}
    return turn


def read_prompts(path: str) -> dict[str, str]:
    """Each record's prompt, or a conversation's first question. They are numbered, unless the file names them."""
    with open_records(path, COLUMNS) as source:
        prompts = {
            record.number if isinstance(record.number, str) else str(count): _located(_first_question, record)
            for count, record in enumerate(source.records, 1)
        }
    if not prompts:
        raise no_prompts(source.name)
    return prompts


def read_texts(path: str) -> list[str]:
    """A text file whole, or of each record the text or the replies."""
    with open_records(path, ("text", *_REPLIES, *COLUMNS)) as source:
        if source.lines:
            texts = ["".join(source.lines)]
        else:
            texts = [text for record in source.records for text in _located(_replies, record)]
    if not (texts := [text for text in texts if text.strip()]):
        raise RequestError(f"{source.name} is empty, so there is no text to learn. Give another file, or leave it out.")
    return texts


def _located(read: Callable[[Record], Any], record: Record) -> Any:
    try:
        return read(record.checked())
    except RequestError as error:
        raise RequestError(f"{record.where}: {error}") from None


def _first_question(record: Record) -> str:
    found = question(record)
    for text in (found.prompt, *_contents(found, "user")):
        if isinstance(text, str) and text.strip():
            return tidied(text)
    raise RequestError("It has no user message that is plain text.")


def _replies(record: Record) -> list[str]:
    fields = record.fields()
    for key in _REPLIES:
        if isinstance(fields.get(key), str):
            return [fields[key]]
    if fields.keys() & _CONVERSATIONS:
        return _contents(question(record), "assistant")
    if list(fields) == ["prompt"] and isinstance(fields["prompt"], str) and not record.is_row:  # a JSON string
        return [fields["prompt"]]
    raise RequestError(f'It has no "text", "output" or conversation to learn, only {quoted(list(fields))}.')


def _contents(found: Question, role: str) -> list[str]:
    messages = [message for message in found.messages or () if isinstance(message, dict)]
    return [each["content"] for each in messages if each.get("role") == role and isinstance(each.get("content"), str)]
