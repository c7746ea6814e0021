"""One round at a time: what it leaves behind, what it costs, and where it has to stop."""

import inspect

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dotspec import ModelError, RequestError
from dotspec.decoders import IMtpSpeculativeDecoder, ISpeculativeDecoder, MtpSpeculativeDecoder, SpeculativeDecoder
from dotspec.decoders.verify import accept, commit, verify
from dotspec.drafters.cursor import NEAR
from dotspec.drafters.model import ModelDrafter
from dotspec.drafters.mtp import HeadDrafter
from dotspec.kernels.tape import Tape
from dotspec.kv_cache import State
from tests.decoders.steering import (
    SKILLS,
    Scripted,
    SteeredHead,
    SteeredModel,
    assert_counters_add_up,
    drafter_fingerprint,
    fingerprint,
    finish,
    outcome,
    plain_decoder,
    state_bytes,
)
from tests.decoders.zoo import WITH_HEADS, some_tokens
from tests.train.heads import write_random_head

PAIRS = [(name, None) for name in WITH_HEADS]
PAIRS += [("hybrid", "hybrid-3"), ("llama", "hybrid-moe"), ("hybrid-1", "window"), ("window", "llama")]

# Each round has a depth, and a number of drafts that are right.
rounds = st.lists(st.integers(0, 8).flatmap(lambda k: st.tuples(st.just(k), st.integers(0, k))), min_size=1, max_size=4)


def steered(zoo, name, drafter):
    model = zoo.engine(name).model
    return SteeredModel(model, zoo.engine(drafter).model) if drafter else SteeredHead(model)


def check_rollback(zoo, name, drafter, prompt, plan):
    engine, decoder = zoo.engine(name), steered(zoo, name, drafter)
    text = prompt + engine.generate(prompt, draft_tokens=0, max_tokens=9 * len(plan) + 2, ignore_eos=True).tokens
    sequence = decoder.start(prompt, ignore_eos=True)
    for depth, right in plan:
        known = len(sequence.tokens)
        decoder.script = Scripted(text, (known + right).__ne__)
        result = decoder.draft_and_verify(sequence, depth)
        assert (result.drafted, result.accepted, result.tokens) == (depth, right, text[known : known + right + 1])
    innocent = decoder.start(sequence.tokens[:-1])
    assert drafter_fingerprint(decoder, sequence) == drafter_fingerprint(decoder, innocent)
    assert fingerprint(engine.model, sequence.state) == fingerprint(engine.model, innocent.state)


@pytest.mark.parametrize(("name", "drafter"), PAIRS)
@settings(max_examples=15)
@given(st.sampled_from([1, 2, 6, 57, 62, 66, 133]), rounds)
def test_state_after_any_rounds_is_that_of_a_run_that_saw_no_draft(zoo, name, drafter, length, plan):
    check_rollback(zoo, name, drafter, some_tokens(length), plan)


@pytest.mark.parametrize(("name", "drafter"), [("hybrid-3", None), ("window", None), ("hybrid", "hybrid-1")])
@pytest.mark.parametrize("right", range(9))
def test_state_after_a_rejection_at_each_depth(zoo, name, drafter, right):
    check_rollback(zoo, name, drafter, some_tokens(59), [(8, right)])


@pytest.mark.parametrize(("name", "drafter"), [("hybrid-3", None), ("hybrid", "hybrid-1")])
def test_a_drafter_catches_up_after_a_long_rest(zoo, name, drafter):
    engine, decoder = zoo.engine(name), steered(zoo, name, drafter)
    decoder.script = Scripted([])
    sequence = decoder.start([97], ignore_eos=True)
    for depth in (3, *[0] * 270, 3):
        decoder.draft_and_verify(sequence, depth)
    innocent = decoder.start(sequence.tokens[:-1])
    assert drafter_fingerprint(decoder, sequence) == drafter_fingerprint(decoder, innocent)
    assert fingerprint(engine.model, sequence.state) == fingerprint(engine.model, innocent.state)


@pytest.mark.parametrize(("catchup", "passes"), [("fused", [5]), ("separate", [1, 5])])
@pytest.mark.parametrize("skill", SKILLS)
def test_a_rejection_costs_no_second_pass_and_a_commit_no_work(zoo, monkeypatch, catchup, passes, skill):
    engine, prompt = zoo.engine("hybrid"), some_tokens(9)
    decoder = SteeredHead(engine.model, catchup)
    decoder.script = Scripted(prompt + engine.generate(prompt, max_tokens=30).tokens, SKILLS[skill])
    sequence = decoder.start(prompt)
    rows, runs, commits = [], [], []
    forward, run, commit = engine.model.forward, Tape.run, State.commit

    def watched_commit(state, count):
        before = len(runs), state_bytes(state)
        commit(state, count)
        commits.append((len(runs), state_bytes(state)) == before)

    monkeypatch.setattr(engine.model, "forward", lambda feeds: rows.append(len(feeds[0].tokens)) or forward(feeds))
    monkeypatch.setattr(Tape, "run", lambda tape: runs.append(tape) or run(tape))
    monkeypatch.setattr(State, "commit", watched_commit)
    for _ in range(4):
        decoder.draft_and_verify(sequence, 4)
    assert rows == 4 * passes and sequence.stats.passes == len(rows)
    assert runs and commits and all(commits)


