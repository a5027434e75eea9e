"""The fields of an ONNX file that the IR does not model, preserved for serialization."""

from __future__ import annotations

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, TypeProto

# The dtype of a value that passes do not interpret: a string, an optional, a map, a 4-bit or an unknown type.
OPAQUE = np.dtype(object)
# Passes skip nodes that have a domain. This domain is serialized as the default one.
VERBATIM = "ai.onnx"


class Origin[Value, Node]:
    """Generic in the classes of values and nodes, which it only uses as keys."""

    def __init__(self, model: ModelProto, keeps_opset: bool) -> None:
        self.model, self.keeps_opset = model, keeps_opset
        self.types: dict[Value, TypeProto] = {}  # overrides the value's inferred type
        self.output_types: list[TypeProto] = []
        self.nodes: dict[Node | str, NodeProto] = {}  # by name too, for a node that a pass rebuilds
        self.omitted: set[Value] = set()  # optional outputs that the file omits
        # The defaults of inputs, and opaque constants: a whole tensor, or a header and a constant with its bytes.
        self.tensors: dict[Value, tuple[TensorProto, Value | None]] = {}
        self.sparse: dict[Value, int] = {}  # indices into the main graph's sparse initializers
