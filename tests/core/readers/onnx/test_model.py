import numpy as np
import onnx
import pytest

from paddlemap import PaddlemapError
from tests.onnx_files import count_operators, optimize_and_compare, optimize_model, parse_model, run_model
from tests.rewrites import OLD_RUNTIME, random_floats

SCALES = "<float[4] s = {1, 1, 2, 1.5}>"
# The file's opset, the opsets to write it at, and a graph whose meaning depends on the opset.
OPSET_CASES = [
    (11, (7, 13), "(float[n,3,4] x) => (float[n,3,4] y) { y = Softmax(x) }"),
    (9, (17,), "(float[n,3,4] x) => (float[n,3,4] y) { y = LogSoftmax<axis=0>(x) }"),
    (12, (13,), "(float[n,3,4] x) => (float[n,3,4] y) { y = Hardmax<axis=1>(x) }"),
    (13, (11,), "(float[n,3,4] x) => (float[n,3,4] y) { y = Softmax<axis=1>(x) }"),
    (9, (13,), "(float[n] x) => (float[n] y) <float z = {0}> { i = Div(x, z) y = Clip<min=0.0>(i) }"),
    (13, (9,), "(float[n] x) => (float[n] y) <float a = {1}, float b = {0}> { y = Clip(x, a, b) }"),
    (9, (11, 18), "(float[n,2] x) => (float[m,k] y) { y = Pad<pads=[1,0,0,2], value=1.5>(x) }"),
    (9, (7, 10, 11, 13), f'(float[1,1,3,4] x) => (float[1,1,6,6] y) {SCALES} {{ y = Upsample<mode="linear">(x, s) }}'),
    (7, (9, 19), "(float[1,1,3,4] x) => (float[1,1,6,6] y) { y = Upsample<scales=[1.0,1.0,2.0,1.5]>(x) }"),
    (10, (11, 17), f"(float[1,1,3,4] x) => (float[1,1,6,6] y) {SCALES} {{ y = Resize(x, s) }}"),
    (13, (11,), f'(float[1,1,3,4] x) => (float[1,1,6,6] y) {SCALES} {{ y = Resize(x, "", s) }}'),
    (11, (18,), "(float[n,4] x) => (float[n,2] y, float[n,2] z) { y, z = Split<axis=1>(x) }"),
    (18, (13,), "(float[n,4] x) => (float[a,4] y, float[b,4] z) { y, z = Split<num_outputs=2>(x) }"),
    (9, (13,), "(float[n,4] x) => (float[n,2] y, int64[n,2] z) { y, z = TopK<k=2>(x) }"),
    (9, (13,), "(float[n,4] x) => (float[n,2] y) { y = Slice<starts=[1], ends=[3], axes=[1]>(x) }"),
    (13, (11, 18), "(float[n,4] x) => (float[1,1] y) <int64[0] a = {}> { y = ReduceSum(x, a) }"),
    (13, (11,), "(float[n,4] x) => (float[n,4] y) { y = ReduceSum<noop_with_empty_axes=1>(x) }"),
    (9, (13,), '(float[n] x) => (float[n] y) { y, "" = Dropout<ratio=0.5>(x) }'),
    (15, (13,), "(float[n,4,m] x) => (int64[2] y) { y = Shape<start=-2>(x) }"),
    (16, (20,), '(float[1,1,3,3] x, float[1,2,2,2] p) => (float[1,1,2,2] y) { y = GridSample<mode="bicubic">(x, p) }'),
    (
        11,
        (16,),
        "(float[1,1,5,5] x) => (float[1,1,1,1] y) <float[1,4] r = {0,1,3,4}, int64[1] i = {0}> { y = RoiAlign(x,r,i) }",
    ),
    (
        7,
        (15,),
        "(float[n,2,3] x) => (float[n,2,3] y) <float[2] a = {1, 2}> { y = BatchNormalization<spatial=1>(x,a,a,a,a) }",
    ),
]
CHAIN = "g (float[n,4] x, float[4] k) => (float[n,4] y) { first = Relu(x) second = Mul(first, k) y = Tanh(second) }"


@pytest.mark.parametrize(("source_opset", "target_opsets", "text"), OPSET_CASES)
def test_opset_conversion_preserves_outputs(tmp_path, source_opset, target_opsets, text):
    if OLD_RUNTIME and "noop_with_empty_axes" in text:
        pytest.skip("this runtime cannot run the original")
    for opset in (None, *target_opsets):
        result = optimize_and_compare(parse_model(f"g {text}", source_opset), tmp_path, opset=opset)
        assert result.opset_import[0].version == (opset or source_opset)


