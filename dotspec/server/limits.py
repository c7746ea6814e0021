"""How much the server takes on. Past a limit comes an error at once, never a wait."""

import asyncio
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass

from dotspec.options import whole_number
from dotspec.server.errors import ApiError

LEAST_BODY_BYTES = 32 << 20  # as at Anthropic: agents send each screenshot in their history again with every turn
BODY_BYTES_A_TOKEN = 64  # of the context; JSON takes six bytes for a character that it escapes
BODY_SILENCE_SECONDS = 60.0
MAX_VALUES = 1 << 21  # in a body's JSON, counted by its commas and brackets; each takes up to 100 bytes once parsed
MAX_NESTING = 64  # levels of JSON
MAX_REQUEST_STOPS = 64
MAX_ALTERNATIVES = 20  # log-probabilities beside each token's own, as at OpenAI
MAX_LOGPROBS = 1 << 20  # in one piece of JSON, alternatives included; each takes about 400 bytes on its way there


@dataclass(frozen=True)
class Limits:
    """None stands for a limit that fits the model's context."""

    body_bytes: int | None = None
    queue: int = 64  # sequences, running or waiting
    prompt_tokens: int | None = None

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if value is not None or name == "queue":
                whole_number(f"The {name} limit", value, 1)


DEFAULT_LIMITS = Limits()


class Ticket:
    """A request's claim on the queue."""

    def __init__(self) -> None:
        self.good_until = math.inf  # from then on a newcomer to a full queue may take its places
        self.revoked = asyncio.Event()

    @contextmanager
    def waiting_for_client(self, patience: float) -> Iterator[None]:
        self.good_until = time.monotonic() + patience
        try:
            yield
        finally:
            self.good_until = math.inf


class Queue:
    """Counts the sequences that were let in; the engine's scheduler orders them. Only the event loop touches it.

    A request holds a place from its first byte to its last, so clients that stall cannot pile up. Nor can they keep
    others out: they give way when the room is needed, and until then may take as long as they like.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._places: dict[Ticket, int] = {}

    @property
    def taken(self) -> int:
        return sum(self._places.values())

    def admit(self, ticket: Ticket, count: int) -> None:
        """Let `ticket` hold `count` places in all."""
        if count > self.size:
            message = f"A request may ask for {self.size:,} choices (prompts times n), not {count:,}. Split it."
            raise ApiError(message, param="prompt")
        while self.taken - self._places.get(ticket, 0) + count > self.size:
            stalled = min(self._places, key=lambda other: other.good_until)
            if stalled.good_until > time.monotonic():
                raise self.busy()
            self.release(stalled)
            stalled.revoked.set()
        self._places[ticket] = count

    def release(self, ticket: Ticket) -> None:
        self._places.pop(ticket, None)

    def busy(self) -> ApiError:
        message = f"The server is busy with {self.taken:,} of at most {self.size:,} sequences. Try again shortly."
        return ApiError(message, 429, code="queue_full")
