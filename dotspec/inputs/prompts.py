"""Files of prompts, for `bench`, `batch` and `train-head`: JSON, JSON Lines, a table, or a prompt on each line.

Every form becomes a list of entries. One that cannot be read carries its fault, so that `batch` can go on without it.
"""

import csv
import dataclasses
import json
import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from dotspec.errors import RequestError
from dotspec.inputs.lines import checked, checked_lines, name_of, unchecked_lines
from dotspec.options import Options

_OPTIONS = {field.name for field in dataclasses.fields(Options)}
_NO_DELIMITER = "\x1f"  # for a table of one column, whose commas a spreadsheet need not have quoted


@dataclasses.dataclass
class Entry:
    number: int | str  # its line, or in a .json file its place in the list or its key
    where: str  # the same for a message, with the file's name
    value: Any = None
    fault: str = ""

    def fields(self) -> dict[str, Any]:
        """A dict with either `prompt` or `messages`, and whatever else the entry gives."""
        if self.fault:
            raise RequestError(self.fault)
        fields = dict(self.value) if isinstance(self.value, dict) else {"prompt": self.value}
        if "prompt" not in fields and isinstance(turns := fields.get("turns"), list) and turns:  # MT-Bench
            fields = {"id": fields.get("question_id", fields.get("id")), "prompt": turns[0]}
        if isinstance(fields.get("messages"), list) or (isinstance(text := fields.get("prompt"), str) and text.strip()):
            return fields
        raise RequestError('It must be text, or an object with the text under "prompt", or with "messages".')


def as_message(text: str) -> str:
    """Without the blank lines that files and `echo` put around it. The first line keeps its indent."""
    return re.sub(r"\A\s*\n", "", text).rstrip()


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


def read_entries(path: str) -> list[Entry]:
    lines, suffix = list(unchecked_lines(path)), PurePath(path).suffix.lower()
    filled = [line for line in lines if line.strip()]
    name = name_of(path)
    if suffix in (".jsonl", ".ndjson") and isinstance(_json_or_text("".join(lines)), list):
        suffix = ".json"
    if suffix in (".jsonl", ".ndjson") or (len(filled) > (suffix == ".json") and _is_record(filled[0])):
        entries = list(_from_lines(name, lines, are_json=True))
    elif suffix == ".json":
        entries = _from_json(name, "".join(checked_lines(name, lines)))
    elif suffix in (".csv", ".tsv"):
        entries = list(_from_table(name, list(checked_lines(name, lines)), "," if suffix == ".csv" else "\t"))
    else:
        entries = list(_from_lines(name, lines, are_json=False))
    if not entries:
        raise RequestError(f"{name} holds no prompts. Give one on each line, or a JSON list of them.")
    return entries


def _is_record(line: str) -> bool:
    """Whether this starts JSON Lines, which also come on stdin and under other suffixes."""
    value = _json_or_text(line)
    return isinstance(value, dict) and not value.keys().isdisjoint(("prompt", "messages", "turns"))


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _from_lines(name: str, lines: list[str], are_json: bool) -> Iterator[Entry]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        entry = Entry(number, f"{name}, line {number}")
        try:
            entry.value = checked(line.removesuffix("\n"), "It")
            if are_json:
                entry.value = json.loads(entry.value)
        except RequestError as error:
            entry.fault = str(error)
        except json.JSONDecodeError as error:
            entry.fault = f"It is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}."
        except (ValueError, RecursionError) as error:
            entry.fault = f"It is not valid JSON: {error}."
        yield entry


def _from_json(name: str, text: str) -> list[Entry]:
    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{name} is not valid JSON: {error}.") from None
    named = found.items() if isinstance(found, dict) else enumerate(found, 1) if isinstance(found, list) else ()
    return [Entry(key, f"Prompt {key} in {name}", value) for key, value in named]


def _from_table(name: str, lines: list[str], delimiter: str) -> Iterator[Entry]:
    """The header is the first line with a cell "prompt". A table without one may have a single column."""
    csv.field_size_limit(2**31 - 1)  # a prompt may be a whole document
    start, header, delimiter = _find_header(lines) or (0, ["prompt"], delimiter)
    form: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": True}
    while start < len(lines):
        entry = Entry(start + 1, f"{name}, line {start + 1}")
        rows = csv.reader((lines[at] for at in range(start, len(lines))), strict=True, **form)
        try:
            row = next(rows)
            start += rows.line_num
        except csv.Error:  # typed by hand, with quotes that belong to the text, or with one missing
            row = lines[start].removesuffix("\n").split(delimiter)
            if lines[start].count('"') % 2:
                entry.fault = "It has a quote that is not closed."
            start += 1
        cells = {title: cell for title, cell in zip(header, row, strict=False) if cell.strip()}
        entry.value = {"prompt": cells.get("prompt"), "id": cells.get("id")}
        entry.value |= {title: _json_or_text(cells[title]) for title in cells.keys() & _OPTIONS}
        if "".join(row[len(header) :]).strip():
            entry.fault = 'It has more cells than a header names. Quote the text, and title its column "prompt".'
        if "".join(row).strip() and (entry.value["prompt"] or "").strip().lower() != "prompt":  # a header again
            yield entry


def _find_header(lines: list[str]) -> tuple[int, list[str], str] | None:
    """Its line's number, its titles and its delimiter."""
    for number, line in enumerate(lines[:20], 1):
        for delimiter in (_NO_DELIMITER, *",;\t|"):
            titles = [
                cell.strip().lower()
                for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            ]
            if "prompt" in titles:
                return number, titles, delimiter
    return None
