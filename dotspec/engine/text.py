"""Where the text layers meet the core: a request's grammar as a token mask, and its reply parser as a listener."""

from __future__ import annotations

from dotspec.chat import Reply, ReplyForm
from dotspec.constraints.constraint import constrain
from dotspec.constraints.validation import ReplyCheck
from dotspec.options import Options
from dotspec.results import Chunk, Completion, Stats
from dotspec.rules import Rules, TokenMask
from dotspec.tokenizer import Tokenizer


class TextListener:
    def __init__(self, tokenizer: Tokenizer, form: ReplyForm, options: Options) -> None:
        self._parser = Reply(tokenizer, form, options.stop)
        self.check = ReplyCheck(tokenizer, form.calls, options)

    def add(self, token: int) -> bool:
        return self._parser.add(token)

    def finish(self, cut: bool) -> None:
        self._parser.finish(cut)

    def completion(self, tokens: list[int], finish_reason: str, stats: Stats) -> Completion:
        parser = self._parser.as_whole()
        stats.thinking_tokens = parser.thinking_tokens
        if parser.tool_calls and finish_reason == "stop":
            finish_reason = "tool_calls"
        completion = Completion(parser.text, parser.reasoning, parser.tool_calls, tokens, finish_reason, None, stats)
        completion.stop_string = parser.stop_string
        return completion

    def chunk(self, tokens: list[int], whole: Completion | None) -> Chunk:
        """The text that has settled since the last chunk. For the last one, `whole` is the finished reply."""
        chunk = Chunk(*self._parser.take(), tokens, call_deltas=self._parser.take_calls())
        if whole:
            chunk.finish_reason = whole.finish_reason
            chunk.stop_string = whole.stop_string
            chunk.tool_calls = whole.tool_calls
            chunk.stats = whole.stats
            chunk.completion = whole
        return chunk

    def checked(self, completion: Completion) -> Completion:
        if self.check.is_needed and completion.finish_reason:
            completion.parsed = self.check(completion)
        return completion


def text_rules(
    tokenizer: Tokenizer, vocab_size: int, form: ReplyForm, options: Options
) -> tuple[TokenMask | None, TextListener]:
    constraint = constrain(tokenizer, vocab_size, form, options)
    return constraint, TextListener(tokenizer, constraint.form if constraint else form, options)


def raw_text_rules(tokenizer: Tokenizer, vocab_size: int, options: Options) -> Rules:
    """For a prompt that is no chat."""
    return Rules(*text_rules(tokenizer, vocab_size, ReplyForm(), options))
