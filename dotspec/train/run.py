"""One run of `train_head`: the checks, then turns of writing and training, then timing the head."""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import math
import numbers
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

from dotspec import hub
from dotspec.engine import Engine, load
from dotspec.errors import DotspecError, RequestError
from dotspec.gguf_loader import GGUFFile
from dotspec.hub.heads import text_folder
from dotspec.hub.names import Source
from dotspec.locks import exclusive
from dotspec.models.trained_head import Card
from dotspec.options import whole_number
from dotspec.train import timing
from dotspec.train.corpus import Corpus, row_type
from dotspec.train.head_file import Arrays, read_head, write_head
from dotspec.train.material import Material, checksum, own_tasks
from dotspec.train.prompts import Prompts, TrainingTask
from dotspec.train.writing import Writer

DISK_MB = 2000
EPOCHS = 3  # how often the head is to see each token. With many more it overfits.
# Shares of a run's time.
WRITING_SHARE = 0.7  # until the speeds of writing and training are known
FIRST_TURN_SHARE = 0.06  # short, so that there is soon a head to fall back on
HELD_OUT_SHARE = 0.06
TIMING_SHARE = 0.06
MOST_HELD_OUT_CHATS = 32
MOST_TIMING_SECONDS = 45
FEWEST_TOKENS = 4096  # that the disk must have room for
SAVE_SECONDS = 120
REPORT_SECONDS = 1
PAYS = 1.05  # a smaller speed-up is lost in the noise


@dataclass
class Report:
    """How a run stands. `progress` gets one about every second, and `train_head` returns the last."""

    stage: str  # "writing", "training", "timing" or "done"
    seconds: float  # so far
    tokens: int  # of training text on disk
    acceptance: list[float]  # of the saved head, on held-out chats: the share of rounds that accept each draft
    speedup: float | None = None  # of the head alone, over plain decoding
    path: Path | None = None  # of the head

    @property
    def pays(self) -> bool:
        return self.speedup is not None and self.speedup >= PAYS


def train_head(
    model: Source,
    out: str | os.PathLike[str] | None = None,
    minutes: float = 30,
    *,
    prompts: Material = None,
    text: Material = None,
    threads: int | None = None,
    disk_mb: int = DISK_MB,
    force: bool = False,
    progress: Callable[[Report], object] | None = None,
) -> Report:
    """Train an MTP head for `model`, or go on training the one in `out`. docs/HEADS.md describes the arguments.

    Without `out` the head goes into the store, where `load` finds it.
    """
    if isinstance(minutes, bool) or not isinstance(minutes, numbers.Real) or not 0 < minutes < math.inf:
        raise RequestError(f"minutes must be a number above 0, not {minutes!r}.")
    if not isinstance(out, str | os.PathLike | None) or not (progress is None or callable(progress)):
        raise RequestError("out must be a file's name, and progress a function.")
    budget = whole_number("disk_mb", disk_mb, 1) * 10**6
    own = own_tasks(prompts, text)
    path = None if out is None else Path(out).expanduser()
    if path and path.exists() and not path.is_file():
        raise RequestError(f"{path} is a folder or a device. Name the file to write, such as head.gguf.")
    if path and path.exists() and not force:
        read_head(path)  # refuses any other kind of file, before a download
    if importlib.util.find_spec("torch") is None:
        raise DotspecError("Training needs the train extra: pip install 'dotspec[train]'.")

    path = path or hub.head_path(GGUFFile(hub.resolve(model)))
    with exclusive(path):
        with load(model, draft=None, head=None, mtp=False, threads=threads, cache_bytes=0) as engine:
            run = _Run(engine, path, force, own, budget, 60 * minutes, progress or (lambda report: None))
            run.train()
            timed = run.held_out_prompts()
        del run.writer  # and with it the weights, before they are loaded again
        run.report("timing", now=True)
        with load(model, draft=None, head=path, threads=threads, cache_bytes=0) as engine:
            speedup = timing.speedup(engine, timed, run.end)
    return Report("done", monotonic() - run.started, run.text.tokens, run.card.acceptance, speedup, path)


