"""The tuner's choices, with made-up times, and which weights are kept in memory."""

import time
from types import SimpleNamespace

import pytest
from gguf import GGMLQuantizationType as Type

from dotspec.kernels import cache, tuner
from dotspec.kernels.formats import FORMATS
from dotspec.kernels.matrix import resident
from dotspec.kernels.settings import Reading, Tuning
from dotspec.kernels.tape import Backend
from tests.kernels.running import compiled

MB = 1 << 20
QUICKEST = {1: Reading(4, 1024, 1, 4 * MB), 4: Reading(1, 4096, 3, MB // 4)}


def weights(megabytes, count=1):
    return SimpleNamespace(format=FORMATS[Type.Q8_0], count=count, size=megabytes * MB // count)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """One that drifts, stalls, and dislikes huge pages."""
    machine = SimpleNamespace(share=1.0, timings=0, tunings=0)

    def seconds(self, reading, rows, huge_pages=True):
        machine.timings += 1
        misses = sum(ours != best for ours, best in zip(reading, QUICKEST[rows], strict=True))
        drift, stall = 1 + machine.timings / 500, 1 if machine.timings % 211 else 10
        return (1 + 0.3 * misses + 0.2 * huge_pages) * drift * stall

    def tuned(megabytes=1000, memory=8000 * MB, threads=2):
        tuner.tune(backend := Backend(threads), [weights(megabytes)], memory)
        return backend.tuning

    monkeypatch.setattr(cache, "folder", lambda: tmp_path)
    monkeypatch.setattr(tuner.Trial, "seconds", seconds)
    monkeypatch.setattr(tuner, "HEAT_SECONDS", 0)
    monkeypatch.setattr(tuner, "_share_of_cores", lambda threads: lambda: machine.share)
    monkeypatch.setattr(tuner, "on_tune", lambda: setattr(machine, "tunings", machine.tunings + 1))
    machine.tuned = tuned
    return machine


def test_the_quickest_settings_are_found_once_and_kept(machine):
    assert machine.tuned() == machine.tuned() == Tuning(QUICKEST[1], QUICKEST[4], huge_pages=False, timed=True)
    assert machine.tunings == 1


def test_they_are_timed_again_for_other_threads_on_request_and_in_time(machine, monkeypatch):
    machine.tuned(), machine.tuned(threads=3)
    tuner.forget()
    machine.tuned()
    later = time.time() + tuner.KEPT_SECONDS + 1
    monkeypatch.setattr(time, "time", lambda: later)
    machine.tuned(), machine.tuned()
    assert machine.tunings == 4


def test_a_busy_moment_fixes_nothing(machine, monkeypatch):
    machine.share = 0.5
    assert machine.tuned() == Tuning() and machine.tunings == 0
    with monkeypatch.context() as patch:  # idle until the timing has begun
        machine.share = 1
        patch.setattr(tuner, "on_tune", lambda: setattr(machine, "share", 0.5))
        assert machine.tuned() == Tuning()
    machine.share = 1
    assert machine.tuned().timed


def test_small_models_and_full_machines_keep_the_defaults(machine):
    assert machine.tuned(megabytes=100) == machine.tuned(memory=200 * MB) == Tuning() and not machine.timings


def test_a_real_trial_stays_within_its_memory():
    trial = tuner.Trial(compiled(2), FORMATS[Type.Q8_0], 32 * MB)
    for rows in (1, 4, 1):
        assert trial.seconds(Reading(), rows) > 0
        assert all(len(matrix.packed) == matrix.size for matrix in trial.matrices)


@pytest.mark.parametrize(("memory", "kept"), [(1600, 1240), (1300, 1120), (0, 0)])
def test_dense_weights_fill_the_memory_but_for_a_reserve(memory, kept):
    assert 40 * len(resident([weights(40)] * 31, memory * MB)) == kept


def test_experts_that_cannot_all_fit_leave_half_of_the_memory_to_the_file_cache():
    dense, experts = weights(1000), weights(1000, count=8)
    assert resident([experts] * 20 + [dense], 10_000 * MB) == [dense, *[experts] * 4]
