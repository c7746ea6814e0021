"""The results of a batch, as JSON Lines, and which of them answer what is asked now.

Each result is appended to the journal as its reply ends, with a digest of its request. A later run reuses the results
whose requests it makes again, wherever their rows have moved. The others go to the archive, a file of the same form
that is searched too. So the journal holds only answers to the present input, and no result is ever deleted.

Rows and results are indexed in a temporary database on disk, so memory does not grow with their number.
"""

import contextlib
import hashlib
import itertools
import json
import pickle
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from dotspec.cli import terminal
from dotspec.cli.batch.rows import Row
from dotspec.errors import RequestError
from dotspec.locks import replacing

ROWS_AT_A_TIME = 1000

Result = dict[str, Any]

_LINE_START = b'{"id": '
# These change how fast an answer comes, and never the answer.
_SPEED_OPTIONS = ("draft_tokens", "drafter", "draft_vocab", "prediction", "catchup", "cache_salt", "cache_reuse")
# A line of the journal is an id, a reply and an input, each kept as JSON. A bad row's digest and request are NULL.
_SCHEMA = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE rows (position INTEGER PRIMARY KEY, id, digest, repeat, request, input, row);
    CREATE INDEX rows_by_id ON rows (id);
    CREATE INDEX rows_by_digest ON rows (digest, repeat);
    CREATE TABLE results (request, id, reply, input, archived);
    CREATE INDEX results_by_request ON results (request, id);
    CREATE VIEW answers AS SELECT *,
        (SELECT reply FROM results WHERE request = rows.request ORDER BY archived) AS reply FROM rows;
"""
_NEXT_PENDING = """
    SELECT position, row, repeat, request,
        (SELECT reply FROM results WHERE request = '' AND id = answers.id ORDER BY rowid DESC)
    FROM answers WHERE position > ? AND request NOTNULL AND reply ISNULL ORDER BY position LIMIT 1
"""
_OUTDATED = """
    SELECT id, reply, input FROM results WHERE NOT archived
    AND request NOT IN (SELECT request FROM rows WHERE request NOTNULL)
    AND id || reply NOT IN (SELECT id || reply FROM results WHERE archived)
