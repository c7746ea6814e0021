"""A file as records, whatever its format. A record is a row of a table, a JSON value or a line."""

import dataclasses
import functools
import json
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from dotspec.errors import RequestError
from dotspec.inputs.lines import Lines


class Column(NamedTuple):
    position: int  # in a table, whose titles may repeat or be empty; 0 for every key of a JSON object
    title: str


@dataclasses.dataclass
class Record:
    number: int | str  # its line or row, or in a .json file its place in the list or its key
    where: str  # the same for a message, with the file's name
    cells: dict[Column, Any] = dataclasses.field(default_factory=dict)  # a plain text is the cell "prompt"
    fault: str = ""  # why it cannot be used; the other records still can

    @property
    def is_row(self) -> bool:
        return any(column.position for column in self.cells)

    def checked(self) -> "Record":
        if self.fault:
            raise RequestError(self.fault)
        return self

    def fields(self) -> dict[str, Any]:
        """The cells by name. A table's titles are typed by hand, so there case and spacing do not count."""
        return {folded(title) if position else title: value for (position, title), value in self.cells.items()}


@dataclasses.dataclass
class InputFile:
    name: str
    records: Iterator[Record]
    header: list[Column] = dataclasses.field(default_factory=list)  # of a table
    separator: str | None = None  # of a CSV or TSV file
    lines: Lines | None = None  # of plain text


def no_prompts(name: str) -> RequestError:
    return RequestError(f"{name} holds no prompts. Give a table, JSON, or a prompt on each line.")


@functools.lru_cache(maxsize=1024)
def folded(title: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", title).casefold().split())


def quoted(titles: Sequence[str]) -> str:
    shown = [f'"{title[:60]}"' for title in titles[:20]]
    return ", ".join(shown + ["..."] * (len(titles) > 20)) or "nothing"


def as_text(cell: Any) -> str:
    """A JSON value as it goes into a prompt or a table."""
    if cell is None:
        return ""
    return cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)
