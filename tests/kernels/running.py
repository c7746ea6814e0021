"""Calling kernels the way that layers do."""

import functools

import numpy as np
from gguf import GGMLQuantizationType as Type

from dotspec.gguf_loader import Tensor
from dotspec.kernels.matrix import Matrix, load_matrices
from dotspec.kernels.tape import Backend, Recorded
from tests.fixtures.random_blocks import random_blocks


@functools.cache
def compiled(threads: int = 1) -> Backend:
    return Backend(threads)


TWINS = Backend(compiled=False)


def run(backend, function, *arrays, spans=()):
    """The result of `function(tape, *arrays)`."""
    return Recorded(backend, function)(*arrays, spans=spans)


def matrix_of(quant, *shape, data=None, packed=True):
    data = random_blocks(quant, shape, np.random.default_rng(shape)) if data is None else data
    matrix = Matrix(Tensor("weights", Type[quant], shape, data))
    if packed:
        load_matrices(compiled(2), [matrix], lambda size: None)
    return matrix


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def assert_close(actual, expected, tolerance=1e-5):
    """Each value within a share of the largest."""
    assert actual.shape == expected.shape and np.isfinite(actual).all()
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32))


def cuts(total, sizes):
    """Slices of those sizes, then one of the rest."""
    edges = [0, *np.cumsum(sizes).tolist(), total]
    return list(map(slice, edges, edges[1:]))
