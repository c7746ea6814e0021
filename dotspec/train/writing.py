"""The model writes its head's training text. Writing a token yields its hidden state, so no second pass is needed."""

from __future__ import annotations

import itertools
from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from dotspec.engine import Engine
from dotspec.errors import RequestError
from dotspec.kv_cache import State
from dotspec.models import Feed
from dotspec.options import Options
from dotspec.sampler import Sampler, top_indices
from dotspec.train.corpus import TOP, row_type
from dotspec.train.prompts import Prompts, TrainingTask

CHATS = 24  # that share a pass; more would not make a row cheaper
REPLY_TOKENS = 176  # many short chats teach more than a few long ones
QUESTION_TOKENS = 48
CHAT_TOKENS = 2048
PREFILL_TOKENS = 64  # of one prompt in a pass
# Greedy text repeats itself and teaches little. The head learns the trunk's favourites, whichever token was drawn.
REPLY_SAMPLING = Options(temperature=0.7, min_p=0.08)
QUESTION_SAMPLING = Options(temperature=1, min_p=0.04)
GREEDY = Options()


class Chat:
    """One sequence, and a row for each token that the trunk has processed."""

    def __init__(self, state: State, rows: np.ndarray) -> None:
        self.state = state
        self.rows = rows

    @property
    def tokens(self) -> list[int]:
        return self.rows["token"].tolist()


class ChatFeed(NamedTuple):
    """A chat's part of one pass."""

    chat: Chat
    tokens: list[int]
    taught: int  # how many of the last tokens keep the trunk's choices, for the head to learn


# One task as a coroutine. It yields its next feed, and is sent the logits after that feed's last token.
Script = Generator[ChatFeed, np.ndarray, None]


