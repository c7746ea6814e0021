"""What the completion routes say about a reply's tokens: their number, speed, probabilities and rounds."""

import codecs
import dataclasses
from collections.abc import Sequence

from dotspec.results import Chunk, TokenLogprob
from dotspec.server.body import Json
from dotspec.server.replies import Choice
from dotspec.tokenizer import Tokenizer

LEAST_LOGPROB = -9999.0  # JSON has no infinity; this is OpenAI's stand-in
_utf8_decoder = codecs.getincrementaldecoder("utf-8")


class Speller:
    """Spells the tokens of one choice, in order. A character that spans several belongs to the last of them."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.offset = 0  # in the choice's text, of the next token in `text_logprobs`
        self._piece = tokenizer.piece
        self._end_tokens = tokenizer.end_tokens
        self._scored = _utf8_decoder(errors="replace")
        self._traced = _utf8_decoder(errors="replace")

    def text(self, tokens: list[int]) -> str:
        return b"".join(map(self._piece, tokens)).decode(errors="replace")

    def chat_logprobs(self, entries: list[TokenLogprob]) -> Json:
        def scored(token: int, logprob: float) -> Json:
            return {
                "token": self._alone(token),
                "logprob": max(LEAST_LOGPROB, logprob),
                "bytes": list(self._piece(token)),
            }

        content = [scored(e.token, e.logprob) | {"top_logprobs": [scored(*other) for other in e.top]} for e in entries]
        return {"content": content}

    def text_logprobs(self, entries: Sequence[TokenLogprob | int]) -> Json:
        """A bare id is a prompt's first token, which nothing predicts."""
        rows = []
        for entry in entries:
            token = entry if isinstance(entry, int) else entry.token
            scores = (None, None) if isinstance(entry, int) else (max(LEAST_LOGPROB, entry.logprob), self._top(entry))
            rows.append((self._alone(token), *scores, max(self.offset, 0)))
            self.offset += len(self._scored.decode(self._piece(token)))
        columns = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {name: [row[i] for row in rows] for i, name in enumerate(columns)}

    def round(self, chunk: Chunk) -> Json:
        """A chunk's round, with the text of every token. The prompt's own pass counts as one without guesses."""
        fields = dataclasses.asdict(chunk.round) if chunk.round else {"guesses": [], "stopped": None, "seconds": None}
        for guess in fields["guesses"] or ():
            guess["text"] = self._alone(guess["token"])
            guess["bytes"] = self._bytes(guess["token"])
        return fields | {
            "tokens": chunk.tokens,
            "texts": [self._traced.decode(self._piece(t)) for t in chunk.tokens],
            "bytes": [self._bytes(token) for token in chunk.tokens],
        }

    def _bytes(self, token: int) -> list[int] | None:
        return None if token in self._end_tokens else list(self._piece(token))

    def _top(self, entry: TokenLogprob) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in [*entry.top, (entry.token, entry.logprob)]:
            top.setdefault(self._alone(token), max(LEAST_LOGPROB, logprob))  # two tokens may be spelled alike
        return top

    def _alone(self, token: int) -> str:
        piece = self._piece(token)
        try:
            return piece.decode()
        except UnicodeDecodeError:  # a part of a character
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def usage(choices: list[Choice], n: int) -> Json:
    prompts = choices[::n]  # the `n` choices of a prompt are charged for it once
    prompt = _total(prompts, "prompt_tokens")
    completion = sum(choice.token_count for choice in choices)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": _total(prompts, "cached_tokens")},
    }


def timings(choices: list[Choice]) -> Json:
    """llama.cpp's fields, and two that say how the tokens were drafted and why."""
    cached = _total(choices, "cached_tokens")
    predicted = sum(choice.token_count for choice in choices)
    prefilled = _total(choices, "prompt_tokens") - cached
    decoded = sum(max(choice.token_count - 1, 0) for choice in choices)  # a first token comes with its prompt
    return {
        "cache_n": cached,
        "prompt_n": prefilled,
        **_speed("prompt", prefilled, max(choice.stats.prompt_seconds for choice in choices)),
        "predicted_n": predicted,
        **_speed("predicted", decoded, max(choice.stats.decode_seconds for choice in choices)),
        "draft_n": _total(choices, "drafted"),
        "draft_n_accepted": _total(choices, "accepted"),
        "draft_mode": choices[0].stats.mode,
        "draft_reason": choices[0].stats.reason,
    }


def _speed(stage: str, tokens: int, seconds: float) -> Json:
    return {
        f"{stage}_ms": 1000 * seconds,
        f"{stage}_per_token_ms": 1000 * seconds / tokens if tokens else 0.0,
        f"{stage}_per_second": tokens / seconds if seconds else 0.0,
    }


def _total(choices: list[Choice], counter: str) -> int:
    return sum(getattr(choice.stats, counter) for choice in choices)
