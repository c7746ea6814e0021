"""The drafters that are no models: lookup, and the caller's own."""

from types import SimpleNamespace

import numpy as np
import pytest

from dotspec import RequestError
from dotspec.decoders import SpeculativeDecoder
from dotspec.drafters.lookup import LookupDrafter
from tests.decoders.steering import SKILLS, Scripted, outcome
from tests.decoders.zoo import some_tokens


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("the cat sat. the c", "at s"),
        ("xab1234 yab5678 xab", "1234"),  # the longest match, though another is nearer
        ("ab1234 ab5678ab", "5678"),  # the nearest among equals
        ("ababa", "baba"),
        ("abcdef", ""),
    ],
)
def test_lookup_continues_an_earlier_match(zoo, text, expected):
    decoder = SpeculativeDecoder(zoo.engine("llama").model, None, drafter=LookupDrafter())
    *prompt, last = text.encode()
    sequence = decoder.start(prompt, logit_bias={last: 100})
    assert bytes(decoder.draft([sequence], [4])[0]).decode() == expected


def test_a_model_with_no_head_speeds_up_on_a_repeating_text(zoo):
    stats = zoo.engine("llama").generate("abc", regex="(0123456789){9}", max_tokens=80, draft_tokens=4).stats
    assert stats.mode == "lookup" and stats.passes < 30


class Observer(Scripted):
    def __init__(self, *script):
        super().__init__(*script)
        self.tokens, self.hidden = [], []

    def observe(self, tokens, hidden):
        self.tokens += tokens
        self.hidden += list(hidden.copy())
        hidden[:] = np.nan  # it is the drafter's own copy


def test_an_observer_sees_every_kept_row_once_even_when_the_prompt_is_cached(zoo):
    prompt = some_tokens(300)
    with zoo.load("hybrid") as engine:
        plain = engine.generate(prompt, draft_tokens=0, max_tokens=20)
        observer = Observer(prompt + plain.tokens, SKILLS["half"])
        assert engine.generate(prompt, drafter=observer, draft_tokens=3, max_tokens=20).tokens == plain.tokens
        assert observer.tokens == prompt + plain.tokens[:-1]
        assert np.array_equal(observer.hidden, engine.hidden(observer.tokens))


def test_an_observer_that_serves_a_batch_is_told_of_one_text_at_a_time(zoo):
    engine, observer, prompts = zoo.engine("hybrid"), Observer([]), [some_tokens(5), some_tokens(9, 1)]
    replies = engine.generate_batch(prompts, drafter=observer, draft_tokens=2, max_tokens=6)
    texts = [prompt + reply.tokens[:-1] for prompt, reply in zip(prompts, replies, strict=True)]
    assert observer.tokens == texts[0] + texts[1]
    assert np.array_equal(observer.hidden, np.concatenate([engine.hidden(text) for text in texts]))


@pytest.mark.parametrize(
    "propose",
    [
        lambda tokens, k: [],
        lambda tokens, k: [97] * 1000,
        lambda tokens, k: np.array([97, 98]),
        lambda tokens, k: tokens.clear() or (97,),
    ],
)
def test_odd_proposals_do_no_harm(zoo, propose):
    engine = zoo.engine("hybrid")
    reply = engine.generate("abc", drafter=SimpleNamespace(propose=propose), draft_tokens=3, max_tokens=9)
    assert outcome(reply) == outcome(engine.generate("abc", draft_tokens=0, max_tokens=9))
    assert max(reply.stats.drafted_per_round) <= 3


@pytest.mark.parametrize("proposal", [None, "ab", [301], [-1], [1.0], [[1]], 5], ids=repr)
def test_an_unusable_proposal_is_refused(zoo, proposal):
    with pytest.raises(RequestError, match="propose"):
        zoo.engine("hybrid").generate("abc", drafter=SimpleNamespace(propose=lambda tokens, k: proposal))


@pytest.mark.parametrize("method", ["propose", "observe"])
def test_a_drafters_exception_reaches_its_caller(zoo, method):
    engine, drafter = zoo.engine("hybrid"), Scripted([])
    setattr(drafter, method, lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        engine.generate("abc", drafter=drafter)
    with pytest.raises(ZeroDivisionError):
        list(engine.stream("abc", drafter=drafter))
    assert len(engine.generate("abc", max_tokens=3).tokens) == 3


@pytest.mark.parametrize("levels", [1, 2])
def test_a_drafter_may_call_the_engine(zoo, levels):
    engine, drafter = zoo.engine("hybrid"), "auto"
    for _ in range(levels):
        drafter = SimpleNamespace(
            propose=lambda tokens, k, inner=drafter: engine.generate(tokens, max_tokens=k, drafter=inner).tokens
        )
    assert engine.generate("abc", drafter=drafter, draft_tokens=3, max_tokens=9).stats.accepted_per_round == [3, 3]
