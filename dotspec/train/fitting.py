"""Training a head on a corpus, and evaluating it on held-out chats."""

from __future__ import annotations

import random
import timeit
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from dotspec.models import Model
from dotspec.train.corpus import Corpus
from dotspec.train.head_file import Arrays
from dotspec.train.network import Batch, Network, initial_weights, main_directions, rows_of

LEARNING_RATE = 3e-4  # at a width of 960
WARM_UP_STEPS = 8
NORM_RATE_FACTOR = 15  # the norms' weights are larger and must move further, so they learn faster
ROWS = 768  # taught rows in a step
DEEPER = (0.3, 0.4)  # the share of first drafts that get a second in training, and of those that get a third
TEMPERATURE = 0.7  # on the trunk's choices: it is the favourite that has to be guessed
STATE_WEIGHT = 3.0  # of the hidden state's error against the cross-entropy; it is the richer signal
WHITENING = 0.25  # 0 leaves that error as it is, and 0.5 weighs every direction alike
NEGATIVES = 2000  # sampled tokens that stand for the rest of the vocabulary in a step's softmax
FAVOURITES = 6144
EVALUATED_DEPTH = 3
FIRST_ROWS = 16384  # that the initial weights are fitted to
COUNTED_CHATS = 2000  # that the favourites are taken from


