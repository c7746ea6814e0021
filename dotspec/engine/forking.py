"""Makes the engines of a forked child usable, whatever the parent's other threads were doing.

Those threads do not exist in the child, and the locks that they held would stay held. Nothing waits at the fork.
What they left half-done is either working memory, which the next pass overwrites, or a job, which ends with an error.
"""

import functools
import os
import sys
import threading
import weakref

from dotspec.engine.scheduler import Scheduler

schedulers: weakref.WeakSet[Scheduler] = weakref.WeakSet()


def _after_fork() -> None:
    for scheduler in schedulers:
        scheduler.model.backend.after_fork()
        scheduler.after_fork()
    if sys.version_info < (3, 12):  # where each cached_property has a lock, which is held while its value is made
        modules = [module for name, module in sys.modules.items() if name.startswith("dotspec.")]
        classes = {value for module in modules for value in vars(module).values() if isinstance(value, type)}
        for member in (member for kind in classes for member in vars(kind).values()):
            if isinstance(member, functools.cached_property):
                vars(member)["lock"] = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
