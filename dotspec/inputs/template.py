"""`--prompt 'Classify: {comment}'`: a prompt that each record's cells fill in."""

import re

from dotspec.errors import RequestError
from dotspec.inputs.prompts import tidied
from dotspec.inputs.record import Record, as_text, folded, quoted

# Doubled braces, or a column's title. Braces around a quote are an example of JSON, and stay.
_SLOT = re.compile(r'\{(\{.*?\})\}|\{([^{}"\n]+)\}', re.DOTALL)


class PromptTemplate:
    def __init__(self, text: str) -> None:
        self.text = text
        self.keys = list(dict.fromkeys(folded(slot[2]) for slot in _SLOT.finditer(text) if slot[2]))
        if not self.keys:
            raise RequestError("--prompt names no column, so every row would ask the same. Write one as {comment}.")

    def check(self, titles: list[str]) -> None:
        if missing := [key for key in self.keys if key not in map(folded, titles)]:
            raise RequestError(
                f"--prompt names {{{missing[0]}}}, but the columns are {quoted(titles)}. "
                "Braces that are text are written {{so}}."
            )

    def fill(self, record: Record) -> str:
        """A cell's own braces stay text, as the template is read only once."""
        cells = {folded(column.title): cell for column, cell in record.cells.items()}
        self.check(list(cells))
        texts = {key: tidied(as_text(cells[key])) for key in self.keys}
        if not any(texts.values()):
            raise RequestError(f"It has nothing under {quoted(self.keys)}.")
        return _SLOT.sub(lambda slot: slot[1] or texts[folded(slot[2])], self.text)
