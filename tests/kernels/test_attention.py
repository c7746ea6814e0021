import numpy as np
import pytest

from dotspec.kernels.attention import PAGE, RUN, STRANDS, attend, remember
from dotspec.kv_cache import Layout, State, advance_all
from tests.kernels.running import TWINS, assert_close, assert_same_bits, compiled, cuts, normal, run

LENGTH = 200
# Query heads, KV heads, key width, value width, window, and perhaps a soft cap and whether there are sinks.
# Without values, all but 8 of a key's channels serve.
SHAPES = [
    (1, 1, 1, 1, 0),
    (6, 2, 33, 17, 0),
    (40, 1, 72, 64, 0),
    (40, 1, 72, 0, 0),
    (6, 2, 15, 0, 0),
    (4, 2, 32, 32, 1),
    (3, 3, 8, 8, 64),
    (4, 2, 24, 40, 70),
    (6, 2, 32, 32, 0, 3.0),
    (6, 2, 16, 16, 70, 0, True),
]


class Layer:
    def __init__(self, heads, kv_heads, key_width, value_width, window, softcap=0, sinks=False):
        self.softcap, self.sinks = softcap, 3 * normal(heads) if sinks else None
        self.layout = Layout()
        self.layout.claim_attention(1, 5, 5, window)  # so that the slot does not start its page
        self.slot = self.layout.claim_attention(kv_heads, key_width, value_width, window)
        self.latent = 0 if value_width else key_width - 8
        shapes = (heads, key_width), (kv_heads, key_width), (kv_heads, value_width)
        self.qkv = [normal(LENGTH, *shape, seed=seed) for seed, shape in enumerate(shapes)]

    def record(self, tape, q, k, v):
        remember(tape, k, v, self.slot)
        return attend(tape, q, self.slot, 0.4, self.latent, self.softcap, self.sinks)

    def feed(self, backend, states, parts, drafts=None):
        spans = advance_all(states, [part.stop - part.start for part in parts], drafts or [0] * len(parts))
        return run(backend, self.record, *(np.concatenate([x[part] for part in parts]) for x in self.qkv), spans=spans)

    def whole(self, backend):
        return self.feed(backend, [State(self.layout)], [slice(0, LENGTH)])

    def formula(self):
        q, *kv = self.qkv
        k, v = (x.astype(np.float16).astype(float).repeat(q.shape[1] // self.slot.heads, axis=1) for x in kv)
        v = k[..., : self.latent] if self.latent else v
        age = np.subtract.outer(np.arange(LENGTH), np.arange(LENGTH))
        seen = (age >= 0) & (age < (self.slot.window or LENGTH))
        scores = 0.4 * np.einsum("ihc,jhc->hij", q, k)
        scores = np.where(seen, self.softcap * np.tanh(scores / self.softcap) if self.softcap else scores, -np.inf)
        top = scores.max(-1, keepdims=True)
        weights = np.exp(scores - top)
        sinks = 0 if self.sinks is None else np.exp(self.sinks[:, None, None] - top)
        return np.einsum("hij,jhc->ihc", weights / (weights.sum(-1, keepdims=True) + sinks), v)


@pytest.mark.parametrize("sharpness", [1, 30])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_it_equals_its_twin_and_the_formula(shape, sharpness):
    layer = Layer(*shape)
    layer.qkv[0] *= sharpness
    expected = layer.formula()
    for backend in (compiled(2), TWINS):
        assert_close(layer.whole(backend), expected, 1e-5 * sharpness)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_rows_bits_do_not_depend_on_chunks_neighbours_or_dropped_drafts(shape, threads):
    layer, backend = Layer(*shape), compiled(threads)
    whole, state = layer.whole(compiled()), State(layer.layout)
    for part in cuts(LENGTH, [1, 2, 59, 1, 1, 1, 60, 9, 1]):
        layer.feed(backend, [state], [slice(150, 159)], drafts=[9])
        state.commit(0)
        both = layer.feed(backend, [State(layer.layout), state], [slice(0, 3), part])
        assert_same_bits(both, np.concatenate([whole[:3], whole[part]]))


@pytest.mark.parametrize("shape", [(4, 1, 16, 16, 0), (2, 1, 24, 0, 0), (2, 2, 8, 8, 700)], ids=str)
def test_a_long_context_gives_the_same_bits_whether_one_task_reads_it_or_many(shape):
    length = (STRANDS + 2) * RUN * PAGE + 9  # some strands get a second run
    layer = Layer(*shape)
    layer.qkv = [normal(length, *x.shape[1:], seed=seed) for seed, x in enumerate(layer.qkv)]
    state = State(layer.layout)
    for part in cuts(length, [254, 3, 1, 3000, STRANDS * RUN * PAGE - 3260, 4, 515]):
        if part.stop - part.start > 4:
            layer.feed(compiled(2), [state], [part])
            continue
        outs = []
        for backend in (TWINS, *map(compiled, (1, 3, 16))):
            outs.append(layer.feed(backend, [state], [part], drafts=[part.stop - part.start]))
            state.commit(0)
        rows = [layer.feed(compiled(5), [state], [slice(at, at + 1)]) for at in range(part.start, part.stop)]
        assert_close(outs[1], outs[0])
        for out in (*outs[2:], np.concatenate(rows)):
            assert_same_bits(out, outs[1])


def test_values_beyond_float16_are_clamped():
    layer = Layer(2, 1, 8, 8, 0)
    layer.qkv[2][100] = 1e9
    assert_close(layer.whole(compiled()), layer.whole(TWINS))
