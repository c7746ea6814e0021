"""`dotspec batch`: a file of prompts in, and an answer for each out.

rows.py turns the input's records into requests, and command.py runs them. journal.py appends each result as it ends,
and matches earlier results to what is asked now. table.py writes the answers beside the input's columns.
"""

from dotspec.cli.batch.command import batch

__all__ = ["batch"]
