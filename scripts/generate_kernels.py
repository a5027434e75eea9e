"""Write core/ops/kernels.tsv: the dtypes for which the installed ONNX Runtime has a CPU kernel.

python scripts/generate_kernels.py
"""

from __future__ import annotations

import json
from collections import defaultdict
from pathlib import Path

from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

TABLE = Path(__file__).parent.parent / "core" / "ops" / "kernels.tsv"


def main() -> None:
    # operator -> first opset of the kernel -> type parameter -> types
    kernels: dict[str, dict[int, dict[str, set[str]]]] = defaultdict(lambda: defaultdict(lambda: defaultdict(set)))
    for kernel in get_all_opkernel_def():
        if kernel.provider == "CPUExecutionProvider" and not kernel.domain:
            for parameter, types in kernel.type_constraints.items():
                tensors = {kind[len("tensor(") : -1] for kind in types if kind.startswith("tensor(")}
                kernels[kernel.op_name][kernel.version_range[0]][parameter] |= tensors
    with TABLE.open("w") as table:
        for op, versions in sorted(kernels.items()):
            row = [
                [since, {parameter: " ".join(sorted(types)) for parameter, types in sorted(parameters.items())}]
                for since, parameters in sorted(versions.items())
            ]
            print(op, json.dumps(row, separators=(",", ":")), sep="\t", file=table)


if __name__ == "__main__":
    main()
