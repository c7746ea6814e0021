"""`dotspec batch`: a file of prompts in, and a line of JSON for each out.

The output is also the record of progress. A result is appended as its reply ends, and a later run skips the ids that
it finds there.
"""

import contextlib
import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dotspec.cli import flags, session, terminal
from dotspec.errors import DotspecError, OutOfMemoryError, RequestError
from dotspec.inputs import Entry, as_message, read_entries
from dotspec.results import Completion

if TYPE_CHECKING:
    from dotspec.engine import Engine

_LINE_START = b'{"id": '


def batch(
    model: flags.Model,
    file: Annotated[str, typer.Argument(metavar="FILE", help="JSON Lines, a table, or a prompt on each line.")],
    *,
    out: Annotated[str, typer.Option(metavar="OUT.jsonl", help="Results go here. If it exists, the run resumes.")],
    parallel: Annotated[int, typer.Option(min=1, max=256, help="Replies that share each pass.")] = 8,
    raw: flags.Raw = False,
    recommended: flags.Recommended = None,
    chatting: flags.Chatting,
    loading: flags.Loading,
    generation: flags.Generation,
) -> None:
    """Answer a file of prompts. A run that was stopped goes on where it was."""
    options, entries, path = generation.options(), read_entries(file), Path(out).expanduser()
    done, failed = _finished_ids(path), []

    def report(entry: Entry, error: DotspecError) -> None:
        failed.append(entry)
        terminal.error(f"{entry.where}: {error}")

    waiting, places = [], dict[str, Entry]()
    for entry in entries:
        try:
            fields = entry.fields()
            name = entry.number if (given := fields.pop("id", None)) is None else given
            if (first := places.setdefault(json.dumps(name), entry)) is not entry:
                raise RequestError(f"Its id, {json.dumps(name)}, is also that of {first.where}.")
            if json.dumps(name) not in done:
                waiting.append((entry, name, fields))
        except RequestError as error:
            report(entry, error)
    earlier = len(entries) - len(waiting) - len(failed)

    with contextlib.ExitStack() as stack:
        results = stack.enter_context(path.open("ab"))
        engine, pool = stack.enter_context(session.load(model, **loading.arguments())), ThreadPoolExecutor(parallel)
        stack.callback(pool.shutdown, wait=False, cancel_futures=True)  # closing the engine ends those under way
        options = session.with_recommended(engine, options, recommended)
        jobs = {pool.submit(_answer, engine, fields, options, chatting, raw): (e, name) for e, name, fields in waiting}
        with terminal.progress(f"Answering {len(waiting)} of {len(entries)} prompts") as progress:
            progress(0, len(waiting))
            for count, job in enumerate(as_completed(jobs), 1):
                entry, name = jobs.pop(job)
                try:
                    results.write(json.dumps({"id": name} | dataclasses.asdict(job.result())).encode() + b"\n")
                    results.flush()
                except (RequestError, OutOfMemoryError) as error:
                    report(entry, error)
                progress(count, len(waiting))
    terminal.note(
        f"{out}: {len(entries) - earlier - len(failed)} answered, {earlier} there already, {len(failed)} bad."
    )
    if failed:
        raise typer.Exit(1)


def _answer(
    engine: "Engine", fields: dict[str, Any], options: dict[str, Any], chatting: flags.Chatting, raw: bool
) -> Completion:
    """The line's own options win over the flags."""
    prompt, messages = fields.pop("prompt", None), fields.pop("messages", None)
    if prompt is not None and messages is not None:
        raise RequestError('It has both "prompt" and "messages". Give one.')
    if "self" in fields:  # the one name that the engine would not get to refuse
        raise RequestError("Unknown option 'self'.")
    options = options | flags.given(**fields)
    if messages is None and raw:
        return engine.generate(prompt, **options)
    if messages is None:
        messages = [*chatting.opening(), {"role": "user", "content": as_message(prompt)}]
    return engine.chat(messages, **chatting.keywords() | options)


def _finished_ids(path: Path) -> set[str]:
    """As JSON. A last line that a crash tore off is removed, and a file of any other kind is left alone."""
    if not path.is_file():
        return set()
    ids, line = set[str](), b""
    with path.open("r+b") as file:
        for number, line in enumerate(file, 1):
            try:
                result = json.loads(line)
            except (ValueError, RecursionError):
                if not line.endswith(b"\n") and _LINE_START.startswith(line[: len(_LINE_START)]):
                    file.truncate(file.tell() - len(line))
                    return ids
                result = None
            if isinstance(result, dict) and {"id", "finish_reason"} <= result.keys():
                ids.add(json.dumps(result["id"]))
            elif line.strip():
                raise RequestError(f"{path}, line {number}, is not a result of batch. Choose another --out.")
        if line and not line.endswith(b"\n"):
            file.write(b"\n")
    return ids
