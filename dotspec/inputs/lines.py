"""Text from files and pipes, as editors, shells and spreadsheets really save it. chardet names the encoding."""

import contextlib
import io
import itertools
import logging
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from typing import IO

from dotspec.errors import RequestError

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_WESTERN = "cp1252"
# These are refused, as a short sample cannot tell them apart. They are candidates so that none passes for the Western.
_OTHER_CODE_PAGES = "cp1250 cp1251 cp1253 cp1254 cp1255 cp1256 cp1257 cp874 cp932 cp949 gb18030 big5 mac-roman"
_UNDECODED = re.compile("[\udc80-\udcff]")  # these stand for bytes that did not decode
_BLOCK = 1 << 16
_SAMPLE_LINES = 1000
_NEAR_TIE = 0.9  # of chardet's best score. English with one accent scores alike in several code pages.


def display_name(path: str) -> str:
    return "Standard input" if path == "-" else path


def read_text(path: str, limit: int = sys.maxsize) -> str:
    """All of a file, or for "-" of stdin. A pipe that sends more than `limit` bytes is refused."""
    with open_seekable(path, limit) as file:
        return "".join(Lines(display_name(path), file))


def read_lines(path: str) -> Iterator[str]:
    """Each line as soon as it has arrived."""
    with _open(path) as file:
        yield from Lines(display_name(path), file)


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
                    raise RequestError(f"{display_name(path)} is longer than {limit:,} bytes, which no model can read.")
            yield copy


def _open(path: str) -> io.BufferedReader:
    try:
        if path == "-":
            return open(sys.stdin.fileno(), "rb", closefd=False) if sys.stdin else open(os.devnull, "rb")
        return open(os.path.expanduser(path), "rb")
    except OSError as error:
        raise RequestError(f"Cannot read {display_name(path)}: {error.strerror}.") from None


class Lines:
    """A file's lines, from its start each time."""

    def __init__(self, name: str, file: IO[bytes], *, unicode_only: bool = False) -> None:
        self.name = name
        encoding = _encoding(_sample(file), unicode_only)
        if encoding == _WESTERN:
            logging.getLogger("dotspec").info(f"{name} is not UTF-8, and is read as Windows-1252.")
        self.text = io.TextIOWrapper(file, encoding, "surrogateescape")

    def __iter__(self) -> Iterator[str]:
        return (checked(line, f"{self.name}, line {number},") for number, line in enumerate(self.unchecked(), 1))

    def unchecked(self) -> Iterator[str]:
        """With the bytes that do not decode left in them, for `checked` to find."""
        if self.text.seekable():
            self.text.seek(0)
        try:
            for line in self.text:
                yield line.lstrip("\ufeff").removesuffix("\x1a")  # marks of joined files, and DOS's end mark
        except UnicodeError:
            raise RequestError(f"{self.name} is not valid UTF-16 text. Save it as UTF-8.") from None


def _sample(file: IO[bytes]) -> bytes:
    """The lines that are more than ASCII, however far in. Of a pipe, only what has arrived."""
    if isinstance(file, io.BufferedReader) and not file.seekable():
        return file.peek()
    file.seek(0)
    start = file.read(_BLOCK)
    if b"\0" in start:  # UTF-16, whose lines do not end at a single byte
        return start
    file.seek(0)
    return b"".join(itertools.islice((line for line in file if not line.isascii()), _SAMPLE_LINES))


def _encoding(sample: bytes, unicode_only: bool) -> str:
    """What is neither Unicode nor Western is read as UTF-8, so that each line with another byte is refused."""
    import chardet  # slow to import

    candidates = _UNICODE if unicode_only else (*_UNICODE, _WESTERN, *_OTHER_CODE_PAGES.split())
    ranked = chardet.detect_all(
        sample, ignore_threshold=True, include_encodings=candidates, no_match_encoding=None, compat_names=False
    )
    best = ranked[0]
    if best["encoding"] in _UNICODE:
        return best["encoding"]
    if sample.isascii() or any(map(_is_utf8, sample.splitlines())):
        return "utf-8"
    likely = (each["encoding"] for each in ranked if each["confidence"] >= _NEAR_TIE * best["confidence"])
    readings = {sample.decode(encoding, "replace") for encoding in filter(None, likely)}
    return _WESTERN if sample.decode(_WESTERN, "replace") in readings else "utf-8"


def _is_utf8(line: bytes) -> bool:
    """One such line in a file of another encoding means that two files were joined."""
    return not line.isascii() and line.decode(errors="ignore").encode() == line


def checked(text: str, where: str) -> str:
    if "\0" in text:
        raise RequestError(f"{where} has a NUL, the byte 0x00, which text does not. Remove it, or save it as UTF-8.")
    if match := _UNDECODED.search(text):
        raise RequestError(f"{where} is not UTF-8 text: it has the byte {ord(match[0]) & 255:#04x}. Save it as UTF-8.")
    return text
