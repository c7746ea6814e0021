"""From the input's records to requests: which columns make the prompt, which are options, and which are only data."""

import contextlib
import dataclasses
import difflib
import functools
import itertools
import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from dotspec.cli import flags, terminal
from dotspec.errors import RequestError
from dotspec.inputs import prompts
from dotspec.inputs.prompts import Question
from dotspec.inputs.reader import open_records
from dotspec.inputs.record import InputFile, Record, folded, no_prompts, quoted
from dotspec.inputs.tables import NoHeader
from dotspec.inputs.template import PromptTemplate

_ID_KEYS = ("custom_id", "question_id", "id")
_MOST_BAD_AT_START = 1000  # records

Roles = dict[str, str]  # for each field of a record: "prompt", "id", "option" or "data"


@dataclasses.dataclass
class Row:
    record: Record
    id: Any
    prompt: str | list[Any] = ""  # text to continue, or messages
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    data: dict[str, Any] = dataclasses.field(default_factory=dict)  # the cells that its result repeats


@dataclasses.dataclass
class Recipe:
    """What the flags say about making a request from a record."""

    template: PromptTemplate | None
    option_columns: list[str]  # folded
    raw: bool
    chatting: flags.Chatting
    options: dict[str, Any]

    @contextlib.contextmanager
    def open(self, path: str, sheet: str | None) -> Iterator[tuple[InputFile, Iterator[Row]]]:
        """Says how the file is read. What is ambiguous about it is refused now, before the model loads."""
        if unknown := set(self.option_columns) - _option_names():
            raise RequestError(f"--option-column names {quoted(sorted(unknown))}, which is not an option.")
        try:
            with open_records(path, self.template.keys if self.template else prompts.COLUMNS, sheet) as source:
                if source.header:
                    self._check_header(source)
                yield source, _with_a_good_start(source, self._rows(source))
        except NoHeader as error:
            if self.template:
                raise
            column = error.titles[-1][:60] if len(error.titles) <= 2 else "COLUMN"
            advice = f"If that is its header, say what to ask: --prompt 'Answer: {{{column}}}'. If not, add a header."
            raise RequestError(f"{error} {advice}") from None

    def _check_header(self, source: InputFile) -> None:
        titles = [column.title.strip() for column in source.header]
        counts = Counter(map(folded, titles))
        if self.template:
            self.template.check(titles)
        if missing := [name for name in self.option_columns if name not in counts]:
            raise RequestError(f"{source.name} has no column {quoted(missing)}. It has {quoted(titles)}.")
        used = [*(self.template.keys if self.template else prompts.COLUMNS), *self.option_columns]
        if repeated := [name for name in used if counts[name] > 1]:
            raise RequestError(f"{source.name} has several columns {quoted(repeated)}. Rename all but one.")
        if not self.template:
            prompt_key = next(key for key in prompts.COLUMNS if key in counts)
            for title in titles:
                self._refuse_if_ambiguous(f'{source.name} has a column "{title}"', folded(title), prompt_key)

    def _check_fields(self, fields: dict[str, Any], roles: Roles, prompt_key: str) -> None:
        """Of a JSON record. In a file of requests every option's name is the option, but not in a data set."""
        is_data_set = "data" in roles.values() or prompt_key not in ("prompt", "messages")
        for key, role in roles.items():
            if role == "data" and (near := _near_option(key)):
                raise RequestError(f"Unknown option {key!r}. Did you mean {near!r}? If it is data, add --prompt.")
            if role == "option" and is_data_set and not isinstance(fields[key], list | dict):
                self._refuse_if_ambiguous(f'It has a field "{key}"', key, prompt_key)

    def _refuse_if_ambiguous(self, subject: str, name: str, prompt_key: str) -> None:
        """A name such as max_tokens can only be the option, but a word such as "temperature" may well be data."""
        if name in _option_names() and "_" not in name and name not in self.option_columns:
            raise RequestError(
                f"{subject}, which may be data or the option of that name. "
                f"If it is data, add --prompt '{{{prompt_key}}}'. If it is the option, add --option-column {name}."
            )

    def _rows(self, source: InputFile) -> Iterator[Row]:
        """A field's role is told when it first appears."""
        told: set[tuple[str, str]] = set()
        for record in source.records:
            fields = record.fields()
            id_key = next((key for key in _ID_KEYS if fields.get(key) not in (None, "")), "")
            row = Row(record, _plain(fields[id_key]) if id_key else record.number)
            try:
                roles = self._fill(row, fields, id_key)
            except RequestError as error:
                record.fault = str(error)
            else:
                if new := {key: role for key, role in roles.items() if (key, role) not in told}:
                    terminal.note(f"{record.where if told else source.name}: {_describe(source, record, new)}")
                    told.update(new.items())
            yield row

    def _fill(self, row: Row, fields: dict[str, Any], id_key: str) -> Roles:
        """Give a row its request."""
        record = row.record.checked()
        asked = Question(self.template.keys, self.template.fill(record)) if self.template else prompts.question(record)
        if asked.prompt is not None and asked.messages is not None:
            raise RequestError('It has both "prompt" and "messages". Keep one, or choose with --prompt \'{prompt}\'.')
        roles = {key: self._role(key, asked, id_key) for key in fields}
        if not record.is_row and not self.template:
            self._check_fields(fields, roles, asked.keys[0])

        own = {key: _parsed(fields[key]) if record.is_row else fields[key] for key in roles if roles[key] == "option"}
        row.options = self.options | flags.given(**asked.options | own)
        if "self" in row.options:  # Python itself would refuse this keyword, with a TypeError
            raise RequestError("Unknown option 'self'.")
        if asked.prompt is not None and (self.raw or asked.raw):
            row.prompt = asked.prompt
        else:
            row.options = self.chatting.keywords() | row.options
            row.prompt = self._messages(asked, row.options)
        if record.is_row or self.template or "data" in roles.values():
            row.data = {column.title: cell for column, cell in record.cells.items()}
        return roles

    def _role(self, key: str, asked: Question, id_key: str) -> str:
        if folded(key) in asked.keys:
            return "prompt"
        if key == id_key:
            return "id"
        return "option" if key in (self.option_columns if self.template else _option_names()) else "data"

    def _messages(self, asked: Question, options: dict[str, Any]) -> list[Any]:
        if asked.messages is None:
            text = str(asked.prompt)
            text = prompts.as_message(text) if self.template else prompts.tidied(text)
            return [*self.chatting.opening(), {"role": "user", "content": text}]
        messages = list(asked.messages)
        roles = [message.get("role") if isinstance(message, dict) else None for message in messages]
        # A data set's conversation ends with the answer that is to be written anew.
        if roles[-1:] == ["assistant"] and not options.keys() & {"continue_final_message", "add_generation_prompt"}:
            messages.pop()
        return messages if {"system", "developer"} & set(map(str, roles)) else self.chatting.opening() + messages


