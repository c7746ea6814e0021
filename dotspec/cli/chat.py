"""`dotspec chat`: a conversation, typed at a terminal or piped in with a message on each line."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from dotspec import inputs
from dotspec.cli import flags, session, terminal
from dotspec.errors import ContextError, RequestError
from dotspec.results import Chunk

if TYPE_CHECKING:
    from dotspec.engine import Engine

HELP = "Ctrl-C stops a reply, /clear starts afresh, and /exit or Ctrl-D leaves. End a line with \\ to go on."


def chat(
    model: flags.Model,
    *,
    recommended: flags.Recommended = None,
    chatting: flags.Chatting,
    loading: flags.Loading,
    generation: flags.Generation,
) -> None:
    """Talk with a model."""
    options = generation.options() | chatting.keywords()
    typed = bool(sys.stdin and sys.stdin.isatty())
    with session.load(model, **loading.arguments()) as engine:
        options = session.with_recommended(engine, options, typed if recommended is None else recommended)
        history = chatting.opening()
        if typed:
            terminal.note(HELP)
        for text in _messages(_typed_lines() if typed else inputs.read_lines("-")):
            if text in ("/exit", "/quit"):
                break
            if text == "/clear":
                history = chatting.opening()
                terminal.note("The conversation starts afresh.")
            elif text == "/help":
                terminal.note(HELP)
            else:
                history = _turn(engine, history, text, options, typed)


def _turn(
    engine: "Engine", history: list[dict[str, Any]], text: str, options: dict[str, Any], typed: bool
) -> list[dict[str, Any]]:
    """The history after one more turn. At a terminal, a stopped or refused turn does not end the chat."""
    question = {"role": "user", "content": text}
    seen: list[Chunk] = []
    try:
        asked = _with_room(engine, [*history, question], options)
        chunks = engine.stream(asked, **options)
        if dropped := (len(history) + 1 - len(asked)) // 2:
            terminal.note(f"The context is full, so the oldest turns are dropped: {dropped} of {len(history) // 2}.")
        session.show_reply(engine, chunks, seen)
    except KeyboardInterrupt:
        if not typed:
            raise
        terminal.note("[stopped]")
    except RequestError as error:
        if not typed:
            raise
        terminal.error(f"{error} That message was left out.")
        return history
    answer = {"role": "assistant", "content": "".join(chunk.text for chunk in seen)}
    if reasoning := "".join(chunk.reasoning for chunk in seen):
        answer["reasoning_content"] = reasoning
    return [*asked, answer] if seen else history


def _with_room(engine: "Engine", messages: list[dict[str, Any]], options: dict[str, Any]) -> list[dict[str, Any]]:
    """The messages, less their oldest turns if the reply would lack room. A system message stays.

    After a drop the whole prompt must be read again, so enough goes that the next turns fit too.
    """
    context, first = engine.model.context, int(messages[0]["role"] == "system")
    limit = context - max(1, min(options.get("max_tokens", context), context // 4))

    def exceeds(count: int) -> bool:
        try:
            return len(engine.render(messages, **options | {"max_prompt_tokens": context})) > count
        except ContextError:
            return True

    wanted = limit
    while (turns := (len(messages) - first) // 2) and exceeds(wanted if turns > 1 else limit):
        messages, wanted = messages[:first] + messages[first + 2 :], context // 2
    return messages


def _messages(lines: Iterator[str]) -> Iterator[str]:
    """A message is a line, or several that are joined by a backslash at their ends."""
    text = ""
    for line in lines:
        text += line.removesuffix("\n")
        if text.endswith("\\"):
            text = text[:-1] + "\n"
            continue
        if text.strip():
            yield inputs.as_message(text)
        text = ""
    if text.strip():
        yield inputs.as_message(text)


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):  # Windows has none, and its console edits lines itself
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines make one message
    while True:
        try:
            if sys.stdout.isatty():
                yield input("> ")
            else:  # keep the prompt out of a saved transcript
                print("> ", end="", file=sys.stderr, flush=True)
                yield input()
        except EOFError:
            terminal.note("")
            return
        except KeyboardInterrupt:
            terminal.note("")  # the shell's prompt gets a line of its own
            raise
