"""A reply held to its request, by masking the tokens that cannot come next.

llguidance matches the grammars. This module adds what a chat reply needs around them, so it follows the reply through
its thinking as the reply parser does, on the tokens' bytes.
Under a JSON schema, a regex, a grammar or a required tool:

    OPENING    a grammar's tokens, or those that spell the opening marker
    THINKING   anything, until its budget is spent
    GAP        a grammar's tokens, or a little whitespace, which the reply parser trims
    ANSWER     a grammar's tokens, and end tokens wherever it may end

A reply that may be either calls or an answer follows both grammars until one is left. In a free reply only the calls
are held to one, wherever they come.
"""

import copy
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto
from typing import Any

import numpy as np

from dotspec.chat.reply_form import HARMONY_ANSWER, ReplyForm
from dotspec.chat.scanner import beginning_at_end
from dotspec.constraints import numbers
from dotspec.constraints.grammars import check, has_schemas, new_matcher
from dotspec.constraints.token_table import BLANK_BYTES, token_table
from dotspec.constraints.tool_grammar import call_matcher
from dotspec.errors import RequestError
from dotspec.options import Options
from dotspec.tokenizer import Tokenizer

_MAX_GAP = 4  # bytes of whitespace after the thinking; models write two newlines
_CALLS = "tools' schemas"


class Phase(Enum):
    OPENING = auto()  # all text so far could be the start of the opening marker
    THINKING = auto()
    GAP = auto()  # whitespace after the closing marker
    ANSWER = auto()


def constrain(tokenizer: Tokenizer, vocab_size: int, form: ReplyForm, options: Options) -> "Constraint | None":
    """What holds a reply to its request, or None if any token may come anywhere."""
    if options.constraints or form.budget is not None or _holds_calls(form):
        return Constraint(tokenizer, vocab_size, form, **options.constraints)
    return None


def _holds_calls(form: ReplyForm) -> bool:
    if not (calls := form.calls):
        return False
    return calls.required or calls.narrowed or any(tool.get("strict") is True for tool in calls.functions.values())