def test_opset_conversion_rejects_inexpressible_nodes(tmp_path):
    downsampling = "g (float[1,1,4,4] x) => (float[1,1,2,2] y) <float[4] s = {1, 1, 0.6, 0.6}> { y = Resize(x, s) }"
    with pytest.raises(PaddlemapError, match="Resize node 'y': opset 10 does not say"):
        optimize_model(parse_model(downsampling, 10), tmp_path, opset=13)
    with pytest.raises(PaddlemapError, match="needs opset 11"):
        optimize_model(
            parse_model("g (float[n] x) => (float[n] y) <int64 a = {0}> { y = CumSum(x, a) }"), tmp_path, opset=9
        )
    with pytest.raises(PaddlemapError, match="has opset 6"):
        optimize_model(parse_model(CHAIN, 6), tmp_path)


def test_shape_arithmetic_folds_with_static_input_shape(tmp_path):
    model = parse_model("""g (float[n,4,w] x) => (float[m] y) {
        shape = Shape(x) same = Identity(shape) two = Constant<value_ints=[2]>() width = Gather(same, two)
        zeros = ConstantOfShape(width) total = ReduceSum<keepdims=0>(x) y = Add(total, zeros) }""")
    result = optimize_and_compare(model, tmp_path, input_shape={"": "3,4,3"})
    assert count_operators(result) == {"ReduceSum": 1, "Add": 1}
    assert result.graph.output[0].type.tensor_type.shape.dim[0].dim_value == 3


def test_dims_with_equal_names_may_differ(tmp_path):
    model = parse_model("g (float[open,open] x) => (int64[2] y) { t = Transpose(x) y = Shape(t) }")
    assert optimize_and_compare(model, tmp_path, {"x": random_floats(2, 5)}).graph.input == model.graph.input


def test_an_initializer_that_is_an_input_can_still_be_overridden(tmp_path):
    text = "g (float[512] x, float[512] k) => (float[512] y) { n = Neg(k) y = Mul(x, n) }"
    result = optimize_and_compare(parse_model(text, k=random_floats(512)), tmp_path)
    np.testing.assert_array_equal(run_model(result, {"x": np.ones(512, "float32")})[0], -random_floats(512))
    assert count_operators(optimize_model(parse_model(text, 8, ir=3, k=random_floats(512)), tmp_path)) == {"Mul": 1}


def test_random_nodes_are_not_merged(tmp_path):
    text = "g () => (float[2] y) { a = RandomNormal<shape=[2]>() b = RandomNormal<shape=[2]>() y = Sub(a, b) }"
    assert count_operators(optimize_model(parse_model(text), tmp_path))["RandomNormal"] == 2


def test_precision_and_narrow_weights_are_kept(tmp_path):
    double = parse_model("g (double[2] x) => (double[2] y) { h = HardSigmoid(x) y = Mul(h, x) }")
    assert count_operators(optimize_model(double, tmp_path)) == {"HardSigmoid": 1, "Mul": 1}
    text = "g (float[2048] x) => (float[2048] y) { wide = Cast<to=1>(w) y = Mul(x, wide) }"
    result = optimize_and_compare(parse_model(text, w=random_floats(2048).astype("float16")), tmp_path)
    assert [tensor.data_type for tensor in result.graph.initializer] == [onnx.TensorProto.FLOAT16]


def test_a_cast_to_float8_keeps_its_attributes(tmp_path):
    text = "g (float[2] x) => (float[2] y) { few = Cast<to=19, saturate=0>(x) y = Cast<to=1>(few) }"
    optimize_and_compare(parse_model(text, 19, ir=9), tmp_path, {"x": np.array([1e9, 1], "float32")})


def test_unknown_operators_and_functions_pass_through(tmp_path):
    function = '<domain: "local", opset_import: ["": 17]> Twice (a) => (b) { b = Add(a, a) }'
    text = """g (float[n,4] x) => (float[n,4] y, float[n,4] z) {
        [fast] unknown = com.microsoft.QuickGelu<alpha=1.5>(x) [act] r = Relu(unknown) y = local.Twice(r)
        z, "" = SimplifiedLayerNormalization<epsilon=0.1>(x, k) }"""
    model = parse_model(text, functions=function, k=random_floats(4))
    for fp16 in (False, True):
        result = optimize_and_compare(model, tmp_path, fp16=fp16)
        assert result.functions == model.functions
        assert list(result.graph.node)[:2] == list(model.graph.node)[:2]
        assert list(result.graph.node[3].output) == ["z", ""]


def test_unknown_operator_keeps_attributes_and_subgraphs(tmp_path):
    text = """g (float[2] x) => (float[2] y) { r = Relu(x)
        y = local.Odd<body = b (float[2] i) => (float[2] o) { same = Identity(i) o = Add(same, r) }>(x) }"""
    model = parse_model(text)
    table = onnx.helper.make_attribute("table", onnx.numpy_helper.from_array(random_floats(4096)))
    model.graph.node[1].attribute.extend([table, onnx.AttributeProto(name="none", type=onnx.AttributeProto.STRINGS)])
    relu, custom_node = optimize_model(model, tmp_path).graph.node
    assert custom_node.attribute[1:] == model.graph.node[1].attribute[1:]
    assert [list(node.input) for node in custom_node.attribute[0].g.node] == [["i", relu.output[0]]]


