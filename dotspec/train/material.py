"""The user's own prompts and text, as tasks."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Callable, Sequence

from dotspec.errors import RequestError
from dotspec.inputs import read_prompts, read_texts
from dotspec.train.prompts import TrainingTask

Material = str | os.PathLike[str] | Sequence[str] | None  # a file's name, or a list of the texts themselves

# Up to 1,500 characters, which end at a paragraph's end if they can, or else at a line's or a word's.
_PASSAGE = re.compile(r".{1,1500}\Z|.{500,1500}\n\n|.{500,1500}\n|.{500,1500} |.{1500}", re.DOTALL)


def own_tasks(prompts: Material, text: Material) -> list[TrainingTask]:
    questions = _texts("prompts", prompts, lambda path: list(read_prompts(path).values()))
    passages = (passage for whole in _texts("text", text, read_texts) for passage in _PASSAGE.findall(whole))
    tasks = [TrainingTask("ask", question) for question in questions]
    return tasks + [TrainingTask("read", passage) for passage in passages if passage.strip()]


def _texts(name: str, given: Material, read: Callable[[str], list[str]]) -> list[str]:
    if given is None:
        return []
    if given and isinstance(given, str | os.PathLike):
        return read(os.fspath(given))
    if given and isinstance(given, list | tuple) and all(isinstance(each, str) and each.strip() for each in given):
        return list(given)
    raise RequestError(f"{name} must be a file's name, or a list of texts with none of them empty.")


def checksum(tasks: list[TrainingTask]) -> int:
    """Stored held-out chats are named for it, so the text that it is taken of must never change."""
    spelled = (f"Task(kind={task.kind!r}, text={task.text!r}, system=None, follow_up=None)" for task in tasks)
    return zlib.crc32(f"[{', '.join(spelled)}]".encode())
