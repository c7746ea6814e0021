"""From a model's name to its file, and the store in which downloads, conversions and trained heads are kept."""

from dotspec.hub.heads import head_path, heads_beside, shipped_heads, stored_heads
from dotspec.hub.names import FABLE, apply_modelfile, companion, fetch, is_hub_name, resolve, short_name, stored

__all__ = [
    "FABLE",
    "apply_modelfile",
    "companion",
    "fetch",
    "head_path",
    "heads_beside",
    "is_hub_name",
    "resolve",
    "shipped_heads",
    "short_name",
    "stored",
    "stored_heads",
]
