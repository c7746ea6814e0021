"""What all the requests of an app share."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

from dotspec.server.limits import Limits, Queue
from dotspec.server.metrics import Metrics

if TYPE_CHECKING:
    from dotspec.engine import Engine

DEFAULT_TEMPERATURE = 1.0  # the protocols'; the library's is 0
HEAVY_AT_ONCE = 4


class Service:
    def __init__(self, engine: Engine, name: str, limits: Limits, recommended: bool) -> None:
        self.engine, self.name, self.limits = engine, name, limits
        self.defaults = {"temperature": DEFAULT_TEMPERATURE} | (engine.recommended if recommended else {})
        self.queue = Queue(limits.queue)
        self.metrics = Metrics(self.queue)
        # Large bodies and grammars take turns to be prepared, which bounds their memory and their share of the GIL.
        self.turns = asyncio.Semaphore(HEAVY_AT_ONCE)
