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
from dotspec.results import Chunk


def run(
    model: flags.Model,
    prompt: Annotated[str | None, typer.Argument(metavar="PROMPT", help="Leave out, or give -, to read stdin.")] = None,
    *,
    prompt_file: Annotated[str | None, typer.Option(metavar="FILE", help="Read the prompt from a file.")] = None,
    stdin: Annotated[bool, typer.Option("--stdin", help="Append what is piped in to the prompt.")] = False,
    continue_final_message: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Let the reply go on from this beginning.")
    ] = None,
    raw: flags.Raw = False,
    as_json: flags.Json = False,
    recommended: flags.Recommended = None,
    chatting: flags.Chatting,
    loading: flags.Loading,
    generation: flags.Generation,
) -> None:
    """Answer one prompt."""
    templated = flags.given(
        **vars(chatting), chat_template=loading.chat_template, continue_final_message=continue_final_message
    )
    if raw and templated:
        raise typer.BadParameter(f"--{min(templated).replace('_', '-')} needs the chat template.", param_hint="--raw")
    options, text = generation.options(), _read_prompt(prompt, prompt_file, stdin, raw)
    request: Any = text
    if not raw:
        request = [*chatting.opening(), {"role": "user", "content": inputs.as_message(text)}]
        options |= chatting.keywords()
    if continue_final_message is not None:
        request.append({"role": "assistant", "content": argument(continue_final_message)})
        options["continue_final_message"] = True
    if not (text if raw else text.strip()):
        raise RequestError("The prompt is empty.")

    with session.load(model, **loading.arguments()) as engine:
        options = session.with_recommended(engine, options, recommended)
        if as_json:
            reply = engine.generate(request, **options) if raw else engine.chat(request, **options)
            terminal.write_json(dataclasses.asdict(reply))
        else:
            seen: list[Chunk] = []
            session.show_reply(engine, engine.stream(request, **options), seen)
            session.explain_fallback(seen[-1].stats, options)


def _read_prompt(prompt: str | None, file: str | None, append_stdin: bool, raw: bool) -> str:
    if prompt is not None and file is not None:
        raise typer.BadParameter("Give PROMPT or --prompt-file, not both.")
    if prompt is None and file is None and not append_stdin and sys.stdin and sys.stdin.isatty():
        raise typer.BadParameter("Give a PROMPT, pipe one in, or use --prompt-file. To talk, use `dotspec chat`.")
    if prompt in (None, "-") and file in (None, "-"):
        return inputs.read_text("-")
    text = inputs.read_text(file) if file is not None else argument(prompt or "")
    if append_stdin:
        piped = inputs.read_text("-")
        return text + piped if raw else f"{inputs.as_message(text)}\n\n{inputs.as_message(piped)}"
    if _stdin_is_fed() and file != "/dev/stdin":
        terminal.note("Standard input was not read. --stdin appends it to the prompt.")
    return text


def _stdin_is_fed() -> bool:
    """Told without reading, which could wait for ever, or take the input of a loop around this command."""
    try:
        status = os.fstat(sys.stdin.fileno())
    except (AttributeError, OSError, ValueError):  # closed, or not a real file
        return False
    return stat.S_ISFIFO(status.st_mode) or (stat.S_ISREG(status.st_mode) and status.st_size > 0)
