import itertools

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from hypothesis import given
from hypothesis import strategies as st

from dotspec.kernels import tuner
from dotspec.kernels.formats import FORMATS
from dotspec.kernels.matmul import cut_into_tasks, make_jobs, matmul
from dotspec.kernels.settings import Reading
from tests.fixtures.synthetic_gguf import QUANTS
from tests.kernels.running import TWINS, assert_close, assert_same_bits, compiled, cuts, matrix_of, normal, run

NATIVE = [kind.name for kind in FORMATS]
# Where a block's float16 scales are, if not at byte 0 alone.
SCALES = {
    "Q4_1": (0, 2),
    "Q5_1": (0, 2),
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
}


def block_size(quant):
    return gguf.GGML_QUANT_SIZES[Type[quant]][0]


def times(backend, x, matrix, width=None, **routing):
    def record(tape, x):
        out = tape.empty(len(routing.get("order", x)), width or matrix.rows)
        matmul(tape, x, [matrix], [out], **routing)
        return out

    return run(backend, record, x)


def exactly_int8(rows, columns):
    """Activations that quantizing leaves as they are, so that float64 is a sharp oracle."""
    rng = np.random.default_rng(0)
    x = rng.integers(-60, 61, (rows, -(-columns // 256), 8, 32))  # some CPUs bound the sums of neighbours too
    x[..., 4:6] = 0, 127
    return (x * 2.0 ** rng.integers(-9, -5, (*x.shape[:2], 1, 1))).reshape(rows, -1)[:, :columns].astype(np.float32)


@pytest.mark.parametrize("quant", QUANTS)
def test_it_equals_its_twin_and_the_dequantized_product(quant):
    tolerance = 1e-5 if quant in NATIVE else 3e-2  # the others are rounded once more, to Q8_0
    for rows, outputs, blocks in (1, 1, 1), (3, 33, 3), (9, 71, 13), (67, 7, 8), (2, 5, 261 // block_size(quant) + 1):
        matrix = matrix_of(quant, outputs, blocks * block_size(quant))
        x = exactly_int8(rows, matrix.columns)
        weights = matrix.tensor.floats()
        weights = weights if quant in NATIVE else gguf.dequantize(gguf.quantize(weights, Type.Q8_0), Type.Q8_0)
        assert_close(times(compiled(2), x, matrix), x.astype(float) @ weights.T, 1e-5)
        x = normal(rows, matrix.columns)
        assert_close(times(compiled(2), x, matrix), times(TWINS, x, matrix), 10 * tolerance)


@pytest.mark.parametrize("quant", NATIVE[3:])
def test_the_largest_weights_times_the_largest_activations_do_not_overflow(quant):
    fills = np.uint8([0x00, 0xFF, 0x7F, 0x80, 0x77, 0x88])
    blocks = np.tile(fills[:, None, None], (1, 2, gguf.GGML_QUANT_SIZES[Type[quant]][1]))
    if quant == "MXFP4":
        blocks[..., 0] = 127
    elif quant == "IQ1_M":  # its scale is the top nibbles of four shorts
        blocks[..., 49::2] = blocks[..., 49::2] & 15 | np.uint8([0x00, 0x00, 0x80, 0x30])
    else:
        for at in SCALES.get(quant, (0,)):
            blocks[..., at : at + 2] = np.float16([0.5]).view(np.uint8)
    matrix = matrix_of(quant, len(fills), 2 * block_size(quant), data=blocks.reshape(len(fills), -1))
    patterns = [1], [-1], [0], [1, 0], [0, -1], [1, -1], [1, 0, -1, 0], [1, 1, -1, -1], [1, 1, 0, 0], [1, 0, 0, 0]
    x = np.float32([np.resize(signs, matrix.columns) for signs in patterns])
    assert_close(times(compiled(), x, matrix), times(TWINS, x, matrix))
    assert_close(times(TWINS, x, matrix), x.astype(float) @ matrix.tensor.floats().T, 0.01)  # 63.5 may round


@pytest.mark.parametrize("quant", ["F16", "Q8_0", "Q4_K"])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_an_activation_that_is_not_finite_spoils_its_own_row_and_no_other(quant, value):
    matrix, x = matrix_of(quant, 40, 512), normal(3, 512)
    x[1, 300] = value
    for backend in (compiled(), TWINS):
        assert (np.isfinite(times(backend, x, matrix)) == [[True], [False], [True]]).all()


@pytest.mark.parametrize("quant", NATIVE)
def test_a_rows_bits_depend_on_nothing_but_the_row(quant):
    shape = 101, max(3 * block_size(quant), 96 + 5 * (block_size(quant) == 1))
    matrix, x = matrix_of(quant, *shape), normal(200, shape[1])
    whole = times(compiled(), x, matrix)
    for threads in (1, 3):
        parts = [times(compiled(threads), x[cut], matrix) for cut in cuts(200, [*range(1, 10), 16, 17, 33])]
        assert_same_bits(np.concatenate(parts), whole)
    assert_same_bits(times(compiled(2), x, matrix_of(quant, *shape, packed=False)), whole)
    assert_same_bits(times(compiled(2), x, matrix, width=37), whole[:, :37])


@pytest.mark.parametrize("quant", ["F16", "Q8_0", "Q6_K"])
def test_no_way_of_reading_changes_a_bit(quant):
    matrix = matrix_of(quant, 1000, 512)
    for rows in (1, 4, 40):
        x = normal(rows, 512)
        expected = times(compiled(), x, matrix, reading=Reading(1, 512, 1, 4 << 20))
        for streams, prefetch, task in itertools.product(tuner.STREAMS, tuner.PREFETCHES, (1, *tuner.TASK_BYTES)):
            assert_same_bits(times(compiled(2), x, matrix, reading=Reading(streams, *prefetch, task)), expected)


@given(
    st.lists(st.tuples(st.integers(1, 300), st.integers(1, 99)), min_size=1, max_size=4),
    st.integers(1, 2000),
    st.integers(1, 9),
)
def test_tasks_cover_every_tile_once(matrices, largest, threads):
    tiles, costs = zip(*matrices, strict=True)
    for edges, count, cost in zip(cut_into_tasks(tiles, costs, largest, threads), tiles, costs, strict=True):
        assert edges[0] == 0 and edges[-1] == count
        assert 0 < np.diff(edges).min() <= np.diff(edges).max() <= largest / cost + 1


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("quant", ["F16", "Q4_K"])
def test_each_row_meets_its_own_matrix_of_a_stack(quant, packed):
    stack, x = matrix_of(quant, 5, 35, 256, packed=packed), exactly_int8(9, 256)
    runs = [(0, 1), (2, 70), (4, 3)]
    order, chosen = np.arange(74) * 5 % 9, np.repeat(*zip(*runs, strict=True))
    expected = np.einsum("ic,irc->ir", x[order].astype(float), stack.tensor.floats()[chosen])
    jobs = np.array([*make_jobs(runs), (0, 0, 0)])
    for backend in (compiled(2), TWINS):
        assert_close(times(backend, x, stack, jobs=jobs, order=order), expected)


@pytest.mark.parametrize("add", [False, True])
def test_matrices_of_different_types_write_their_own_columns_and_no_others(add):
    matrices, x = [matrix_of("Q8_0", 33, 64), matrix_of("F16", 5, 64)], exactly_int8(3, 64)
    start, columns = normal(3, 80), [slice(1, 34), slice(35, 40)]
    expected = start.copy()
    for matrix, part in zip(matrices, columns, strict=True):
        expected[:, part] = x @ matrix.tensor.floats().T + add * start[:, part]

    def record(tape, x, out):
        matmul(tape, x, matrices, [out[:, part] for part in columns], add=add)
        return out

    for backend in (compiled(2), TWINS):
        assert_close(run(backend, record, x, start), expected)
