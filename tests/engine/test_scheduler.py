import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dotspec import RequestError
from dotspec.decoders import MtpSpeculativeDecoder, SpeculativeDecoder
from dotspec.decoders.choice import Chooser
from dotspec.engine.jobs import READ_AHEAD
from dotspec.engine.prefix_cache import PrefixCache
from dotspec.engine.requests import JobMaker
from dotspec.engine.scheduler import MOST_ACTIVE, SHARED_CHUNK, Scheduler
from dotspec.models import CHUNK
from tests.decoders.steering import Scripted, finish, outcome
from tests.decoders.zoo import some_tokens
from tests.kernels.waiting import eventually, wait_until_idle

FEW = {"favourites": 3}
AMPLE = 1 << 40


def maker_for(model, draft_model=None):
    return JobMaker(Chooser(model, draft_model, ""), None)


def job_for(maker, prompt, streaming=False, **options):
    return maker.reply(prompt, options, for_chat=False, streaming=streaming)


# Prompts are starts of one text with one of a few endings, so that many share a prefix or contain another.
requests = st.fixed_dictionaries(
    {
        "prompt": st.builds(
            lambda length, ending: some_tokens(150)[:length] + ending,
            st.sampled_from([70, 1, 5, 64, 150]),
            st.sampled_from([[], [1], [2, 3, 4]]),
        ),
        "mode": st.sampled_from(["mtp", "model", "lookup", "auto"]),
        "arrives": st.integers(0, 12),
        "cancelled_after": st.sampled_from([999, 999, 999, 1, 3]),
        "streaming": st.booleans(),
        "depth": st.sampled_from([3, 0, 1, 8, "auto"]),
        "options": st.fixed_dictionaries(
            {
                "max_tokens": st.sampled_from([12, 0, 1, 2, 20]),
                "temperature": st.sampled_from([0, 1]),
                "seed": st.integers(0, 3),
                "logprobs": st.just(1),
            },
            optional={"stop": st.just("ab"), "frequency_penalty": st.just(0.5)},
        ),
    }
)


@pytest.mark.parametrize(
    ("name", "drafter"), [("hybrid-3", "hybrid-1"), ("hybrid-moe", "llama"), ("window", "window"), ("latent", "llama")]
)
@settings(max_examples=16)
@given(
    st.lists(requests, min_size=3, max_size=7),
    st.sampled_from([1 << 30, 600_000, 0]),
    st.sets(st.integers(0, 15), max_size=4),
)
def test_any_mix_of_requests_gives_each_its_solo_reply(zoo, name, drafter, requests, budget, evictions):
    engine = zoo.engine(name, FEW)
    model, cache = engine.model, PrefixCache(budget)
    maker = maker_for(model, draft_model := zoo.engine(drafter, FEW).model)
    by_hand = {"mtp": MtpSpeculativeDecoder(model), "model": SpeculativeDecoder(model, draft_model)}
    scheduler, waiting = Scheduler(model, cache, AMPLE), {}
    for r in requests:
        drafting = {"drafter": r["mode"], "draft_tokens": r["depth"]}
        waiting[job_for(maker, r["prompt"], r["streaming"], **drafting, **r["options"])] = r
    for now in range(100):
        active = [job for job, r in waiting.items() if 0 <= now - r["arrives"] < r["cancelled_after"] and not job.done]
        if active:
            scheduler.step(active)
        if now in evictions:
            for snapshot in cache.snapshots[::2]:
                cache.drop(snapshot)
            for job in active[::2]:
                if not job.done:
                    job.evict()
        assert cache.size <= budget

    for job, r in waiting.items():
        reply, solo = job.sequence.completion(), engine.generate(r["prompt"], draft_tokens=0, **r["options"])
        if not job.done:
            assert r["cancelled_after"] < 999 and reply.tokens == solo.tokens[: len(reply.tokens)]
            continue
        assert outcome(reply) == outcome(solo)
        if r["streaming"]:
            assert [token for chunk in job.chunks for token in chunk.tokens] == solo.tokens
        if r["depth"] != "auto" and r["mode"] in ("mtp", "model") and reply.stats.passes:  # the same drafts, too
            alone = finish(by_hand[r["mode"]], r["prompt"], draft_tokens=r["depth"], **r["options"])
            assert reply.stats.accepted_per_round == alone.stats.accepted_per_round


