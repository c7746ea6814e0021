"""Lines from files and pipes, as editors and shells really save them: with a BOM, with CRLF, or in UTF-16."""

import io
import os
import re
import sys
from collections.abc import Iterable, Iterator

from dotspec.errors import RequestError

# Legacy code pages cannot be told apart, and a wrong guess would change the prompt silently.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # the second kind stands for bytes that did not decode


def name_of(path: str) -> str:
    return "Standard input" if path == "-" else path


def read_text(path: str) -> str:
    return "".join(read_lines(path))


def read_lines(path: str) -> Iterator[str]:
    """The lines of a file, or for "-" of stdin, each as soon as it has arrived."""
    return checked_lines(name_of(path), unchecked_lines(path))


def unchecked_lines(path: str) -> Iterator[str]:
    import chardet  # slow to import

    if path == "-" and sys.stdin is None:
        return
    try:
        with open(sys.stdin.fileno() if path == "-" else os.path.expanduser(path), "rb", closefd=path != "-") as file:
            # Repeated, since chardet wants ten bytes to know UTF-16 without a BOM.
            found = chardet.detect(file.peek() * 3, include_encodings=_ENCODINGS, no_match_encoding="utf-8")
            for line in io.TextIOWrapper(file, found["encoding"] or "utf-8", "surrogateescape"):
                yield line.lstrip("\ufeff").removesuffix("\x1a")  # marks of joined files, and DOS's end mark
    except UnicodeError:
        raise RequestError(f"{name_of(path)} is not valid UTF-16 text. Save it as UTF-8.") from None
    except OSError as error:
        raise RequestError(f"Cannot read {name_of(path)}: {error.strerror}.") from None


def checked_lines(name: str, lines: Iterable[str]) -> Iterator[str]:
    return (checked(line, f"{name}, line {number},") for number, line in enumerate(lines, 1))


def checked(text: str, where: str) -> str:
    if match := _NOT_TEXT.search(text):
        raise RequestError(f"{where} is not UTF-8 text: it has the byte {ord(match[0]) & 255:#04x}. Save it as UTF-8.")
    return text
