"""From a model's name to its file."""

from dotspec.hub.names import FABLE, companion, resolve

__all__ = ["FABLE", "companion", "resolve"]
