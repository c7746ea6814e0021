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
        for title in () if self.template else titles:
            name = folded(title)
            if name in _option_names() and not self._is_option(name, in_table=True):
                own = next((key for key in prompts.COLUMNS if key in counts), "prompt")
                raise RequestError(
                    f'{source.name} has a column "{title}", which may be data or the option --{name}. '
                    f"If it is data, add --prompt '{{{own}}}'. If it is the option, add --option-column {name}."
                )

    def _is_option(self, name: str, in_table: bool) -> bool:
        """A title such as max_tokens can only be the option, but a word such as "temperature" may well be data."""
        if name in self.option_columns:
            return True
        return not self.template and name in _option_names() and (not in_table or "_" in name)

    def _rows(self, source: InputFile) -> Iterator[Row]:
        described: set[tuple[str, str]] = set()
        for record in source.records:
            fields = record.fields()
            id_key = next((key for key in _ID_KEYS if fields.get(key) not in (None, "")), "")
            row = Row(record, _plain(fields[id_key]) if id_key else record.number)
            try:
                roles = self._fill(row, fields, id_key)
            except RequestError as error:
                record.fault = str(error)
            else:
                if news := {key: role for key, role in roles.items() if (key, role) not in described}:
                    terminal.note(f"{record.where if described else source.name}: {_describe(source, record, news)}")
                    described.update(news.items())
            yield row

    def _fill(self, row: Row, fields: dict[str, Any], id_key: str) -> dict[str, str]:
        """Give a row its request. Returns the role of each field."""
        record = row.record.checked()
        in_table = record.is_row
        asked = Question(self.template.keys, self.template.fill(record)) if self.template else prompts.question(record)
        roles = dict.fromkeys(fields, "data") | {key: "prompt" for key in fields if folded(key) in asked.keys}
        if id_key and roles[id_key] == "data":
            roles[id_key] = "id"
        own = asked.options
        for key in [key for key in fields if roles[key] == "data"]:
            if self._is_option(key, in_table):
                roles[key] = "option"
                own[key] = _parsed(fields[key]) if in_table else fields[key]
            elif not in_table and not self.template and (near := _near_option(key)):
                raise RequestError(f"Unknown option {key!r}. Did you mean {near!r}?")
        if "self" in own:  # Python itself would refuse this keyword, with a TypeError
            raise RequestError("Unknown option 'self'.")
        if asked.prompt is not None and asked.messages is not None:
            raise RequestError('It has both "prompt" and "messages". Keep one, or choose with --prompt \'{prompt}\'.')

        row.options = self.options | flags.given(**own)
        if asked.prompt is not None and (self.raw or asked.raw):
            row.prompt = str(asked.prompt)
        else:
            row.options = self.chatting.keywords() | row.options
            row.prompt = self._messages(asked, row.options)
        if in_table or self.template or "data" in roles.values():
            row.data = {column.title: cell for column, cell in record.cells.items()}
        return roles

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

    return {field.name for field in dataclasses.fields(flags.Generation)} | set(KEYWORDS)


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


def _describe(source: InputFile, record: Record, roles: dict[str, str]) -> str:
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
