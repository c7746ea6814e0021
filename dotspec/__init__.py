"""Exact speculative decoding for GGUF language models on CPUs.

engine = dotspec.load("fable")
print(engine.chat("Tell me a story about Mira the fox.").text)
"""

import importlib
from typing import TYPE_CHECKING, Any

from dotspec.errors import ContextError, DotspecError, ModelError, OutOfMemoryError, RequestError, SchemaError
from dotspec.results import CallDelta, Chunk, Completion, Guess, Round, Stats, TokenLogprob

if TYPE_CHECKING:
    from dotspec import decoders
    from dotspec.engine import Engine, load

__version__ = "0.1.0"
__all__ = [
    "CallDelta",
    "Chunk",
    "Completion",
    "ContextError",
    "DotspecError",
    "Engine",
    "Guess",
    "ModelError",
    "OutOfMemoryError",
    "RequestError",
    "Round",
    "SchemaError",
    "Stats",
    "TokenLogprob",
    "decoders",
    "load",
]


if not TYPE_CHECKING:  # to a type checker, it would make every misspelled name valid

    def __getattr__(name: str) -> Any:
        """The engine imports NumPy and LLVM, which takes a time that `dotspec --help` should not."""
        if name == "decoders":
            return importlib.import_module("dotspec.decoders")
        if name in ("Engine", "load"):
            return getattr(importlib.import_module("dotspec.engine"), name)
        raise AttributeError(f"module 'dotspec' has no attribute {name!r}")