@pytest.mark.parametrize("name", WITH_HEADS)
def test_feeding_the_head_changes_no_logit_and_no_state_of_the_trunk(zoo, name):
    """A head that wrote to the states that it is given, or to the trunk's cache, would fail here."""
    engine, prompt, options = zoo.engine(name), some_tokens(40), {"logprobs": 3, "ignore_eos": True}
    decoder = MtpSpeculativeDecoder(engine.model)
    with zoo.load(name, mtp=False) as headless:
        plain = plain_decoder(headless.model)
        fed, alone = decoder.start(prompt, **options), plain.start(prompt, **options)
        for _ in range(3):
            assert len(decoder.draft([fed], [3])[0]) == 3
            assert fed.drafter_state.hidden[0].tobytes() == headless.hidden(fed.tokens[:-1])[-1].tobytes()
            assert state_bytes(fed.state) == state_bytes(alone.state)
            decoder.draft_and_verify(fed, 0), plain.draft_and_verify(alone)
        assert fed.logprobs == alone.logprobs


@pytest.mark.parametrize(("name", "drafter"), PAIRS)
def test_drafting_is_repeatable_and_leaves_the_target_alone(zoo, name, drafter):
    model = zoo.engine(name).model
    decoder = SpeculativeDecoder(model, zoo.engine(drafter).model) if drafter else MtpSpeculativeDecoder(model)
    sequence, other = decoder.start(some_tokens(20)), decoder.start(some_tokens(33, 1))
    before = list(sequence.tokens), sequence.state.length, state_bytes(sequence.state)
    (alone,) = decoder.draft([sequence], [5])
    assert len(alone) == 5 and decoder.draft([sequence], [5]) == [alone]
    assert decoder.draft([other, sequence], [2, 5])[1] == alone
    assert (sequence.tokens, sequence.state.length, state_bytes(sequence.state)) == before


def test_the_head_advances_only_the_cache_that_it_is_given(zoo):
    engine, tokens = zoo.engine("hybrid"), some_tokens(12)
    model, hidden = engine.model, engine.hidden(tokens)[:-1]
    whole, stepped = model.create_mtp_state(), model.create_mtp_state()
    logits = model.forward_mtp(whole, tokens[1:], hidden)
    assert (whole.caches[0].length, stepped.caches[0].length) == (11, 0)
    rows = [model.forward_mtp(stepped, [token], row[None]) for token, row in zip(tokens[1:], hidden, strict=True)]
    assert np.concatenate(rows).tobytes() == logits.tobytes()


def test_the_decoders_have_their_interfaces(zoo):
    model = zoo.engine("hybrid").model
    head, second = MtpSpeculativeDecoder(model), SpeculativeDecoder(model, zoo.engine("llama").model)
    for decoder, own, other in (
        (head, IMtpSpeculativeDecoder, ISpeculativeDecoder),
        (second, ISpeculativeDecoder, IMtpSpeculativeDecoder),
    ):
        assert isinstance(decoder, own) and not isinstance(decoder, other)
        for name in ("start", "draft_and_verify", "step", "propose", "catch_up"):  # isinstance sees only the names
            theirs, ours = (inspect.signature(getattr(kind, name)).parameters for kind in (own, type(decoder)))
            assert list(theirs) == list(ours)


@pytest.mark.parametrize(
    ("name", "kind", "drafter"),
    [("hybrid", MtpSpeculativeDecoder, HeadDrafter), ("qwen2", SpeculativeDecoder, ModelDrafter)],
)
def test_the_engine_runs_its_rounds_through_the_interfaces(zoo, monkeypatch, name, kind, drafter):
    engine, told, stepped = zoo.engine(name, draft=zoo.path("llama")), [], []
    catch_up, step = drafter.catch_up, kind.step
    monkeypatch.setattr(drafter, "catch_up", lambda self, *given: told.append(given[1:]) or catch_up(self, *given))
    monkeypatch.setattr(kind, "step", lambda self, *given: stepped.append(given) or step(self, *given))
    reply = engine.generate([1, 2, 3], drafter=drafter.source, draft_tokens=2, max_tokens=8)
    text = [1, 2, 3, *reply.tokens[:-1]]
    assert len(stepped) == reply.stats.passes and told[-1][0] == [text]
    if drafter is HeadDrafter:
        assert np.array_equal(np.concatenate([hidden for _, (hidden,) in told]), engine.hidden(text))
    else:
        assert {len(given) for given in told} == {1}


