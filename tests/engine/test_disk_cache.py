import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import dotspec
from dotspec.engine import disk_cache
from dotspec.gguf_loader import GGUFFile
from tests.decoders.steering import outcome
from tests.decoders.zoo import some_tokens
from tests.train.heads import write_random_head

PROMPT = some_tokens(150)
OPTIONS = {"max_tokens": 6, "draft_tokens": 3, "logprobs": 1}


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def ask(zoo, tmp_path):
    """Asks a new engine, checks it against one with no cache, and returns how many tokens it did not read."""

    def ask(prompt=PROMPT, name="hybrid", drafter="mtp", knobs=None, **settings):
        same = {key: settings.pop(key) for key in ("draft", "head", "backend") if key in settings}
        cold = zoo.engine(name, knobs, **same).generate(prompt, drafter=drafter, **OPTIONS)
        with zoo.load(name, knobs, cache_dir=tmp_path, **same, **settings) as engine:
            reply = engine.generate(prompt, drafter=drafter, **OPTIONS)
        assert outcome(reply) == outcome(cold) and reply.stats.accepted_per_round == cold.stats.accepted_per_round
        return reply.stats.cached_tokens

    return ask


@pytest.mark.parametrize(
    ("name", "drafter"), [("hybrid-3", "mtp"), ("window", "mtp"), ("latent", "lookup"), ("llama", "model")]
)
def test_a_later_engine_starts_from_the_disk(zoo, ask, name, drafter):
    more = {"name": name, "drafter": drafter} | ({"draft": zoo.path("hybrid")} if drafter == "model" else {})
    assert [ask(**more), ask(**more), ask([*PROMPT, 1, 2], cache_bytes=0, **more)] == [0, 150, 150]


def test_a_trained_heads_state_is_kept_and_serves_no_other_head(zoo, ask, tmp_path):
    heads = [tmp_path / "one.gguf", tmp_path / "other.gguf"]
    for head in heads:
        write_random_head(head, zoo.engine("llama").model)
    assert [ask(name="llama", head=heads[i]) for i in (0, 0, 1)] == [0, 150, 0]


def test_a_model_that_can_rewind_starts_from_the_middle(ask):
    assert [ask(prompt, "llama", "lookup") for prompt in (PROMPT, [*PROMPT[:99], 1])] == [0, 99]


def test_a_heads_snapshot_serves_lookup_but_not_the_reverse(ask):
    assert [ask(drafter=drafter) for drafter in ("lookup", "mtp")] == [0, 0]
    assert [ask(PROMPT[1:], drafter=drafter) for drafter in ("mtp", "lookup")] == [0, 149]


def test_snapshots_are_tied_to_all_that_made_them(zoo, ask, monkeypatch):
    prompt = PROMPT[:9]
    assert [ask(prompt), ask(prompt)] == [0, 9]
    assert not ask(prompt, knobs={"seed": 5}) and not ask(prompt, draft=zoo.path("llama"))
    assert not ask(prompt, drafter="lookup", mtp=False) and not ask(prompt, backend="numpy")
    monkeypatch.setattr(disk_cache, "build_name", lambda: "another instruction set")
    assert not ask(prompt)


@pytest.mark.parametrize("times_tell", [True, False])
def test_a_model_that_was_overwritten_in_place_is_another_model(zoo, tmp_path, monkeypatch, times_tell):
    path, counts = tmp_path / "model.gguf", []
    if not times_tell:  # as on Windows, whose ctime is the time of creation
        monkeypatch.setattr(GGUFFile, "identity", property(lambda _: [], lambda *_: None), raising=False)
    for seed in (1, 2):
        shutil.copyfile(zoo.path("llama", seed=seed), path)
        os.utime(path, (0, 0))
        with dotspec.load(path, threads=1, cache_dir=tmp_path) as engine:
            counts.append(engine.generate(PROMPT, max_tokens=1).stats.cached_tokens)
    assert counts == [0, 0]


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data[:-1] + bytes([~data[-1] & 255]), None])
def test_any_damaged_file_is_ignored_and_then_mended(zoo, tmp_path, damage):
    with zoo.load("hybrid", {"layers": 2}, cache_dir=tmp_path, cache_bytes=0) as engine:
        expected = engine.generate(PROMPT[:70], max_tokens=1, logprobs=1)
        for path in [path for path in files(tmp_path) if path.read_bytes()[-1:].strip(b"\0") or damage is None]:
            path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
            for cached in (0, 70):
                reply = engine.generate(PROMPT[:70], max_tokens=1, logprobs=1)
                assert (outcome(reply), reply.stats.cached_tokens) == (outcome(expected), cached)


def test_the_budget_holds_and_the_least_recently_used_go(ask, tmp_path):
    ask()
    budget, foreign = int(2.5 * sum(path.stat().st_size for path in files(tmp_path))), files(tmp_path)[0].with_name("x")
    foreign.touch()
    for seed in range(1, 4):
        assert [ask(some_tokens(150, seed), disk_bytes=budget), ask(disk_bytes=budget)] == [0, 150]
        assert sum(path.stat().st_size for path in files(tmp_path)) <= budget
    assert not ask(some_tokens(150, 1), disk_bytes=budget) and foreign.exists()


def test_snapshots_along_one_text_share_their_pages(zoo, ask, tmp_path):
    for length in (448, 449, 450):
        ask(some_tokens(length), "llama", "lookup")
    pages = [path for path in files(tmp_path) if path.stat().st_size == zoo.engine("llama").model.layout.bytes_for(1)]
    assert len(pages) <= 7 + 6  # the full ones, and the last of each snapshot


@pytest.mark.skipif(sys.platform == "win32", reason="has no such permissions")
def test_only_the_user_can_read_it(ask, tmp_path):
    ask()
    assert files(tmp_path) and not any(path.stat().st_mode & 0o077 for path in tmp_path.rglob("*"))


def test_engines_that_share_a_small_folder_never_mislead_each_other(zoo, tmp_path):
    prompts = [PROMPT[:length] for length in np.random.default_rng(0).integers(60, 70, 12)]

    def work(settings):
        with zoo.load("hybrid", cache_bytes=0, **settings) as engine:
            return [outcome(engine.generate(prompt, **OPTIONS)) for prompt in prompts]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, [{"cache_dir": tmp_path, "disk_bytes": 1 << 20}] * 3)) == [work({})] * 3


def test_it_leaves_half_of_a_small_disk_free_and_keeps_the_newest_prompt(ask, tmp_path, monkeypatch):
    def used():
        return sum(path.stat().st_size for path in files(tmp_path))

    ask()
    disk = 5 * used()
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=disk - used()))
    for seed in range(1, 5):
        assert [ask(some_tokens(150, seed)), ask(some_tokens(150, seed))] == [0, 150] and used() <= disk / 2
