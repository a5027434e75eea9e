import importlib
import json
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import paddlemap
from paddlemap import DynamicInput, PaddlemapError
from paddlemap.testing import OPSETS, check_layer, check_mapper
from paddlemap.tools.cli import main
from tests.oracle import paddle, random_floats
from tests.programs import make_pir_data, make_pir_fetch, make_pir_op, make_pir_type, write_pir

EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin"
PLUGIN_HEADER = "from paddlemap import *\n"
ROW = make_pir_type([-1, 3])
X = random_floats(2, 3)


@pytest.fixture
def plugin(tmp_path):
    def write_plugin(text, name="plugin.py", encoding="utf-8"):
        (tmp_path / name).write_text(PLUGIN_HEADER + text, encoding)
        return tmp_path / name

    return write_plugin


def write_unary_model(directory, op, **attributes):
    return write_pir(
        directory / "model",
        [make_pir_data(1, "x", [-1, 3]), make_pir_op(op, [1], {2: ROW}, **attributes), make_pir_fetch(2, 3)],
    )


def write_sum_model(directory, **attributes):
    combine = make_pir_op("0.combine", [1, 1, 1], {2: {"#": "0.t_vec", "D": [ROW] * 3}})
    return write_pir(
        directory / "sum",
        [
            make_pir_data(1, "x", [-1, 3]),
            combine,
            make_pir_op("3.weighted_sum", [2], {3: ROW}, **attributes),
            make_pir_fetch(3, 4),
        ],
    )


def export_nodes(model, **options):
    return list(onnx.load_from_string(paddlemap.export(model, **options)).graph.node)


def create_mapper_source(op, formula, replace=False):
    method = f"    def opset7(self, g, x):\n        return {formula}\n"
    return f"@register({op!r}, replace={replace})\nclass Mine(Mapper):\n{method}"


def test_replacement_mapper_applies_to_one_export(tmp_path, plugin):
    model, plugin_path = (
        write_unary_model(tmp_path, "relu"),
        plugin(create_mapper_source("relu", "g.Abs(x)", replace=True)),
    )
    with ThreadPoolExecutor(2) as pool:
        op_types = list(
            pool.map(lambda plugins: export_nodes(model, plugins=plugins)[0].op_type, [[plugin_path], []] * 8)
        )
    assert op_types == ["Abs", "Relu"] * 8
    assert not [name for name in sys.modules if name.startswith("paddlemap_plugin")]


def test_duplicate_mapper_error_names_both_locations(tmp_path, plugin):
    model = write_unary_model(tmp_path, "relu")
    with pytest.raises(PaddlemapError, match=r"activation.py:\d+.*plugin.py:[23].*replace=True"):
        export_nodes(model, plugins=plugin(create_mapper_source("relu", "x")))
    duplicate_plugins = [plugin(create_mapper_source("relu", "x", True), name) for name in ("a.py", "b.py")]
    with pytest.raises(PaddlemapError, match=r"a.py:[23].*b.py:[23]"):
        export_nodes(model, plugins=duplicate_plugins)
    assert export_nodes(model, plugins=[duplicate_plugins[0], duplicate_plugins[0]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 / 0", r"plugin.py:2 while loading: ZeroDivisionError"),
        ("def (", r"plugin.py:2 while loading: SyntaxError"),
        ("raise SystemExit", r"plugin.py:2 while loading"),
        (create_mapper_source("mine", "g.Tanhh(x)"), r"plugin.py:5 while mapping mine .*no operator 'Tanhh'"),
        (create_mapper_source("mine", "g.Tanh(x, beta=2)"), r"plugin.py:5 .*no attribute 'beta'"),
        (create_mapper_source("mine", "None"), r"plugin.py.*returned None"),
        ("", "registers no mapper"),
    ],
)
def test_plugin_error_names_file_and_line(tmp_path, plugin, text, message):
    with pytest.raises(PaddlemapError, match=message):
        export_nodes(write_unary_model(tmp_path, "3.mine"), plugins=plugin(text))


