"""The errors that bad input can cause. Each message names the cause and, where there is one, the next step."""


class DotspecError(Exception):
    """Base of every error that bad input can cause."""


class ModelError(DotspecError):
    """A model cannot be found, is damaged, or is of a kind that dotspec does not run."""


class RequestError(DotspecError, ValueError):
    """A prompt, a message or an option is not acceptable."""


class ContextError(RequestError):
    """A prompt has more tokens than the context, or `max_prompt_tokens`, has room for."""
