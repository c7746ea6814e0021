import pytest

from dotspec.decoders import MtpSpeculativeDecoder
from dotspec.decoders.by_hand import ManualSequence
from dotspec.engine.prefix_cache import BLOCK, MOST_SNAPSHOTS, PrefixCache
from dotspec.options import Options
from tests.decoders.steering import drafter_fingerprint, fingerprint, outcome, plain_decoder
from tests.decoders.zoo import some_tokens

# Like Qwen's: the prompt opens a thinking block, and the blocks of earlier turns are left out.
DROPS_THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n<think>\n"
)
SETUPS = [
    *[(name, None, drafter) for name in ("hybrid", "window") for drafter in ("mtp", "lookup")],
    *[("latent", None, "mtp"), ("llama", None, "lookup"), ("llama", "qwen2", "model")],
    *[("hybrid", "hybrid-1", "model"), ("window", "llama", "model"), ("llama", "hybrid", "model")],
]
KNOBS = {"favourites": 3, "context_length": 2048}


@pytest.fixture(params=SETUPS, ids=lambda setup: "-".join(filter(None, setup)))
def ask(request, zoo):
    """Asks an engine with a cache, and checks its reply and its drafts against those of one without."""
    name, draft, drafter = request.param
    settings = {"chat_template": DROPS_THINKING} | ({"draft": zoo.path(draft, **KNOBS)} if draft else {})

    def ask(prompt, max_tokens=12, **options):
        options = {"drafter": drafter, "draft_tokens": 3, "max_tokens": max_tokens, "logprobs": 1} | options
        method = "chat" if isinstance(prompt[0], dict) else "generate"
        reply, cold = (getattr(e, method)(prompt, **options) for e in (warm, zoo.engine(name, KNOBS, **settings)))
        assert outcome(reply) == outcome(cold) and cold.stats.cached_tokens == 0
        assert reply.stats.accepted_per_round == cold.stats.accepted_per_round
        return reply

    with zoo.load(name, KNOBS, **settings) as warm:
        yield ask


def unread(reply):
    return reply.stats.prompt_tokens - reply.stats.cached_tokens


def message(role, length, seed):
    return {"role": role, "content": bytes(some_tokens(length, seed)).decode()}


def test_a_new_turn_reads_only_the_last_answer_and_the_new_text(ask):
    messages = [message("user", 100, 0)]
    for turn in range(4):
        reply = ask(messages)
        assert reply.reasoning and (turn == 0 or unread(reply) <= 10 + 60 + 24)  # 24 for the template's own tokens
        messages += [message("assistant", 10, turn), message("user", 60, turn + 10)]


def test_a_continuation_does_not_read_the_reply_again(ask):
    text = some_tokens(90)
    for turn, length in enumerate([9, 10, 11, 1, 2]):
        reply = ask(text, max_tokens=length, temperature=1, seed=turn)
        assert turn == 0 or unread(reply) == 1 + 5
        text += reply.tokens + some_tokens(5, turn)


def test_questions_share_a_system_prompt(ask):
    for question in range(3):
        reply = ask([message("system", 300, 0), message("user", 20, question)])
        assert question == 0 or unread(reply) <= 20 + 16


def test_raw_prompts_share_a_preamble_from_the_third_on(ask):
    cached = [ask([*some_tokens(150), ending, 1, 2]).stats.cached_tokens for ending in range(4)]
    assert cached[2:] == [150, 150]


def test_regenerating_reads_nothing(ask):
    replies = [ask([message("user", 100, 0)], temperature=1, seed=seed) for seed in range(3)]
    assert list(map(unread, replies[1:])) == [0, 0]


def test_a_long_document_that_changes_near_its_end_is_mostly_reused(ask):
    ask(some_tokens(1100))
    assert ask([*some_tokens(1090), 1]).stats.cached_tokens >= 1024


def test_a_prompt_that_is_the_start_of_an_earlier_one(ask):
    text = some_tokens(70)
    ask(text)
    ask([*text[:40], 1], max_tokens=0)  # this may rewind a snapshot to 40, and reads nothing on top of it
    for length in (40, 69, 64, 1):
        ask(text[:length])


def test_requests_with_different_drafters_take_turns(ask):
    text = some_tokens(70)
    for options in ({"draft_tokens": 0}, {}, {"drafter": "lookup"}, {}):
        text += ask(text, **options).tokens


def test_nothing_past_a_stop_string_stays_cached(zoo):
    with zoo.load("llama", draft=zoo.path("llama")) as engine:
        options = {"regex": "0123456789", "draft_tokens": 8}
        assert engine.generate([1], stop="3", **options).tokens == list(b"0123")
        assert engine.generate([1, *b"0123456789"], max_tokens=1).stats.cached_tokens == 1 + 3


def restored(cache, decoder, prompt):
    sequence = ManualSequence(decoder, prompt, Options(), [decoder.drafter])
    cache.restore(sequence)
    return sequence


