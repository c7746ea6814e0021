"""Output held to a JSON schema, a regex or a grammar, by masking the tokens that cannot come next.

llguidance matches the grammar. This module adds what a chat reply needs around it: the grammar applies to the answer
only, so the constraint follows the reply through the same phases as `Reply` does, on the tokens' bytes.

    OPENING    the grammar's tokens, or those that spell the opening marker
    THINKING   anything
    GAP        the grammar's tokens, or a little whitespace, which the reader trims
    ANSWER     the grammar's tokens, and end tokens wherever the grammar may end
"""

import copy
import weakref
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from itertools import takewhile
from typing import Any

import numpy as np

from dotspec.chat.reply import WHITESPACE, Phase, ReplyForm, beginning_at_end
from dotspec.errors import RequestError
from dotspec.options import Options
from dotspec.sampling.grammars import compile_grammar, import_llguidance
from dotspec.tokenizer import Tokenizer

_BLANK = WHITESPACE.encode()
_MAX_GAP = 4  # bytes of whitespace after the thinking; models write two newlines


def constrain(tokenizer: Tokenizer, vocab_size: int, form: ReplyForm, options: Options) -> "Constraint | None":
    """What holds a reply to its request, or None if any token may come anywhere."""
    return Constraint(tokenizer, vocab_size, form, **options.constraints) if options.constraints else None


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
        given = [(name, source) for name, source in options.items() if source is not None]
        if len(given) != 1:
            raise RequestError("Give exactly one of json_schema, regex and grammar.")
        self._name, source = given[0]
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        compiled = compile_grammar(self._name, source)
        if tokenizer not in _TABLES:
            _TABLES[tokenizer] = _TokenTable(tokenizer)
        self._table = _TABLES[tokenizer]
        self._start = import_llguidance().LLMatcher(self._table.compiled, compiled, log_level=0)  # never advanced
        self._matcher = self._start.deep_copy()  # None once the text has left the grammar
        first = self._grammar_mask()  # some faults show only in the first mask
        if not first.any() and not self._matcher.is_accepting():
            raise RequestError(f"No text that this model can write matches the {self._name}.")

        # If the grammar itself can start with whitespace, none may be added or trimmed in front of it.
        trim = not first[self._table.blank_first].any()
        self.form = replace(form, tool_form=None, tools=(), trim_answer=trim)
        self._opener, self._closer = (marker.encode() for marker in form.thinking or ("", ""))
        self._phase = Phase.first(form)
        self._seen = b""  # the part of a marker written so far, or the whitespace of the gap

    @property
    def finished(self) -> bool:
        """Nothing but an end token can follow. For a model that has none, the reply ends here."""
        return self._phase is Phase.ANSWER and (self._matcher is None or self._matcher.is_stopped())

    def allowed(self) -> np.ndarray | None:
        """Which of the `vocab_size` tokens may come next, or None if all may."""
        if self._phase is Phase.THINKING:
            return self._thinking_mask()
        mask = self._grammar_mask()
        if self._phase is Phase.OPENING:
            mask[self._table.spelling(self._opener[len(self._seen) :])] = True
        elif self._phase is Phase.GAP:
            mask[self._table.blanks(_MAX_GAP - len(self._seen))] = True
        mask[list(self._tokenizer.end_tokens)] = self.finished or bool(self._matcher and self._matcher.is_accepting())
        return mask[: self._vocab_size]

    def forced(self) -> list[int]:
        """The tokens that must come next; none where the model has a choice."""
        if self._phase is not Phase.ANSWER or self.finished:
            return []
        return self._matcher.compute_ff_tokens()

    def advance(self, token: int) -> None:
        """Move past a token. One that was not allowed, as a drafter's guess may be, finishes the constraint."""
        if token in self._tokenizer.end_tokens:  # no part of the text, so under ignore_eos the thinking goes on
            if self._phase is not Phase.THINKING:
                self._phase, self._matcher = Phase.ANSWER, None
            return
        piece = self._tokenizer.piece(token)
        if self._phase is Phase.THINKING:
            self._think(self._seen + piece)
        elif self._phase is Phase.OPENING:
            self._open(token, (self._seen + piece).lstrip(_BLANK))
        elif self._phase is Phase.GAP and not piece.strip(_BLANK):
            self._seen += piece
        else:
            self._phase = Phase.ANSWER
            self._match(token)

    def fork(self) -> "Constraint":
        """An independent copy, for a drafter to advance along its guesses."""
        other = copy.copy(self)
        other._matcher = self._matcher and self._matcher.deep_copy()
        return other

    def _open(self, token: int, text: bytes) -> None:
        """A "<" may start the answer or the marker, so both readings are followed until one is left."""
        if text.startswith(self._opener):
            self._phase, self._matcher = Phase.THINKING, self._start.deep_copy()
            self._think(text[len(self._opener) :])
            return
        self._match(token)
        self._seen = text
        if not self._opener.startswith(text):
            self._phase = Phase.ANSWER

    def _think(self, text: bytes) -> None:
        _, closed, self._seen = text.partition(self._closer)
        if closed:
            self._phase = Phase.GAP if self.form.trim_answer else Phase.ANSWER
        else:
            self._seen = text[len(text) - beginning_at_end(text, self._closer) :]

    def _match(self, token: int) -> None:
        if self._matcher and (token >= len(self._tokenizer) or not self._matcher.try_consume_tokens([token])):
            self._check()
            self._matcher = None

    def _thinking_mask(self) -> np.ndarray | None:
        """Thinking is free, but it may not end the reply, and its closing token may not start the answer unchecked."""
        barred = [
            *self._tokenizer.end_tokens,
            *self._table.overshooting(self._seen, self._closer, self.form.trim_answer),
        ]
        if not barred:
            return None
        mask = np.ones(max(self._vocab_size, len(self._tokenizer)), bool)
        mask[barred] = False
        return mask[: self._vocab_size]

    def _grammar_mask(self) -> np.ndarray:
        count = len(self._tokenizer)
        mask = np.zeros(max(self._vocab_size, count), bool)
        if self._matcher:
            if not self._matcher.is_stopped():
                bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
                mask[:count] = np.unpackbits(bits, count=count, bitorder="little")
            self._check()
        return mask

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("<state>")[0].strip()
            raise RequestError(f"The {self._name} cannot be used: {reason}")


