"""The keys and values of CANN 9.0's "AI CPU operator information library" table."""

from __future__ import annotations

import re
from typing import NamedTuple

from paddlemap.core.op_info.ini import Section

CUSTOM_KERNEL_LIB = "CUSTAICPUKernel"
BOOLEAN = "True|False"
FUNCTION_BY_BLOCK_FLAG = {"False": "RunCpuKernel", "True": "RunCpuKernelWithBlock"}
FORMATS = ("ND", "NHWC", "NCHW")
PORT_KEYS = ("name", "type", "format")
PORT_GROUP = re.compile(r"(dynamic_)?(input|output)(0|[1-9][0-9]{0,3})")

# numpy's names, and the names of ge::DataType.
DTYPES = {
    **{name: f"DT_{name.upper()}" for name in ("bool", "float16", "complex64", "complex128", "string")},
    **{f"{sign}int{bits}": f"DT_{sign.upper()}INT{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "bfloat16": "DT_BF16",
    "float32": "DT_FLOAT",
    "float64": "DT_DOUBLE",
}
KNOWN_TYPES = (*DTYPES.values(), "DT_RESOURCE", "DT_QINT8", "DT_QINT16", "DT_QINT32", "DT_QUINT8", "DT_QUINT16")


class Setting(NamedTuple):
    """An `opInfo` key of a custom operator. A value outside `valid` is an error, one outside `documented` a warning."""

    required: bool
    expected: str
    valid: str
    documented: str = ".*"


SETTINGS = {
    "engine": Setting(True, "DNN_VM_AICPU", "DNN_VM_AICPU"),
    "flagPartial": Setting(True, "False", BOOLEAN, "False"),
    "computeCost": Setting(True, "100", "[0-9]+", "100"),
    "flagAsync": Setting(True, "False", BOOLEAN, "False"),
    "opKernelLib": Setting(True, CUSTOM_KERNEL_LIB, CUSTOM_KERNEL_LIB),
    "kernelSo": Setting(True, "a library's file name, such as libcust_aicpu_kernels.so", r"[\w.+-]+", r".*\.so"),
    "functionName": Setting(True, "RunCpuKernel or RunCpuKernelWithBlock", "RunCpuKernel(WithBlock)?"),
    "userDefined": Setting(False, "True, which is what gets built", BOOLEAN, "True"),
    "workspaceSize": Setting(False, "0 to 500 (KB)", "[0-9]+", "[1-4]?[0-9]?[0-9]|500"),
    "subTypeOfInferShape": Setting(False, "1, 2, 3 or 4", "[1-4]"),
    "flagSupportBlockDim": Setting(False, "True or False", BOOLEAN),
    "blockDimByIndex": Setting(False, "-1 or an axis of the first input", "-1|[0-9]+"),
}


class DeclaredPort(NamedTuple):
    group: str
    port_index: int
    dynamic: bool


def list_declared_ports(section: Section, direction: str) -> list[DeclaredPort]:
    """A section's "input" or "output" ports, in the file's order."""
    groups = dict.fromkeys(key.partition(".")[0] for key in section.entries)
    matches = filter(None, map(PORT_GROUP.fullmatch, groups))
    return [DeclaredPort(match[0], int(match[3]), bool(match[1])) for match in matches if match[2] == direction]