"""


class Pending(NamedTuple):
    row: Row
    repeat: int  # how many earlier rows ask the very same
    request: str
    unverified: Result | None  # a result of format 1 with the row's id; that format records no request


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=repr).encode()).hexdigest()[:24]


class Journal:
    def __init__(self, path: Path, rows: Iterator[Row], unique_ids: bool) -> None:
        """A file that holds anything but results is refused now."""
        self.path = path
        self.archive = path.with_name(f"{path.name}.earlier")
        self.unread = rows
        self.unique_ids = unique_ids
        self.has_all_rows = False
        self.count = 0  # of the rows read so far
        self.answered = 0
        self.reused = 0
        self.bad = 0
        self.cut = 0  # answers that reached their limit
        self.db = sqlite3.connect("")
        self.db.executescript(_SCHEMA)
        if path.exists() and path.stat().st_size > 10**7:
            terminal.note(f"Matching the results in {path} to the input.")
        for file in (self.archive, path):
            for result in read_results(file):
                self._index_result(result, archived=file is self.archive)

    def close(self) -> None:
        self.db.close()

    @contextlib.contextmanager
    def started(self, model_digest: str) -> Iterator[None]:
        """Results can be added inside. Before, outdated ones leave the journal, and after, it is put in order."""
        self.model_digest = model_digest
        if self.path.exists() or self.archive.exists():
            while not self.has_all_rows:
                self.read_more()
            self._archive_outdated()
            self.reused = self._rewrite()
        with self.path.open("ab") as self.file:
            yield
        self._rewrite()

    def read_more(self) -> None:
        before = self.count
        for row in itertools.islice(self.unread, ROWS_AT_A_TIME):
            self._index_row(row)
            self.count += 1
        self.has_all_rows = self.count - before < ROWS_AT_A_TIME

    def pending(self) -> Iterator[Pending]:
        """The good rows that have no result yet."""
        position = 0
        while (found := self.db.execute(_NEXT_PENDING, [position]).fetchone()) or not self.has_all_rows:
            if found:
                position, row, repeat, request, unverified = found
                yield Pending(pickle.loads(row), repeat, request, unverified and json.loads(unverified))
            else:
                self.read_more()

    def add(self, pending: Pending, reply: Result) -> None:
        result = reply | {"id": pending.row.id, "request": pending.request, "input": pending.row.data}
        self.file.write(self._index_result(result, archived=False))
        self.file.flush()
        if pending.unverified and pending.unverified.items() <= reply.items():
            self.reused += 1
        else:
            self.answered += 1
        self.cut += reply["finish_reason"] == "length"

    def fail(self, row: Row, problem: object) -> None:
        self.bad += 1
        terminal.error(f"{row.record.where}: {problem}")

    def rows(self) -> Iterator[tuple[Row, str | None]]:
        """Every row of the input, with its reply as JSON if it has one."""
        for row, reply in self.db.execute("SELECT row, reply FROM answers ORDER BY position"):
            yield pickle.loads(row), reply

    def _index_result(self, result: Result, archived: bool) -> bytes:
        """Returns its line."""
        reply = {key: value for key, value in result.items() if key not in ("id", "input")}
        parts = json.dumps(result["id"]), json.dumps(reply), json.dumps(result.get("input", {}))
        self.db.execute("INSERT INTO results VALUES (?, ?, ?, ?, ?)", [str(reply.get("request", "")), *parts, archived])
        return _line(*parts)

    def _index_row(self, row: Row) -> None:
        row_id = json.dumps(row.id)
        twin = self.unique_ids and self.db.execute("SELECT row FROM rows WHERE id = ?", [row_id]).fetchone()
        if twin and not row.record.fault:
            row.record.fault = f"Its id, {row_id}, is also that of {pickle.loads(twin[0]).record.where}."
        asked = repeat = request = None
        if row.record.fault:
            self.fail(row, row.record.fault)
        else:
            asked = digest([row.prompt, sorted(item for item in row.options.items() if item[0] not in _SPEED_OPTIONS)])
            query = "SELECT coalesce(max(repeat) + 1, 0) FROM rows WHERE digest = ?"
            (repeat,) = self.db.execute(query, [asked]).fetchone()
            request = f"{self.model_digest}-{asked}-{repeat}"
        values = row_id, asked, repeat, request, json.dumps(row.data), pickle.dumps(row)
        self.db.execute("INSERT INTO rows VALUES (NULL, ?, ?, ?, ?, ?, ?)", values)

    def _archive_outdated(self) -> None:
        outdated = self.db.execute(_OUTDATED)
        if first := outdated.fetchone():
            archived = self.db.execute("SELECT id, reply, input FROM results WHERE archived")
            with replacing(self.archive, like=self.path) as file:
                file.writelines(itertools.starmap(_line, itertools.chain(archived, [first], outdated)))
            terminal.note(f"Earlier results that are not known to answer what is asked now go to {self.archive}.")

    def _rewrite(self) -> int:
        """A reply takes the id and the input of the row that asks for it. Returns how many there are."""
        count = 0
        with replacing(self.path) as file:
            for parts in self.db.execute("SELECT id, reply, input FROM answers WHERE reply NOTNULL ORDER BY position"):
                file.write(_line(*parts))
                count += 1
        return count


def _line(row_id: str, reply: str, data: str) -> bytes:
    end = "" if data == "{}" else f', "input": {data}'
    return f'{{"id": {row_id}, {reply[1:-1]}{end}}}\n'.encode()


def read_results(path: Path) -> Iterator[Result]:
    """A last line that a crash tore off is skipped."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                result = json.loads(line)
            except (ValueError, RecursionError):
                if not line.endswith(b"\n") and _LINE_START.startswith(line[: len(_LINE_START)]):
                    return
                result = None
            if isinstance(result, dict) and {"id", "finish_reason"} <= result.keys():
                yield result
            elif line.strip():
                raise RequestError(f"{path}, line {number}, is not a result of batch. Choose another --out.")
