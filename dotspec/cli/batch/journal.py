"""The results of a batch, as JSON Lines, and which of them answer what is asked now.

Each result is appended to the journal as its reply ends, with a digest of its request. A later run reuses the results
whose digests it asks for again, wherever their rows have moved. The others go to the archive, a file of the same form
that is searched too. So the journal holds only answers to the present input, and no result is ever deleted.

Rows and results are indexed in a temporary database on disk, so memory does not grow with their number.
"""

import contextlib
import hashlib
import itertools
import json
import os
import pickle
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from dotspec.cli import terminal
from dotspec.cli.batch.rows import Row
from dotspec.errors import RequestError
from dotspec.locks import replacing

READ_AHEAD = 1000  # rows of the input at a time

_LINE_START = b'{"id": '
# These change how fast an answer comes, and never the answer.
_SPEED_OPTIONS = ("draft_tokens", "drafter", "draft_vocab", "prediction", "catchup", "cache_salt", "cache_reuse")
_REQUEST = ":model || '-' || digest || '-' || repeat"  # of a row, in SQL; `_request` is the same in Python
_OUTDATED = f"""
    NOT archived
    AND request NOT IN (SELECT request FROM results WHERE archived AND request != '')
    AND request NOT IN (SELECT {_REQUEST} FROM rows)
"""
_SCHEMA = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE rows (position INTEGER PRIMARY KEY, id TEXT, digest TEXT, repeat INTEGER, row BLOB);
    CREATE INDEX rows_by_id ON rows (id);
    CREATE INDEX rows_by_digest ON rows (digest, repeat);
    CREATE TABLE results (request TEXT, id TEXT, line BLOB, archived INTEGER);
    CREATE INDEX results_by_request ON results (request, id);
