"""Whether a head pays: plain decoding against the head alone, on prompts that training never saw."""

from __future__ import annotations

from time import monotonic

from dotspec.engine import Engine

TIMED_TOKENS = 96  # of a reply


def speedup(engine: Engine, prompts: list[list[int]], deadline: float) -> float | None:
    """The two take turns on each prompt while there is time. None if no reply was long enough to time."""
    plain = drafted = 0.0
    for number, prompt in enumerate(prompts):
        started = monotonic()
        if not number:  # compiles and records what the head needs
            engine.generate(prompt, max_tokens=6, drafter="mtp", draft_tokens=2)
        count = 0
        half_time = (monotonic() + deadline) / 2
        for chunk in engine.stream(prompt, max_tokens=TIMED_TOKENS, draft_tokens=0, trace=True):
            count += 1
            plain += chunk.round.seconds if chunk.round else 0
            if count >= 8 and monotonic() > half_time:
                break
        drafted += engine.generate(prompt, max_tokens=count, drafter="mtp").stats.decode_seconds
        if drafted and deadline - monotonic() < (monotonic() - started) / 2:
            break
    return plain / drafted if drafted else None
