"""Text from files and pipes, as editors, shells and spreadsheets really save it. chardet names the encoding."""

import contextlib
import io
import logging
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO

from dotspec.errors import RequestError

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_WESTERN = "cp1252"
# A sample can be too short to tell these apart. They are candidates only so that none is taken for the Western one.
_OTHER_SCRIPTS = ("cp1251", "cp1253", "cp1255", "cp1256", "cp874", "cp932", "cp949", "gb18030", "big5")
_UNDECODED = re.compile("[\udc80-\udcff]")  # these stand for bytes that did not decode
_BLOCK = 1 << 16


def name_of(path: str) -> str:
    return "Standard input" if path == "-" else path


def read_text(path: str, limit: int = sys.maxsize) -> str:
    """All of a file, or for "-" of stdin. A pipe that sends more than `limit` bytes is refused."""
    with open_seekable(path, limit) as file:
        return "".join(checked_lines(name_of(path), Lines(name_of(path), file)))


def read_lines(path: str) -> Iterator[str]:
    """Each line as soon as it has arrived."""
    with _open(path) as file:
        yield from checked_lines(name_of(path), Lines(name_of(path), file))


@contextlib.contextmanager
def open_seekable(path: str, limit: int = sys.maxsize) -> Iterator[IO[bytes]]:
    """A pipe is first copied to a temporary file."""
    with _open(path) as file:
        if path != "-" and file.seekable():
            yield file
            return
        with tempfile.TemporaryFile() as copy:
            while block := file.read1(_BLOCK):
                copy.write(block)
                if copy.tell() > limit:
                    raise RequestError(f"{name_of(path)} is longer than {limit:,} bytes, which no model can read.")
            yield copy


def _open(path: str) -> io.BufferedReader:
    try:
        if path == "-":
            return open(sys.stdin.fileno(), "rb", closefd=False) if sys.stdin else open(os.devnull, "rb")
        return open(os.path.expanduser(path), "rb")
    except OSError as error:
        raise RequestError(f"Cannot read {name_of(path)}: {error.strerror}.") from None


class Lines:
    """A file's lines, from its start each time. Bytes that do not decode are left in them for `checked` to find."""

    def __init__(self, name: str, file: IO[bytes], *, unicode_only: bool = False) -> None:
        import chardet  # slow to import

        self.name = name
        candidates = _UNICODE if unicode_only else ("ascii", *_UNICODE, _WESTERN, *_OTHER_SCRIPTS)
        found = chardet.detect(_sample(file), include_encodings=candidates, no_match_encoding=None, compat_names=False)
        encoding = found["encoding"] if found["encoding"] in (*_UNICODE, _WESTERN) else "utf-8"
        if encoding == _WESTERN:
            logging.getLogger("dotspec").info(f"{name} is not UTF-8, and is read as Windows-1252.")
        self.text = io.TextIOWrapper(file, encoding, "surrogateescape")

    def __iter__(self) -> Iterator[str]:
        if self.text.seekable():
            self.text.seek(0)
        try:
            for line in self.text:
                yield line.lstrip("\ufeff").removesuffix("\x1a")  # marks of joined files, and DOS's end mark
        except UnicodeError:
            raise RequestError(f"{self.name} is not valid UTF-16 text. Save it as UTF-8.") from None


def _sample(file: IO[bytes]) -> bytes:
    """The first block that is more than ASCII, however far in. Of a pipe, only what has arrived."""
    if isinstance(file, io.BufferedReader) and not file.seekable():
        return file.peek()
    file.seek(0)
    block = first = file.read(_BLOCK)
    while block and block.isascii() and b"\0" not in first:
        block = file.read(_BLOCK)
    return block + file.readline(_BLOCK) if block else first


def checked_lines(name: str, lines: Iterable[str]) -> Iterator[str]:
    return (checked(line, f"{name}, line {number},") for number, line in enumerate(lines, 1))


def checked(text: str, where: str) -> str:
    if "\0" in text:
        raise RequestError(f"{where} has a NUL, the byte 0x00, which text does not. Remove it, or save it as UTF-8.")
    if match := _UNDECODED.search(text):
        raise RequestError(f"{where} is not UTF-8 text: it has the byte {ord(match[0]) & 255:#04x}. Save it as UTF-8.")
    return text
