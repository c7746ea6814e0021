"""Replicas of the server under Ray Serve, for more requests than one machine can take.

Each replica loads its own engine and runs the app of `create_app`. Ray does the rest: placing, routing and restarts.
"""

import os
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import dotspec
from dotspec.options import whole_number
from dotspec.server.app import create_app
from dotspec.server.limits import DEFAULT_LIMITS, Limits


def deployment(
    model: str,
    *,
    name: str,
    replicas: int = 2,
    threads: int = 1,
    api_key: str | None = None,
    limits: Limits = DEFAULT_LIMITS,
    allow_origins: Sequence[str] = (),
    recommended: bool = True,
    **load_options: Any,
) -> Any:
    """An application for `ray.serve.run`. Each replica reserves `threads` CPUs, and must be able to open `model`."""
    if not find_spec("ray"):
        raise dotspec.DotspecError("Replicas need the ray extra: pip install 'dotspec[ray]'.")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")  # or a Ray that starts from here may report to its makers
    from ray import serve

    def build_app() -> Any:  # runs in each replica
        engine = dotspec.load(model, threads=threads, **load_options)
        return create_app(
            engine, name=name, api_key=api_key, limits=limits, allow_origins=allow_origins, recommended=recommended
        )

    return serve.deployment(
        serve.ingress(build_app)(),
        name="dotspec",
        num_replicas=whole_number("replicas", replicas, 1),
        ray_actor_options={"num_cpus": whole_number("threads", threads, 1)},
        # Ray's default of 5 would starve the batch. With room past the queue, the excess gets the app's 429.
        max_ongoing_requests=2 * limits.queue,
    ).bind()