def test_forward_mtp_serves_every_kind_of_head(zoo, tmp_path):
    trained = zoo.load("llama", head=write_random_head(tmp_path / "head.gguf", zoo.engine("llama").model))
    for engine in (trained, zoo.engine("hybrid-3"), zoo.engine("window")):
        model, decoder = engine.model, MtpSpeculativeDecoder(engine.model)
        sequence = decoder.start(some_tokens(12), draft_vocab="full")
        hidden = engine.hidden(sequence.committed)
        logits = model.forward_mtp(model.create_mtp_state(), sequence.tokens[1:], hidden, sequence.state)
        ((guess,),) = (draft.proposed.chosen for draft in decoder.draft([sequence], [1]))
        assert guess.token == logits[-1].argmax()
        gaps = logits[-1] - logits[-1].max()
        assert guess.confidence == pytest.approx(1 / np.exp(gaps[gaps >= -NEAR]).sum(), rel=1e-5)
    with pytest.raises(RequestError, match="target"):
        model.forward_mtp(model.create_mtp_state(), sequence.tokens[1:], hidden)


def test_rounds_by_hand_keep_their_options_and_their_text(zoo):
    engine, options = zoo.engine("hybrid"), {"regex": "0123456789", "stop": "67", "draft_tokens": 3}
    assert finish(MtpSpeculativeDecoder(engine.model), [97], **options).text == "012345"


def test_the_engine_can_run_the_catch_up_as_a_pass_of_its_own(zoo):
    engine, options = zoo.engine("hybrid", {"favourites": 3}), {"max_tokens": 30, "draft_tokens": 3, "logprobs": 1}
    reply = engine.generate("abc", catchup="separate", trace=True, **options)
    assert outcome(reply) == outcome(engine.generate("abc", **options))
    assert_counters_add_up(reply, passes_per_round=2)
    assert [token for round in reply.rounds for token in round.tokens] == reply.tokens[1:]


def round_by_hand(decoder, sequence, edit=lambda draft: None):
    (draft,) = decoder.draft([sequence], [3])
    edit(draft)
    ((hidden, logits),) = verify(decoder.model, [draft])
    tokens = accept(sequence, draft, logits)
    commit(sequence, hidden[: len(tokens)], logits[: len(tokens)])


def test_steps_taken_by_hand_keep_true_stats(zoo):
    decoder, options = MtpSpeculativeDecoder(zoo.engine("hybrid", {"favourites": 3}).model), {"max_tokens": 30}
    whole, sequence = finish(decoder, [97], draft_tokens=3, **options), decoder.start([97], trace=True, **options)
    while not sequence.finished:
        round_by_hand(decoder, sequence)
    stats = sequence.stats
    assert outcome(sequence.completion()) == outcome(whole) and stats.accepted > 0
    for name in ("passes", "drafted_per_round", "accepted_per_round", "accepted_by_source"):
        assert getattr(stats, name) == getattr(whole.stats, name)
    assert stats.decode_seconds == pytest.approx(stats.draft_seconds + stats.verify_seconds)
    assert min(stats.draft_seconds, stats.verify_seconds) > 0 and len(sequence.completion().rounds) == stats.passes

    sequence = decoder.start([97], logit_bias={98: 100})
    round_by_hand(decoder, sequence, lambda draft: draft.__setitem__(slice(1, None), [98, 98, 98, 99]))
    assert sequence.stats.accepted == 4 and sequence.stats.accepted_by_source["custom"] == 1


