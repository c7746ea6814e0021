"""Ordinary text to token ids. Special tokens have been cut out before text gets here.

All three schemes are byte-pair encoding, run by the `tokenizers` library: start from single symbols and keep joining
the neighbours whose merge ranks first. They differ in what a symbol is and where the ranks come from.
"""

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

    Among equal scores the leftmost pair should win. Ranking longer left halves first has that effect on runs of
    spaces, which is where vocabularies have ties.
    """
    assert vocabulary.scores is not None
    scores = vocabulary.scores.tolist()
    unreachable = set(vocabulary.of_type(CONTROL, UNUSED))
    unbreakable = {vocabulary.tokens[token].replace(" ", SPACE): token for token in vocabulary.unbreakable}
    ranked = sorted(
        (-scores[token], -cut, text[:cut], text[cut:])
        for text, token in ids.items()
        if token not in unreachable
        for cut in range(1, len(text))
        if text[:cut] in ids and text[cut:] in ids
    )
    bpe = _bpe(ids | unbreakable, [(left, right) for _, _, left, right in ranked], byte_fallback=True)
    bpe.add_tokens(list(unbreakable))
    return lambda text: _ids(bpe, text.replace(" ", SPACE))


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