@pytest.fixture
def passes(zoo, monkeypatch):
    """The rows that each sequence has in each of the hybrid's trunk passes."""
    model, seen = zoo.engine("hybrid").model, []
    forward = model.forward
    monkeypatch.setattr(model, "forward", lambda feeds: seen.append([len(f.tokens) for f in feeds]) or forward(feeds))
    return seen


def test_a_batch_shares_its_passes(zoo, passes):
    zoo.engine("hybrid").generate_batch([[1], [2, 3], [4, 5, 6]], max_tokens=9, draft_tokens=2)
    assert passes[:2] == [[1, 2, 3], [3, 3, 3]]


def test_newcomers_wait_for_a_place(zoo, passes):
    engine, prompts = zoo.engine("hybrid"), [[token] for token in range(2 * MOST_ACTIVE + 3)]
    replies = engine.generate_batch(prompts, max_tokens=5, temperature=1, seed=3)
    assert max(map(len, passes)) == MOST_ACTIVE
    assert list(map(outcome, replies)) == [
        outcome(engine.generate(p, max_tokens=5, temperature=1, seed=3)) for p in prompts
    ]


def test_a_long_prompt_stalls_neither_a_reply_nor_a_short_question(zoo, passes):
    model = zoo.engine("hybrid").model
    scheduler, maker = Scheduler(model, PrefixCache(0), AMPLE), maker_for(model)
    replying, long, short = (job_for(maker, some_tokens(length), draft_tokens=0) for length in (1, 400, 5))
    scheduler.step([replying])
    for _ in range(3):
        scheduler.step([replying, long, short])
    assert long.prefill_left and [len(job.sequence.completion().tokens) for job in (replying, short)] == [4, 3]
    assert max(map(sum, passes)) == SHARED_CHUNK


def test_the_oldest_prompt_is_read_while_shorter_ones_keep_coming(zoo):
    model = zoo.engine("hybrid").model
    scheduler, maker = Scheduler(model, PrefixCache(0), AMPLE), maker_for(model)
    long, short = job_for(maker, some_tokens(500), max_tokens=1), []
    for _ in range(4):
        short += [job_for(maker, some_tokens(100), max_tokens=1) for _ in range(3)]
        scheduler.step([job for job in (long, *short) if not job.done])
    assert long.done and sum(job.done for job in short) >= 4


def test_deep_drafts_take_turns_in_passes_of_bounded_size(zoo, passes):
    model = zoo.engine("hybrid").model
    scheduler, maker = Scheduler(model, PrefixCache(0), AMPLE), maker_for(model)
    wrong = SimpleNamespace(propose=lambda tokens, k: [0] * k)
    jobs = [job_for(maker, [1], drafter=wrong, draft_tokens=k, ignore_eos=True) for k in (255, 255, 255, 1)]
    for _ in range(4):
        scheduler.step(jobs)
    assert [job.sequence.log.stats.passes for job in jobs] == [1, 1, 1, 3] and max(map(sum, passes)) == CHUNK


def test_a_huge_batch_lets_another_caller_in(zoo):
    engine, order = zoo.engine("llama"), []
    noting = SimpleNamespace(propose=lambda tokens, k: order.append(tokens[0]) or [])
    options = {"drafter": noting, "draft_tokens": 1, "max_tokens": 3, "ignore_eos": True}
    with ThreadPoolExecutor(1) as pool:
        batch = pool.submit(engine.generate_batch, [[1]] * 400, **options)
        eventually(lambda: order)
        engine.generate([2], **options)
        assert len(batch.result()) == 400 and order.index(2) < 300


