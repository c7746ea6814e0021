"""Where dotspec keeps what it can make or fetch again."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    """DOTSPEC_CACHE, or else dotspec's folder in the user's cache. It may not exist yet."""
    return Path(os.environ.get("DOTSPEC_CACHE") or platformdirs.user_cache_dir("dotspec", appauthor=False))
