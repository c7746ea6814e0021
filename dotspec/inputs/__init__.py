"""The files that people give.

lines.py turns bytes into text. reader.py and tables.py turn a file into the records of record.py. prompts.py,
openai_batch.py and template.py find what a record asks.
"""

from dotspec.inputs.lines import read_lines, read_text
from dotspec.inputs.prompts import as_message, read_prompts, read_texts

__all__ = ["as_message", "read_lines", "read_prompts", "read_text", "read_texts"]