def test_steps_in_the_wrong_order_are_refused_and_harm_nothing(zoo):
    model = zoo.engine("hybrid").model
    decoder = MtpSpeculativeDecoder(model)
    sequence = decoder.start([97], max_tokens=12)
    (draft,) = decoder.draft([sequence], [3])
    hidden, logits = np.zeros((4, model.dim), np.float32), np.zeros((4, model.vocab_size), np.float32)

    def refused(*steps):
        for step, *arguments in steps:
            with pytest.raises(RequestError):
                step(*arguments)

    refused((accept, sequence, draft, logits), (commit, sequence, hidden[:1], logits[:1]), (verify, model, [[1, 2]]))
    refused((decoder.draft, [sequence], []), (decoder.draft, [sequence] * 2, [1, 1]), (decoder.draft, sequence, 1))
    refused((verify, model, [draft, draft]), (verify, zoo.engine("llama").model, [draft]))
    ((hidden, logits),) = verify(model, [draft])
    refused((verify, model, [draft]), (decoder.draft_and_verify, sequence), (commit, sequence, hidden, logits))
    refused((accept, sequence, draft, logits[1:]), (accept, sequence, [t + 1 for t in draft], logits))
    kept = len(accept(sequence, draft, logits))
    refused((accept, sequence, draft, logits), (commit, sequence, hidden[: kept + 1], logits[: kept + 1]))
    commit(sequence, hidden[:kept], logits[:kept])
    refused((commit, sequence, hidden[:kept], logits[:kept]))
    while not sequence.finished:
        decoder.draft_and_verify(sequence)
    assert outcome(sequence.completion()) == outcome(finish(decoder, [97], max_tokens=12))


def test_an_error_in_a_step_by_hand_is_raised(zoo):
    decoder = MtpSpeculativeDecoder(zoo.engine("hybrid").model)
    sequence = decoder.start([97])
    (draft,) = decoder.draft([sequence], [2])
    ((_, logits),) = verify(decoder.model, [draft])
    with pytest.raises(ModelError, match="not numbers"):
        accept(sequence, draft, logits * np.nan)


@pytest.mark.parametrize(("name", "knobs"), [("llama", {}), ("hybrid", {"heads": 0})])
def test_the_mtp_decoder_refuses_a_model_with_no_head(zoo, name, knobs):
    with pytest.raises(ModelError, match="MTP is not available"):
        MtpSpeculativeDecoder(zoo.engine(name, knobs).model)


def test_misuse_by_hand_is_refused(zoo):
    model = zoo.engine("hybrid").model
    decoder = MtpSpeculativeDecoder(model)
    with pytest.raises(RequestError, match="catchup"):
        MtpSpeculativeDecoder(model, catchup="never")
    with pytest.raises(RequestError, match="finished"):
        decoder.draft_and_verify(decoder.start([1], max_tokens=1))
    with pytest.raises(RequestError, match="another decoder"):
        decoder.draft_and_verify(MtpSpeculativeDecoder(model).start([1]))
    with pytest.raises(RequestError, match="draft_tokens"):
        decoder.draft_and_verify(decoder.start([1]), -1)


@pytest.mark.parametrize("limit", [{"max_tokens": 11}, {"context": 20}])
def test_depth_shrinks_at_a_limit(zoo, limit):
    engine, prompt = zoo.engine("hybrid", context=limit.get("context")), some_tokens(9)
    plain = engine.generate(prompt, draft_tokens=0, max_tokens=limit.get("max_tokens"))
    decoder = SteeredHead(engine.model)
    decoder.script = Scripted(prompt + plain.tokens)
    reply = finish(decoder, prompt, draft_tokens=6, max_tokens=limit.get("max_tokens"))
    assert outcome(reply) == outcome(plain) and (len(reply.tokens), reply.finish_reason) == (11, "length")
    assert reply.stats.drafted_per_round == [6, 2]


def test_a_depth_beyond_all_reason_is_clamped(zoo):
    engine, options = zoo.engine("hybrid"), {"max_tokens": 400, "ignore_eos": True}
    plain = engine.generate([1], draft_tokens=0, **options)
    reply = engine.generate([1], draft_tokens=10**9, drafter=Scripted([1, *plain.tokens]), **options)
    assert reply.tokens == plain.tokens and reply.stats.passes <= 3


@pytest.mark.parametrize("length", [10, 23, 24, 25, 300])
@pytest.mark.parametrize("name", ["hybrid", "llama"])
def test_a_drafter_that_runs_out_of_context_goes_on_with_a_window(zoo, name, length):
    engine, prompt = zoo.engine(name, draft=zoo.path(name, context_length=24)), some_tokens(length)
    reply = engine.generate(prompt, drafter="model", draft_tokens=4, max_tokens=30)
    assert outcome(reply) == outcome(engine.generate(prompt, draft_tokens=0, max_tokens=30))
    assert sum(reply.stats.drafted_per_round[-5:]) > 0

    decoder = SpeculativeDecoder(engine.model, engine.draft_model)
    sequence = decoder.start(prompt, draft_vocab="full")
    dropped = {10: 0, 23: 12, 24: 12, 25: 12, 300: 288}[length]
    seen = sequence.tokens[:4] + sequence.tokens[4 + dropped :]
    assert (
        decoder.draft([sequence], [1]) == [[engine.logits(seen)[-1].argmax()]] and sequence.drafter_state.tokens == seen
    )
