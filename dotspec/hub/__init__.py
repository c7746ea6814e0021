"""From a model's name to its file."""

from dotspec.hub.names import FABLE, companion, resolve, short_name

__all__ = ["FABLE", "companion", "resolve", "short_name"]
