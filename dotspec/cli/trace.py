"""`--trace`: what happened in each round."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dotspec.cli import terminal
from dotspec.results import Round

if TYPE_CHECKING:
    from dotspec.engine import Engine


def show_round(engine: Engine, round: Round) -> None:
    """On stderr: the tokens emitted, then a line for each guess."""

    def spelled(tokens: list[int]) -> str:
        return repr(b"".join(map(engine.tokenizer.piece, tokens)).decode(errors="replace"))

    terminal.note(f"round: {spelled(round.tokens)} in {1000 * round.seconds:.1f} ms", "bold")
    for guess in round.guesses:
        verdict, style = ("accepted", "green") if guess.accepted else ("rejected", "red")
        chances = f"drafter {guess.draft_probability:4.0%}  trunk {guess.target_probability:4.0%}"
        terminal.note(f"  {verdict}  {guess.source:<7}  {chances}  {spelled([guess.token])}", style)
    terminal.note(f"  stopped: {round.stopped}")
