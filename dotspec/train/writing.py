"""The model writes its head's training text. Writing a token yields its hidden state, so nothing is read twice."""

from __future__ import annotations

from collections.abc import Generator

import numpy as np

from dotspec.engine import Engine
from dotspec.errors import RequestError
from dotspec.kv_cache import State
from dotspec.models import Feed
from dotspec.options import Options
from dotspec.sampler import Sampler, top_indices
from dotspec.train.corpus import TOP, row_type
from dotspec.train.prompts import Prompts, Task

CHATS = 24  # that share a pass; more would not make a row cheaper
REPLY, QUESTION, LONGEST = 176, 48, 2048  # tokens. Many short chats teach more than a few long ones.
CHUNK = 64  # tokens of one prompt in a pass
# Greedy text repeats itself and teaches little. The head learns the trunk's favourites, whichever token was drawn.
VARIED, WILD, GREEDY = Options(temperature=0.7, min_p=0.08), Options(temperature=1, min_p=0.04), Options()


class Chat:
    """One sequence, and a row for each token that the trunk has read."""

    def __init__(self, state: State, rows: np.ndarray) -> None:
        self.state, self.rows = state, rows

    @property
    def tokens(self) -> list[int]:
        return self.rows["token"].tolist()


# A script yields what it wants read: a chat, more tokens, and how many of the last ones to teach. It is sent the
# logits after the last. All scripts' wishes are met in one pass.
Script = Generator[tuple[Chat, list[int], int], np.ndarray, None]


class Writer:
    def __init__(self, engine: Engine, prompts: Prompts, greedy: bool = False) -> None:
        self.engine, self.model, self.prompts, self.greedy = engine, engine.model, prompts, greedy
        self.longest = min(LONGEST, self.model.context - 1)
        self.row = row_type(self.model.dim)
        self.done: list[Chat] = []
        try:  # what every chat starts with, up to the user's first word
            self.preamble = self._shared_start([])
        except RequestError:  # no chat template: prompts are continued as they are
            self.preamble = []
        self.start = Chat(self.model.create_state(), np.zeros(0, self.row))
        if 0 < len(self.preamble) < self.longest:
            self._read([(self.start, self.preamble, 0)])

    def write(self, chats: int | None = None) -> Generator[int, None, None]:
        """Run so many tasks, or go on without end. After each pass, yields how many rows are taught in open chats."""
        waiting: dict[Script, tuple[Chat, list[int], int]] = {}
        begun = 0
        try:
            while True:
                if len(waiting) < CHATS and begun != chats:  # one joins at each pass, which keeps passes short
                    script, begun = self._script(next(self.prompts)), begun + 1
                    if wish := next(script, None):
                        waiting[script] = wish
                elif not waiting:
                    return
                for script, logits in zip(list(waiting), self._read(list(waiting.values())), strict=True):
                    try:
                        waiting[script] = script.send(logits)
                    except StopIteration:
                        del waiting[script]
                yield sum(chat.rows["taught"].sum() for chat, _, _ in waiting.values())
        finally:  # what is half written is worth keeping, and `take` has it
            self.done += [chat for chat, _, _ in waiting.values()]

    def take(self) -> list[np.ndarray]:
        """The chats that have ended since the last call."""
        done, self.done = self.done, []
        return [chat.rows for chat in done if chat.rows["taught"].sum() > 3]

    def render(self, task: Task) -> list[int]:
        """A task's first prompt, or nothing if it cannot be used."""
        return self._render([*_opening(task), _message("user", task.text)])

    def _script(self, task: Task) -> Script:
        if task.kind == "read":
            tokens = self.engine.tokenizer.prompt(task.text)[: self.longest]
            chat = self._chat_for(tokens, None)
            while unread := tokens[len(chat.rows) :][:CHUNK]:
                yield chat, unread, len(unread)
            self.done.append(chat)
            return
        messages, text, last = _opening(task), task.text, None
        if task.kind == "open" and self.preamble:
            tokens = self._shared_start(messages) + self.engine.tokenizer.encode(text)
            last, rest = yield from self._continue(tokens, None, QUESTION, WILD)
            text += rest
        for question in filter(None, [text, task.follow_up if self.preamble else None]):
            messages.append(_message("user", question))
            last, reply = yield from self._continue(self._render(messages), last, REPLY, VARIED)
            messages.append(_message("assistant", reply))
            self.prompts.earlier.append(reply)
        if last:
            self.done.append(last)

    def _continue(
        self, prompt: list[int], last: Chat | None, count: int, options: Options
    ) -> Generator[tuple[Chat, list[int], int], np.ndarray, tuple[Chat | None, str]]:
        """Up to `count` tokens after a prompt. Returns their chat and their text."""
        if not 0 < len(prompt) < self.longest:
            return last, ""
        chat, tokenizer = self._chat_for(prompt, last), self.engine.tokenizer
        sampler = Sampler(GREEDY if self.greedy and options is VARIED else options, tokenizer.suppressed)
        while len(unread := prompt[len(chat.rows) :]) > CHUNK:
            yield chat, unread[:CHUNK], 0
        text = list(prompt)
        for _ in range(min(count, self.longest - len(prompt))):
            logits = yield chat, unread, int(options is VARIED)
            unread = [sampler.pick(logits, text, None)]
            if unread[0] in tokenizer.end_tokens:
                break
            text += unread
        return chat, b"".join(map(tokenizer.piece, text[len(prompt) :])).decode(errors="replace")

    def _chat_for(self, prompt: list[int], last: Chat | None) -> Chat:
        """The chat that has read the most of a prompt. A template may rewrite earlier turns, and then `last` ends."""
        if last and prompt[:-1][: len(last.rows)] == last.tokens:
            return last
        if last:
            self.done.append(last)
        length = len(self.start.rows) if prompt[:-1][: len(self.start.rows)] == self.start.tokens else 0
        return Chat(self.start.state.copy(length) if length else self.model.create_state(), self.start.rows[:length])

    def _read(self, wishes: list[tuple[Chat, list[int], int]]) -> list[np.ndarray]:
        """One pass. Returns the logits after each chat's last token."""
        if not wishes:
            return []
        hidden = self.model.forward([Feed(chat.state, tokens) for chat, tokens, _ in wishes])
        rows = np.zeros(len(hidden), self.row)
        rows["token"] = [token for _, tokens, _ in wishes for token in tokens]
        rows["hidden"] = hidden.clip(-65504, 65504)
        ends = np.cumsum([len(tokens) for _, tokens, _ in wishes])
        for end, (_, _, taught) in zip(ends, wishes, strict=True):
            rows["taught"][end - taught : end] = True
        scored, last = np.union1d(np.flatnonzero(rows["taught"]), ends - 1), []
        for first in range(0, len(scored), 32):
            some = scored[first : first + 32]
            for row, logits in zip(some, self.model.logits(hidden[some]), strict=True):
                rows["ids"][row] = ids = top_indices(logits, TOP)
                rows["logits"][row] = logits[ids]
                last += [logits] * (row + 1 in ends)
        for (chat, _, _), new in zip(wishes, np.split(rows, ends[:-1]), strict=True):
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
        return how[: [*(a == b for a, b in zip(how, why, strict=False)), False].index(False)]


def _message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def _opening(task: Task) -> list[dict[str, str]]:
    return [_message("system", task.system)] if task.system and task.kind == "ask" else []
