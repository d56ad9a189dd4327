"""Stacks of small matrices, stacked on the last axis so that NumPy's inner loops are long."""

import numpy as np

from probitmarg.numerics.arrays import Array

_LARGE_PRODUCT = 8_000  # multiplications; this affects only the time


def times(left: Array, right: Array) -> Array:
    """Matrix products: (a, b, C) by (b, d, C)."""
    if len(right) == 1:
        return left * right
    # BLAS takes a lock for each product, so it pays only for large ones.
    if len(left) * right[..., 0].size < _LARGE_PRODUCT:
        return np.einsum("abc,bdc->adc", left, right)
    first, second = (np.ascontiguousarray(each.transpose(2, 0, 1)) for each in (left, right))
    return np.ascontiguousarray((first @ second).transpose(1, 2, 0))


def transposed(matrices: Array) -> Array:
    return matrices.swapaxes(0, 1)


def diagonal(matrices: Array) -> Array:
    """A view that can be written to: shape (q, C)."""
    return np.einsum("aac->ac", matrices)


def cholesky(matrices: Array, least: float) -> Array:
    """Lower Cholesky factors, with no pivot below `least`."""
    if len(matrices) == 1:
        return np.sqrt(np.maximum(matrices, least))
    factor = np.zeros_like(matrices)
    for j in range(len(matrices)):
        column = matrices[j:, j] - (factor[j:, :j] * factor[j, :j]).sum(1)
        column[0] = np.maximum(column[0], least)
        factor[j:, j] = column / np.sqrt(column[0])
    return factor


def inverse_root(matrices: Array, least: float = 1e-6) -> Array:
    """Upper triangular R with RR′ the inverse."""
    factor = cholesky(matrices, least)
    if len(factor) == 1:
        return 1 / factor
    inverse = np.zeros_like(factor)
    for i in range(len(factor)):
        inverse[i, i] = 1
        inverse[i] = (inverse[i] - (factor[i, :i, None] * inverse[:i]).sum(0)) / factor[i, i]
    return transposed(inverse)


def invert(matrices: Array) -> tuple[Array, Array]:
    """Inverses and determinants of positive definite matrices, by Gauss–Jordan in place."""
    determinant = np.ones(matrices.shape[-1])
    for j in range(len(matrices)):
        determinant *= matrices[j, j]
        reciprocal = 1 / matrices[j, j]
        matrices[j, j] = 1
        matrices[j] *= reciprocal
        for i in range(len(matrices)):
            if i != j:
                multiple = matrices[i, j].copy()
                matrices[i, j] = 0
                matrices[i] -= multiple * matrices[j]
    return matrices, determinant


def congruent(matrix: Array, matrices: Array) -> Array:
    """M′SM for one matrix M and each S of a stack."""
    return matrix.T @ (matrix.T @ matrices.reshape(len(matrices), -1)).reshape(
        matrix.shape[1], len(matrices), -1
    )
