"""Run an ONNX file on ONNX Runtime, and return its outputs and intermediate tensors."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper, load_model

from paddlemap.core.errors import PaddlemapError, escape_control_characters
from paddlemap.core.files.atomic_write import PRODUCER
from paddlemap.core.image_tasks.config import read_metadata
from paddlemap.core.onnx_format import graph_protos
from paddlemap.core.onnx_format.graph_protos import describe_tensors, get_metadata
from paddlemap.core.onnx_format.provenance import Provenance, read_target_name
from paddlemap.core.passes.legalization.float_weights import TRANSPARENT_OPS, WEIGHTED_OPS
from paddlemap.core.readers.onnx.model_file import OnnxFile
from paddlemap.core.tensors import dtypes
from paddlemap.core.tensors.dtypes import Array
from paddlemap.runtimes.onnx_runtime import create_session
from paddlemap.verification import float16_rounding
from paddlemap.verification.inputs import is_shape_compatible


class OnnxRunner:
    def __init__(self, path: Path) -> None:
        self.path, self.model = path, OnnxFile(path).model
        graph = self.model.graph
        self.inputs, self.outputs = (
            describe_tensors(graph_protos.get_graph_inputs(graph)),
            describe_tensors(graph.output),
        )
        metadata = get_metadata(self.model)
        self.provenance, self.task_config = Provenance.read(metadata), read_metadata(metadata)
        # An int8 file for another runtime is judged by ONNX's definition: ONNX Runtime's fused kernels can saturate.
        is_for_onnxruntime = read_target_name(metadata) in ("onnx", "onnxruntime")
        self.session_config = {} if is_for_onnxruntime else {"session.disable_quant_qdq": "1"}
        value_infos = (*graph.value_info, *graph.input, *graph.output)
        self._types = {
            value.name: element_type for value in value_infos if (element_type := value.type.tensor_type.elem_type)
        }
        self._shapes = {tensor.name: tensor.shape for tensor in describe_tensors(value_infos)}
        # Only in paddlemap's exports does an intermediate tensor's name identify a Paddle variable.
        self.intermediate_names = list(self._types) if self.model.producer_name == PRODUCER else []

    @property
    def is_16_bit(self) -> bool:
        """True if the model stores or casts to 16-bit floats."""
        graph = self.model.graph
        casts = (attr.i for node in graph_protos.walk_nodes(graph) if node.op_type == "Cast" for attr in node.attribute)
        types = {*self._types.values(), *casts, *(tensor.data_type for tensor in graph.initializer)}
        return not types.isdisjoint((TensorProto.FLOAT16, TensorProto.BFLOAT16))

    @cached_property
    def float16_tensors(self) -> set[str]:
        return float16_rounding.find_tensors_of_type(self.model, TensorProto.FLOAT16) if self.is_16_bit else set()

    def find_quantizable_weights(self) -> list[str]:
        """Return the float32 weights that ONNX Runtime may quantize, since their other operand is quantized."""
        weights = {tensor.name for tensor in self.model.graph.initializer if tensor.data_type == TensorProto.FLOAT}
        dequantized_names, quantizable_weights = set[str](), []
        for node in graph_protos.walk_nodes(self.model.graph):
            is_dequantized = not dequantized_names.isdisjoint(node.input[:1])
            if node.op_type == "DequantizeLinear" or (is_dequantized and node.op_type in TRANSPARENT_OPS):
                dequantized_names.add(node.output[0])
            elif is_dequantized and node.op_type in WEIGHTED_OPS and node.input[1] in weights:
                quantizable_weights.append(node.input[1])
        return quantizable_weights

    def is_shape_compatible(self, name: str, array: Array) -> bool:
        return is_shape_compatible(array.shape, self._shapes[name])

    def run(
        self,
        feed: Mapping[str, Array],
        fetches: Sequence[str],
        overrides: Mapping[str, Array],
        round_float16: bool = False,
        disabled_optimizers: Sequence[str] = (),
    ) -> dict[str, Any]:
        """Consumers of a tensor in `overrides` get that value, while `fetches` still returns the computed one.

        With `round_float16`, each float16 tensor has float16's range and rounding, as on a GPU.
        """
        fetches, feed = list(dict.fromkeys(fetches)), dict(feed)
        source: str | bytes = str(self.path)
        is_utf8_path = os.fsencode(self.path) == str(self.path).encode(errors="replace")  # ONNX Runtime needs that
        if overrides or round_float16 or not is_utf8_path or not {*fetches} <= {output.name for output in self.outputs}:
            source = self._add_debug_outputs(fetches, overrides, round_float16).SerializeToString()
            for name, array in overrides.items():
                with np.errstate(over="ignore"):
                    feed[_get_override_name(name)] = array.astype(dtypes.from_onnx(self._types[name]))
        config = {"session.model_external_initializers_file_folder_path": os.fsencode(self.path.resolve().parent)}
        disabled_optimizers = [*disabled_optimizers, *(float16_rounding.DISABLED_OPTIMIZERS if round_float16 else ())]
        with self._translate_errors():
            session = create_session(
                source, disabled_optimizers=disabled_optimizers, config={**config, **self.session_config}
            )
            return dict(zip(fetches, session.run(fetches, feed)))

    def load_model(self, thread_count: int) -> Callable[[dict[str, Array]], list[Array]]:
        """Return a function from a feed to the graph outputs, which reuses one session."""
        with self._translate_errors():
            session = create_session(self.path, thread_count=thread_count, config=self.session_config)

        def run_session(feed: dict[str, Array]) -> list[Array]:
            with self._translate_errors():
                return list(session.run(None, feed))

        return run_session

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # ONNX Runtime's exceptions have no common subclass of Exception
            raise PaddlemapError(
                escape_control_characters(f"ONNX Runtime cannot run {self.path.name}: {error}")
            ) from None

    def _add_debug_outputs(
        self, fetches: Sequence[str], overrides: Mapping[str, Array], round_float16: bool
    ) -> ModelProto:
        model = load_model(self.path, format="protobuf", load_external_data=False)
        if round_float16:
            float16_rounding.insert_rounding(model, self.float16_tensors)
        graph = model.graph
        for node in graph_protos.walk_nodes(graph):
            node.input[:] = [_get_override_name(name) if name in overrides else name for name in node.input]
        for name, array in overrides.items():
            shape = array.shape if array.ndim == 1 else [None] * array.ndim  # Resize needs the length of `sizes`
            graph.input.append(helper.make_tensor_value_info(_get_override_name(name), self._types[name], shape))
        output_names = {output.name for output in graph.output}
        graph.output.extend(helper.make_empty_tensor_value_info(name) for name in fetches if name not in output_names)
        return model


def _get_override_name(name: str) -> str:
    return f"{name}/from Paddle"