def _with_a_good_start(source: InputFile, rows: Iterator[Row]) -> Iterator[Row]:
    """Reads up to the first good row. If there is none, it is the file or the flags that are wrong, not a record."""
    start = []
    for row in itertools.islice(rows, _MOST_BAD_AT_START):
        start.append(row)
        if not row.record.fault:
            return itertools.chain(start, rows)
    if not start:
        raise no_prompts(source.name)
    if source.header:  # which has been checked, so these are empty cells
        return itertools.chain(start, rows)
    raise RequestError(f"{start[0].record.where}: {start[0].record.fault}")


@functools.cache
def _option_names() -> set[str]:
    from dotspec.chat import KEYWORDS  # slow to import

    return {field.name for field in dataclasses.fields(flags.Generating)} | set(KEYWORDS)


@functools.lru_cache(maxsize=1024)
def _near_option(key: str) -> str | None:
    return next(iter(difflib.get_close_matches(key, _option_names(), 1, cutoff=0.85)), None)


def _plain(cell: Any) -> Any:
    return cell.strip() if isinstance(cell, str) else cell


def _parsed(cell: str) -> Any:
    """An option in a table is JSON, or else text. A spreadsheet writes TRUE and FALSE."""
    try:
        return json.loads(cell.lower() if cell in ("TRUE", "FALSE") else cell)
    except (ValueError, RecursionError):
        return cell if cell.strip() else None


def _describe(source: InputFile, record: Record, roles: Roles) -> str:
    if source.lines:
        return "each line is a prompt."
    phrases = {
        "prompt": "the prompt is made from {}",
        "id": "the id is {}",
        "option": "options come from {}",
        "data": "the model does not see {}",
    }
    titles = {folded(column.title): column.title.strip() for column in record.cells if column.position}
    keys = {role: [titles.get(key, key) for key in roles if roles[key] == role] for role in phrases}
    return "; ".join(phrases[role].format(quoted(keys[role])) for role in phrases if keys[role]) + "."
