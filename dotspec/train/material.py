"""The user's own prompts and text, as tasks."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from dotspec.errors import RequestError
from dotspec.inputs import read_prompts, read_text
from dotspec.train.prompts import Task

Material = str | os.PathLike[str] | Sequence[str] | None  # a file's name, or a list of the texts themselves

# Up to 1,500 characters, which end at a paragraph's end if they can, or else at a line's or a word's.
_PASSAGE = re.compile(r".{1,1500}\Z|.{500,1500}\n\n|.{500,1500}\n|.{500,1500} |.{1500}", re.DOTALL)


def own_tasks(prompts: Material, text: Material) -> list[Task]:
    if prompts and isinstance(prompts, str | os.PathLike):
        prompts = list(read_prompts(os.fspath(prompts)).values())
    if text and isinstance(text, str | os.PathLike):
        name, text = os.fspath(text), [read_text(os.fspath(text))]
        if not text[0].strip():
            raise RequestError(f"{name} is empty, so there is no text to learn. Give another file, or leave it out.")
    for name, given in ("prompts", prompts), ("text", text):
        is_list = isinstance(given, list | tuple) and given
        if given is not None and not (is_list and all(isinstance(each, str) and each.strip() for each in given)):
            raise RequestError(f"{name} must be a file's name, or a list of texts with none of them empty.")
    passages = (passage for whole in text or () for passage in _PASSAGE.findall(whole))
    return [Task("ask", prompt) for prompt in prompts or ()] + [Task("read", each) for each in passages if each.strip()]
