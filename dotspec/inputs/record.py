"""One row of a table, one JSON value or one line, whatever the file's format."""

import dataclasses
import functools
import json
import unicodedata
from typing import Any, NamedTuple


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

    def fields(self) -> dict[str, Any]:
        """The cells by name. A table's titles are typed by hand, so there case and spacing do not count."""
        return {folded(title) if position else title: value for (position, title), value in self.cells.items()}


@functools.lru_cache(maxsize=1024)
def folded(title: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", title).casefold().split())


def as_text(cell: Any) -> str:
    """A JSON value as it goes into a prompt or a table."""
    if cell is None:
        return ""
    return cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)