class _Run:
    def __init__(
        self,
        engine: Engine,
        out: Path,
        force: bool,
        own: list[TrainingTask],
        budget: int,
        seconds: float,
        progress: Callable[[Report], object],
    ) -> None:
        self.engine = engine
        self.out = out
        self.own = own
        self.seconds = seconds
        self.progress = progress
        self.started = self.reported = monotonic()
        self.end = self.started + seconds
        fresh = self.card = Card.describe(engine.model)
        self.weights: Arrays | None = None
        if out.exists() and out.samefile(engine.model.weights.file.path):
            raise RequestError(f"{out} is the model itself. Name another file for its head.")
        if out.exists() and not force:
            self.card, self.weights = read_head(out)
        if self.card.model_weights != fresh.model_weights:
            raise RequestError(
                f"{out} was trained on another file, {self.card.model_name}, so training cannot go on with this one. "
                "Choose another name, or replace it with force=True (--force)."
            )
        self.writer = Writer(engine, Prompts(own))
        for number, task in enumerate(own, 1):
            if task.kind == "ask" and not self.writer.render(task):
                raise RequestError(
                    f"Prompt {number} is too long to train on: the limit is {self.writer.longest:,} tokens."
                )

        folder = text_folder(out)
        dim = engine.model.dim
        self.text = Corpus(folder / "training", dim, fresh.model_weights)
        self.held_out = Corpus(folder / "held-out", dim, f"{fresh.model_weights} {checksum(own)}")
        # A new head learns only what it is given. Held-out chats are left only by a run with the same material.
        if force or (self.weights is None and not self.held_out):
            self.text.clear()
            self.held_out.clear()
        self.budget = self._room(budget, row_type(dim).itemsize)

    def train(self) -> None:
        if not self.held_out:
            held_out = Writer(self.engine, Prompts(self.own, held_out=True, seed=0), greedy=True)
            self._write(held_out, self.held_out, HELD_OUT_SHARE * self.seconds, self.budget // 8, MOST_HELD_OUT_CHATS)
        self.budget -= self.held_out.size
        end = self.end - min(TIMING_SHARE * self.seconds + 2, MOST_TIMING_SECONDS)
        if self.weights is None:
            self._take_turn(min(FIRST_TURN_SHARE * self.seconds, end - monotonic()))
        while (left := end - monotonic()) > 0.02 * self.seconds:
            self._take_turn(left)

    def _take_turn(self, seconds: float) -> None:
        """Write, then train."""
        card = self.card
        started = monotonic()
        share = self._writing_share(seconds)
        try:
            tokens = self._write(self.writer, self.text, share * seconds, self.budget)
        finally:
            self._save()
        if tokens * self.text.row.itemsize >= self.budget:  # train on this much, and replace it in the next turn
            seconds = min(seconds, (monotonic() - started) / share)
        # A head that has seen little of the text is better started again, from all of it.
        self._fit(started + seconds, afresh=self.weights is None or card.tokens_trained < 0.4 * self.text.tokens)

    def _writing_share(self, seconds: float) -> float:
        """What makes the epochs come out right. A run that was stopped while it wrote has training to make up."""
        card = self.card
        if not (card.tokens_written and card.tokens_trained and card.writing_seconds and card.training_seconds):
            return WRITING_SHARE
        can_write = seconds * card.tokens_written / card.writing_seconds
        can_train = seconds * card.tokens_trained / card.training_seconds
        owed = max(0, EPOCHS * self.text.tokens - card.tokens_trained)
        return min(max((can_train - owed) / (can_train + EPOCHS * can_write), 0.1), 0.8)

    def _write(self, writer: Writer, corpus: Corpus, seconds: float, budget: int, chats: int | None = None) -> int:
        """Add to a corpus for so long, or until all of it is new. Returns how many tokens that gave."""
        started = monotonic()
        tokens = 0

        def keep() -> None:
            nonlocal tokens
            for chat in writer.take():
                corpus.add(chat, budget)
                tokens += len(chat)

        try:
            with contextlib.closing(writer.write(chats)) as passes:
                for taught in passes:
                    keep()
                    self.report("writing")
                    if tokens * corpus.row.itemsize >= budget or (
                        monotonic() > started + seconds and (corpus or taught >= 128)
                    ):
                        break
        finally:
            keep()
            self.card.tokens_written += tokens
            self.card.writing_seconds += monotonic() - started
        if not corpus:
            raise RequestError("The model wrote no text to learn from. Give it some with text= (--text).")
        return tokens

    def _fit(self, end: float, afresh: bool) -> None:
        from dotspec.train.fitting import Fitter

        card = self.card
        self.report("training", now=True)
        fitter = Fitter(self.engine.model, self.text, None if afresh else self.weights, card.favourites)
        # A head that has had more training than this turn adds gets a lower learning rate.
        adding = max(end - monotonic(), 1e-3)
        rate_scale = 1 if afresh else math.sqrt(adding / (card.training_seconds + adding))

        def save(unless_worse: bool = True) -> float:
            """Returns how long that took."""
            began = monotonic()
            acceptance = fitter.acceptance(self.held_out)
            if not unless_worse or sum(acceptance) > sum(card.acceptance) - 0.01:
                self.weights = fitter.arrays
                card.favourites = fitter.favourites.tolist()
                card.acceptance = acceptance
            self._save()
            self.report("training", now=True)
            return monotonic() - began

        end -= save(unless_worse=afresh and self.weights is not None)  # the held-out chats may be new
        begun = saved = monotonic()
        try:
            while (now := monotonic()) < end or not fitter.steps:  # setting up may have taken all of a short turn
                left = max(end - now, 0) / max(end - begun, 1e-3)
                card.tokens_trained += fitter.step(rate_scale * min(1, 1.3 * left + 0.02))
                card.training_seconds += monotonic() - now
                self.report("training")
                if now - saved > SAVE_SECONDS:
                    saved = now + save()
        finally:  # also on Ctrl-C
            save()

    def held_out_prompts(self) -> list[list[int]]:
        tasks = itertools.islice(Prompts(self.own, held_out=True, seed=1), 48)
        return list(filter(None, (self.writer.render(task) for task in tasks if task.kind == "ask")))

    def report(self, stage: str, now: bool = False) -> None:
        if now or monotonic() - self.reported > REPORT_SECONDS:
            self.reported = monotonic()
            seconds = self.reported - self.started
            self.progress(Report(stage, seconds, self.text.tokens, self.card.acceptance, path=self.out))

    def _save(self) -> None:
        if self.weights is not None:
            write_head(self.out, self.card, self.weights)

    def _room(self, budget: int, row_size: int) -> int:
        """The bytes that the text may fill: the budget, or half of the disk's free space if that is less."""
        dim = self.engine.model.dim
        head = 2 * (2 * dim + 8000) * dim  # two files while it saves
        free = shutil.disk_usage(self.out.parent).free + self.text.size + self.held_out.size - head
        needed = FEWEST_TOKENS * row_size
        if budget < needed:
            raise RequestError(f"disk_mb (--disk-mb) must be at least {math.ceil(needed / 1e6)} for this model.")
        if free // 2 < needed:
            raise RequestError(
                f"There is too little free disk space in {self.out.parent}: training needs at least "
                f"{(2 * needed + head) / 1e6:.0f} MB. Free some, or put the head on another disk."
            )
        return min(budget, free // 2)
