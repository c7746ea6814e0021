"""The head that `dotspec train-head` makes. One design serves every family, as it needs only the trunk's final states,
the embedding and the output matrix. docs/HEADS.md describes the file.

It takes the same pairs as any MTP head (mtp_head.py), and is one dense block:

    pair = concat(rms(embed(x[i+1])), rms(h[i]))
    x = eh_proj(pair) + attention(pair)         y = norm(x + ffn(rms(x)))

A head that is trained in minutes has no time to discover how to copy from the text, so its attention is built for that.
A position's key comes from the pair *before* it as well as its own. A query thus finds where the text was in a like
situation, and reads what came next. There is no rope, and a draft only reads the cache.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from dotspec.errors import ModelError
from dotspec.gguf_loader import GGUFFile
from dotspec.kernels.attention import attend, remember
from dotspec.kernels.elementwise import Op, combine
from dotspec.kernels.tape import Recorded, Tape
from dotspec.kv_cache import Layout, State, advance_all
from dotspec.mtp_head import MtpState
from dotspec.nn.layers import FeedForward, Linear, Norm, head_width, split_heads
from dotspec.nn.output import Output
from dotspec.nn.weights import Weights

ARCHITECTURE = "dotspec-head"
FORMAT_VERSION = 1


@dataclass
class Card:
    """What a head's file says about it. Each field is a key."""

    model_name: str
    model_architecture: str
    model_layers: int
    model_weights: str  # a digest, which tells whether training may go on
    model_tokens: int
    model_special_tokens: list[int]  # fine-tunes rename these, so the next digest leaves them out
    model_vocabulary: str
    favourites: list[int]  # the tokens worth drafting
    acceptance: list[float]  # on held-out chats: the share of rounds whose first draft was accepted, whose second...
    tokens_written: int = 0
    tokens_trained: int = 0  # a token counts each time that it is trained on
    writing_seconds: float = 0.0
    training_seconds: float = 0.0

    @classmethod
    def describe(cls, model: Any) -> Card:
        """The card of an untrained head."""
        file = model.weights.file
        size = len(model.tokenizer)
        special = [
            token for token in range(size) if token in model.tokenizer.special_ids or not model.tokenizer.piece(token)
        ]
        name = file.text("general.name", file.path.stem)
        vocabulary = _vocabulary_digest(model, size, special)
        return cls(name, file.architecture, file.trunk_blocks, file.fingerprint(), size, special, vocabulary, [], [])

    @classmethod
    def read(cls, file: GGUFFile) -> Card:
        if (version := file.integer("format_version")) > FORMAT_VERSION:
            raise ModelError(f"{file.path} is a head of format {version}, which needs a newer dotspec. Upgrade it.")

        def numbers(key: str, kinds: str) -> list:
            value = file.metadata.get(f"{ARCHITECTURE}.{key}", np.zeros(0, int))  # GGUF has no empty arrays
            if not isinstance(value, np.ndarray) or value.dtype.kind not in kinds or not (value >= 0).all():
                raise ModelError(f"{file.path} is damaged: {key} is not a list of numbers. Train or copy it again.")
            return value.tolist()

        readers: dict[Any, Any] = {
            "str": file.text,
            "int": lambda key: file.integer(key, minimum=0, maximum=2**63),
            "float": file.number,
            "list[int]": lambda key: numbers(key, "iu"),
            "list[float]": lambda key: numbers(key, "iuf"),
        }
        return cls(**{field.name: readers[field.type](field.name) for field in fields(cls)})

    def check_fits(self, file: GGUFFile, model: Any) -> None:
        """Another quantization or a fine-tune of the same model fits."""
        own = model.weights.file
        made_for = self.model_architecture, self.model_layers, file.integer("embedding_length")
        if made_for != (shape := (own.architecture, own.trunk_blocks, model.dim)):
            theirs, ours = ("{} with {} layers of width {}".format(*each) for each in (made_for, shape))
            fault = f"which has another shape: that is {theirs}, and {own.path} is {ours}"
        elif _vocabulary_digest(model, self.model_tokens, self.model_special_tokens) != self.model_vocabulary:
            fault = f"whose vocabulary is not that of {own.path}"
        else:
            return
        raise ModelError(f"{file.path} is a head for {self.model_name}, {fault}. Make one with `dotspec train-head`.")


def _vocabulary_digest(model: Any, size: int, special: list[int]) -> str:
    ordinary = sorted(set(range(min(size, model.vocab_size))) - set(special))
    return hashlib.sha256(b"\0".join(map(model.tokenizer.piece, ordinary))).hexdigest()


