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
from tests.kernels.running import compiled, matrix_of

MB = 1 << 20
QUICKEST = {1: Reading(4, 1024, 1, 4 * MB), 4: Reading(1, 4096, 3, MB // 4)}


def weights(megabytes, count=1, packed=True):
    size = megabytes * MB // count
    return SimpleNamespace(format=FORMATS[Type.Q8_0], columns=64, count=count, size=size, packed=packed or None)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """One that drifts and stalls."""
    machine = SimpleNamespace(share=1.0, timings=0, tunings=0)

    def seconds(self, reading, rows):
        machine.timings += 1
        misses = sum(ours != best for ours, best in zip(reading, QUICKEST[rows], strict=True))
        drift, stall = 1 + machine.timings / 500, 1 if machine.timings % 211 else 10
        return (1 + 0.3 * misses) * drift * stall

    def tuned(megabytes=1000, packed=True, threads=2):
        tuner.tune(backend := Backend(threads), [weights(megabytes, packed=packed)])
        return backend.tuning

    monkeypatch.setattr(cache, "folder", lambda: tmp_path)
    monkeypatch.setattr(tuner.Trial, "__init__", lambda self, backend, matrices: setattr(self, "backend", backend))
    monkeypatch.setattr(tuner.Trial, "seconds", seconds)
    monkeypatch.setattr(tuner, "HEAT_SECONDS", 0)
    monkeypatch.setattr(tuner, "_share_of_cores", lambda threads: lambda: machine.share)
    monkeypatch.setattr(tuner, "on_tune", lambda: setattr(machine, "tunings", machine.tunings + 1))
    machine.tuned = tuned
    return machine


def test_the_quickest_settings_are_found_once_and_kept(machine):
    assert machine.tuned() == machine.tuned() == Tuning(QUICKEST[1], QUICKEST[4], timed=True)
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


def test_small_models_and_weights_in_the_file_keep_the_defaults(machine):
    assert machine.tuned(megabytes=100) == machine.tuned(packed=False) == Tuning() and not machine.timings


@pytest.mark.parametrize("piece", [1, 10_000, 1 << 20])
def test_a_real_trial_stays_within_the_weights(monkeypatch, piece):
    monkeypatch.setattr(tuner, "PIECE", piece)
    matrices = [matrix_of("Q8_0", *shape, 64) for shape in [(3,), (500,), (3, 200)]]
    trial = tuner.Trial(compiled(2), matrices)
    for _ in range(100):
        assert trial.seconds(Reading(), 4) > 0
        offsets = [(trial.piece.addresses[0] - matrix.packed.ctypes.data, matrix.packed.size) for matrix in matrices]
        assert any(0 <= offset <= size - trial.piece.size for offset, size in offsets)


@pytest.mark.parametrize(("memory", "kept"), [(1600, 1240), (1300, 1120), (0, 0)])
def test_dense_weights_fill_the_memory_but_for_a_reserve(memory, kept):
    assert 40 * len(resident([weights(40)] * 31, memory * MB)) == kept


def test_experts_that_cannot_all_fit_leave_half_of_the_memory_to_the_file_cache():
    dense, experts = weights(1000), weights(1000, count=8)
    assert resident([experts] * 20 + [dense], 10_000 * MB) == [dense, *[experts] * 4]
