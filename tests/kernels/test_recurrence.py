import numpy as np
import pytest

from dotspec.kernels.convolution import convolve
from dotspec.kernels.recurrence import Rule, gates, recur, state_sizes
from dotspec.kv_cache import Layout, State, advance_all
from tests.kernels.running import TWINS, assert_close, assert_same_bits, compiled, normal, run

LENGTH = 60


class Recurrence:
    def feed(self, backend, states, rows, drafts):
        spans = advance_all(states, list(map(len, rows)), drafts)
        return run(backend, self.record, *(x[np.concatenate(rows)] for x in self.inputs), spans=spans)

    def whole(self, backend):
        return self.feed(backend, [State(self.layout)], [range(LENGTH)], [0])


def crowded_layout():
    """So that the claim under test does not start the state."""
    layout = Layout()
    layout.claim(5, 3)
    return layout


class Convolution(Recurrence):
    def __init__(self, channels, taps, silu):
        self.layout, self.silu = crowded_layout(), silu
        self.claim = self.layout.claim(ring_width=channels, history=taps)
        self.inputs, self.taps, self.bias = [normal(LENGTH, channels)], normal(taps, channels), normal(channels)

    def record(self, tape, x):
        return convolve(tape, x, self.taps, self.bias, self.claim, self.silu)

    def formula(self):
        padded = np.pad(self.inputs[0].astype(float), ((len(self.taps) - 1, 0), (0, 0)))
        total = self.bias + sum(tap * padded[i : i + LENGTH] for i, tap in enumerate(self.taps))
        return total / (1 + np.exp(-total)) if self.silu else total


class Matrices(Recurrence):
    def __init__(self, key_heads, heads, key_width, value_width, rule):
        self.layout, self.rule = crowded_layout(), rule
        self.claim = self.layout.claim(*state_sizes(heads, key_width, value_width))
        q, k = normal(2, LENGTH, key_heads, key_width) / np.float32(key_width**0.5)
        decay, beta = np.random.default_rng(0).uniform(0.5, 1, (2, LENGTH, heads)).astype(np.float32)
        self.inputs = [q, k, normal(LENGTH, heads, value_width), decay, beta]

    def record(self, tape, *inputs):
        return recur(tape, *inputs, self.claim, self.rule)

    def formula(self):
        out = np.zeros(self.inputs[2].shape)
        for head in range(out.shape[1]):
            state = np.zeros((self.inputs[1].shape[2], out.shape[2]))
            for i in range(LENGTH):
                q, k = (x[i, head // self.rule.group % x.shape[1]] for x in self.inputs[:2])
                v, decay, beta = (x[i, head] for x in self.inputs[2:])
                state *= decay
                state += np.outer(k, beta * (v - self.rule.corrects * k @ state))
                out[i, head] = q @ state
        return out


DELTA, MAMBA = Rule(corrects=True), Rule(corrects=False, group=3)
LAYERS = [Convolution(*shape) for shape in ((1, 1, True), (33, 4, True), (700, 2, False), (64, 9, True))]
LAYERS += [Matrices(*shape, DELTA) for shape in ((1, 1, 4, 4), (2, 6, 36, 36), (2, 2, 128, 128))]
LAYERS += [Matrices(*shape, MAMBA) for shape in ((2, 6, 12, 21), (1, 3, 128, 64))]
each_layer = pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: type(layer).__name__)


@each_layer
def test_it_equals_its_twin_and_the_formula(layer):
    for backend in (compiled(2), TWINS):
        assert_close(layer.whole(backend), layer.formula())


@each_layer
@pytest.mark.parametrize("threads", [0, 1, 3], ids=["twins", "one thread", "three threads"])
def test_a_rows_bits_do_not_depend_on_chunks_neighbours_or_dropped_drafts(layer, threads):
    backend = compiled(threads) if threads else TWINS
    whole, state = layer.whole(compiled() if threads else TWINS), State(layer.layout)
    # Certain rows, drafts that are kept, and drafts that are dropped. The rings wrap, and grow three times.
    for certain, kept, dropped in (
        (1, 0, 4),
        (1, 4, 0),
        (1, 3, 2),
        (0, 1, 1),
        (1, 10, 1),
        (20, 0, 0),
        (1, 2, 20),
        (9, 0, 0),
    ):
        rows = range(state.length, state.length + certain + kept)
        batch = [range(2), [*rows, *range(dropped)]]
        out = layer.feed(backend, [State(layer.layout), state], batch, [0, kept + dropped])
        state.commit(kept)
        assert_same_bits(out[: 2 + len(rows)], whole[[0, 1, *rows]])


@each_layer
def test_tentative_rows_add_up_over_several_passes(layer):
    whole, state = layer.whole(compiled()), State(layer.layout)
    for kept in (0, 12, 5, 3):
        for row in range(state.length, state.length + 12):
            assert_same_bits(layer.feed(compiled(), [state], [[row]], [1]), whole[[row]])
        state.commit(kept)


@pytest.mark.parametrize("rule", [DELTA, MAMBA])
def test_gates_equal_the_formula(rule):
    x, rate, bias = 15 * normal(7, 2, 5), -np.abs(normal(5)), normal(5, seed=1)
    wide = x.astype(float)
    step = np.log1p(np.exp(wide[:, 0] + bias))
    expected = np.stack([np.exp(rate * step), 1 / (1 + np.exp(-wide[:, 1])) if rule.corrects else step], axis=1)
    for backend in (compiled(2), TWINS):
        assert_close(run(backend, lambda tape, x: gates(tape, x[:, 0], x[:, 1], rate, bias, rule) or x, x), expected)
