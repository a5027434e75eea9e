"""Round a weight matrix so that the layer's output changes least (GPTQ; Frantar et al., 2022)."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from paddlemap.core.tensors.dtypes import FLOAT32, Array

type ColumnQuantizer = Callable[[int, Array], Array]

_DAMPING = 0.02  # of the mean diagonal, so that the rounding does not overfit the calibration samples
_BATCH_COLUMNS = 64


def round_with_gptq(weight: Array, hessian: Array, quantize_column: ColumnQuantizer) -> Array:
    """Return the rounded `weight` [..., outputs, inputs]. `hessian` [..., inputs, inputs] is X.T @ X of its input X.

    `quantize_column(index, values)` is called for each input in ascending order, with the column [..., outputs] that
    compensates the errors of the previous columns. It returns the representable float values that replace it.
    """
    factor = _factorize_hessian(hessian)
    columns = np.ascontiguousarray(np.moveaxis(weight, -1, -2), FLOAT32)
    rounded, errors = np.empty_like(columns), np.empty_like(columns)
    for start in range(0, column_count := columns.shape[-2], _BATCH_COLUMNS):
        stop = min(start + _BATCH_COLUMNS, column_count)
        batch = columns[..., start:stop, :] + factor[..., start:stop, :start] @ errors[..., :start, :]
        for index in range(start, stop):
            correction = factor[..., index : index + 1, start:index] @ errors[..., start:index, :]
            rounded[..., index, :] = quantize_column(index, batch[..., index - start, :] + correction[..., 0, :])
            errors[..., index, :] = columns[..., index, :] - rounded[..., index, :]
    return np.moveaxis(rounded, -2, -1)


def _factorize_hessian(hessian: Array) -> Array:
    """Return the unit lower triangular L of hessian = L.T @ D @ L. This form of GPTQ needs no matrix inverse."""
    identity = np.eye(hessian.shape[-1])
    hessian = np.where(np.isfinite(hessian).all(axis=(-2, -1), keepdims=True), hessian, identity)
    mean_diagonal = np.diagonal(hessian, axis1=-2, axis2=-1).mean(axis=-1)[..., None, None]
    damped = hessian / np.where(mean_diagonal > 0, mean_diagonal, np.inf) + _DAMPING * identity
    try:
        upper = np.linalg.cholesky(damped[..., ::-1, ::-1])[..., ::-1, ::-1]
    except np.linalg.LinAlgError:  # cancellation in the covariance of a constant input; round to nearest
        upper = np.broadcast_to(identity, hessian.shape)
    upper = upper / np.diagonal(upper, axis1=-2, axis2=-1)[..., None, :]
    return np.ascontiguousarray(np.swapaxes(upper, -2, -1), FLOAT32)
