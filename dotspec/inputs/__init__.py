"""The text files that people give: lines.py turns their bytes into text, and prompts.py finds the prompts in them."""

from dotspec.inputs.lines import read_lines, read_text
from dotspec.inputs.prompts import Entry, as_message, read_entries, read_prompts

__all__ = ["Entry", "as_message", "read_entries", "read_lines", "read_prompts", "read_text"]