class Constraint:
    """Read the reply with `self.form`: its text is then exactly what the grammar matched."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        vocab_size: int,
        form: ReplyForm,
        *,
        json_schema: Mapping[str, Any] | str | None = None,
        regex: str | None = None,
        grammar: str | None = None,
    ) -> None:
        options = {"json_schema": json_schema, "regex": regex, "grammar": grammar}
        given = {name: source for name, source in options.items() if source is not None}
        if len(given) > 1 or not (given or form.calls or form.budget is not None):
            raise RequestError("Give exactly one of json_schema, regex and grammar.")
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._table = table = token_table(tokenizer)
        required = bool(form.calls and form.calls.required)
        self._has_schemas = has_schemas(grammar)
        self._free = not given and not required
        self._matchers = {name: new_matcher(table.for_answers, name, source) for name, source in given.items()}
        if given and not self._grammar_mask().any() and not self._may_end:  # some faults show only in the first mask
            raise RequestError(f"No text that this model can write matches the {next(iter(given))}.")
        if form.harmony and not (form.continued and form.closed):
            header = tokenizer.encode_running(HARMONY_ANSWER)
            self._matchers = {name: new_matcher(table.for_answers, name, given[name], header) for name in given}
        if form.calls and required:
            self._matchers = {_CALLS: call_matcher(table.for_calls, form.calls, among_text=False)}
        elif form.calls and (given or _holds_calls(form)):
            with suppress(RequestError):  # without llguidance a strict call has no mask, and is still validated
                self._matchers[_CALLS] = call_matcher(table.for_calls, form.calls, among_text=self._free)
        first = self._grammar_mask()
        self._start = _copies(self._matchers)  # never advanced, while `_matchers` loses those that the text has left

        if not self._free:  # if a grammar can start with whitespace, none may be added or trimmed in front of it
            thinking = None if form.closed else form.thinking
            form = replace(form, thinking=thinking, verbatim=True, trim_answer=not first[table.blank_first].any())
        self.form = form
        self._opener, self._closer = (marker.encode() for marker in form.thinking or ("", ""))
        self._phase = Phase.THINKING if form.opened else Phase.OPENING if form.thinking else Phase.ANSWER
        self._seen = b""  # the part of a marker written so far, or the whitespace of the gap
        self._thinking_tokens = 0
        self._tail = b""  # the last bytes of the reply, for the bound on digits

    @property
    def finished(self) -> bool:
        """Nothing but an end token can follow. For a model that has none, the reply ends here."""
        stopped = all(matcher.is_stopped() for matcher in self._matchers.values())
        return not self._free and self._phase is Phase.ANSWER and stopped

    def allowed(self) -> np.ndarray | None:
        """Which of the `vocab_size` tokens may come next, or None if all may."""
        mask = self._mask()
        is_json = self._has_schemas or self._matchers.keys() <= {"json_schema", _CALLS}
        if mask is not None and is_json and not self._is_out_of_budget and numbers.is_at_bound(self._tail):
            numbers.end_number(mask, self._table.first_bytes(self._vocab_size), self._mask_after)
        return mask

    def forced(self) -> list[int]:
        """The tokens that must come next; none where the model has a choice of text."""
        if self._is_out_of_budget:
            return self._closing()
        if len(self._matchers) != 1 or self._phase is not Phase.ANSWER or self.finished:
            return []
        ((name, matcher),) = self._matchers.items()
        if name != _CALLS:
            return matcher.compute_ff_tokens()
        text = matcher.compute_ff_bytes().decode(errors="ignore")  # its last token may well run on past it
        return self._tokenizer.encode_running(text)[:-1]

    def advance(self, token: int) -> None:
        """Move past a token. One that was not allowed, as a drafter's guess may be, ends the grammars."""
        if token in self._tokenizer.end_tokens:  # no part of the text, so under ignore_eos the thinking goes on
            if self._phase is not Phase.THINKING and not self._free:
                self._phase = Phase.ANSWER
                self._matchers = {}
            return
        piece = self._tokenizer.piece(token)
        self._tail = (self._tail + piece)[-numbers.TAIL_BYTES :]
        if self._is_out_of_budget:  # the budget may end in the middle of a drafted call
            self._matchers = _copies(self._start)
        elif self._free:
            self._match(token)
        if self._phase is Phase.THINKING:
            self._thinking_tokens += 1
            self._think(self._seen + piece)
        elif self._phase is Phase.OPENING:
            self._open(token, (self._seen + piece).lstrip(BLANK_BYTES))
        elif self._free:
            self._phase = Phase.ANSWER
            self._seen = _beginning(self._seen + piece, self._opener)
        elif self._phase is Phase.GAP and not piece.strip(BLANK_BYTES):
            self._seen += piece
        else:
            self._phase = Phase.ANSWER
            self._match(token)

    def fork(self) -> "Constraint":
        """An independent copy, for a drafter to advance along its guesses."""
        other = copy.copy(self)
        other._matchers = _copies(self._matchers)
        return other

    def _mask(self) -> np.ndarray | None:
        if self._is_out_of_budget:
            return np.arange(self._vocab_size) == self._closing()[0]
        if self._free:
            return self._free_mask()
        if self._phase is Phase.THINKING:  # it may not end the reply, nor its closing token start the answer unchecked
            overshooting = self._table.overshooting(self._seen, self._closer, self.form.trim_answer)
            return self._without([*self._tokenizer.end_tokens, *overshooting])
        mask = self._grammar_mask()
        if self._phase is Phase.OPENING:
            mask[self._table.spelling(self._opener[len(self._seen) :])] = True
        elif self._phase is Phase.GAP:
            mask[self._table.blanks(_MAX_GAP - len(self._seen))] = True
        mask[list(self._tokenizer.end_tokens)] = self.finished or self._may_end
        return mask[: self._vocab_size]

    def _mask_after(self, token: int) -> np.ndarray:
        fork = self.fork()
        fork.advance(token)
        mask = fork._mask()
        return np.ones(self._vocab_size, bool) if mask is None else mask

    def _open(self, token: int, text: bytes) -> None:
        """A "<" may start the answer or the marker, so both readings are followed until one is left."""
        if text.startswith(self._opener):
            self._phase = Phase.THINKING
            self._matchers = self._matchers if self._free else _copies(self._start)
            self._think(text[len(self._opener) :])
            return
        if not self._free:
            self._match(token)
        self._seen = _beginning(text, self._opener)
        if not self._opener.startswith(text):
            self._phase = Phase.ANSWER

    def _think(self, text: bytes) -> None:
        _, closed, self._seen = text.partition(self._closer)
        if not closed:
            self._seen = _beginning(text, self._closer)
        else:
            self._phase = Phase.GAP if self.form.trim_answer else Phase.ANSWER

    @property
    def _is_out_of_budget(self) -> bool:
        if self._phase is not Phase.THINKING or self.form.budget is None:
            return False
        return self._thinking_tokens >= self.form.budget or self._needs_newline

    @property
    def _needs_newline(self) -> bool:
        """A budget's last token ends the line. After a closer in mid-line, SmolLM3 begins new turns and no answer."""
        form = self.form
        last = max((form.budget or 0) - 1, -1 if form.opened else 0)  # a prompt that opens a thought ends its line
        return self._thinking_tokens == last and not self._seen and not form.harmony

    def _closing(self) -> list[int]:
        closer = self._closer.decode()
        rest = closer if closer in self._tokenizer.specials else closer[len(self._seen) :]
        return self._tokenizer.encode_ordinary("\n") * self._needs_newline + self._tokenizer.encode_running(rest)

    def _match(self, token: int) -> None:
        for name, matcher in list(self._matchers.items()):
            if token >= len(self._tokenizer) or not matcher.try_consume_tokens([token]):
                self._check(name)
                self._matchers.pop(name, None)

    @property
    def _may_end(self) -> bool:
        return any(matcher.is_accepting() for matcher in self._matchers.values())

    def _free_mask(self) -> np.ndarray | None:
        """With a budget, a model may not think a second time."""
        past = self.form.budget is not None and self._phase in (Phase.GAP, Phase.ANSWER)
        opener = self._opener.removesuffix(b"<|message|>")  # in Harmony the channel's name is the last choice
        barred = self._table.completing(_beginning(self._seen, opener), opener) if past else []
        mask = self._grammar_mask()
        if not self._matchers:
            return self._without(barred)
        mask[barred] = False
        mask[list(self._tokenizer.end_tokens)] = self._may_end
        return mask[: self._vocab_size]

    def _without(self, barred: list[int]) -> np.ndarray | None:
        if not barred:
            return None
        mask = np.ones(max(self._vocab_size, len(self._tokenizer)), bool)
        mask[barred] = False
        return mask[: self._vocab_size]

    def _grammar_mask(self) -> np.ndarray:
        count = len(self._tokenizer)
        mask = np.zeros(max(self._vocab_size, count), bool)
        for name, matcher in list(self._matchers.items()):
            if not matcher.is_stopped():
                bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
                mask[:count] |= np.unpackbits(bits, count=count, bitorder="little").view(bool)
            self._check(name)
        return mask

    def _check(self, name: str) -> None:
        """A free reply goes on without a grammar that has run into llguidance's limits. Validation remains."""
        if not self._free:
            check(self._matchers[name], name)
        elif self._matchers[name].is_error():
            del self._matchers[name]


def _copies(matchers: dict[str, Any]) -> dict[str, Any]:
    return {name: matcher.deep_copy() for name, matcher in matchers.items()}


def _beginning(text: bytes, marker: bytes) -> bytes:
    """The ending of `text` that could grow into `marker`."""
    return text[len(text) - beginning_at_end(text, marker) :]
