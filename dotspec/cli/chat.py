"""`dotspec chat`: a conversation, typed at a terminal or piped in with a message on each line."""

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dotspec import inputs
from dotspec.cli import flags, session, terminal
from dotspec.cli.saved_chat import History, after_system, read_chat, write_chat
from dotspec.errors import ContextError, DotspecError, RequestError
from dotspec.results import Chunk

if TYPE_CHECKING:
    from dotspec.engine import Engine

HELP = """\
/save FILE   Save the conversation; `dotspec chat MODEL --resume FILE` goes on with it
/clear       Start afresh
/exit        Leave, as Ctrl-D does
Ctrl-C       Stop a reply, or clear the line
\\            At the end of a line: go on with the message in the next
//           At the start of a message: send it with one slash"""
_COMMAND = re.compile(r"(/[\w?-]*)(?:\s+(.*))?", re.DOTALL)  # a path such as /usr/bin is none


def chat(
    model: flags.ModelName,
    *,
    resume: Annotated[str | None, typer.Option(metavar="FILE", help="Go on with a chat that /save wrote.")] = None,
    recommended: flags.Recommended = None,
    chatting: flags.Chatting,
    loading: flags.Loading,
    generation: flags.Generating,
) -> None:
    """Talk with a model."""
    options = generation.options() | chatting.keywords()
    history = [] if resume is None else read_chat(resume)
    if chatting.system is not None:
        history = chatting.opening() + after_system(history)
    typed = bool(sys.stdin and sys.stdin.isatty())
    with session.load(model, **loading.arguments_for(options)) as engine:
        conversation = Conversation(engine, session.Defaults(engine, recommended), options, history, resume)
        if resume is not None:
            conversation.recall(typed)
        if typed:
            terminal.note("Type a message, or /help. Ctrl-D leaves.")
        for text in _typed_messages() if typed else _messages(inputs.read_lines("-")):
            command = _COMMAND.fullmatch(text.strip())
            if command and command[1].lower() in ("/exit", "/quit", "/bye"):
                break
            try:
                if command:
                    conversation.obey(command[1].lower(), command[2])
                else:
                    conversation.ask(text.removeprefix("/") if text.startswith("//") else text)
            except KeyboardInterrupt:
                if not typed:
                    raise
                terminal.note("[stopped]")
            except DotspecError as error:  # at a terminal, the conversation must outlast it
                if not typed:
                    raise
                terminal.error(f"{error}{'' if command else ' That message was left out.'}")


class Conversation:
    def __init__(
        self,
        engine: "Engine",
        defaults: session.Defaults,
        options: dict[str, Any],
        history: History,
        file: str | None,
    ) -> None:
        self.engine = engine
        self.defaults = defaults
        self.options = options
        self.messages = after_system(history)  # all of them, which is what /save writes
        self.system = history[: len(history) - len(self.messages)]
        self.start = 0  # of the messages that the model still reads
        self.file = file

    def recall(self, show: bool) -> None:
        """Check a resumed conversation now, and not after the user has typed."""
        try:
            self.engine.render([*self.system, *self.messages, {"role": "user", "content": "Go on."}], **self.options)
        except ContextError:
            pass  # the oldest turns will be dropped
        except RequestError as error:
            raise RequestError(f"Cannot go on with {self.file}. {error}") from None
        terminal.note(f"Going on from {self.file}, which has {len(self.messages)} messages.")
        for message in self.messages[-2:] if show else ():
            terminal.note(f"{'> ' * (message['role'] == 'user')}{message.get('content') or ''}")

    def obey(self, command: str, argument: str | None) -> None:
        if command == "/save":
            file = argument.strip("\"'") if argument else self.file
            if not file:
                raise RequestError("/save needs a file's name, such as /save chat.json")
            write_chat(file, self.system + self.messages)
            self.file = file
            terminal.note(f"Saved {len(self.messages)} messages in {file}.")
        elif command == "/clear":
            self.messages = []
            self.start = 0
            self.file = None
            terminal.note("The conversation starts afresh.")
        elif command in ("/help", "/?"):
            terminal.note(HELP)
        else:
            terminal.note(f"Unknown command {command}, so nothing was sent. /help lists the commands.", "red")

    def ask(self, text: str) -> None:
        """A reply that is stopped stays in the history as far as it got. A refused message does not."""
        messages = [*self.messages, {"role": "user", "content": text}]
        start = self._start_with_room(messages)
        prompt = self.system + messages[start:]
        if start > self.start:
            dropped = sum(message["role"] == "user" for message in messages[:start])
            terminal.note(f"The context is full, so the oldest turns are dropped: {dropped} so far. /save keeps them.")
        seen: list[Chunk] = []
        try:
            session.show_reply(self.engine, prompt, self.defaults.fill(prompt, self.options), seen)
        except DotspecError:
            seen.clear()
            raise
        finally:
            if seen:
                self.messages = [*messages, _as_message(seen)]
                self.start = start

    def _start_with_room(self, messages: History) -> int:
        """Where the prompt must start for the reply to have room. The last turn before the question goes last.

        After a drop the whole prompt needs a new prefill, so enough goes that the next turns fit too.
        """
        context = self.engine.context
        options: dict[str, Any] = self.options | {"max_prompt_tokens": context}
        limit = context - max(1, min(self.options.get("max_tokens", context), context // 4))

        def exceeds(start: int, count: int) -> bool:
            try:
                return len(self.engine.render(self.system + messages[start:], **options)) > count
            except ContextError:
                return True

        start = self.start
        if exceeds(len(messages) - 1, context - 1):  # the question alone is too long, which the engine will say
            return start
        wanted = limit
        later_turns = [at for at, message in enumerate(messages) if at > start and message["role"] == "user"]
        while later_turns and exceeds(start, wanted if len(later_turns) > 1 else limit):
            start = later_turns.pop(0)
            wanted = context // 2
        return start


def _as_message(chunks: list[Chunk]) -> dict[str, Any]:
    message = {"role": "assistant", "content": "".join(chunk.text for chunk in chunks)}
    if reasoning := "".join(chunk.reasoning for chunk in chunks):
        message["reasoning_content"] = reasoning
    return message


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


def _typed_messages() -> Iterator[str]:
    """Ctrl-C drops the message being typed, with its earlier lines."""
    with contextlib.suppress(ImportError):  # Windows has none, and its console edits lines itself
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines make one message
    while True:
        try:
            yield from _messages(_typed_lines())
            return
        except KeyboardInterrupt:
            terminal.note("\nCtrl-D or /exit leaves.")


def _typed_lines() -> Iterator[str]:
    while True:
        try:
            if sys.stdout.isatty():
                yield input("> ")
            else:  # keep the prompt out of a saved transcript
                print("> ", end="", file=sys.stderr, flush=True)
                yield input()
        except EOFError:
            terminal.note("")  # the shell's prompt gets a line of its own
            return
