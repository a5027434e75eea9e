"""Write core/builder/operators.pyi, the signature of `g.AnyOnnxOp`, from ONNX's schemas."""

import keyword
from collections import defaultdict
from pathlib import Path

from onnx import AttributeProto, defs

from paddlemap.core.ops.schemas import NEWEST_OPSET, OLDEST_OPSET

STUB_PATH = Path(__file__).parents[1] / "core" / "builder" / "operators.pyi"
HEADER = """\
# Written by scripts/generate_operator_stubs.py.
from collections.abc import Iterable, Sequence
from typing import overload

from paddlemap.core.onnx_ir.graph import Operand, Value
from paddlemap.core.tensors.dtypes import Array, DType

class OnnxOperators:
"""
ATTRIBUTE_TYPES = {
    AttributeProto.INT: "int",
    AttributeProto.FLOAT: "float",
    AttributeProto.STRING: "str",
    AttributeProto.TENSOR: "Array",
    AttributeProto.INTS: "Iterable[int]",
    AttributeProto.FLOATS: "Iterable[float]",
    AttributeProto.STRINGS: "Sequence[str]",
}
DTYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
DEFINED_BY_BUILDER = ("If", "Loop", "TopK")
_Option = defs.OpSchema.FormalParameterOption


def format_parameters(versions: list[defs.OpSchema]) -> list[str]:
    """The inputs are those of the newest version; the attributes are those of any version."""
    newest, parameters = versions[-1], ["self"]
    names = [parameter.name.lower() for parameter in newest.inputs]
    for index, (name, parameter) in enumerate(zip(names, newest.inputs)):
        if parameter.option == _Option.Variadic:
            parameters.append(f"*{name}: Operand")
        else:
            is_required = all(
                preceding_input.option == _Option.Single for preceding_input in newest.inputs[: index + 1]
            )
            name += "_" * keyword.iskeyword(name)
            parameters.append(f"{name}: Operand" if is_required else f"{name}: Operand | None = None")
    if not parameters[-1].startswith("*"):
        parameters.append("*")
    attributes = {name: attribute for version in versions for name, attribute in version.attributes.items()}
    for name, attribute in sorted(attributes.items()):
        if name not in names and int(attribute.type) in ATTRIBUTE_TYPES:
            annotation = "DType | int" if name in DTYPE_ATTRIBUTES else ATTRIBUTE_TYPES[int(attribute.type)]
            is_required = attribute.required and name in newest.attributes
            parameters.append(f"{name}: {annotation}" if is_required else f"{name}: {annotation} | None = None")
    return parameters


def format_method(op: str, versions: list[defs.OpSchema]) -> str:
    parameters, newest = format_parameters(versions), versions[-1]
    plain_parameters = ", ".join(parameters[:-1] if parameters[-1] == "*" else parameters)
    single_output_method = (
        f"    def {op}({plain_parameters}) -> {'Value' if newest.min_output == 1 else 'list[Value]'}: ...\n"
    )
    if max(version.max_output for version in versions) == 1:
        return single_output_method
    multi_output_method = f"    def {op}({', '.join(parameters)}, outputs: int) -> list[Value]: ...\n"
    return f"    @overload\n{single_output_method}    @overload\n{multi_output_method}"


def generate_stub() -> str:
    versions: dict[str, list[defs.OpSchema]] = defaultdict(list)
    for op in sorted({schema.name for schema in defs.get_all_schemas_with_history() if not schema.domain}):
        for opset in range(OLDEST_OPSET, NEWEST_OPSET + 1):
            if op not in DEFINED_BY_BUILDER and defs.has(op, opset) and not defs.get_schema(op, opset).deprecated:
                versions[op].append(defs.get_schema(op, opset))
    return HEADER + "".join(format_method(op, schemas) for op, schemas in versions.items())


if __name__ == "__main__":
    STUB_PATH.write_text(generate_stub(), "utf-8")
