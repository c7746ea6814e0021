"""Where dotspec keeps its files."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    """DOTSPEC_CACHE, or else dotspec's folder in the user's cache. It may not exist yet."""
    return Path(os.environ.get("DOTSPEC_CACHE") or platformdirs.user_cache_dir("dotspec", appauthor=False))


def data_folder() -> Path:
    """For what cannot be made again: DOTSPEC_HOME, or else dotspec's among the user's data. It may not exist yet."""
    return Path(os.environ.get("DOTSPEC_HOME") or platformdirs.user_data_dir("dotspec", appauthor=False))
