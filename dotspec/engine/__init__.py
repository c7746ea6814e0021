"""Loading, scheduling and prefix reuse, behind `load` and `Engine`."""

from dotspec.engine.engine import Engine, load

__all__ = ["Engine", "load"]