class Fitter:
    def __init__(self, model: Model, corpus: Corpus, weights: Arrays | None, favourites: list[int]) -> None:
        """Starts from `weights` and their `favourites`, or else afresh."""
        torch.set_num_threads(model.backend.threads)
        self.embedding = model.embedding
        self.output = model.output.matrix.tensor
        self.corpus = corpus
        self.chats = self._shuffled_chats()
        self.in_bfloat16 = _bfloat16_is_faster()
        start = {name: torch.tensor(array) for name, array in (weights or {}).items()}
        sample = self._batch(FIRST_ROWS)
        self.weights = start or initial_weights(sample)
        # A few strong directions hold most of a state's length, but the weak ones tell similar tokens apart.
        states = sample.hidden[sample.starts]
        self.metric = main_directions(states - states.mean(0), WHITENING, model.dim)
        rate = LEARNING_RATE * min(4, 960 / model.dim) ** 0.5
        groups = [
            {"params": [weight.requires_grad_()], "full": rate * (1 if weight.ndim > 1 else NORM_RATE_FACTOR)}
            for weight in self.weights.values()
        ]
        self.optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=0, fused=True)
        self.steps = 0

        # How often the trunk favours each token. Where there is no evidence, tokenizers put the commoner first.
        counts = 1 / np.log(np.arange(model.vocab_size) + 3.0) / 10
        counts[favourites] += 0.5
        for index in range(len(corpus))[-COUNTED_CHATS:]:
            chat = corpus[index]
            rows = chat[chat["taught"]]
            np.add.at(counts, rows["ids"], _shares(torch.from_numpy(rows["logits"].copy())).numpy())
        self.favourites = torch.from_numpy(np.sort(np.argsort(-counts)[:FAVOURITES]))
        self.negative_chance = torch.tensor(np.minimum(1, NEGATIVES * counts**0.6 / (counts**0.6).sum())).float()

    @property
    def arrays(self) -> Arrays:
        return {name: weight.detach().numpy().copy() for name, weight in self.weights.items()}

    def step(self, rate_share: float) -> int:
        """One step, at this share of the full learning rate. Returns how many tokens it used."""
        batch = self._batch(ROWS)
        with torch.autocast("cpu", torch.bfloat16, enabled=self.in_bfloat16):
            loss = self._loss(batch, *self._drafts(batch))
        loss.backward()
        self.steps += 1
        for group in self.optimizer.param_groups:
            group["lr"] = group["full"] * min(rate_share, self.steps / WARM_UP_STEPS)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return len(batch.tokens)

    def _drafts(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The head's y, and the row whose state each should be."""
        network = Network(self.weights, batch)
        starts = batch.starts
        y = network.first_draft(starts)
        guessed = [y]
        rows = [starts]
        for depth, share in enumerate(DEEPER, 1):  # so that it learns to go on from its own y
            deeper = batch.goes_on(starts + depth - 1) & (torch.rand(len(starts)) < share)
            starts = starts[deeper]
            y = network.next_draft(y.detach()[deeper], starts, depth)
            guessed.append(y)
            rows.append(starts + depth)
        return torch.cat(guessed), torch.cat(rows)

    def _loss(self, batch: Batch, y: Tensor, rows: Tensor) -> Tensor:
        """The softmax is over the batch's likely tokens and a sample of the others, each standing for many like it."""
        shares = _shares(batch.logits[rows])
        ids = batch.ids[rows].long()
        wanted = batch.hidden[rows]
        ids = torch.where(shares > 0.01, ids, ids[:, :1])
        likely = torch.zeros(len(self.negative_chance), dtype=torch.bool).index_fill(0, ids.flatten(), True)
        scored = (likely | (torch.rand(len(likely)) < self.negative_chance)).nonzero()[:, 0]
        weight = torch.where(likely[scored], 0, -self.negative_chance[scored].log())
        logits = linear(y, rows_of(self.output, scored)).float() + weight
        entropy = logits.logsumexp(1) - (logits.gather(1, torch.searchsorted(scored, ids)) * shares).sum(1)
        return entropy.mean() + STATE_WEIGHT * linear(y - wanted, self.metric).float().square().mean()

    @torch.no_grad()
    def acceptance(self, held_out: Corpus) -> list[float]:
        """Play through greedy chats as the engine would. Returns the share of rounds that accept each draft."""
        favourites = rows_of(self.output, self.favourites)
        accepted = []
        for index in range(len(held_out)):
            batch = Batch([held_out[index]], self.embedding)
            network = Network(self.weights, batch)
            starts = batch.starts
            # As in a short list, a token that is no favourite can be guessed once the text has used it.
            ids = torch.cat([self.favourites, batch.tokens])
            matrix = torch.cat([favourites, rows_of(self.output, batch.tokens)])
            known_from = torch.cat([torch.zeros(len(favourites)), batch.position])
            right_for = torch.zeros(len(batch.tokens), dtype=torch.long)  # drafts, in a round that starts at each row
            y = network.first_draft(starts)
            for depth in range(EVALUATED_DEPTH):
                y = network.next_draft(y, starts, depth) if depth else y
                guesses = ids[linear(y, matrix).masked_fill(known_from > starts[:, None], -torch.inf).argmax(1)]
                right = guesses == batch.ids[starts + depth, 0]
                right_for[starts[right]] += 1
                going = right & batch.goes_on(starts + depth)
                y = y[going]
                starts = starts[going]
            following = 0
            for start in batch.starts.tolist():
                if start >= following:
                    accepted.append(int(right_for[start]))
                    following = start + accepted[-1] + 1
        return [sum(count > at for count in accepted) / max(1, len(accepted)) for at in range(EVALUATED_DEPTH)]

    def _batch(self, rows: int) -> Batch:
        chats: list[np.ndarray] = []
        while sum(chat["taught"].sum() for chat in chats) < rows and len(chats) < len(self.corpus):
            chats.append(next(self.chats))
        return Batch(chats, self.embedding)

    def _shuffled_chats(self) -> Iterator[np.ndarray]:
        while True:
            for index in random.sample(range(len(self.corpus)), len(self.corpus)):
                yield self.corpus[index]


def _bfloat16_is_faster() -> bool:
    """Some CPUs multiply it several times as fast as float32, and others many times slower."""
    x = torch.ones(256, 512)
    short, full = (min(timeit.repeat(partial(linear, y, y), number=1, repeat=8)) for y in (x.bfloat16(), x))
    return 1.4 * short < full


def _shares(logits: Tensor) -> Tensor:
    return (logits / TEMPERATURE).softmax(1)
