"""What every family shares: embed, run the blocks, norm. A model holds weights only, and the caller owns the state."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from dotspec.errors import ModelError, RequestError
from dotspec.kernels.tape import Backend, Recorded, Tape
from dotspec.kv_cache import Layout, State, advance_all
from dotspec.mtp_head import Head, MtpState, NextNBlock, NextNHead
from dotspec.nn.layers import Norm
from dotspec.nn.output import Output
from dotspec.nn.weights import Weights
from dotspec.options import Options
from dotspec.rules import Rules
from dotspec.tokenizer import Tokenizer

CHUNK = 256  # the most rows of a prompt in one pass


class Feed(NamedTuple):
    """One sequence's part of a forward."""

    state: State
    tokens: Sequence[int]
    drafts: int = 0  # so many of the last tokens stay tentative until `state.commit`


class Model:
    read_block: Callable[[Weights, int, Layout], Any]  # each family supplies this
    output_norm_name = "output_norm"

    def __init__(self, weights: Weights, backend: Backend) -> None:
        self.weights = weights
        self.backend = backend
        self.dim = weights.dim
        weights.require(weights.file.flag("attention.causal", True), "attention.causal is false, so it writes no text")
        self.context = weights.context
        self.embedding = weights.tensor("token_embd", None, self.dim)
        self.vocab_size = self.embedding.shape[0]
        self.layout = Layout()
        self.blocks = [self.read_block(weights.block(i), i, self.layout) for i in range(weights.file.trunk_blocks)]
        self.output_norm = Norm.read(weights, self.output_norm_name)
        output = weights.matrix("output" if weights.has("output") else "token_embd", self.vocab_size, self.dim)
        self.output = Output(backend, output)
        self.pass_bytes = sum(matrix.active * matrix.size for matrix in weights.matrices.values())
        self.head: Head | None = None
        self.no_head_reason = weights.file.no_head_reason
        self.rules_for: Callable[[Options], Rules]  # for rounds by hand. `load` supplies it, from the text layers.
        self._trunk = Recorded(backend, self.trunk)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer(self.weights.file.metadata)
        fault = f"its tokenizer has {len(tokenizer)} tokens, and token_embd only {self.vocab_size} rows"
        self.weights.require(len(tokenizer) <= self.vocab_size, fault)
        return tokenizer

    def create_state(self) -> State:
        return State(self.layout)

    def embed(self, tokens: list[int]) -> list[np.ndarray]:
        """The inputs of `trunk`."""
        return [self.embedding.rows(tokens)]

    def trunk(self, tape: Tape, x: np.ndarray, *more: np.ndarray) -> np.ndarray:
        for block in self.blocks:
            block(tape, x)
        return self.output_norm(tape, x)

    def forward(self, feeds: Sequence[Feed]) -> np.ndarray:
        """One pass over the weights. Returns every row's hidden state, after the final norm: (rows, dim)."""
        inputs = self.embed(self.check_tokens([token for feed in feeds for token in feed.tokens]))
        for state, tokens, drafts in feeds:
            if state.layout is not self.layout or not 0 <= drafts <= len(tokens) > 0:
                raise RequestError("Each feed needs a state of this model, tokens, and no more drafts than tokens.")
            if (end := state.length + state.tentative + len(tokens)) > self.context:
                raise RequestError(f"{end:,} tokens do not fit the context of {self.context:,}.")
        spans = advance_all([f.state for f in feeds], [len(f.tokens) for f in feeds], [f.drafts for f in feeds])
        return self._trunk(*inputs, spans=spans)

    def logits(self, hidden: np.ndarray) -> np.ndarray:
        return self.output(hidden)

    def verify(self, feeds: Sequence[Feed]) -> list[tuple[np.ndarray, np.ndarray]]:
        """One pass, and for each feed its rows of hidden states and of logits."""
        if not feeds:
            return []
        hidden = self.forward(feeds)
        logits = self.logits(hidden)
        ends = itertools.accumulate((len(feed.tokens) for feed in feeds), initial=0)
        return [(hidden[start:end], logits[start:end]) for start, end in itertools.pairwise(ends)]

    def check_tokens(self, tokens: Any) -> list[int]:
        """`tokens` as a list of ints. Compiled code checks no bounds, so every id from outside comes through here."""
        if isinstance(tokens, np.ndarray) and tokens.ndim == 1:
            tokens = tokens.tolist()
        if isinstance(tokens, str | bytes) or not isinstance(tokens, Sequence):
            raise RequestError(f"Expected a list of token ids, not {type(tokens).__name__}.")
        for token in tokens:
            if isinstance(token, bool) or not isinstance(token, int | np.integer):
                raise RequestError(f"A token id must be an integer, not {type(token).__name__}.")
            if not 0 <= token < self.vocab_size:
                raise RequestError(f"Token id {token} is out of range: the vocabulary has {self.vocab_size:,} tokens.")
        return list(map(int, tokens))

    # The MTP head.

    def read_head(self, weights: Weights) -> Head:
        """The head in this model's own file, or in a second one."""
        file = weights.file
        own = self.weights.file
        if (file.architecture, weights.dim) != (own.architecture, self.dim):
            raise ModelError(
                f"{file.path} is a head for {file.architecture} of hidden width {weights.dim}, but {own.path} is "
                f"{own.architecture} of width {self.dim}. Use the head that was published with this model."
            )
        head = NextNHead([NextNBlock(weights, index, self.read_block, self) for index in file.head_blocks])
        weights.ignore("token_embd", "output_norm", "output")  # a side file's copies of the trunk's
        weights.refuse_unread(file.head_blocks)
        return head

    @property
    def supports_mtp(self) -> bool:
        return self.head is not None

    def require_head(self) -> Head:
        if self.head is None:
            raise ModelError(f"MTP is not available for {self.weights.file.path}: {self.no_head_reason}.")
        return self.head

    def create_mtp_state(self) -> MtpState:
        return self.require_head().create_state()

    def forward_mtp(
        self, state: MtpState, tokens: Sequence[int], hidden: np.ndarray, target: State | None = None
    ) -> np.ndarray:
        """Append the pairs (hidden[i], tokens[i]) to the head's cache, and return the logits of each one's first guess.

        A Gemma 4 assistant keeps no cache. It reads the trunk's, which is `target`.
        """
        head = self.require_head()
        ids = self.check_tokens(tokens)
        is_own = [id(own.layout) for own in state.caches] == [id(own.layout) for own in head.create_state().caches]
        if not ids or np.shape(hidden) != (len(ids), self.dim) or not is_own:
            raise RequestError(f"Expected this head's state, and a hidden row of width {self.dim} for each token.")
        if not state.caches and not (isinstance(target, State) and target.layout is self.layout and target.length):
            raise RequestError("This head reads the trunk's cache. Give a sequence's `state` as `target`.")
        rows = []
        for row, token in zip(hidden, ids, strict=True):
            _, scored = head.step([state], [[row]], [[token]], [target] if target else [])
            rows.append(scored[0])
            state.forget_guesses()
            head.remember([state], [[row]], [[token]])
        return head.output(0)(np.array(rows))
