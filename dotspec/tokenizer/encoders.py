"""Ordinary text to token ids. Special tokens have been cut out before text gets here.

All three schemes are byte-pair encoding: start from single symbols and keep joining the neighbours whose merge ranks
first. They differ in what a symbol is and where the ranks come from. The `tokenizers` library runs the first two.
"""

import heapq
import re
from collections.abc import Callable
from typing import Any

import tokenizers
from tokenizers import pre_tokenizers

from dotspec.tokenizer.vocabulary import CONTROL, SPACE, UNUSED, Vocabulary, damaged

Encoder = Callable[[str], list[int]]


def build_encoder(vocabulary: Vocabulary) -> Encoder:
    schemes = {"bytes": _byte_level, "gemma4": _gemma4, "sentencepiece": _sentencepiece}
    ids = dict(zip(vocabulary.tokens, range(len(vocabulary.tokens)), strict=True))
    return schemes[vocabulary.family.scheme](vocabulary, ids)


def _byte_level(vocabulary: Vocabulary, ids: dict[str, int]) -> Encoder:
    """Symbols are bytes, and merges stay inside words. A byte with no token is skipped, as it was in training."""
    family = vocabulary.family
    bpe = _bpe(ids, _listed_merges(vocabulary, ids), ignore_merges=family.whole_words)
    splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in family.splits]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    bpe.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    return lambda text: _ids(bpe, text)


def _gemma4(vocabulary: Vocabulary, ids: dict[str, int]) -> Encoder:
    """Symbols are characters, and merges stay inside lines. A run of newlines that is a token is taken whole."""
    bpe = _bpe(ids, _listed_merges(vocabulary, ids), byte_fallback=True)

    def encode(text: str) -> list[int]:
        tokens: list[int] = []
        for run in re.findall(r"\n+|[^\n]+", text.replace(" ", SPACE)):
            whole = bpe.token_to_id(run) if run[0] == "\n" else None
            tokens += _ids(bpe, run) if whole is None else [whole]
        return tokens

    return encode


def _sentencepiece(vocabulary: Vocabulary, ids: dict[str, int]) -> Encoder:
    """Symbols are characters. The file lists no merges: any two tokens that spell a third merge, ranked by its score.

    Listing those pairs for the library takes 3 s and 300 MB with Gemma 3's vocabulary, so the merging is done here.
    """
    assert vocabulary.scores is not None
    scores = vocabulary.scores.tolist()
    for token in vocabulary.of_type(CONTROL, UNUSED):
        ids.pop(vocabulary.tokens[token], None)
    unbreakable = {vocabulary.tokens[token].replace(" ", SPACE): token for token in vocabulary.unbreakable}
    unbreakables = re.compile(f"({'|'.join(map(re.escape, sorted(unbreakable, reverse=True))) or '(?!)'})")
    # No merge reaches across the start of a word, unless some token has that character before a space.
    before_space = set(re.findall(f"(?s).(?={SPACE})", "".join(text for text in ids if SPACE in text[1:])))
    word_starts = re.compile(f"(?<![{re.escape(''.join(before_space | {SPACE}))}])(?={SPACE})")

    def spell(symbol: str) -> list[int]:
        if symbol in ids:
            return [ids[symbol]]
        return [ids[name] for byte in symbol.encode() if (name := f"<0x{byte:02X}>") in ids]

    def encode(text: str) -> list[int]:
        tokens: list[int] = []
        words: dict[str, list[int]] = {}
        for i, part in enumerate(unbreakables.split(text.replace(" ", SPACE))):
            if i % 2:
                tokens.append(unbreakable[part])
                continue
            for word in word_starts.split(part):
                if word not in words:
                    words[word] = [token for symbol in _merge_by_score(word, ids, scores) for token in spell(symbol)]
                tokens += words[word]
        return tokens

    return encode


def _merge_by_score(word: str, ids: dict[str, int], scores: list[float]) -> list[str]:
    """Keep joining the neighbours whose token scores best, and among equals the leftmost."""
    end_of = list(range(1, len(word) + 1))  # by the start of each symbol; 0 once it has been joined to its left
    start_of = list(range(-1, len(word)))  # by the end of each symbol
    candidates: list[tuple[float, int, int]] = []

    def consider(start: int, end: int) -> None:
        if (token := ids.get(word[start:end])) is not None:
            heapq.heappush(candidates, (-scores[token], start, end))

    for start in range(len(word) - 1):
        consider(start, start + 2)
    while candidates:
        _, start, end = heapq.heappop(candidates)
        middle = end_of[start]
        if not 0 < middle < end or end_of[middle] != end:  # one of the two has been joined to another meanwhile
            continue
        end_of[start] = end
        end_of[middle] = 0
        start_of[end] = start
        if start > 0:
            consider(start_of[start], end)
        if end < len(word):
            consider(start, end_of[end])
    return [word[start:end] for start, end in enumerate(end_of) if end]


def _ids(bpe: tokenizers.Tokenizer, text: str) -> list[int]:
    """Only the batch call lets other threads run meanwhile. It starts a thread pool, which short texts do without."""
    return (bpe.encode_batch_fast([text])[0] if len(text) > 1 << 16 else bpe.encode(text)).ids


def _listed_merges(vocabulary: Vocabulary, ids: dict[str, int]) -> list[tuple[str, ...]]:
    merges = [tuple(merge.split(" ")) for merge in vocabulary.merges]
    # The library reports a missing half itself, but can panic on a missing result.
    if set(map(len, merges)) - {2} or not all(map(ids.__contains__, map("".join, merges))):
        bad = next(merge for merge in merges if len(merge) != 2 or "".join(merge) not in ids)
        raise damaged("merges", f"holds {' '.join(bad)!r}, which is not two tokens that spell a third")
    return merges


def _bpe(ids: dict[str, int], merges: list[Any], **options: bool) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, **options))
    except Exception as error:  # the library raises plain Exception
        raise damaged("merges", f"does not fit the tokens ({error})") from None
