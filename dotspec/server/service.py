"""What all the requests of an app share, and the options that the server adds to theirs."""

import asyncio
import json
import re
from typing import Any

from dotspec.engine import Engine
from dotspec.server.limits import BODY_BYTES_A_TOKEN, LEAST_BODY_BYTES, Limits, Queue
from dotspec.server.metrics import Metrics
from dotspec.server.requests import Generation

DEFAULT_TEMPERATURE = 1.0  # the protocols'; the library's is 0
HEAVY_AT_ONCE = 4
# Claude Code's user id, in its older and newer form, names the session too. Its sessions should share their prefix.
_SESSION = re.compile(r'(_session_|"session_id": ?")[0-9a-f-]{36}')


class Service:
    def __init__(self, engine: Engine, name: str, limits: Limits, recommended: bool) -> None:
        self.engine = engine
        self.name = name
        self.context = min(engine.context, limits.prompt_tokens or engine.context)  # as it is advertised
        self.body_bytes = limits.body_bytes or max(LEAST_BODY_BYTES, BODY_BYTES_A_TOKEN * self.context)
        self.paths = [model.weights.file.path for model in (engine.model, engine.draft_model) if model]
        self.queue = Queue(limits.queue)
        self.metrics = Metrics(self.queue)
        # Large bodies and grammars take turns to be prepared, which bounds their memory and their share of the GIL.
        self.turns = asyncio.Semaphore(HEAVY_AT_ONCE)
        self._recommended = recommended

    def generation_for(self, body: Any) -> Generation:
        """With the defaults for what the request leaves out, and the options that no client may set."""
        generation = body.generation()
        defaults: dict[str, Any] = {"temperature": DEFAULT_TEMPERATURE, "cache_salt": _user(body)}
        if self._recommended:
            first = generation.prompts[0]
            messages = first if isinstance(first, list) and first and isinstance(first[0], dict) else None
            defaults |= self.engine.default_options(messages, **generation.options)
        if defaults.get("stop") and isinstance(own := generation.options.get("stop"), str | list):
            generation.options["stop"] = [*defaults["stop"], *([own] if isinstance(own, str) else own)]
        # Reuse to the token would let `cached_tokens` spell out another client's prompt, one guess at a time.
        generation.options = defaults | generation.options | {"max_prompt_tokens": self.context, "cache_reuse": "block"}
        return generation


def _user(body: Any) -> str | None:
    """Whom the request is for, by OpenAI's fields or Anthropic's."""
    metadata = getattr(body, "metadata", None)
    names = [getattr(body, "user", None), getattr(body, "safety_identifier", None)]
    if isinstance(metadata, dict) and isinstance(user_id := metadata.get("user_id"), str):
        names.append(_SESSION.sub("", user_id))
    for name in names:
        if name not in (None, ""):
            return name if isinstance(name, str) else json.dumps(name)
    return None
