"""Element types. NumPy dtypes represent both Paddle's and ONNX's."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from onnx import helper

from paddlemap.core.errors import Unsupported

type DType = np.dtype[Any]
type Array = NDArray[Any]

BOOL: DType = np.dtype("bool")
INT8: DType = np.dtype("int8")
UINT8: DType = np.dtype("uint8")
INT16: DType = np.dtype("int16")
INT32: DType = np.dtype("int32")
INT64: DType = np.dtype("int64")
FLOAT16: DType = np.dtype("float16")
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")

# Paddle's VarType codes, which legacy programs and all weight files use.
PADDLE_TYPE_CODES = {
    0: "bool", 1: "int16", 2: "int32", 3: "int64", 4: "float16", 5: "float32", 6: "float64", 20: "uint8", 21: "int8",
    22: "bfloat16", 23: "complex64", 24: "complex128", 32: "float8_e4m3fn", 33: "float8_e5m2", 36: "uint16",
    37: "uint32", 38: "uint64",
}  # fmt: skip
BY_NAME: dict[str, DType] = {name: np.dtype(name) for name in PADDLE_TYPE_CODES.values()}
_ONNX_TYPE_CODES = {dtype: helper.np_dtype_to_tensor_dtype(dtype) for dtype in BY_NAME.values()}


def get_dtype(name: str) -> DType:
    if name not in BY_NAME:
        raise Unsupported(f"the dtype {name!r} is unknown")
    return BY_NAME[name]


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype == BFLOAT16


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def to_onnx(dtype: DType) -> int:
    return _ONNX_TYPE_CODES.get(dtype) or helper.np_dtype_to_tensor_dtype(dtype)


def from_onnx(type_code: int) -> DType:
    return helper.tensor_dtype_to_np_dtype(type_code)
