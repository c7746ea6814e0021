"""The head of models/trained_head.py in torch, over whole chats at once."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import dropout, linear, rms_norm, silu

from dotspec.gguf_loader import Tensor as StoredTensor
from dotspec.train.head_file import EPSILON

Parameters = dict[str, Tensor]  # by their names in the file

# The largest widths. Wide keys and values gain the most, as they tell rare tokens apart.
KEY = 448
VALUE = 768
FEED_FORWARD = 1280
# What each query head matches at first: the weight of the token, and of the state before it.
QUERY_MIXES = ((1.0, 1.0), (1.0, 0.4))
MATCH = 14.0  # the score of a perfect match, at first
RIDGE = 0.3  # this and the next keep the head from overfitting a small corpus
DROPOUT = 0.1


def rms(x: Tensor) -> Tensor:
    return rms_norm(x.float(), x.shape[-1:], eps=EPSILON)


def rows_of(table: StoredTensor, ids: Tensor) -> Tensor:
    """A table stays in its file, as it may hold billions of numbers."""
    distinct, back = ids.unique(return_inverse=True)
    return torch.from_numpy(table.rows(distinct.numpy()))[back]


class Batch:
    """Chats with their rows stacked. Row r holds token x[r], and the trunk's state h[r] after it.

    Its *pair* is (x[r], h[r - 1]): the shift by one. From that the head is to guess h[r], and so the token x[r + 1].
    """

    def __init__(self, chats: list[np.ndarray], embedding: StoredTensor) -> None:
        rows = np.concatenate(chats)
        self.tokens, self.taught, self.ids, self.logits, hidden = (
            torch.from_numpy(rows[name].copy()) for name in ("token", "taught", "ids", "logits", "hidden")
        )
        self.hidden = hidden.float()
        self.lengths = [len(chat) for chat in chats]
        self.chat = torch.repeat_interleave(torch.tensor(self.lengths))
        self.position = torch.cat([torch.arange(length) for length in self.lengths])
        self.embedded = rms(rows_of(embedding, self.tokens))
        # A chat's first row has no state before it. It is left blank.
        self.pairs = torch.cat([self.embedded, rms(self.before(self.hidden))], 1) * (self.position > 0)[:, None]
        self.starts = (self.taught & self.before(self.taught[:, None])[:, 0]).nonzero()[:, 0]  # where a round may start

    def before(self, x: Tensor) -> Tensor:
        """For each row, that of x before it in its chat."""
        return x.roll(1, 0) * (self.position > 0)[:, None]

    def goes_on(self, rows: Tensor) -> Tensor:
        """Whether the row after each of these belongs to the same reply."""
        following = (rows + 1) % len(self.tokens)
        return self.taught[following] & (self.position[following] > 0)


class Network:
    def __init__(self, weights: Parameters, batch: Batch) -> None:
        """Computes the keys and values of the batch's true pairs."""
        self.w = weights
        self.batch = batch
        self.keys = rms(linear(torch.cat([batch.before(batch.pairs), batch.pairs], 1), weights["attn_k"]))
        self.values = linear(batch.pairs, weights["attn_v"])

    def first_draft(self, starts: Tensor) -> Tensor:
        """The y of rounds that start at these rows, which ascend."""
        return self.block(self.batch.pairs[starts], starts)

    def next_draft(self, y: Tensor, starts: Tensor, depth: int) -> Tensor:
        """The y after `depth` right guesses, given the one before it."""
        return self.block(torch.cat([self.batch.embedded[starts + depth], rms(y)], 1), starts)

    def block(self, pairs: Tensor, starts: Tensor) -> Tensor:
        w = self.w
        x = linear(pairs, w["eh_proj"]) + linear(self.attend(pairs, starts), w["attn_output"])
        u = rms(x)
        inner = silu(linear(u, w["ffn_gate"])) * linear(u, w["ffn_up"])
        x = x + linear(dropout(inner, DROPOUT, training=inner.requires_grad), w["ffn_down"])
        return rms(x) * w["output_norm"]

    def attend(self, pairs: Tensor, starts: Tensor) -> Tensor:
        """Every draft of a round sees the rows before its start."""
        batch = self.batch
        width = self.keys.shape[1]
        queries = rms(linear(pairs, self.w["attn_q"]).unflatten(1, (-1, width)))
        queries = queries * self.w["attn_q_norm"].view(-1, width) * width**-0.5
        counts = batch.chat[starts].bincount(minlength=len(batch.lengths)).tolist()
        asking = queries.split(counts), batch.position[starts].split(counts)
        read = []
        for q, start, k, v in zip(
            *asking, self.keys.split(batch.lengths), self.values.split(batch.lengths), strict=True
        ):
            unseen = torch.arange(len(k)) >= start[:, None, None]
            read.append((q @ k.T).float().masked_fill(unseen, -torch.inf).softmax(-1) @ v)
        return torch.cat(read).flatten(1)


@torch.no_grad()
def initial_weights(batch: Batch) -> Parameters:
    """A head that already copies from the text, and is the best *linear* guess at the next state.

    That is worth minutes of training. Queries and keys start as the same projection, of a pair and of the pair before,
    so that they match where the text repeats itself. Ridge regression then fits the rest.
    """
    dim = batch.hidden.shape[1]
    starts = batch.starts
    key = min(KEY, dim // 32 * 32)
    value = min(VALUE, dim // 32 * 32)
    inner = min(FEED_FORWARD, dim // 16 * 32)
    tokens, states = batch.pairs.split(dim, 1)

    def project(from_token: int, from_state: int) -> Tensor:
        return torch.block_diag(main_directions(tokens, 0.5, from_token), main_directions(states, 0.35, from_state))

    match = project(key // 2, key // 2)
    w = {
        "attn_q": torch.cat([match * torch.tensor(mix).repeat_interleave(key // 2)[:, None] for mix in QUERY_MIXES]),
        "attn_q_norm": torch.full([len(QUERY_MIXES) * key], MATCH * key**-0.5),
        "attn_k": torch.cat([match, torch.zeros_like(match)], 1),
        "attn_v": project(value - value // 5, value // 5),
        "ffn_gate": torch.randn(inner, dim) * dim**-0.5,
        "ffn_up": torch.randn(inner, dim) * dim**-0.5,
        "ffn_down": torch.zeros(dim, inner),
        "output_norm": batch.hidden[starts].square().mean().sqrt().repeat(dim),
    }
    x = torch.cat([batch.pairs[starts], Network(w, batch).attend(batch.pairs[starts], starts)], 1)
    fit = torch.linalg.solve(x.T @ x + RIDGE * len(x) * torch.eye(x.shape[1]), x.T @ rms(batch.hidden[starts])).T
    return w | {"eh_proj": fit[:, : 2 * dim].contiguous(), "attn_output": fit[:, 2 * dim :].contiguous()}


def main_directions(x: Tensor, power: float, count: int) -> Tensor:
    """The strongest principal axes of x as rows, scaled to give values near 1. At power 0.5 all are equally strong."""
    strengths, axes = torch.linalg.eigh(x.T @ x / len(x))
    rows = (axes * strengths.clamp(min=1e-3 * strengths.mean() + 1e-12) ** -power).T.flip(0)[:count]
    return rows / (linear(x, rows).square().mean().sqrt() + 1e-12)
