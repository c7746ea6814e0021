"""Tables: CSV and TSV through the csv module, and xlsx through openpyxl.

Nothing is guessed from the look of the data. The caller says which column titles it needs, and the header is the row
that has one of them. That settles the separator, the sheet and any title rows above the table.
"""

import csv
import dataclasses
import datetime
import itertools
import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from typing import IO, Any

from dotspec.errors import RequestError
from dotspec.inputs.lines import Lines, checked_lines
from dotspec.inputs.record import Column, Record, folded

SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # for a table of one column, whose commas a spreadsheet need not have quoted
_HEADER_ROWS = 20  # the header is among the first so many

NumberedRow = tuple[int, list[str]]  # its number, and its cells


class NoHeader(RequestError):
    """No row has a title that is needed. The caller knows what to advise."""

    def __init__(self, tops: Iterable[list[NumberedRow]]) -> None:
        rows = [[cell.strip() for cell in cells if cell.strip()] for top in tops for _, cells in top]
        self.titles = max(rows, key=len, default=[])  # the first of the widest rows


class SheetCell(str):
    """A workbook's number or date as text, with what is needed to write it back unchanged."""

    value: Any
    number_format: str


@dataclasses.dataclass
class Table:
    header: list[Column]
    records: Iterator[Record]
    separator: str | None


def read_csv(lines: Lines, needed: Collection[str]) -> Table:
    csv.field_size_limit(2**31 - 1)  # a prompt may be a whole document
    top = list(itertools.islice(checked_lines(lines.name, lines), _HEADER_ROWS * 10))
    tops = {separator: _top(_csv_rows(top, separator, strict=False)) for separator in _NO_SEPARATOR + SEPARATORS}
    found = {separator: header for separator in tops if (header := _find_header(tops[separator], needed))}
    if not found:
        raise NoHeader(top[:1] for top in tops.values())
    separator = min(found, key=lambda each: found[each][0])

    def rows() -> Iterator[NumberedRow]:
        return _csv_rows(checked_lines(lines.name, lines), separator, strict=True, name=lines.name)

    for _ in rows():  # after a stray quote no row can be trusted, so that is found before any is used
        pass
    return _table(f"{lines.name}, line", found[separator], rows(), separator)


def _csv_rows(lines: Iterable[str], separator: str, *, strict: bool, name: str = "") -> Iterator[NumberedRow]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    number = 1
    try:
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1
    except csv.Error:
        raise RequestError(
            f"{name}, line {number}, has a quote that does not end with its cell. "
            'Put the whole cell in quotes, and write each quote inside it as "".'
        ) from None


def read_workbook(name: str, file: IO[bytes], needed: Collection[str], sheet: str | None) -> Table:
    import openpyxl  # slow to import

    warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions, which are not read
    try:
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
    except Exception as error:  # from zipfile, the XML parser or openpyxl itself
        raise _damaged(name, error) from None
    sheets = {each.title: each for each in book.worksheets}
    if sheet is not None and sheet not in sheets:
        raise RequestError(f"{name} has no sheet {sheet!r}. It has {', '.join(map(repr, sheets))}.")
    titles = [title for title in sheets if sheets[title].sheet_state == "visible"] if sheet is None else [sheet]
    tops = {title: _top(_sheet_rows(name, sheets[title])) for title in titles}
    found = {title: header for title in tops if (header := _find_header(tops[title], needed))}
    if not found:
        raise NoHeader(tops.values())
    if len(found) > 1:
        raise RequestError(f"{name} has such a table on {' and '.join(map(repr, found))}. Choose one with --sheet.")
    ((title, header),) = found.items()
    return _table(f"{name}, row", header, _sheet_rows(name, sheets[title]), None)


def _sheet_rows(name: str, sheet: Any) -> Iterator[NumberedRow]:
    sheet.reset_dimensions()  # some programs record a wrong size
    try:
        for number, row in enumerate(sheet.iter_rows(), 1):
            yield number, [_sheet_cell(cell) for cell in row]
    except Exception as error:
        raise _damaged(name, error) from None


def _damaged(name: str, error: Exception) -> RequestError:
    return RequestError(f"{name} is not an xlsx workbook, or is damaged or has a password ({error}). Save it again.")


def _sheet_cell(cell: Any) -> str:
    """As the sheet shows it, where that tells more than the value: 0001, 15%, and a date without its midnight."""
    value = cell.value
    if value is None or isinstance(value, str):
        return re.sub("_x([0-9A-F]{4})_", lambda escape: chr(int(escape[1], 16)), value or "").replace("\r\n", "\n")
    form = cell.number_format or ""
    if isinstance(value, bool):
        text = str(value).upper()
    elif isinstance(value, datetime.datetime):
        text = str(value).removesuffix(" 00:00:00")
    elif isinstance(value, int | float) and form.endswith("%"):
        text = f"{100 * value:.15g}%"
    elif isinstance(value, int | float) and re.fullmatch("00+", form):
        text = f"{value:0{len(form)}.0f}"
    else:
        text = f"{value:.15g}" if isinstance(value, float) else str(value)
    result = SheetCell(text)
    result.value = value
    result.number_format = form
    return result


def _top(rows: Iterator[NumberedRow]) -> list[NumberedRow]:
    return list(itertools.islice((row for row in rows if _width(row[1])), _HEADER_ROWS))


def _width(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _find_header(top: list[NumberedRow], needed: Collection[str]) -> NumberedRow | None:
    """Only narrower rows, such as a title, may stand above it. Otherwise it is data that happens to have the word."""
    widest = 0
    for number, cells in top:
        titles = [folded(cell) for cell in cells if cell.strip()]
        if any(title in needed for title in titles) and (len(titles) > widest or titles == ["prompt"]):
            return number, cells
        widest = max(widest, len(titles))
    return None


def _table(place: str, header: NumberedRow, rows: Iterator[NumberedRow], separator: str | None) -> Table:
    """A workbook has no separator. Columns with no title count only where they hold something."""
    start, titles = header
    columns = [Column(position, str(title)) for position, title in enumerate(titles, 1)]

    def records() -> Iterator[Record]:
        for number, cells in rows:
            if number <= start or not _width(cells) or cells == titles:  # joined files repeat their header
                continue
            record = Record(number, f"{place} {number}")
            for position, (column, cell) in enumerate(itertools.zip_longest(columns, cells, fillvalue=None), 1):
                if (column and column.title.strip()) or (cell and cell.strip()):
                    record.cells[column or Column(position, "")] = cell or ""
            if separator and _width(cells[len(columns) :]):
                record.fault = f"It has more cells than the header. Put text that has a {separator!r} in quotes."
            yield record

    return Table([column for column in columns if column.title.strip()], records(), separator)
