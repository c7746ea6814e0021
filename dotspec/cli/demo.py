"""`dotspec demo`: watch the bundled model draft and verify its own tokens."""

import codecs
import time

import typer

from dotspec.cli import session, terminal

QUESTION = "Tell me a story about Mira the fox."
DEPTH = 3
DRAFT_STYLE = "bold green"
PAUSE = 0.12  # seconds between rounds on a terminal; the whole story would otherwise appear in a blink


def demo() -> None:
    """Watch a small bundled model speculate. Nothing is downloaded."""
    messages = [{"role": "user", "content": QUESTION}]
    with session.load("fable", cache_bytes=0) as engine:  # no cache, so that the two runs share nothing
        plain = engine.chat(messages, draft_tokens=0)
        engine.chat(messages, draft_tokens=DEPTH, max_tokens=2 * DEPTH)  # compile now, not in the middle of the story

        terminal.write(
            f"In each round, fable's MTP head drafts {DEPTH} tokens and one pass of the model checks them.\n"
        )
        _write_draft("Accepted drafts look like this.")
        terminal.write(" The rest took a pass each.\n\n")
        terminal.write(f"> {QUESTION}\n\n", "bold")

        tokens: list[int] = []
        decode = codecs.getincrementaldecoder("utf-8")("replace").decode  # a character may span two tokens
        tokenizer = engine.tokenizer
        for chunk in engine.stream(messages, drafter="mtp", draft_tokens=DEPTH):
            pieces = [b"" if token in tokenizer.end_tokens else tokenizer.piece(token) for token in chunk.tokens]
            _write_draft(decode(b"".join(pieces[: chunk.accepted])))
            terminal.write(decode(b"".join(pieces[chunk.accepted :])))
            tokens += chunk.tokens
            if terminal.out.is_terminal:
                time.sleep(PAUSE)

    stats = chunk.stats
    before = plain.stats.passes
    assert stats
    terminal.write(
        f"\n\n{stats.accepted} of {stats.drafted} drafts were accepted ({stats.accepted / stats.drafted:.0%}).\n"
    )
    terminal.write(
        f"{len(tokens)} tokens took {stats.passes} passes instead of {before}: {before - stats.passes} saved.\n"
    )
    if tokens != plain.tokens:
        terminal.error("Plain decoding gave different tokens. That is a bug in dotspec; please report it.")
        raise typer.Exit(1)
    terminal.write(f"Plain decoding gave the same {len(tokens)} tokens.\n", "bold")
    terminal.note("\nNext, with a model of your own: dotspec inspect MODEL, then dotspec chat MODEL.")


def _write_draft(text: str) -> None:
    if terminal.has_colour() or not text.strip():
        terminal.write(text, DRAFT_STYLE)
    else:
        terminal.write(text.replace(text.strip(), f"[{text.strip()}]", 1))
