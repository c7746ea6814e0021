"""A request's choices as the engine's streams, and their chunks as one stream."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

from dotspec.engine import Engine
from dotspec.errors import ModelError, RequestError
from dotspec.results import Chunk
from dotspec.server.requests import Generation


def open_choice(engine: Engine, generation: Generation, index: int) -> Any:
    """Render, tokenize and check a prompt. Nothing runs until the stream is read."""
    options = dict(generation.options)
    if type(options.get("seed")) is int:
        options["seed"] += index % generation.n
    try:
        return engine.astream(generation.prompts[index // generation.n], **options)
    except ModelError as error:  # the request asks for what this model lacks, such as an MTP head
        raise RequestError(str(error)) from None


async def merged(streams: list[Any], n: int) -> AsyncGenerator[tuple[int, Chunk], None]:
    """Each chunk with the index of its choice, as they come. Closing this closes every stream."""
    pending: dict[asyncio.Future[Chunk | None], int] = {}
    in_prefill = set(range(0, len(streams), n))

    def request_chunk(index: int) -> None:
        pending[asyncio.ensure_future(anext(streams[index], None))] = index

    try:
        for index in sorted(in_prefill):
            request_chunk(index)
        while pending:
            done, _ = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            for task in sorted(done, key=pending.__getitem__):
                index = pending.pop(task)
                if (chunk := task.result()) is None:
                    continue
                request_chunk(index)
                if index in in_prefill:  # the prompt's other choices now find it in the cache
                    in_prefill.remove(index)
                    for other in range(index + 1, index + n):
                        request_chunk(other)
                yield index, chunk
    finally:
        for task in pending:
            task.cancel()
        # In a task of its own: the caller's may be cancelled again at each `await`.
        await asyncio.shield(_close(list(pending), streams))


async def _close(tasks: list[asyncio.Future[Any]], streams: list[Any]) -> None:
    await asyncio.gather(*tasks, return_exceptions=True)
    for stream in streams:
        await stream.aclose()