def test_text_sequences_optionals_and_sparse_weights_pass_through(tmp_path):
    text = """g (string[2] words, float[3] x) => (string[3] more, seq(float[3]) items, bool has, float[3] y)
        <string[1] last = {"end"}> { more = Concat<axis=0>(words, last) items = SequenceConstruct(x, x)
        maybe = Optional(x) has = OptionalHasElement(maybe) y = Add(x, few) }"""
    model = parse_model(text)
    parts = onnx.numpy_helper.from_array(random_floats(1), "few"), onnx.numpy_helper.from_array(np.array([1]))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [3]))
    result = optimize_and_compare(model, tmp_path, {"words": np.array(["a", "b"], object)})
    assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)


def test_names_and_doc_strings_are_preserved(tmp_path):
    model = parse_model(CHAIN)
    model.doc_string, model.model_version, model.graph.doc_string = "about", 7, "the graph"
    model.graph.input[0].doc_string = "pixels"
    model.metadata_props.add(key="character", value="a\nb")
    for index, node in enumerate(model.graph.node):
        node.name, node.doc_string = f"node{index}", "a step"
    result = optimize_and_compare(model, tmp_path)
    del result.graph.value_info[:]
    assert (result.graph, result.metadata_props) == (model.graph, model.metadata_props)
    assert (result.doc_string, result.model_version, result.ir_version) == ("about", 7, 8)


def test_reader_accepts_unsorted_nodes_and_rank_1_range_inputs(tmp_path):
    unsorted = parse_model("g (float[] x) => (float[] y) { y = Neg(r) r = Relu(x) }")
    assert [
        node.op_type for node in optimize_and_compare(unsorted, tmp_path, {"x": random_floats(2, 2)}).graph.node
    ] == ["Relu", "Neg"]
    text = "g (float[n] x) => (int64[m] y) <int64 a = {0}, int64 d = {1}> { s = Shape(x) y = Range(a, s, d) }"
    assert count_operators(optimize_and_compare(parse_model(text), tmp_path))["Range"] == 1


def test_loop_varying_dims_are_not_folded(tmp_path):
    text = """g (float[2] x) => (float[m] y, int64[k,1] lengths) <int64 count = {3}, bool go = {1}> {
        y, lengths = Loop<body = b (int64 i, bool c, float[] v) => (bool again, float[] longer, int64[1] length) {
            again = Identity(c) longer = Concat<axis=0>(v, x) length = Shape(v) }>(count, go, x) }"""
    assert run_model(optimize_and_compare(parse_model(text), tmp_path), {"x": random_floats(2)})[1].tolist() == [
        [2],
        [4],
        [6],
    ]


def test_if_with_constant_condition_is_inlined(tmp_path):
    text = """g (float[n] x) => (float[n] y) <int64 two = {2}> { size = Size(x) is_long = Greater(size, two)
        y = If<then_branch = t () => (float[n] a) { a = Neg(x) },
               else_branch = e () => (float[n] b) { b = Identity(x) }>(is_long) }"""
    assert count_operators(optimize_and_compare(parse_model(text), tmp_path))["If"] == 1
    assert count_operators(optimize_and_compare(parse_model(text), tmp_path, input_shape={"x": [3]})) == {"Neg": 1}


def test_scan_is_preserved(tmp_path):
    text = """g (float[2] first, float[2,n] x) => (float[2] last, float[n,2] sums) {
        last, sums = Scan<num_scan_inputs=1, scan_input_axes=[1], body = b (s, v) => (t, u) {
            t = Add(s, v) u = Identity(t) }>(first, x) }"""
    assert count_operators(optimize_and_compare(parse_model(text), tmp_path)) == {"Scan": 1}


def test_subgraph_extraction_and_rename_set_the_interface(tmp_path):
    edits = {"inputs": ["first"], "outputs": ["second"], "input_shape": {"first": "2,4"}, "rename": {"second": "out"}}
    result = optimize_model(parse_model(CHAIN), tmp_path, **edits)
    assert [info.name for info in (*result.graph.input, *result.graph.output)] == ["first", "k", "out"]
    np.testing.assert_array_equal(
        run_model(result, {"first": random_floats(2, 4), "k": random_floats(4)})[0],
        random_floats(2, 4) * random_floats(4),
    )


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"outputs": ["secnod"]}, "Did you mean 'second'"),
        ({"inputs": ["frist"]}, "Did you mean 'first'"),
        ({"input_shape": {"xx": "1,4"}}, "Did you mean 'x'"),
        ({"inputs": ["second"], "outputs": ["first"]}, "No output depends on 'second'"),
        ({"input_shape": {"x": "1,5"}}, "Mul node 'second'.*\nCheck --input-shape"),
    ],
)
def test_invalid_edits_are_rejected(tmp_path, edits, message):
    with pytest.raises(PaddlemapError, match=message):
        optimize_model(parse_model(CHAIN), tmp_path, **edits)
