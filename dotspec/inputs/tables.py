"""Tables: CSV and TSV through the csv module, and xlsx through openpyxl.

Nothing is guessed from the look of the data. The caller says which column titles it needs, and the header is the row
that has one of them. That settles the separator, the sheet and any title rows above the table.
"""

import csv
import datetime
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

from dotspec.errors import RequestError
from dotspec.inputs.lines import Lines
from dotspec.inputs.record import Column, InputFile, Record, folded, no_prompts, quoted

SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # for a table of one column, whose commas a spreadsheet need not have quoted
_HEADER_ROWS = 20  # the header is among the first so many

NumberedRow = tuple[int, list[str]]  # its number, and its cells


class NoHeader(RequestError):
    """No row has a title that is needed."""

    titles: list[str]  # of the row that looks most like a header


class SheetCell(str):
    """A workbook's number or date as text, with what is needed to write it back unchanged."""

    value: Any
    number_format: str


def read_csv(lines: Lines, needed: Sequence[str]) -> InputFile:
    csv.field_size_limit(2**31 - 1)  # a prompt may be a whole document
    start = list(itertools.islice(lines, _HEADER_ROWS * 10))
    tops = {
        separator: _top(enumerate(csv.reader(start, delimiter=separator, skipinitialspace=True)))
        for separator in _NO_SEPARATOR + SEPARATORS
    }
    places = {separator: place for separator in tops if (place := _find_header(tops[separator], needed)) is not None}
    if not places:
        raise _no_header(lines.name, needed, [row for top in tops.values() for row in top[:1]])
    separator = min(places, key=places.__getitem__)
    # A cell keeps its leading spaces, unless the file was typed by hand with a space before a quoted cell.
    padding = re.compile(f'{re.escape(separator)} +"(?!")')
    is_padded = any(map(padding.search, lines))

    def rows() -> Iterator[NumberedRow]:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=is_padded, strict=True)
        number = 1
        try:
            for cells in reader:
                yield number, cells
                number = reader.line_num + 1
        except csv.Error:
            raise RequestError(
                f"{lines.name}, line {number}, has a quote that does not end with its cell. "
                'Put the whole cell in quotes, and write each quote inside it as "".'
            ) from None

    for _ in rows():  # after a stray quote no row can be trusted, so that is found before any is used
        pass
    return _table(lines.name, rows(), places[separator], separator)


def read_workbook(name: str, file: IO[bytes], needed: Sequence[str], sheet: str | None) -> InputFile:
    sheets = _open_sheets(name, file, results=False)
    if sheet is not None and sheet not in sheets:
        raise RequestError(f"{name} has no sheet {sheet!r}. It has {', '.join(map(repr, sheets))}.")
    titles = [title for title in sheets if sheets[title].sheet_state == "visible"] if sheet is None else [sheet]
    tops = {title: _top(_sheet_rows(name, file, sheets[title])) for title in titles}
    places = {title: place for title in tops if (place := _find_header(tops[title], needed)) is not None}
    if not places:
        raise _no_header(name, needed, [row for top in tops.values() for row in top])
    if len(places) > 1:
        raise RequestError(f"{name} has such a table on {' and '.join(map(repr, places))}. Choose one with --sheet.")
    ((title, place),) = places.items()
    return _table(name, _sheet_rows(name, file, sheets[title]), place, None)


def _open_sheets(name: str, file: IO[bytes], *, results: bool) -> dict[str, Any]:
    """openpyxl gives either the formulas or their stored results."""
    import openpyxl  # slow to import

    warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions, which are not read
    try:
        book = openpyxl.load_workbook(file, read_only=True, data_only=results)
    except Exception as error:  # from zipfile, the XML parser or openpyxl itself
        raise _damaged(name, error) from None
    sheets: dict[str, Any] = {sheet.title: sheet for sheet in book.worksheets}
    for sheet in sheets.values():
        sheet.reset_dimensions()  # some programs record a wrong size
    return sheets


def _sheet_rows(name: str, file: IO[bytes], sheet: Any) -> Iterator[NumberedRow]:
    """A formula gives its result. In a file that no spreadsheet has saved it has none, and stays as its text."""
    results = None
    try:
        for number, cells in enumerate(sheet.iter_rows(), 1):
            if any(cell.data_type == "f" for cell in cells):
                results = results or enumerate(_open_sheets(name, file, results=True)[sheet.title].iter_rows(), 1)
                pairs = zip(cells, next(row for at, row in results if at == number), strict=True)
                cells = [cell if result.value is None and result.data_type == "n" else result for cell, result in pairs]
            yield number, list(map(_sheet_cell, cells))
    except Exception as error:
        raise _damaged(name, error) from None


def _damaged(name: str, error: Exception) -> RequestError:
    return RequestError(f"{name} is not an xlsx workbook, or is damaged or has a password ({error}). Save it again.")


def _sheet_cell(cell: Any) -> str:
    """As the sheet shows it, where that tells more than the value: 0001, 15%, and a date without its midnight."""
    value = getattr(cell.value, "text", cell.value)  # an array formula is an object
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


def _top(rows: Iterable[NumberedRow]) -> list[list[str]]:
    """The first rows that are not empty, without their empty cells."""
    filled = ([cell.strip() for cell in cells if cell.strip()] for _, cells in rows)
    return list(itertools.islice(filter(None, filled), _HEADER_ROWS))


def _find_header(top: list[list[str]], needed: Sequence[str]) -> int | None:
    """Only narrower rows, such as a title, may stand above it. Otherwise it is data that happens to have the word."""
    widest = 0
    for place, cells in enumerate(top):
        titles = list(map(folded, cells))
        if any(title in needed for title in titles) and (len(titles) > widest or titles == ["prompt"]):
            return place
        widest = max(widest, len(titles))
    return None


def _no_header(name: str, needed: Sequence[str], rows: list[list[str]]) -> RequestError:
    if not rows:
        return no_prompts(name)
    titles = max(rows, key=len)
    error = NoHeader(f'{name} has no column "{needed[0]}". It starts with {quoted(titles)}.')
    error.titles = titles
    return error


def _table(name: str, rows: Iterator[NumberedRow], header_place: int, separator: str | None) -> InputFile:
    """A workbook has no separator. Columns with no title count only where they hold something."""
    rows = (row for row in rows if "".join(row[1]).strip())
    _, titles = next(itertools.islice(rows, header_place, None))
    columns = [Column(position, str(title)) for position, title in enumerate(titles, 1)]

    def records() -> Iterator[Record]:
        for number, cells in rows:
            if cells == titles:  # joined files repeat their header
                continue
            record = Record(number, f"{name}, {'line' if separator else 'row'} {number}")
            for position, (column, cell) in enumerate(itertools.zip_longest(columns, cells, fillvalue=None), 1):
                if (column and column.title.strip()) or (cell and cell.strip()):
                    record.cells[column or Column(position, "")] = cell or ""
            if separator and "".join(cells[len(columns) :]).strip():
                record.fault = f"It has more cells than the header. Put text that has a {separator!r} in quotes."
            yield record

    return InputFile(name, records(), [column for column in columns if column.title.strip()], separator)