class TrainedHead:
    def __init__(self, weights: Weights, trunk: Any) -> None:
        file = weights.file
        dim = weights.dim
        self.card = card = Card.read(file)
        card.check_fits(file, trunk)
        favourites = sorted({token for token in card.favourites if token < trunk.vocab_size})
        self.embedding = trunk.embedding
        self._output = Output(trunk.backend, trunk.output.matrix, favourites)

        self.heads = file.integer("attention.head_count", maximum=64)
        key, value = (head_width(weights, f"attention.{part}_length") for part in ("key", "value"))
        self.layout = Layout()
        self.slot = self.layout.claim_attention(1, key, value)
        self.layout.claim(fixed_size=2 * dim)  # the last pair
        self.rms = Norm.scaling(1, dim, weights.eps)
        self.head_rms = Norm.scaling(1, key, weights.eps)
        self.q = Linear(weights, "attn_q", self.heads * key, 2 * dim)
        self.q_scale = weights.floats("attn_q_norm", self.heads * key)  # each head has its own
        self.k = Linear(weights, "attn_k", key, 4 * dim)
        self.v = Linear(weights, "attn_v", value, 2 * dim)
        self.attn_output = Linear(weights, "attn_output", dim, self.heads * value)
        self.eh_proj = Linear(weights, "eh_proj", dim, 2 * dim)
        self.norm = Norm.read(weights, "output_norm")
        self.ffn = FeedForward(weights, file.integer("feed_forward_length"))
        weights.refuse_unread(range(0))
        self._remember = Recorded(trunk.backend, self._record_keys_and_values)
        self._predict = Recorded(trunk.backend, self._record_block)

    def create_state(self) -> MtpState:
        cache = State(self.layout)
        cache.advance(0, 1, 0)  # a blank first position, so that a query always has something to read
        return MtpState([cache])

    def output(self, depth: int) -> Output:
        return self._output

    def remember(self, states: list[MtpState], hidden: list[list[np.ndarray]], tokens: list[list[int]]) -> None:
        caches = [state.caches[0] for state in states]
        rows = []
        for cache, own_hidden, own_tokens in zip(caches, hidden, tokens, strict=True):
            new_pairs = np.hstack([self.embedding.rows(own_tokens), own_hidden])
            last_pair = cache.fixed[: new_pairs.shape[1]]
            pairs = np.vstack([last_pair, new_pairs])
            last_pair[:] = pairs[-1]
            rows.append(np.hstack([pairs[:-1], pairs[1:]]))
        self._remember(np.vstack(rows), spans=advance_all(caches, list(map(len, tokens)), [0] * len(caches)))

    def step(
        self, states: list[MtpState], hidden: list[list[np.ndarray]], tokens: list[list[int]], targets: list[State]
    ) -> tuple[np.ndarray, np.ndarray]:
        pairs = np.hstack([self.embedding.rows([run[-1] for run in tokens]), [run[-1] for run in hidden]])
        y = self._predict(pairs, spans=[state.caches[0].peek(row) for row, state in enumerate(states)])
        return y, y

    def _normed(self, tape: Tape, x: np.ndarray) -> np.ndarray:
        """Each embedding and each state in a row, on its own."""
        return self.rms(tape, x.reshape(len(x), -1, len(self.rms.weight))).reshape(x.shape)

    def _record_keys_and_values(self, tape: Tape, two_pairs: np.ndarray) -> np.ndarray:
        two_pairs = self._normed(tape, two_pairs)
        k = self.k(tape, two_pairs)
        v = self.v(tape, np.split(two_pairs, 2, axis=1)[1])
        remember(tape, self.head_rms(tape, split_heads(k, 1)), split_heads(v, 1), self.slot)
        return v[:0]

    def _record_block(self, tape: Tape, pair: np.ndarray) -> np.ndarray:
        pair = self._normed(tape, pair)
        q = self.head_rms(tape, split_heads(self.q(tape, pair), self.heads)).reshape(len(pair), -1)
        q = split_heads(combine(tape, Op.MULTIPLY, q, self.q_scale), self.heads)
        read = attend(tape, q, self.slot, self.slot.key_width**-0.5).reshape(len(pair), -1)
        x = self.attn_output(tape, read, add_to=self.eh_proj(tape, pair))
        return self.norm(tape, self.ffn(tape, self.rms(tape, x), add_to=x))