def test_one_sequences_error_spares_the_others(zoo):
    engine = zoo.engine("hybrid")
    model, maker = engine.model, maker_for(engine.model)
    jobs = [
        job_for(maker, [1], drafter=SimpleNamespace(propose=lambda tokens, k: 1 / 0)),
        job_for(maker, [1], logit_bias=dict.fromkeys(range(model.vocab_size), float("-inf"))),
        job_for(maker, [1], max_tokens=9),
    ]
    scheduler = Scheduler(model, PrefixCache(1 << 30), AMPLE)
    while active := [job for job in jobs if not job.done]:
        scheduler.step(active)
    assert [type(job.sequence.error) for job in jobs] == [ZeroDivisionError, RequestError, type(None)]
    assert outcome(jobs[2].sequence.completion()) == outcome(engine.generate([1], max_tokens=9))


def test_a_failed_pass_reaches_the_caller_and_the_next_request_succeeds(zoo, monkeypatch):
    expected = outcome(zoo.engine("hybrid").generate("abc", max_tokens=9))
    with zoo.load("hybrid") as engine:
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(engine.model, "logits", lambda hidden: 1 / 0)
            engine.generate("abc", max_tokens=9)
        assert outcome(engine.generate("abc", max_tokens=9)) == expected


def test_a_stream_that_is_not_read_pauses_and_blocks_nobody(zoo):
    engine, calls = zoo.engine("hybrid"), []
    drafter = SimpleNamespace(propose=lambda tokens, k: calls.append(k) or [])
    stream = engine.stream("abc", drafter=drafter, draft_tokens=1, max_tokens=60)
    tokens = next(stream).tokens
    expected = engine.generate("abc", draft_tokens=0, max_tokens=60).tokens
    assert len(calls) <= READ_AHEAD
    assert tokens + [token for chunk in stream for token in chunk.tokens] == expected


@pytest.mark.parametrize("how", ["finished", "dropped"])
def test_a_request_that_has_ended_leaves_no_state_behind(zoo, monkeypatch, how):
    arrays = []
    with zoo.load("hybrid", cache_bytes=0) as engine:
        create = engine.model.create_state

        def watched():
            state = create()
            arrays.append(weakref.ref(state.fixed))
            return state

        monkeypatch.setattr(engine.model, "create_state", watched)
        stream = engine.stream("abc", max_tokens=60)
        list(stream) if how == "finished" else next(stream)
        del stream
        engine.generate("a longer prompt, and so other tapes", max_tokens=1)
        wait_until_idle()
        gc.collect()
        assert arrays[0]() is None


def test_many_threads_that_stream_hang_up_and_err(zoo):
    def client(engine, number):
        prompt = some_tokens(80)[: 10 * (number % 8) + 1]
        options = {"max_tokens": 25, "temperature": 1, "seed": number, "logprobs": 1}
        drafter = ["mtp", "lookup", Scripted([])][number % 3]
        if number % 5 == 0:
            return next(engine.stream(prompt, drafter=drafter, **options)).logprobs
        if number % 5 == 1:
            return [entry for chunk in engine.stream(prompt, drafter=drafter, **options) for entry in chunk.logprobs]
        if number % 5 == 2:
            with pytest.raises(RequestError):
                engine.generate(prompt, drafter=SimpleNamespace(propose=lambda tokens, k: [-1]), draft_tokens=2)
        return engine.generate(prompt, drafter=drafter, **options).logprobs

    expected = [client(zoo.engine("hybrid", FEW), number) for number in range(64)]
    with zoo.load("hybrid", FEW, threads=2, cache_bytes=1 << 20) as engine, ThreadPoolExecutor(24) as pool:
        assert list(pool.map(client, [engine] * 64, range(64))) == expected
