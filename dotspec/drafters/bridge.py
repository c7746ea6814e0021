"""Two vocabularies, related through the bytes that their tokens stand for. "Own" tokens are the draft model's."""

from __future__ import annotations

from bisect import bisect_right

import numpy as np

from dotspec.tokenizer import Tokenizer

# Tokenizers number their tokens roughly by frequency, so Zipf's law gives a prior: 1 / (id + ZIPF_OFFSET).
ZIPF_OFFSET = 256
WORTH_A_LOOK = 0.3  # the prior chance that an own token only begins a target token, from which it pays to find out


class Bridge:
    def __init__(self, own: Tokenizer, target: Tokenizer) -> None:
        self.own = own
        self.target = target
        self._own_ids = _by_piece(own)
        self._target_ids = _by_piece(target)
        self._only_in_target = sorted(self._target_ids.keys() - self._own_ids.keys())
        self._blanks = {piece: token for piece, token in self._own_ids.items() if piece.isspace()}

        # For each token, the token of the other vocabulary that begins its bytes, or -1.
        self.to_target = _beginnings(self._own_ids, self._target_ids, len(own))
        self.to_own = _beginnings(self._target_ids, self._own_ids, len(target))

        # For each own token, whether a longer target token is fairly likely to begin with it.
        ids = np.flatnonzero(self.to_own >= 0)
        prior = np.bincount(self.to_own[ids], 1 / (ids + ZIPF_OFFSET), len(own))
        alone = np.where(self.to_own[self.to_target] == np.arange(len(own)), 1 / (self.to_target + ZIPF_OFFSET), 0)
        self.often_begins = prior - alone > WORTH_A_LOOK * prior

    def target_token(self, data: bytes) -> int:
        """The longest target token that begins `data`, or -1."""
        return _longest(data, self._target_ids)

    def begins_target_token(self, data: bytes) -> bool:
        """Whether a longer token, which the draft model lacks, begins with `data`."""
        after = bisect_right(self._only_in_target, data)
        return any(piece.startswith(data) for piece in self._only_in_target[after : after + 1])

    def blanks_after(self, start: bytes) -> np.ndarray:
        """For each own token, whether it is whitespace that begins with `start`."""
        mask = np.zeros(len(self.own), bool)
        mask[[token for piece, token in self._blanks.items() if piece.startswith(start)]] = True
        return mask

    def spell(self, data: bytes) -> list[int]:
        """The draft model's natural tokens for some bytes, which may start or end inside a character."""
        tokens: list[int] = []
        while True:
            try:
                return tokens + self._encode(data.decode())
            except UnicodeDecodeError as error:
                tokens += self._encode(data[: error.start].decode())
                tokens += self._greedy(data[error.start : error.end])
                data = data[error.end :]

    def _encode(self, text: str) -> list[int]:
        if text.endswith("\n"):  # many tokenizers split line breaks differently once a word follows them
            *tokens, last = self.own.encode_running(text + "A") or [0]
            if self.own.piece(last) == b"A":
                return tokens
        return self.own.encode_running(text)

    def _greedy(self, data: bytes) -> list[int]:
        """Longest match first. A byte with no token is skipped."""
        tokens = []
        while data:
            token = _longest(data, self._own_ids)
            tokens += [token] if token >= 0 else []
            data = data[len(self.own.piece(token)) if token >= 0 else 1 :]
        return tokens


def _by_piece(tokenizer: Tokenizer) -> dict[bytes, int]:
    """Special tokens mean something to one model only. Of two tokens for one byte, the earlier is the fallback."""
    ordinary = [token for token in range(len(tokenizer)) if token not in tokenizer.special_ids]
    ids = dict(zip(map(tokenizer.piece, ordinary), ordinary, strict=True))
    ids.pop(b"", None)
    return ids


def _beginnings(ids: dict[bytes, int], other_ids: dict[bytes, int], size: int) -> np.ndarray:
    table = np.full(size, -1)
    table[list(ids.values())] = [_longest(piece, other_ids) for piece in ids]
    return table


def _longest(data: bytes, ids: dict[bytes, int]) -> int:
    while data and data not in ids:
        data = data[:-1]
    return ids.get(data, -1)
