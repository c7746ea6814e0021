"""`dotspec run`: one prompt, one reply."""

import dataclasses
import os
import stat
import sys
from typing import Annotated, Any

import typer

from dotspec import inputs
from dotspec.cli import flags, session, terminal
from dotspec.cli.arguments import argument
from dotspec.errors import RequestError
from dotspec.results import Chunk, Stats

MOST_PIPED_BYTES = 64 << 20  # far past any context; an endless pipe must not fill the disk


def run(
    model: flags.ModelName,
    prompt: Annotated[str | None, typer.Argument(metavar="PROMPT", help="Piped text is appended to it.")] = None,
    *,
    prompt_file: Annotated[str | None, typer.Option(metavar="FILE", help="Read the prompt from a file.")] = None,
    stdin: Annotated[
        bool | None, typer.Option("--stdin/--no-stdin", help="By default, stdin is read unless it is a terminal.")
    ] = None,
    continue_final_message: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Let the reply go on from this beginning.")
    ] = None,
    raw: flags.Raw = False,
    as_json: flags.AsJson = False,
    recommended: flags.Recommended = None,
    chatting: flags.Chatting,
    loading: flags.Loading,
    generation: flags.Generating,
) -> None:
    """Answer one prompt."""
    templated = flags.given(
        **vars(chatting), chat_template=loading.chat_template, continue_final_message=continue_final_message
    )
    if raw and templated:
        raise typer.BadParameter(f"--{min(templated).replace('_', '-')} needs the chat template.", param_hint="--raw")
    options = generation.options()
    parts = _read_prompt(prompt, prompt_file, stdin)
    text = "".join(parts) if raw else "\n\n".join(filter(None, map(inputs.as_message, parts)))
    if not text:
        raise RequestError("The prompt is empty.")
    request: Any = text
    if not raw:
        request = [*chatting.opening(), {"role": "user", "content": text}]
        options |= chatting.keywords()
    if continue_final_message is not None:
        request.append({"role": "assistant", "content": argument(continue_final_message)})
        options["continue_final_message"] = True

    with session.load(model, **loading.arguments_for(options)) as engine:
        options = session.Defaults(engine, recommended).fill(request, options, seed=session.SEED)
        if as_json:
            with session.showing_prefill(options) as options:
                reply = session.complete(engine, request, options)
            terminal.write_json(dataclasses.asdict(reply))
        else:
            seen: list[Chunk] = []
            session.show_reply(engine, request, options, seen)
            _explain_fallback(seen[-1].stats, options)


def _explain_fallback(stats: Stats | None, options: dict[str, Any]) -> None:
    """Say why the engine chose its last resort, unless `load` has already named a command that mends it."""
    if stats and stats.mode == "lookup" and options.get("drafter") != "lookup" and "run: dotspec" not in stats.reason:
        terminal.note(f"Drafts came from the text itself. {stats.reason}.")


def _read_prompt(prompt: str | None, file: str | None, stdin: bool | None) -> list[str]:
    """The argument or the file, and then what is piped in."""
    if prompt is not None and file is not None:
        raise typer.BadParameter("Give PROMPT or --prompt-file, not both.")
    if "-" in (prompt, file) or file == "/dev/stdin":
        return [_read_stdin()]
    if stdin is None:
        stdin = bool(sys.stdin) and not sys.stdin.isatty()
    if prompt is None and file is None:
        if not stdin:
            raise typer.BadParameter("Give a PROMPT, pipe one in, or use --prompt-file. To talk, use `dotspec chat`.")
        return [_read_stdin()]
    text = argument(prompt or "") if file is None else inputs.read_text(file)
    piped = _read_stdin(" --no-stdin leaves it unread.") if stdin else ""
    if stdin and not piped and sys.stdin and stat.S_ISFIFO(os.fstat(sys.stdin.fileno()).st_mode):
        terminal.note("Nothing came through the pipe, so the prompt stands alone.")
    return [text, piped]


def _read_stdin(advice: str = "") -> str:
    with terminal.waiting_for_stdin(True, advice):
        return inputs.read_text("-", MOST_PIPED_BYTES)