@pytest.mark.parametrize("name", ["hybrid-3", "window", "latent"])
def test_a_snapshot_holds_the_heads_state_and_outlives_what_its_users_do(zoo, name):
    decoder, cache = MtpSpeculativeDecoder(zoo.engine(name, KNOBS).model), PrefixCache(1 << 30)
    first = decoder.start(some_tokens(60))
    for _ in range(3):
        decoder.draft_and_verify(first, 3)
    cache.save(first)
    text = list(first.tokens)
    decoder.draft_and_verify(first, 3)
    for _ in range(2):
        warm, cold = restored(cache, decoder, text), decoder.start(text[:-1])
        assert drafter_fingerprint(decoder, warm) == drafter_fingerprint(decoder, cold)
        assert fingerprint(decoder.model, warm.state) == fingerprint(decoder.model, cold.state)


def test_the_least_recently_used_snapshot_goes_when_the_budget_is_spent(zoo):
    decoder, cache = MtpSpeculativeDecoder(zoo.engine("hybrid").model), PrefixCache(1 << 30)
    cache.save(decoder.start([0, 0]))
    cache.budget = 3 * cache.size
    for token in range(1, 6):
        restored(cache, decoder, [0, 0])
        cache.save(decoder.start([token, token]))
        assert cache.size <= cache.budget
    assert [restored(cache, decoder, [token, token]).state.length for token in range(6)] == [2, 0, 0, 0, 2, 2]


def test_a_snapshot_that_cannot_fit_evicts_nothing(zoo):
    decoder, cache = MtpSpeculativeDecoder(zoo.engine("hybrid").model), PrefixCache(1 << 30)
    large = decoder.start(some_tokens(300))
    cache.save(large)
    cache = PrefixCache(cache.size - 1)  # the trunk's part alone would fit
    cache.save(decoder.start([1, 2]))
    cache.save(large)
    assert restored(cache, decoder, [1, 2]).state.length == 2 and len(cache.snapshots) == 1


def test_snapshots_share_full_pages_and_their_number_is_bounded(zoo):
    decoder, cache = plain_decoder(zoo.engine("llama", KNOBS).model), PrefixCache(1 << 30)
    sequence = decoder.start(some_tokens(1900), ignore_eos=True)
    cache.save(sequence)
    one = cache.size
    for _ in range(MOST_SNAPSHOTS + 5):
        decoder.draft_and_verify(sequence)
        cache.save(sequence)
    assert len(cache.snapshots) == MOST_SNAPSHOTS and cache.size < MOST_SNAPSHOTS / 10 * one


def test_a_busy_chat_does_not_push_out_an_idle_one(zoo):
    with zoo.load("hybrid", KNOBS | {"layers": 2}) as engine:
        idle, busy = some_tokens(700), some_tokens(600, 1)
        engine.generate(idle, max_tokens=1)
        for turn in range(MOST_SNAPSHOTS + 20):
            busy += some_tokens(4, turn)
            assert unread(engine.generate(busy, max_tokens=1)) == (4 if turn else 604)
        assert unread(engine.generate([*idle, 1], max_tokens=1)) == 1


def test_the_default_budget_is_half_of_the_free_memory_and_yields_to_sequences(zoo, monkeypatch):
    monkeypatch.setattr("dotspec.engine.loading.free_memory", lambda: 8 << 30)
    with zoo.load("llama") as engine:
        cache = engine._scheduler.cache
        assert (cache.budget, cache.borrowed, engine._scheduler.budget) == (4 << 30, 2 << 30, 6 << 30)
    decoder = plain_decoder(zoo.engine("llama").model)
    cache = PrefixCache(1 << 30, borrowed=1 << 30)
    for token in (1, 2):
        cache.save(decoder.start([token]))
    cache.make_room(cache.size // 2)
    assert [snapshot.label.tokens.tolist() for snapshot in cache.snapshots] == [[2]]


@pytest.mark.parametrize("on_disk", [False, True])
def test_only_requests_with_one_salt_share_prefixes(zoo, tmp_path, on_disk):
    with zoo.load("llama", **({"cache_dir": tmp_path, "cache_bytes": 0} if on_disk else {})) as engine:
        salts = ["Ann", "Bo", None, "", "None", "\ud800", "Ann", None]
        cached = [engine.generate(some_tokens(40), cache_salt=salt, max_tokens=1).stats.cached_tokens for salt in salts]
    assert cached == [0, 0, 0, 0, 0, 0, 40, 40]
    assert not any(b"Ann" in path.read_bytes() for path in tmp_path.rglob("*-*") if path.is_file())


@pytest.mark.parametrize("name", ["llama", "hybrid"])
def test_reuse_by_blocks_tells_nothing_about_the_next_token_of_another_text(zoo, name):
    secret, options = some_tokens(BLOCK + 60), {"cache_reuse": "block", "max_tokens": 1}
    with zoo.load(name) as engine:
        engine.generate(secret, **options)
        engine.generate([*secret[: BLOCK + 1], 1], **options)  # it leaves a snapshot where the two texts part
        for guess in (secret[BLOCK + 40], 1):
            for ending in ([], [2], [3]):  # by the third, any snapshot that the first two left would show
                probe = [*secret[: BLOCK + 40], guess, *ending, 4]
                assert engine.generate(probe, **options).stats.cached_tokens == BLOCK
        assert engine.generate([*secret, 1], **options).stats.cached_tokens == len(secret)
