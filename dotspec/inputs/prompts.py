"""What a record asks, in the shapes that people keep prompts and data sets in. docs/CLI.md lists them."""

import contextlib
import dataclasses
import re
import unicodedata
from collections.abc import Callable, Iterator
from typing import Any

from dotspec.errors import RequestError
from dotspec.inputs import openai_batch
from dotspec.inputs.lines import checked_lines, name_of
from dotspec.inputs.reader import InputFile, open_records
from dotspec.inputs.record import Record
from dotspec.inputs.tables import NoHeader

COLUMNS = ("prompt", "instruction", "text")  # the first that a record has holds its prompt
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
    if record.fault:
        raise RequestError(record.fault)
    fields = record.fields()
    if isinstance(fields.get("body"), dict) and "url" in fields:
        request = openai_batch.translate(fields["url"], fields["body"])
        prompt = request.pop("prompt", None)
        return Question(["method", "url", "body"], prompt, request.pop("messages", None), request, raw=bool(prompt))
    found = Question([])
    if key := next((key for key in _CONVERSATIONS if isinstance(fields.get(key), list)), None):
        found = Question([key], messages=[_message(turn) for turn in fields[key]])
    if isinstance(turns := fields.get("turns"), list) and turns and "prompt" not in fields:  # MT-Bench
        found = Question(["turns"], turns[0])
    elif key := next((key for key in (("prompt",) if found.keys else COLUMNS) if key in fields), None):
        found.keys.append(key)
        found.prompt = fields[key]
    if found.keys == ["instruction"]:  # Alpaca, and Dolly
        for key in ("input", "context"):
            if isinstance(fields.get(key), str) and isinstance(found.prompt, str):
                found.keys.append(key)
                found.prompt = f"{found.prompt}\n\n{fields[key]}".strip()
    if found.messages is not None or (isinstance(found.prompt, str) and found.prompt.strip()):
        return found
    if found.keys:
        raise RequestError(f'Its "{found.keys[0]}" is empty, or is not text.')
    raise RequestError(f'It has no "prompt" or "messages", only {quoted(list(fields))}.')


def _message(turn: Any) -> Any:
    if isinstance(turn, dict) and isinstance(turn.get("from"), str) and "value" in turn:  # ShareGPT
        return {"role": _SHAREGPT_ROLES.get(turn["from"], turn["from"]), "content": turn["value"]}
    return turn


def quoted(titles: list[str]) -> str:
    shown = [f'"{title[:60]}"' for title in titles[:20]]
    return ", ".join(shown + ["..."] * (len(titles) > 20)) or "nothing"


def read_prompts(path: str) -> dict[str, str]:
    """Each record's prompt, or a conversation's first question. They are numbered, unless the file names them."""
    with _open(path, "prompt") as source:
        prompts = {
            record.number if isinstance(record.number, str) else str(count): _located(_first_question, record)
            for count, record in enumerate(source.records, 1)
        }
    if not prompts:
        raise no_prompts(source.name)
    return prompts


def read_texts(path: str) -> list[str]:
    """A text file whole, or of each record the text or the replies."""
    with _open(path, "text") as source:
        if source.lines:
            texts = ["".join(checked_lines(source.name, source.lines))]
        else:
            texts = [text for record in source.records for text in _located(_replies, record)]
    if not (texts := [text for text in texts if text.strip()]):
        raise RequestError(f"{source.name} is empty, so there is no text to learn. Give another file, or leave it out.")
    return texts


def no_prompts(name: str) -> RequestError:
    return RequestError(f"{name} holds no prompts. Give a table, JSON, or a prompt on each line.")


@contextlib.contextmanager
def _open(path: str, title: str) -> Iterator[InputFile]:
    try:
        with open_records(path, COLUMNS) as source:
            yield source
    except NoHeader as error:
        if not error.titles:
            raise no_prompts(name_of(path)) from None
        raise RequestError(
            f'{name_of(path)} has no column "{title}". It starts with {quoted(error.titles)}. '
            f'Title the column to use "{title}".'
        ) from None


def _located(read: Callable[[Record], Any], record: Record) -> Any:
    try:
        return read(record)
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
    for key in ("output", "response", "completion", "text"):  # Alpaca's "text" repeats the question
        if isinstance(fields.get(key), str) and not record.fault:
            return [fields[key]]
    if record.fault or fields.keys() & _CONVERSATIONS:
        return _contents(question(record), "assistant")
    if list(fields) == ["prompt"] and isinstance(fields["prompt"], str) and not record.is_row:  # a JSON string
        return [fields["prompt"]]
    raise RequestError(f'It has no "text", "output" or conversation to learn, only {quoted(list(fields))}.')


def _contents(found: Question, role: str) -> list[str]:
    messages = [message for message in found.messages or () if isinstance(message, dict)]
    return [each["content"] for each in messages if each.get("role") == role and isinstance(each.get("content"), str)]
