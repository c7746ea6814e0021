"""`dotspec perplexity`: how well a model predicts a text."""

import math
from typing import Annotated

import typer

from dotspec import inputs
from dotspec.cli import flags, session, terminal
from dotspec.errors import RequestError

WINDOW_TOKENS = 2048  # unless --context says otherwise


def perplexity(
    model: flags.ModelName,
    file: Annotated[str, typer.Argument(metavar="FILE", help="The text, or - for stdin.")],
    *,
    context: Annotated[int | None, typer.Option(min=2, help="Tokens in a window. By default, 2048.")] = None,
    as_json: flags.AsJson = False,
    threads: flags.Threads = None,
    backend: flags.BackendName = None,
) -> None:
    """Measure how well a model predicts a text. Lower is better."""
    with terminal.waiting_for_stdin(file == "-"):
        text = inputs.read_text(file)
    arguments = flags.given(context=context, threads=threads, backend=backend)
    arguments |= {"draft": None, "head": None, "mtp": False, "cache_bytes": 0}
    with session.load(model, **arguments) as engine, terminal.progress("Scoring") as progress:
        tokens = engine.tokenizer.prompt(text)
        window = context or min(WINDOW_TOKENS, engine.context)
        if len(tokens) < 2:
            raise RequestError(f"{file} is too short to score: the first token has no score.")
        total = 0.0
        count = len(tokens) - 1
        for start in range(1, len(tokens), window - 1):
            progress(start - 1, count)
            opening = tokens[0] if engine.tokenizer.add_bos else tokens[start - 1]
            total += math.fsum(engine.score([opening], [tokens[start : start + window - 1]])[0])
    result = {"perplexity": math.exp(-total / count), "tokens": count, "window": window, "logprob": total}
    if as_json:
        terminal.write_json(result)
    else:
        terminal.write(f"Perplexity {result['perplexity']:.4f} over {count} tokens, in windows of {window}.\n")
