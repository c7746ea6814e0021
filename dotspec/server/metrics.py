"""What /metrics reports. Each app has a registry of its own, so that one process can hold several."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from dotspec.results import Chunk
from dotspec.server.limits import Queue

_BUCKETS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)  # seconds
_FROM_STATS = {  # a field of Stats: its metric's name and help
    "prompt_tokens": ("prompt_tokens", "Prompt tokens of finished sequences, cached ones included"),
    "cached_tokens": ("cached_tokens", "Prompt tokens that did not have to be read"),
    "drafted": ("drafted_tokens", "Tokens drafted for finished sequences"),
    "accepted": ("accepted_tokens", "Drafted tokens that were accepted"),
}


class Metrics:
    def __init__(self, queue: Queue) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        Gauge("dotspec_sequences", "Places taken in the queue", registry=registry).set_function(lambda: queue.taken)
        self.requests = Counter(
            "dotspec_requests", "POST requests by outcome; 499 is a hang-up", ["status"], registry=registry
        )
        self.first_token = Histogram(
            "dotspec_first_token_seconds", "From a request to its first token", buckets=_BUCKETS, registry=registry
        )
        self._generated = Counter("dotspec_generated_tokens", "Tokens generated", registry=registry)
        self._from_stats = {
            field: Counter(f"dotspec_{name}", meaning, registry=registry)
            for field, (name, meaning) in _FROM_STATS.items()
        }

    def count(self, chunk: Chunk) -> None:
        self._generated.inc(len(chunk.tokens))
        if chunk.stats:
            for field, counter in self._from_stats.items():
                counter.inc(getattr(chunk.stats, field))
