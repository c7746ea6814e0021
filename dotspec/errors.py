"""The errors that bad input can cause. Each message names the cause and, where there is one, the next step."""

from typing import Any


class DotspecError(Exception):
    """Base of every error that bad input can cause."""


class ModelError(DotspecError):
    """A model cannot be found, is damaged, or is of a kind that dotspec does not run."""


class RequestError(DotspecError, ValueError):
    """A prompt, a message or an option is not acceptable."""


class ContextError(RequestError):
    """A prompt has more tokens than the context, or `max_prompt_tokens`, has room for."""


class SchemaError(DotspecError):
    """A finished answer or strict call breaks its schema. `text` is the answer, or the call's arguments."""

    def __init__(self, message: str, text: str = "") -> None:
        super().__init__(message)
        self.text = text
        self.replies: list[Any] = []  # from `generate_batch`: each prompt's Completion, or its own SchemaError


class OutOfMemoryError(DotspecError, MemoryError):
    """A sequence does not fit in memory. Other requests go on."""

    def __init__(self, message: str = "The machine ran out of memory for this request. Shorten it.") -> None:
        super().__init__(message)

    @classmethod
    def past_budget(cls, need: int, budget: int) -> "OutOfMemoryError":
        return cls(
            f"This request needs {need:,} bytes for its sequence, and the budget for all sequences is {budget:,}. "
            "Shorten it, or raise sequence_bytes (--sequence-bytes)."
        )