class _TokenTable:
    """One tokenizer's tokens, as llguidance's trie and as the few lists that the markers need."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._pieces = pieces = [tokenizer.piece(token) for token in range(len(tokenizer))]
        self.blank_first = [token for token, piece in enumerate(pieces) if piece and piece[0] in _BLANK]
        self._blanks = [token for token in self.blank_first if not pieces[token].strip(_BLANK)]
        llguidance = import_llguidance()
        self.compiled = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Adapter(tokenizer, pieces)))
        self.spelling, self.overshooting = cache(self._spelling), cache(self._overshooting)

    def blanks(self, room: int) -> list[int]:
        return [token for token in self._blanks if len(self._pieces[token]) <= room]

    def _spelling(self, rest: bytes) -> list[int]:
        """The tokens that go on with the rest of a marker, or complete it and add only whitespace."""
        return [
            token
            for token, piece in enumerate(self._pieces)
            if piece and (rest.startswith(piece) or piece.rstrip(_BLANK) == rest)
        ]

    def _overshooting(self, seen: bytes, marker: bytes, trim: bool) -> list[int]:
        """The tokens that complete a marker after `seen`, and add text that would be part of the answer."""
        ignored = _BLANK if trim else b""
        return [token for token, piece in enumerate(self._pieces) if (seen + piece).partition(marker)[2].strip(ignored)]


_TABLES: "weakref.WeakKeyDictionary[Tokenizer, _TokenTable]" = weakref.WeakKeyDictionary()


class _Adapter:
    """What llguidance asks of a tokenizer. It wants one end token and models have none or many, so it gets a dummy."""

    def __init__(self, tokenizer: Tokenizer, pieces: list[bytes]) -> None:
        self._tokenizer = weakref.proxy(tokenizer)  # a strong reference would keep its entry in _TABLES for ever
        self.tokens = [*pieces, b"<end of grammar>"]
        self._byte_tokens = {piece[0]: token for token, piece in enumerate(pieces) if len(piece) == 1}
        self.bos_token_id, self.eos_token_id = None, len(pieces)
        self.special_token_ids = [*tokenizer.special_ids | tokenizer.end_tokens, self.eos_token_id]

    def __call__(self, text: bytes) -> list[int]:
        """The tokens for text that the grammar forces. They must spell it exactly, and "▁" may encode as a space."""
        tokens = self._tokenizer.encode_ordinary(text.decode())
        if b"".join(self.tokens[token] for token in tokens) == text:
            return tokens
        return [self._byte_tokens[byte] for byte in takewhile(self._byte_tokens.__contains__, text)]
