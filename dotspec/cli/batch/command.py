"""The command itself: the checks, then a few requests at a time until every row has its result."""

import contextlib
import dataclasses
import os
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dotspec.cli import flags, session, terminal
from dotspec.cli.arguments import text_or_file
from dotspec.cli.batch import table
from dotspec.cli.batch.journal import Journal, Pending, Result, digest
from dotspec.cli.batch.rows import Recipe
from dotspec.errors import DotspecError, RequestError
from dotspec.inputs.reader import UNSUPPORTED
from dotspec.inputs.record import folded
from dotspec.inputs.template import PromptTemplate
from dotspec.locks import exclusive

if TYPE_CHECKING:
    from dotspec.engine import Engine

_VOCABULARY_KEYS = ("tokenizer.ggml.tokens", "tokenizer.ggml.merges")  # large, and fixed by the weights


def batch(
    model: flags.ModelName,
    file: Annotated[str, typer.Argument(metavar="FILE", help="A table, JSON, or a prompt on each line.")],
    *,
    out: Annotated[str, typer.Option(metavar="FILE", help="A .csv, .tsv, .xlsx, .json or .jsonl file to write.")],
    prompt: Annotated[
        str | None, typer.Option(metavar="TEXT|FILE", help="What to ask for each row, such as 'Classify: {comment}'.")
    ] = None,
    option_column: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="This column sets the option of its name. Repeatable.")
    ] = None,
    sheet: Annotated[str | None, typer.Option(metavar="NAME", help="The sheet of a workbook that has several.")] = None,
    parallel: Annotated[int, typer.Option(min=1, max=256, help="Replies that share each pass.")] = 8,
    raw: flags.Raw = False,
    recommended: flags.Recommended = None,
    chatting: flags.Chatting,
    loading: flags.Loading,
    generation: flags.Generating,
) -> None:
    """Answer each row of a table or file of prompts. The same command goes on after a stop, or after an edit."""
    template = None if prompt is None else PromptTemplate(text_or_file(prompt) or "")
    recipe = Recipe(template, [folded(name) for name in option_column or ()], raw, chatting, generation.options())
    arguments = loading.arguments_for(recipe.options)
    path = _checked_output(out, file)
    is_table = path.suffix.lower() in table.SUFFIXES
    journal_path = path.with_suffix(".journal.jsonl") if is_table else path

    with contextlib.ExitStack() as stack:
        with terminal.waiting_for_stdin(file == "-"):
            source, rows = stack.enter_context(recipe.open(file, sheet))
        stack.enter_context(exclusive(journal_path))
        if is_table:
            table.claim(path, journal_path)
        journal = stack.enter_context(contextlib.closing(Journal(journal_path, rows, unique_ids=not is_table)))
        engine = stack.enter_context(session.load(model, **arguments))
        engine.stream("Hi", **recipe.options).close()  # checks the flags once, and runs nothing
        defaults = session.Defaults(engine, recommended)
        try:
            with journal.started(_model_digest(engine, arguments, recommended)):
                _answer_all(journal, lambda pending: _answer(engine, defaults, pending), parallel)
        except KeyboardInterrupt:
            engine.close()
            terminal.note(f"Stopped. {journal_path} has the answers so far. Run the same command to go on.")
            if is_table and journal.answered and journal.has_all_rows:
                table.write(path, journal, "", source.separator)
            raise
        if is_table:
            table.write(path, journal, "error", source.separator)
    terminal.note(f"{out}: {journal.answered} answered, {journal.reused} there already, {journal.bad} bad.")
    if journal.cut:
        terminal.note(f"Answers that were cut at the limit, and have the finish_reason length: {journal.cut}.")
    if journal.bad:
        raise typer.Exit(1)


def _checked_output(out: str, file: str) -> Path:
    path = Path(out).expanduser()
    if out == "-" or (path.exists() and not path.is_file()):
        raise RequestError(f"--out must name a file, such as answers.csv or answers.jsonl, and {out} is none.")
    if path.suffix.lower() in (*UNSUPPORTED, ".xlsm"):
        raise RequestError(f"batch does not write {path.suffix} files. Choose .csv, .tsv, .xlsx, .json or .jsonl.")
    with contextlib.suppress(OSError):
        if path.samefile(os.path.expanduser(file)):
            raise RequestError(f"{out} is the input. Choose another --out.")
    return path


def _model_digest(engine: "Engine", arguments: dict[str, Any], recommended: bool | None) -> str:
    """Of all but the row that decides an answer. A file's name and place do not, and nor does its drafter."""
    file = engine.model.weights.file
    metadata = {key: value for key, value in file.metadata.items() if key not in _VOCABULARY_KEYS}
    settings = [arguments.get("chat_template"), engine.context, recommended is not False]
    return digest([file.fingerprint(), sorted(metadata.items()), settings])


def _answer_all(journal: Journal, answer: Callable[[Pending], Result], parallel: int) -> None:
    """Only twice `parallel` rows are in memory. The rest of the input is indexed while the first replies run."""
    waiting = journal.pending()
    running: dict[Future[Result], Pending] = {}
    pool = ThreadPoolExecutor(parallel)
    try:
        with terminal.progress("Answering") as progress:
            while True:
                while len(running) < 2 * parallel and (pending := next(waiting, None)):
                    running[pool.submit(answer, pending)] = pending
                if not running:
                    return
                journal.read_more()
                progress(journal.answered + journal.reused + journal.bad, journal.count)
                done, _ = wait(running, None if journal.has_all_rows else 0, FIRST_COMPLETED)
                for job in [job for job in running if job in done]:
                    pending = running.pop(job)
                    try:
                        journal.add(pending, job.result())
                    except DotspecError as error:
                        journal.fail(pending.row, error)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # closing the engine ends those under way


def _answer(engine: "Engine", defaults: session.Defaults, pending: Pending) -> Result:
    """Rows that ask the same get different seeds.

    A result of format 1 is kept only if the model now writes the very same. As the prediction, it makes that quick.
    """
    prompt = pending.row.prompt
    options = defaults.fill(prompt, pending.row.options, seed=session.SEED + pending.repeat)
    earlier = pending.unverified or {}
    if isinstance(earlier.get("text"), str):
        options.setdefault("prediction", earlier["text"])
    reply = dataclasses.asdict(session.complete(engine, prompt, options))
    return reply | earlier if _is_same(earlier, reply) else reply


def _is_same(earlier: Result, reply: Result) -> bool:
    """But for the times, and for any fields that the user has added or cut."""
    match earlier:
        case {"stats": {"prompt_tokens": count}} if count == reply["stats"]["prompt_tokens"]:
            return all(earlier[key] == reply[key] for key in (earlier.keys() & reply.keys()) - {"stats"})
    return False