def test_register_works_from_a_helper_module(tmp_path, plugin, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    factory = "def add_mapper():\n" + textwrap.indent(create_mapper_source("mine", "-x"), "    ")
    plugin(factory + "def add_passthrough():\n    auto_map('mine', 'Mine')\n", "mapper_factory.py")
    plugin(create_mapper_source("mine", "g.Abs(x)"), "mapper_library.py")
    model = write_unary_model(tmp_path, "3.mine")
    for source, op_type in 2 * [  # the second time, the helper modules are already imported
        ("import mapper_factory\nmapper_factory.add_mapper()", "Neg"),
        ("from mapper_factory import add_passthrough\nadd_passthrough()", "Mine"),
        ("import mapper_library", "Abs"),
        ("from mapper_library import Mine", "Abs"),
    ]:
        assert export_nodes(model, plugins=plugin(source))[0].op_type == op_type
    plugin("import mapper_factory\nmapper_factory.add_passthrough()", "imported_early.py")
    assert export_nodes(model, plugins=importlib.import_module("imported_early"))[0].op_type == "Mine"
    with pytest.raises(PaddlemapError, match="mine: no mapper"):
        export_nodes(model)


@pytest.mark.parametrize("op", ["3.mine", "relu"])
@pytest.mark.parametrize("formula", ["x[:, :2]", "x[0]", "g.cast(x, 'int32')"])
def test_export_rejects_plugin_result_that_contradicts_the_model(tmp_path, plugin, op, formula):
    source = plugin(create_mapper_source(op.removeprefix("3."), formula, replace=True))
    with pytest.raises(PaddlemapError, match=r"plugin.py:\d returns .* but the model declares float32\[-1, 3\]"):
        export_nodes(write_unary_model(tmp_path, op), plugins=source)


def test_plugin_result_may_follow_an_overridden_input_shape(tmp_path, plugin):
    assert export_nodes(
        write_unary_model(tmp_path, "3.mine"),
        plugins=plugin(create_mapper_source("mine", "-x")),
        input_shape={"x": [2, 5]},
    )


@pytest.mark.parametrize("annotation", ["Tensor", "Optional[Tensor]", "Annotated[Tensor, 0] | None"])
def test_type_aliases_select_the_argument_conversion(tmp_path, plugin, annotation):
    source = f"""
from typing import Annotated
type Tensor = Value
type Optional[T] = T | None
type Many[T] = list[T]
@register("mine")
class Mine(Mapper):
    def opset7(self, g, x, *, alpha: {annotation}, axes: Many[Tensor], absent: Optional[int]):
        assert isinstance(alpha, Value) and isinstance(axes[0], Value) and absent is None
        return -x
"""
    assert export_nodes(write_unary_model(tmp_path, "3.mine", alpha=2.0, axes=[1]), plugins=plugin(source))


def test_plugin_with_bom_and_crlf_loads(tmp_path, plugin):
    plugin_path = plugin(create_mapper_source("mine", "-x").replace("\n", "\r\n"), "MINE.PY", "utf-8-sig")
    assert export_nodes(write_unary_model(tmp_path, "3.mine"), plugins=plugin_path)[0].op_type == "Neg"


def test_plugins_load_from_modules_and_entry_points(tmp_path, plugin, monkeypatch):
    model = write_unary_model(tmp_path, "3.mine")
    plugin(create_mapper_source("mine", "-x"), "installed_mappers.py")
    monkeypatch.syspath_prepend(tmp_path)
    assert export_nodes(model, plugins="installed_mappers")[0].op_type == "Neg"
    with pytest.raises(PaddlemapError, match="mine: no mapper"):
        export_nodes(model)
    with pytest.raises(PaddlemapError, match=r"no plugin module 'absent\.inner'"):
        export_nodes(model, plugins="absent.inner")
    site = tmp_path / "site" / "mine-1.dist-info"
    site.mkdir(parents=True)
    (site / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (site / "entry_points.txt").write_text("[paddlemap.mappers]\nmine = installed_mappers\n")
    monkeypatch.syspath_prepend(site.parent)
    assert export_nodes(model)[0].op_type == export_nodes(model, plugins="installed_mappers")[0].op_type == "Neg"


def test_example_plugin_passes_at_every_opset():
    def expected(x, N, weights):
        return sum(term * weight for term, weight in zip(x, weights))

    plugins, attributes = [EXAMPLE / "example_mappers.py"], {"N": 2, "weights": [0.5, 2.0]}
    assert check_mapper("weighted_sum", [[X, X + 1]], attributes, expected=expected, plugins=plugins) == list(OPSETS)


def test_check_helpers_detect_incorrect_mapper(plugin):
    incorrect_plugins = [plugin(create_mapper_source("tanh", "g.Sigmoid(x)", replace=True))]
    with pytest.raises(AssertionError, match="result 0 at opset 7"):
        check_mapper("tanh", [X], expected=np.tanh, plugins=incorrect_plugins)
    with pytest.raises(AssertionError, match="result 0 at opset 7"):
        check_layer(paddle.nn.Tanh(), X, plugins=incorrect_plugins)
    assert check_layer(paddle.nn.Sequential(paddle.nn.Linear(3, 2), paddle.nn.Tanh()), X, opsets=[7, 17]) == [7, 17]
    assert check_mapper("sinh", [X], expected=np.sinh, opsets=[9, 13]) == [9, 13]


def test_auto_map_expands_and_validates_dynamic_inputs(tmp_path):
    passthrough = EXAMPLE / "example_passthrough.py"
    (node,) = export_nodes(write_sum_model(tmp_path, N=3, weights=[1.0, 2.0, 3.0]), plugins=passthrough)
    assert (node.domain, node.op_type, len(node.input)) == ("com.example", "WeightedSum", 3)
    assert {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute} == {"N": 3, "weights": [1, 2, 3]}
    ports = json.loads(node.doc_string)
    assert (ports["inputs"], ports["outputs"], ports["implementation"]) == (["x0", "x1", "x2"], ["y"], "AI_CPU")
    for attributes, message in [({"N": 2}, r"N=2.*has \[3\]"), ({}, "no attribute N"), ({"N": "3"}, "no int or list")]:
        with pytest.raises(PaddlemapError, match=message):
            export_nodes(write_sum_model(tmp_path, **attributes), plugins=passthrough)


def test_auto_map_counts_dynamic_outputs_by_list_length(tmp_path, plugin):
    def write_model(types):
        dequeue = make_pir_op("3.dequeue_up_to", [1], {2: {"#": "0.t_vec", "D": [ROW] * 2}}, types=types)
        parts = make_pir_op("0.split", [2], {3: ROW, 4: ROW})
        return write_pir(tmp_path / "model", [make_pir_data(1, "x", [-1, 3]), dequeue, parts, make_pir_fetch(4, 5)])

    plugin_path = plugin('auto_map("dequeue_up_to", "Dequeue", dynamic=[DynamicOutput("y", count="types")])')
    (node,) = export_nodes(write_model(["a", "b"]), plugins=plugin_path)
    assert (json.loads(node.doc_string)["outputs"], node.output[1]) == (["y0", "y1"], "fetch_name_0")
    with pytest.raises(PaddlemapError, match=r"should take \[1\] tensors"):
        export_nodes(write_model(["a"]), plugins=plugin_path)


def test_dynamic_input_rejects_name_over_limit():
    assert DynamicInput("x" * 1_048_576, count="N")
    with pytest.raises(PaddlemapError, match="1,048,578 bytes"):
        DynamicInput("x", count="é" * 524_289)


def test_auto_map_in_default_domain_adds_no_opset_import(tmp_path, plugin):
    plugin_path = plugin('auto_map("mine", "Mine", domain="ai.onnx")')
    model = onnx.load_from_string(paddlemap.export(write_unary_model(tmp_path, "3.mine"), plugins=plugin_path))
    assert ([entry.domain for entry in model.opset_import], model.graph.node[0].domain) == ([""], "")


def test_export_validates_nodes_against_generated_op_info(tmp_path):
    passthrough, ini, model = EXAMPLE / "example_passthrough.py", tmp_path / "ops.ini", write_sum_model(tmp_path, N=3)
    assert main(["op-info", "generate", "--plugin", str(passthrough), "-o", str(ini)]) == 0
    assert main(["op-info", "build", str(ini), "-o", str(tmp_path / "ops.json")]) == 0
    assert json.loads((tmp_path / "ops.json").read_text())["WeightedSum"]["dynamic_input0"]["name"] == "x"
    assert export_nodes(model, plugins=passthrough, op_info=ini)
    ini.write_text(ini.read_text().replace("DT_FLOAT", "DT_INT32"))
    with pytest.raises(PaddlemapError, match=r"ops.ini:\d+: \[WeightedSum\] dynamic_input0 takes DT_INT32"):
        export_nodes(model, plugins=passthrough, op_info=ini)


def test_completed_scaffold_passes_its_generated_test(tmp_path):
    injection_attributes = {'"""\nimport os': "'\n\"", "lambda": float("inf")}
    model = write_sum_model(tmp_path, N=3, weights=[1.0, 2.0, 3.0], **injection_attributes)
    arguments = ["new-mapper", "weighted_sum", "--from", str(model), "-o", str(tmp_path / "new")]
    assert main(arguments) == 0
    source, test = tmp_path / "new" / "weighted_sum_mapper.py", tmp_path / "new" / "test_weighted_sum_mapper.py"
    assert "x0: list[Value], *, N: int, weights: list[float], lambda_: float, **others" in source.read_text()
    with pytest.raises(PaddlemapError, match="not written yet"):
        export_nodes(model, plugins=source)
    source.write_text(
        source.read_text().replace('raise Unsupported("this mapper is not written yet")', "return x0[1] * N")
    )
    test.write_text(test.read_text().replace("raise NotImplementedError", "return x0[1] * 3"))
    subprocess.run([sys.executable, "-m", "pytest", "-q", test.name], cwd=test.parent, check=True)
    assert main(arguments) == 1
    assert "x0[1] * N" in source.read_text()


@pytest.mark.parametrize("case", ["scaled_tanh.legacy", "scaled_tanh.pir", "weighted_sum.legacy", "weighted_sum.pir"])
def test_real_custom_operators_pass_through(shared, tmp_path, case):
    checker = shared / "conformance" / "check.py"
    subprocess.run([sys.executable, "-B", checker, "custom", "-k", case, "--unpack", tmp_path], check=True)
    custom = [node for node in export_nodes(tmp_path / case, plugins=EXAMPLE / "example_passthrough.py") if node.domain]
    assert [node.op_type.lower() for node in custom] == [case.split(".")[0].replace("_", "")]


def test_shape_error_in_a_mapper_names_the_plugin_line(tmp_path):
    model, plugin = write_sum_model(tmp_path, N=3), tmp_path / "plugin.py"
    plugin.write_text(
        "from paddlemap import *\n@register('weighted_sum')\nclass Sum(Mapper):\n"
        "    def opset7(self, g, x: list[Value], *, N: int):\n        return g.Transpose(x[0], perm=[4, 0, 1, 2, 3])"
    )
    with pytest.raises(PaddlemapError, match=r"in the plugin at \S*plugin.py:5") as error:
        paddlemap.export(model, plugins=plugin)
    assert "upgrade" not in str(error.value)


def test_scaffold_of_an_unmapped_paddle_operator_is_tested_against_paddle(tmp_path):
    assert main(["new-mapper", "svdvals", "-o", str(tmp_path)]) == 0
    source, test = tmp_path / "svdvals_mapper.py", tmp_path / "test_svdvals_mapper.py"
    namespace = {"__file__": str(test)}
    exec(test.read_text().replace("[2, 3]", "[2, 1, 3]"), namespace)  # the one singular value of a row is its norm
    template = source.read_text()
    source.write_text(template.replace("raise Unsupported(", "return g.ReduceL2(x, axes=[-1], keepdims=0)  # "))
    namespace["test_svdvals_mapper"]()
    source.write_text(template.replace("raise Unsupported(", "return g.ReduceL1(x, axes=[-1], keepdims=0)  # "))
    with pytest.raises(AssertionError, match="differs"):
        namespace["test_svdvals_mapper"]()