"""


class Pending(NamedTuple):
    row: Row
    repeat: int  # how many earlier rows ask the very same
    request: str
    unverified: dict[str, Any] | None  # a result with its id from a release that recorded no digest


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=repr).encode()).hexdigest()[:24]


class Journal:
    def __init__(self, path: Path, rows: Iterator[Row], unique_ids: bool) -> None:
        self.path = path
        self.archive = path.with_name(f"{path.name}.earlier")
        self.unread = rows
        self.unique_ids = unique_ids
        self.is_cut_short = False  # an exception has ended `unread` early
        self.model = ""  # a digest, once the journal is started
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
            entries = ((request, name, line, file is not path) for request, name, line in read_results(file))
            self.db.executemany("INSERT INTO results VALUES (?, ?, ?, ?)", entries)
        self.read_more()

    def close(self) -> None:
        self.db.close()

    @contextlib.contextmanager
    def started(self, model: str) -> Iterator[None]:
        """Results can be added inside. Before, outdated ones leave the journal, and after, it is put in order."""
        self.model = model
        if self.path.exists() or self.archive.exists():
            self._read_all()
            self.reused = self._count_in_place() or self._rewrite()
        with self.path.open("ab") as self.file:
            yield
        self._rewrite()

    def pending(self) -> Iterator[Pending]:
        for position in itertools.count(1):
            if position > self.count and not self.read_more():
                return
            query = "SELECT id, digest, repeat, row FROM rows WHERE position = ?"
            name, own, repeat, pickled = self.db.execute(query, [position]).fetchone()
            request = self._request(own, repeat)
            if own and not self._line(request):
                query = "SELECT line FROM results WHERE request = '' AND id = ? ORDER BY rowid DESC"
                old = self.db.execute(query, [name]).fetchone()
                yield Pending(pickle.loads(pickled), repeat, request, old and json.loads(old[0]))

    def add(self, pending: Pending, result: dict[str, Any], is_reused: bool) -> None:
        line = _line_for(pending.row, result | {"request": pending.request})
        self.file.write(line)
        self.file.flush()
        self.db.execute("INSERT INTO results VALUES (?, '', ?, 0)", [pending.request, line])
        self.reused += is_reused
        self.answered += not is_reused
        self.cut += result["finish_reason"] == "length"

    def fail(self, row: Row, problem: object) -> None:
        self.bad += 1
        terminal.error(f"{row.record.where}: {problem}")

    def rows(self) -> Iterator[Row]:
        self._read_all()
        return (pickle.loads(pickled) for (pickled,) in self.db.execute("SELECT row FROM rows ORDER BY position"))

    def results(self) -> Iterator[tuple[Row, dict[str, Any] | None]]:
        """Every row of the input, with its result if it has one."""
        self._read_all()
        for own, repeat, pickled in self.db.execute("SELECT digest, repeat, row FROM rows ORDER BY position"):
            line = self._line(self._request(own, repeat))
            yield pickle.loads(pickled), json.loads(line) if line else None

    def _request(self, own: str, repeat: int) -> str:
        return f"{self.model}-{own}-{repeat}"

    def _line(self, request: str) -> bytes | None:
        found = self.db.execute("SELECT line FROM results WHERE request = ? ORDER BY archived", [request]).fetchone()
        return found[0] if found else None

    def _read_all(self) -> None:
        while self.read_more():
            pass

    def read_more(self) -> bool:
        """Index more rows. Returns whether there were any. A bad row has no digest."""
        before = self.count
        self.is_cut_short = True
        for row in itertools.islice(self.unread, READ_AHEAD):
            name = json.dumps(row.id)
            twin = self.unique_ids and self.db.execute("SELECT row FROM rows WHERE id = ?", [name]).fetchone()
            if twin and not row.fault:
                row.fault = f"Its id, {name}, is also that of {pickle.loads(twin[0]).record.where}."
            if row.fault:
                self.fail(row, row.fault)
            options = sorted((key, value) for key, value in row.options.items() if key not in _SPEED_OPTIONS)
            own = "" if row.fault else digest([row.prompt, options])
            (last,) = self.db.execute("SELECT max(repeat) FROM rows WHERE digest = ?", [own]).fetchone()
            repeat = 0 if last is None else last + 1
            self.db.execute("INSERT INTO rows VALUES (NULL, ?, ?, ?, ?)", [name, own, repeat, pickle.dumps(row)])
            self.count += 1
        self.is_cut_short = False
        return self.count > before

    def _count_in_place(self) -> int:
        """How many results there are, if the journal can go on as it is, as after a plain stop. Otherwise 0."""
        query = f"""SELECT count(*), total(results.id = rows.id AND NOT archived),
            (SELECT count(*) FROM results WHERE NOT archived) FROM rows JOIN results ON request = {_REQUEST}"""
        wanted, in_place, present = self.db.execute(query, {"model": self.model}).fetchone()
        if not present or not wanted == in_place == present:
            return 0
        with self.path.open("rb") as file:
            file.seek(-1, os.SEEK_END)
            return present if file.read() == b"\n" else 0

    def _rewrite(self) -> int:
        """Returns how many results the journal then has. The archive is on disk before they leave the journal."""
        count = 0
        with replacing(self.path) as file:
            for row, result in self.results():
                if result:
                    file.write(_line_for(row, result))
                    count += 1
            lines = self.db.execute(f"SELECT line FROM results WHERE {_OUTDATED}", {"model": self.model})
            self._add_to_archive(line for (line,) in lines)
            self.db.execute(f"UPDATE results SET archived = 1 WHERE {_OUTDATED}", {"model": self.model})
        return count

    def _add_to_archive(self, lines: Iterator[bytes]) -> None:
        if not (first := next(lines, None)):
            return
        with replacing(self.archive, like=self.path) as file:
            file.writelines(line for _, _, line in read_results(self.archive))
            count = sum(bool(file.write(line)) for line in itertools.chain([first], lines))
        terminal.note(f"Earlier results that are not known to answer what is asked now go to {self.archive}: {count}.")


def _line_for(row: Row, result: dict[str, Any]) -> bytes:
    """A result takes the id and the cells of the row that asks for it."""
    fields = {key: value for key, value in result.items() if key not in ("id", "input")}
    return json.dumps({"id": row.id} | fields | ({"input": row.data} if row.data else {})).encode() + b"\n"


def read_results(path: Path) -> Iterator[tuple[str, str, bytes]]:
    """Each result's request, its id as JSON, and its line. A last line that a crash tore off is skipped."""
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
                yield str(result.get("request", "")), json.dumps(result["id"]), line.rstrip(b"\r\n") + b"\n"
            elif line.strip():
                raise RequestError(f"{path}, line {number}, is not a result of batch. Choose another --out.")