class Writer:
    def __init__(self, engine: Engine, prompts: Prompts, greedy: bool = False) -> None:
        self.engine = engine
        self.model = engine.model
        self.prompts = prompts
        self.greedy = greedy
        self.longest = min(CHAT_TOKENS, self.model.context - 1)
        self.row = row_type(self.model.dim)
        self.done: list[Chat] = []
        try:  # what every chat starts with, up to the user's first word
            self.preamble = self._shared_start([])
        except RequestError:  # no chat template: prompts are continued as they are
            self.preamble = []
        self.start = Chat(self.model.create_state(), np.zeros(0, self.row))
        if 0 < len(self.preamble) < self.longest:
            self._forward([ChatFeed(self.start, self.preamble, 0)])

    def write(self, chats: int | None = None) -> Generator[int, None, None]:
        """Run so many tasks, or go on without end. After each pass, yields how many rows are taught in open chats."""
        waiting: dict[Script, ChatFeed] = {}
        begun = 0
        try:
            while True:
                if len(waiting) < CHATS and begun != chats:  # one joins at each pass, which keeps passes short
                    script = self._script(next(self.prompts))
                    begun += 1
                    if feed := next(script, None):
                        waiting[script] = feed
                elif not waiting:
                    return
                for script, logits in zip(list(waiting), self._forward(list(waiting.values())), strict=True):
                    try:
                        waiting[script] = script.send(logits)
                    except StopIteration:
                        del waiting[script]
                yield sum(feed.chat.rows["taught"].sum() for feed in waiting.values())
        finally:  # what is half written is worth keeping, and `take` has it
            self.done += [feed.chat for feed in waiting.values()]

    def take(self) -> list[np.ndarray]:
        """The chats that have ended since the last call."""
        chats = [chat.rows for chat in self.done if chat.rows["taught"].sum() > 3]
        self.done = []
        return chats

    def render(self, task: TrainingTask) -> list[int]:
        """A task's first prompt, or nothing if it cannot be used."""
        return self._render([*_opening(task), _message("user", task.text)])

    def _script(self, task: TrainingTask) -> Script:
        if task.kind == "read":
            tokens = self.engine.tokenizer.prompt(task.text)[: self.longest]
            chat = self._chat_for(tokens, None)
            while pending := tokens[len(chat.rows) :][:PREFILL_TOKENS]:
                yield ChatFeed(chat, pending, len(pending))
            self.done.append(chat)
            return
        messages = _opening(task)
        text = task.text
        last = None
        if task.kind == "open" and self.preamble:
            tokens = self._shared_start(messages) + self.engine.tokenizer.encode(text)
            last, rest = yield from self._continue(tokens, None, QUESTION_TOKENS, QUESTION_SAMPLING)
            text += rest
        for question in filter(None, [text, task.follow_up if self.preamble else None]):
            messages.append(_message("user", question))
            last, reply = yield from self._continue(self._render(messages), last, REPLY_TOKENS, REPLY_SAMPLING)
            messages.append(_message("assistant", reply))
            self.prompts.earlier.append(reply)
        if last:
            self.done.append(last)

    def _continue(
        self, prompt: list[int], last: Chat | None, count: int, options: Options
    ) -> Generator[ChatFeed, np.ndarray, tuple[Chat | None, str]]:
        """Up to `count` tokens after a prompt. Returns their chat and their text."""
        if not 0 < len(prompt) < self.longest:
            return last, ""
        chat = self._chat_for(prompt, last)
        tokenizer = self.engine.tokenizer
        sampler = Sampler(GREEDY if self.greedy and options is REPLY_SAMPLING else options, tokenizer.suppressed)
        while len(pending := prompt[len(chat.rows) :]) > PREFILL_TOKENS:
            yield ChatFeed(chat, pending[:PREFILL_TOKENS], 0)
        text = list(prompt)
        for _ in range(min(count, self.longest - len(prompt))):
            logits = yield ChatFeed(chat, pending, int(options is REPLY_SAMPLING))
            pending = [sampler.pick(logits, text, None)]
            if pending[0] in tokenizer.end_tokens:
                break
            text += pending
        return chat, b"".join(map(tokenizer.piece, text[len(prompt) :])).decode(errors="replace")

    def _chat_for(self, prompt: list[int], last: Chat | None) -> Chat:
        """The chat that holds the most of a prompt. A template may rewrite earlier turns, and then `last` ends."""
        if last and prompt[:-1][: len(last.rows)] == last.tokens:
            return last
        if last:
            self.done.append(last)
        length = len(self.start.rows) if prompt[:-1][: len(self.start.rows)] == self.start.tokens else 0
        return Chat(self.start.state.copy(length) if length else self.model.create_state(), self.start.rows[:length])

    def _forward(self, feeds: list[ChatFeed]) -> list[np.ndarray]:
        """One pass. Returns the logits after each chat's last token."""
        if not feeds:
            return []
        hidden = self.model.forward([Feed(chat.state, tokens) for chat, tokens, _ in feeds])
        rows = np.zeros(len(hidden), self.row)
        rows["token"] = [token for _, tokens, _ in feeds for token in tokens]
        rows["hidden"] = hidden.clip(-65504, 65504)
        ends = np.cumsum([len(tokens) for _, tokens, _ in feeds])
        for end, (_, _, taught) in zip(ends, feeds, strict=True):
            rows["taught"][end - taught : end] = True
        scored = np.union1d(np.flatnonzero(rows["taught"]), ends - 1)
        last = []
        for first in range(0, len(scored), 32):
            some = scored[first : first + 32]
            for row, logits in zip(some, self.model.logits(hidden[some]), strict=True):
                rows["ids"][row] = ids = top_indices(logits, TOP)
                rows["logits"][row] = logits[ids]
                if row + 1 in ends:
                    last.append(logits)
        for (chat, _, _), new in zip(feeds, np.split(rows, ends[:-1]), strict=True):
            chat.rows = np.concatenate([chat.rows, new])
        return last

    def _render(self, messages: list[dict[str, str]]) -> list[int]:
        try:
            prompt = (
                self.engine.render(messages) if self.preamble else self.engine.tokenizer.prompt(messages[-1]["content"])
            )
        except RequestError:  # too long, or a system message that this template refuses
            return []
        return prompt if len(prompt) < self.longest else []

    def _shared_start(self, messages: list[dict[str, str]]) -> list[int]:
        how, why = (self.engine.render([*messages, _message("user", word)]) for word in ("How", "Why"))
        return [token for token, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(how, why, strict=False))]


def _message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def _opening(task: TrainingTask) -> list[dict[str, str]]:
    return [_message("system", task.system)] if task.system and task.kind == "ask" else []
