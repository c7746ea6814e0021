"""The files that people give: bytes become text (lines.py), a file becomes records (records.py, tables.py), and a
record becomes a request (prompts.py, template.py)."""

from dotspec.inputs.lines import read_lines, read_text
from dotspec.inputs.prompts import as_message, read_prompts, read_texts

__all__ = ["as_message", "read_lines", "read_prompts", "read_text", "read_texts"]
