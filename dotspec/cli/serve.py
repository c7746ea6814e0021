"""`dotspec serve`: the server package behind flags."""

import gc
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from dotspec.cli import flags, session, terminal

CLOSING_SECONDS = 1.0  # for the engine, once the server has stopped


def _limit(text: str) -> Any:
    return typer.Option(min=1, help=text, rich_help_panel="Limits", show_default=False)


def serve(
    model: flags.ModelName,
    *,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on.")] = 8080,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    api_key: Annotated[str | None, typer.Option(envvar="DOTSPEC_API_KEY", help="Demand this key.")] = None,
    name: Annotated[str | None, typer.Option(help="The model's name in replies. By default, MODEL's.")] = None,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(help="Let this site's pages use the server; * is any. Repeatable.", metavar="URL"),
    ] = None,
    recommended: flags.Recommended = None,
    max_body_bytes: Annotated[int | None, _limit("The largest request.")] = None,
    max_queue: Annotated[int | None, _limit("The most requests at a time.")] = None,
    max_prompt_tokens: Annotated[int | None, _limit("The longest prompt. By default, the context.")] = None,
    loading: flags.Loading,
) -> None:
    """Serve a model over OpenAI's and Anthropic's protocols, with a page that shows the speculation."""
    from dotspec import server  # before the model loads, in case the extra is missing
    from dotspec.hub import short_name
    from dotspec.server.guards import clean_origins

    if api_key == "":
        raise typer.BadParameter("The key is empty. Leave the flag out to serve without one.", param_hint="--api-key")
    limits = server.Limits(**flags.given(body_bytes=max_body_bytes, queue=max_queue, prompt_tokens=max_prompt_tokens))
    settings = flags.given(allow_origins=clean_origins(allow_origin or ()) or None, recommended=recommended)
    with session.load(model, **loading.arguments()) as engine:
        name = name or terminal.printable(short_name(model))
        if engine.recommended and recommended is not False:
            values = ", ".join(f"{option} {value}" for option, value in engine.recommended.items())
            terminal.note(f"Requests get the model's own settings for what they leave out: {values}.")
        with _closing_in_time(engine):
            server.serve(engine, name=name, host=host, port=port, api_key=api_key, limits=limits, **settings)


@contextmanager
def _closing_in_time(engine: Any) -> Iterator[None]:
    """Closing waits for the pass under way, which on a large model can take a minute, and which nobody wants.

    uvicorn takes Ctrl-C and SIGTERM while it runs, and passes them on once it has stopped. That starts a deadline.
    """
    deadline = threading.Timer(CLOSING_SECONDS, os._exit, [0])

    def start(*_: object) -> None:
        if deadline.ident is None:
            deadline.start()

    handlers = {number: signal.signal(number, start) for number in (signal.SIGINT, signal.SIGTERM)}
    gc.freeze()  # or each full collection, and the exit, walks all that was imported while every client waits
    try:
        yield
        engine.close()
    finally:
        deadline.cancel()
        if deadline.ident is None:  # the process may go on
            gc.unfreeze()
        for number, handler in handlers.items():
            signal.signal(number, handler)
