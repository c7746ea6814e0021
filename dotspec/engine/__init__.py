"""Loading, scheduling and prefix reuse, behind `load` and `Engine`."""

from dotspec.engine.engine import Engine
from dotspec.engine.loading import load

__all__ = ["Engine", "load"]
