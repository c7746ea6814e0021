"""The input's columns and rows with the answers beside them, as CSV, TSV, xlsx or a JSON list.

Such a file cannot be appended to, so it is written whole from the journal. A digest of it is kept, by which a later
run knows that nobody has edited it, and so that it may be replaced.
"""

import contextlib
import csv
import hashlib
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from dotspec.cli import terminal
from dotspec.cli.batch.journal import Journal, read_results
from dotspec.errors import RequestError
from dotspec.inputs.record import Column, as_text, folded
from dotspec.inputs.tables import SheetCell
from dotspec.locks import replacing

SUFFIXES = (".csv", ".tsv", ".xlsx", ".json")
SHEET_ROWS = 1_048_576
CELL_CHARACTERS = 32_767

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
_NUMBER = re.compile(r"\s*[+-]?\d[\d.,]*%?\s*")
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def claim(out: Path, journal: Path) -> None:
    """Refuse to replace a file that batch did not write as it is now."""
    if not out.exists() or not out.stat().st_size or _sha256(out) in _known_digests(out):
        return
    with contextlib.suppress(RequestError):
        if not journal.exists() and sum(True for _ in read_results(out)):
            out.rename(journal)  # the first release wrote JSON Lines under any suffix
            return
    raise RequestError(f"{out} was not written by batch, or has been edited since. Move it, or choose another --out.")


def write(out: Path, journal: Journal, unanswered: str, separator: str | None) -> None:
    """`unanswered` is the finish_reason of a row without a result. `separator` is that of a CSV or TSV input."""
    suffix = out.suffix.lower()
    with replacing(out, like=journal.path) as file, terminal.progress(f"Writing {out}", delay=1) as progress:
        rows = _rows(journal, unanswered, progress)
        if suffix == ".json":
            _write_json(file, journal)
        elif suffix == ".xlsx":
            _write_workbook(file, rows)
        elif suffix == ".tsv":
            _write_csv(file, rows, "\t", inputs_as_they_are=bool(separator))
        else:  # Excel wants semicolons in much of Europe
            _write_csv(file, rows, ";" if separator == ";" else ",", inputs_as_they_are=bool(separator))
        file.flush()
        # Both digests are noted before the file is replaced, so that a kill between the two steps does no harm.
        digests = [_sha256(path) for path in (out, Path(file.name)) if path.exists()]
        with replacing(_digest_file(out)) as noted:
            noted.write("\n".join(digests).encode())


def _rows(journal: Journal, unanswered: str, progress: Callable[[int, int], None]) -> Iterator[list[str]]:
    """The header, then each row."""
    seen: dict[Column, Any] = {}
    for row, _ in journal.rows():
        seen |= row.record.cells
    columns = sorted(seen, key=lambda column: column.position)
    titles = [column.title for column in columns]
    suffixes = itertools.chain([""], (f"_{number}" for number in itertools.count(2)))
    suffix = next(each for each in suffixes if not {f"answer{each}", f"finish_reason{each}"} & set(map(folded, titles)))
    if suffix:
        terminal.note(f"The input has a column answer or finish_reason, so the new ones end in {suffix}.")
    yield [*titles, f"answer{suffix}", f"finish_reason{suffix}"]
    for done, (row, reply) in enumerate(journal.rows()):
        progress(done, journal.count)
        cells = [as_text(row.record.cells.get(column)) for column in columns]
        if reply:
            result = json.loads(reply)
            yield [*cells, result["text"] or as_text(result.get("tool_calls") or None), result["finish_reason"]]
        else:
            yield [*cells, "", "error" if row.record.fault else unanswered]


def _write_json(file: BinaryIO, journal: Journal) -> None:
    file.write(b"[")
    separator = "\n"
    for result in read_results(journal.path):
        file.write(f"{separator}{json.dumps(result)}".encode())
        separator = ",\n"
    file.write(b"\n]\n")


def _write_csv(file: BinaryIO, rows: Iterable[list[str]], separator: str, inputs_as_they_are: bool) -> None:
    """Excel takes a file for UTF-8 only if it starts with a BOM. Cells that come from a CSV file go back unchanged."""
    text = io.TextIOWrapper(file, "utf-8-sig", "backslashreplace", newline="")
    writer = csv.writer(text, delimiter=separator)
    for cells in rows:
        kept = len(cells) - 2 if inputs_as_they_are else 0
        writer.writerow([*cells[:kept], *map(_inert, cells[kept:])])
    text.detach()


def _inert(text: str) -> str:
    """An apostrophe keeps a spreadsheet from running text as a formula. Python 3.10's csv module cannot write NUL."""
    text = text.replace("\0", "\\x00")
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _write_workbook(file: BinaryIO, rows: Iterable[list[str]]) -> None:
    import openpyxl  # slow to import
    from openpyxl.cell import WriteOnlyCell

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("answers")

    def cell(text: str) -> Any:
        if isinstance(text, SheetCell):
            result = WriteOnlyCell(sheet, text.value)
            result.number_format = text.number_format
            return result
        result = WriteOnlyCell(sheet, _NOT_IN_XML.sub(lambda match: f"_x{ord(match[0]):04X}_", text) or None)
        if text:
            result.data_type = "s"  # or openpyxl takes "=..." for a formula
        if _FORMULA.match(text):
            result.quotePrefix = True  # and so would Excel, once the cell is edited
        return result

    for number, cells in enumerate(rows, 1):
        if number > SHEET_ROWS or max(map(len, cells)) > CELL_CHARACTERS:
            sheet.close()
            raise RequestError(
                f"Row {number} does not fit a workbook, which holds {SHEET_ROWS:,} rows and {CELL_CHARACTERS:,} "
                "characters in a cell. Run the command again with a .csv as --out: the answers are kept."
            )
        sheet.append(list(map(cell, cells)))
    book.save(file)


def _digest_file(out: Path) -> Path:
    return out.with_name(f".{out.name}.sha256")


def _known_digests(out: Path) -> list[str]:
    return _digest_file(out).read_text().split() if _digest_file(out).exists() else []


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
