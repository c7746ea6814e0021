"""From a file to its records, one at a time. The suffix picks the reader."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Any

from dotspec.errors import RequestError
from dotspec.inputs import tables
from dotspec.inputs.lines import Lines, checked, display_name, open_seekable
from dotspec.inputs.record import Column, InputFile, Record, folded

MOST_LEVELS = 200  # of a JSON record, so that nothing later runs out of stack
CSV_SUFFIXES = (".csv", ".tsv", ".tab")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
UNSUPPORTED = (".xls", ".xlsb", ".ods", ".numbers", ".parquet", ".arrow", ".feather", ".gz", ".zip", ".pdf", ".docx")
_FENCE = re.compile(r"```\w*\s*")
_STRUCTURED_KEYS = ("messages", "conversations", "turns", "body")  # these mark a JSON object as one record


@contextlib.contextmanager
def open_records(path: str, needed: Sequence[str], sheet: str | None = None) -> Iterator[InputFile]:
    """`needed` are the folded titles of which a table's header has at least one. Without, `NoHeader` is raised."""
    name = display_name(path)
    suffix = PurePath(path).suffix.lower()
    if suffix in UNSUPPORTED:
        raise RequestError(f"dotspec does not read {suffix} files. Save {name} as .xlsx, .csv, .jsonl or .txt.")
    if sheet is not None and suffix not in WORKBOOK_SUFFIXES:
        raise RequestError(f"--sheet needs an .xlsx file, and {name} is none.")
    with open_seekable(path) as file:
        if suffix in WORKBOOK_SUFFIXES:
            yield tables.read_workbook(name, file, needed, sheet)
            return
        lines = Lines(name, file, unicode_only=suffix in JSON_SUFFIXES)
        if suffix in (*CSV_SUFFIXES, *JSON_SUFFIXES) and _FENCE.fullmatch(next(lines.unchecked(), "")):
            raise RequestError(f"{name} is inside a Markdown code fence. Delete its first and last line.")
        if suffix in CSV_SUFFIXES:
            yield tables.read_csv(lines, needed)
        else:
            yield _json_or_text(lines, suffix, needed)


def _json_or_text(lines: Lines, suffix: str, needed: Sequence[str]) -> InputFile:
    """JSON also comes on stdin and under other suffixes, and .json and .jsonl are used for each other."""
    top = list(itertools.islice(filter(str.strip, lines.unchecked()), 2))
    try:
        first = json.loads(top[0])
    except (ValueError, RecursionError, IndexError):
        first = None
    is_object = isinstance(first, dict)
    opens_document = isinstance(first, list) or (bool(top) and top[0].strip() in ("[", "{", "[{"))
    if top and (opens_document or (suffix == ".json" and not (is_object and len(top) > 1))):
        return InputFile(lines.name, _from_document(lines, needed))
    if is_object or suffix in JSON_SUFFIXES:
        return InputFile(lines.name, _from_lines(lines, are_json=True))
    return InputFile(lines.name, _from_lines(lines, are_json=False), lines=lines)


def _from_lines(lines: Lines, *, are_json: bool) -> Iterator[Record]:
    for number, line in enumerate(lines.unchecked(), 1):
        if not line.strip():
            continue
        record = Record(number, f"{lines.name}, line {number}")
        try:
            text = checked(line.removesuffix("\n"), "It")
            record = _record(number, record.where, json.loads(text) if are_json else text)
        except RequestError as error:
            record.fault = str(error)
        except (ValueError, RecursionError) as error:
            record.fault = f"It {json_fault(error)}"
        if _FENCE.fullmatch(line):
            record.fault = "It is a Markdown code fence. Delete the line."
        elif not are_json and number == 1 and _is_header(line):
            raise RequestError(f"{lines.name} starts with a table's header. Give it the suffix .csv or .tsv.")
        yield record


def _is_header(line: str) -> bool:
    """A few short titles, of which one is "prompt" or the first is "id"."""
    titles = [folded(title.strip('" \n')) for title in re.split(f"[{tables.SEPARATORS}]", line[:1000])]
    return ("prompt" in titles or titles[0] == "id") and all(title.count(" ") < 3 for title in titles)


def _from_document(lines: Lines, needed: Sequence[str]) -> Iterator[Record]:
    """A list of records, a single record, or an object that names its records."""
    text = "".join(lines)
    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{lines.name} {json_fault(error)}") from None
    del text
    if isinstance(found, dict) and not any(folded(key) in (*needed, *_STRUCTURED_KEYS) for key in found):
        named: Any = found.items()
    else:
        named = enumerate(found if isinstance(found, list) else [found], 1)
    for key, value in named:
        if isinstance(key, str) and isinstance(value, list):
            raise RequestError(f'{lines.name} has a list under "{key}". Make that list the whole file.')
        yield _record(key, f"Prompt {key} in {lines.name}", value)


def json_fault(error: Exception) -> str:
    """The rest of a sentence, which shows the text around the fault."""
    if not isinstance(error, json.JSONDecodeError):
        return f"is not valid JSON: {error}."
    line = f"line {error.lineno} " if "\n" in error.doc else ""
    near = " ".join(error.doc[max(0, error.pos - 20) : error.pos + 20].split())
    return f"is not valid JSON: {error.msg.removesuffix(' at')} at {line}column {error.colno}, near `{near}`."


def _record(number: int | str, where: str, value: Any) -> Record:
    fields = value if isinstance(value, dict) else {"prompt": value}
    level: list[Any] = [fields]
    for _ in range(MOST_LEVELS):
        inside = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        if not (level := [item for item in inside if isinstance(item, dict | list)]):
            return Record(number, where, {Column(0, key): cell for key, cell in fields.items()})
    return Record(number, where, fault=f"It is nested more than {MOST_LEVELS} levels deep.")
