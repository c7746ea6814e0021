"""Automatic depth, on a simulated clock: a pass takes 1, and each further row and each drafter's step a share of it."""

import random

import pytest

from dotspec.decoders import MtpSpeculativeDecoder, decoder
from dotspec.drafters import planner
from dotspec.drafters.estimates import Acceptance
from tests.decoders.steering import Scripted, steer

ROW = 0.08


class Simulation:
    """Its target always picks token 97."""

    def __init__(self, zoo, monkeypatch, sequences=1, step=0.08):
        self.model = zoo.engine("hybrid", {"layers": 2}, context=1 << 16).model
        self.now, self.step, self.row, self.sequences = 0.0, step, ROW, []
        self.decoder = MtpSpeculativeDecoder(self.model)
        self.join(sequences, lambda: self.step)
        forward = type(self.model).forward

        def timed_forward(feeds):
            self.now += 1 + self.row * (sum(len(feed.tokens) for feed in feeds) - 1)
            return forward(self.model, feeds)

        monkeypatch.setattr(self.model, "forward", timed_forward)
        for module in (decoder, planner):
            monkeypatch.setattr(module, "perf_counter", lambda: self.now)

    def join(self, sequences, step):
        """Add sequences with a drafter of their own, whose step takes so long."""
        own = MtpSpeculativeDecoder(self.model)

        def script():
            self.now += step()
            return self.script

        steer(own.drafter, script)
        for _ in range(sequences):
            self.sequences.append(own.start([97], logit_bias={97: 100}, max_tokens=1 << 16))

    def run(self, rounds, acceptance, depth="auto"):
        """The speed as a multiple of plain decoding's, and the mean depth."""
        rng, started, count = random.Random(0), self.now, len(self.sequences)
        self.script = Scripted([97] * (1 << 16), lambda position: rng.random() < acceptance)
        depths = dict.fromkeys(self.sequences, depth)
        results = [result for _ in range(rounds) for result in self.decoder.step(depths).values()]
        speed = sum(len(result.tokens) for result in results) / (self.now - started)
        return speed / (count / (1 + ROW * (count - 1))), sum(len(result.draft.chosen) for result in results) / len(
            results
        )


@pytest.mark.parametrize("sequences", [1, 2, 4])
@pytest.mark.parametrize(("cost", "value"), [("step", 40), ("row", 3)])
def test_it_recovers_from_slow_first_rounds(zoo, monkeypatch, sequences, cost, value):
    simulation = Simulation(zoo, monkeypatch, sequences, step=0.02)
    usual = getattr(simulation, cost)
    setattr(simulation, cost, value)
    simulation.run(12, acceptance=0.9)
    setattr(simulation, cost, usual)
    simulation.run(80, acceptance=0.9)
    assert simulation.run(40, acceptance=0.9)[0] > 1.4


def test_a_neighbours_slow_drafter_is_billed_to_the_neighbour(zoo, monkeypatch):
    simulation = Simulation(zoo, monkeypatch, step=0.02)
    simulation.join(1, lambda: 10)
    simulation.run(150, acceptance=0.9)
    quick, slow = (sum(sequence.stats.drafted_per_round[-100:]) for sequence in simulation.sequences)
    assert quick > 300 and 0 < slow < 10


@pytest.mark.parametrize("step", [0.02, 0.08, 0.5])
def test_it_backs_off_from_a_useless_drafter_and_returns_when_drafting_pays(zoo, monkeypatch, step):
    simulation = Simulation(zoo, monkeypatch, step=step)
    assert simulation.run(400, acceptance=0)[0] > 0.96
    simulation.run(300, acceptance=0.95)
    assert simulation.run(100, acceptance=0.95)[0] > (1.15 if step == 0.5 else 2.5)


@pytest.mark.parametrize("acceptance", [0.4, 0.75, 0.95])
def test_it_is_about_as_fast_as_the_best_fixed_depth(zoo, monkeypatch, acceptance):
    best = max(sum(acceptance**i for i in range(k + 1)) / (1 + k * (ROW + 0.08)) for k in range(13))
    assert Simulation(zoo, monkeypatch).run(400, acceptance)[0] > 0.88 * best


def test_it_drafts_less_in_a_full_batch_and_loses_nothing(zoo, monkeypatch):
    _, alone = Simulation(zoo, monkeypatch, step=0.02).run(100, acceptance=0.7)
    speed, crowded = Simulation(zoo, monkeypatch, sequences=16, step=0.02).run(60, acceptance=0.7)
    assert crowded < alone / 2 and speed > 0.97


def test_a_fixed_depth_never_backs_off(zoo, monkeypatch):
    assert Simulation(zoo, monkeypatch).run(50, acceptance=0, depth=3)[1] == 3


def test_a_good_run_of_short_matches_does_not_make_a_longer_one_certain():
    record = Acceptance()
    for _ in range(30):
        record.learn([(0.4, False, True)])
    assert record.chance(0.4, opposed=False) > 0.8
    assert record.chance(0.7, opposed=False) == pytest.approx(0.7)


def test_opposed_guesses_have_a_record_of_their_own():
    record = Acceptance()
    assert record.chance(0.5, opposed=True) < record.chance(0.5, opposed=False)
    for _ in range(30):
        record.learn([(0.5, False, True), (0.5, True, False)])
    assert record.chance(0.5, opposed=True) < 0.1 and record.chance(0.5, opposed=False) > 0.8


def test_a_new_reply_is_not_held_to_the_rate_of_the_last(zoo, monkeypatch):
    simulation = Simulation(zoo, monkeypatch, step=0.02)
    simulation.run(40, acceptance=1)
    passes = simulation.decoder.planner._pass_cost(1)
    before, simulation.sequences = passes.rate, []
    simulation.join(1, lambda: 0.02)
    simulation.run(1, acceptance=0)
    assert before > 8 and passes.rate < before / 2
