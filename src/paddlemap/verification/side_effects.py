"""Find operators that access files or the network, or run code. Models are untrusted, so Paddle must not run those."""

from __future__ import annotations

import json
from typing import Any

from paddlemap.core.readers.paddle.protos import get_message_classes

_OPERATORS = {
    "load", "load_combine", "read_file", "save", "save_combine", "sparse_tensor_load",
    "create_custom_reader", "create_py_reader", "py_func", "read", "run_program",
    "barrier", "checkpoint_notify", "fetch_barrier", "prefetch", "recv", "recv_save", "recv_v2",
    "send", "send_and_recv", "send_barrier", "send_v2",
}  # fmt: skip
_PREFIXES = ("ap_", "c_comm_init", "c_gen_", "cinn_", "comm_init", "distributed_", "gen_", "pull_", "push_")
_SUFFIXES = ("_engine", "listen_and_serv")


def find_side_effect_ops(content: bytes, format: str) -> list[str]:
    """Return such operators' names in a program file. Paddle also runs dead operators, which the readers drop."""
    names: set[str] = set()

    def record_op_name(entry: dict[str, Any]) -> None:
        if isinstance(op_type := entry.get("#"), str):
            names.add(op_type.partition(".")[2].removesuffix("_"))

    if format == "pir":
        json.loads(content, object_hook=record_op_name)
    else:
        blocks = get_message_classes()["Program"].FromString(content).blocks
        names.update(op.type.decode(errors="replace") for block in blocks for op in block.ops)
    return sorted(
        name for name in names if name in _OPERATORS or name.startswith(_PREFIXES) or name.endswith(_SUFFIXES)
    )
