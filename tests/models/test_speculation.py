"""In every family, drafts, neighbours and the prefix cache change no bit of a reply."""

import pytest

import dotspec
from dotspec.models import FAMILIES
from tests.decoders.zoo import some_tokens
from tests.fixtures.synthetic_gguf import write_model

DEPTH = 4
# A token's log-probability changes with the last bit of any logit.
OPTIONS = {"max_tokens": 24, "ignore_eos": True, "logprobs": 1}
KNOBS = {"phi3": {"long_rope": True}, "granitehybrid": {"experts": 4}}


class WrongAtEachDepth:
    """Its first wrong guess comes one place later in each round, until none is wrong."""

    def __init__(self, texts):
        self.texts, self.rounds = texts, [0] * len(texts)

    def propose(self, tokens, k):
        which = next(i for i, text in enumerate(self.texts) if text[: len(tokens)] == tokens)
        wrong = self.rounds[which] % (DEPTH + 1)
        self.rounds[which] += 1
        return [token ^ (i == wrong) for i, token in enumerate(self.texts[which][len(tokens) :][:k])]


def bits(reply):
    return [(entry.token, entry.logprob) for entry in reply.logprobs]


@pytest.mark.parametrize("family", FAMILIES)
def test_speculation_equals_plain_decoding(tmp_path, family):
    path = write_model(tmp_path / "m.gguf", family, heads=0, **KNOBS.get(family, {}))
    prompts = [some_tokens(50), some_tokens(3, 1)]  # the replies cross the edge of a page, and of a window
    with dotspec.load(path, threads=1, cache_bytes=0) as engine:
        plain = [engine.generate(prompt, draft_tokens=0, **OPTIONS) for prompt in prompts]
        texts = [prompt + reply.tokens for prompt, reply in zip(prompts, plain, strict=True)]
        follow_up = texts[0] + some_tokens(5, 2)
        cold = engine.generate(follow_up, draft_tokens=0, **OPTIONS)
    with dotspec.load(path, threads=2) as engine:
        for cached in 0, len(prompts[0]):
            drafted = engine.generate_batch(prompts, drafter=WrongAtEachDepth(texts), draft_tokens=DEPTH, **OPTIONS)
            assert list(map(bits, drafted)) == list(map(bits, plain))
            assert drafted[0].stats.accepted_per_round[: DEPTH + 1] == list(range(DEPTH + 1))
            assert drafted[0].stats.cached_tokens == cached
        warm = engine.generate(follow_up, draft_tokens=0, **OPTIONS)
    assert bits(warm) == bits(cold) and warm.stats.cached_tokens > len(prompts[0])
