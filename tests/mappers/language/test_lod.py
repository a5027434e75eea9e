"""Operators on LoD tensors, in legacy programs. Paddle 3 lacks some of their kernels."""

from typing import NamedTuple

import numpy as np
import onnx
import paddle
import pytest

import paddlemap
from paddlemap.core.paddle_ir.lod import format_lod_name
from paddlemap.runtimes.loading import load_model
from paddlemap.verification.worker import load_with_predictor
from tests.oracle import SAVES_PIR, assert_close, assert_declared_shapes, random_floats, random_ints, run_onnx
from tests.programs import (
    TENSOR_ARRAY,
    make_legacy_block,
    make_legacy_feed,
    make_legacy_fetch,
    make_legacy_op,
    make_legacy_var,
    write_legacy,
)

OPSETS = (None,) if SAVES_PIR else (11,)
requires_paddle_2 = pytest.mark.skipif(SAVES_PIR, reason="Paddle 3 fails on LoD in loops")
RANK_TABLE, STEP_SCOPES = 12, 11
OFFSETS, NESTED, WITH_EMPTY = [0, 3, 4, 9], [[0, 1, 3], [0, 3, 4, 9]], [0, 3, 3, 4, 9]


class LodTensor(NamedTuple):
    array: np.ndarray
    lod: list


def create_rows(*shape, lod=(OFFSETS,), seed=0):
    return LodTensor(random_floats(lod[-1][-1], *shape, seed=seed), list(lod))


def create_ids(high, lod=(OFFSETS,)):
    return LodTensor(random_ints(lod[-1][-1], 1, low=0, high=high), list(lod))


def write_model(directory, ops, inputs, outputs, weights=None, variables=(), blocks=()):
    """Return the path of a program whose `inputs` have a dynamic first axis, and the ONNX feed."""
    inputs = {name: x if isinstance(x, LodTensor) else LodTensor(x, []) for name, x in inputs.items()}
    declared = [
        make_legacy_var(name, (-1, *x.shape[1:]), x.dtype, lod_level=len(lod)) for name, (x, lod) in inputs.items()
    ]
    declared += [make_legacy_var(name, x.shape, x.dtype, persistable=True) for name, x in (weights or {}).items()]
    declared += [make_legacy_var(name, **options) for name, options in dict(variables).items()]
    declared += [make_legacy_var(name) for name in outputs if name not in dict(variables)]
    feeds = [make_legacy_feed(name, col) for col, name in enumerate(inputs)]
    fetches = [make_legacy_fetch(name, col) for col, name in enumerate(outputs)]
    block = make_legacy_block(declared, [*feeds, *ops, *fetches])
    return write_legacy(directory / "model", [block, *blocks], weights), inputs


def create_onnx_feed(inputs):
    lods = {format_lod_name(name, i): np.int64(level) for name, x in inputs.items() for i, level in enumerate(x.lod)}
    return {name: x.array for name, x in inputs.items()} | lods


def run_paddle_with_lod(path, inputs):
    params = path.with_suffix(".pdiparams")
    return load_with_predictor(paddle, {"program": str(path), "params": str(params) if params.exists() else ""})(inputs)


def check_model(path, inputs, opsets=OPSETS):
    """Compare the outputs and their LoD with Paddle's."""
    outputs = run_paddle_with_lod(path, inputs)
    expected = [array for array, _ in outputs] + [np.int64(level) for _, lod in outputs for level in lod]
    for opset in opsets:
        paddlemap.export(path, path.with_suffix(".onnx"), opset=opset)
        actual = run_onnx(path.with_suffix(".onnx"), create_onnx_feed(inputs))
        assert_close(actual, expected)
        assert_declared_shapes(onnx.load(path.with_suffix(".onnx")), actual)


def create_case(name, inputs, outputs="Out", unused="", opsets=OPSETS, **attrs):
    """Inputs that start with an underscore are weights, and a list is one port."""
    label = "-".join([name, *inputs, *(f"{key}={value}" for key, value in attrs.items())])
    return pytest.param(name, inputs, outputs.split(), unused.split(), opsets, attrs, id=label)


def generate_recurrent_cases():
    def create_weights(rows, columns, bias_size):
        return {"_Weight": random_floats(rows, columns) / 2, "_Bias": random_floats(1, bias_size)}

    h0, c0 = random_floats(3, 2), random_floats(3, 2, seed=1)
    gru, unused = {"Input": create_rows(6), **create_weights(2, 6, 6)}, "BatchGate BatchResetHiddenPrev BatchHidden"
    yield create_case("gru", gru | {"Input": create_rows(6, lod=[WITH_EMPTY])}, "Hidden", unused)
    for attrs in (
        {"is_reverse": True},
        {"origin_mode": True, "gate_activation": "tanh", "activation": "sigmoid"},
        {"origin_mode": True, "gate_activation": "relu"},
        {"activation": "relu"},
        {"gate_activation": "tanh", "is_reverse": True},
        {"activation": "identity", "origin_mode": True},
    ):
        yield create_case("gru", gru | {"H0": h0}, "Hidden", unused, **attrs)
    lstm, unused = {"Input": create_rows(8), **create_weights(2, 8, 14)}, "BatchGate BatchCellPreAct"
    yield create_case("lstm", lstm | create_weights(2, 8, 8), "Hidden", f"Cell {unused}", use_peepholes=False)
    for attrs in (
        {"is_reverse": True},
        {"gate_activation": "tanh", "cell_activation": "relu", "candidate_activation": "sigmoid"},
        {"cell_activation": "identity"},
    ):
        yield create_case("lstm", lstm | {"H0": h0, "C0": c0}, "Hidden", f"Cell {unused}", **attrs)
        yield create_case("lstm", lstm | {"C0": c0, "H0": h0}, "Hidden Cell", unused, **attrs)
    lstmp = lstm | create_weights(3, 8, 14) | {"_ProjWeight": random_floats(2, 3), "H0": random_floats(3, 3), "C0": c0}
    defaults = {"use_peepholes": True, "gate_activation": "sigmoid", "candidate_activation": "tanh"}
    for attrs in (
        {"is_reverse": True, "cell_activation": "tanh", "proj_activation": "identity", "cell_clip": 0.5},
        {"is_reverse": False, "cell_activation": "sigmoid", "proj_activation": "relu", "proj_clip": 0.6},
    ):
        yield create_case("lstmp", lstmp, "Projection Cell", f"BatchHidden {unused}", **defaults, **attrs)


def generate_sequence_cases():
    x, nested = create_rows(4), create_rows(4, lod=NESTED)
    for pooltype in ("AVERAGE", "FIRST", "LAST", "MAX", "SQRT", "SUM"):
        inputs = {"X": create_rows(2, 3, lod=[WITH_EMPTY])}
        yield create_case("sequence_pool", inputs, unused="MaxIndex", pooltype=pooltype, pad_value=7.0)
    yield create_case("sequence_pool", {"X": nested}, unused="MaxIndex")
    yield create_case("sequence_softmax", {"X": create_rows(1)})
    for start, length in ((-1, 3), (-2, 5), (0, 3), (-3, 2), (1, 2)):
        inputs = {"X": x, "_Filter": random_floats(4 * length, 2)}
        yield create_case("sequence_conv", inputs, contextStart=start, contextLength=length)
        inputs = inputs | {"_PaddingData": random_floats(max(-start, 0) + max(start + length - 1, 0), 4)}
        yield create_case("sequence_conv", inputs, contextStart=start, contextLength=length, paddingTrainable=True)
    yield create_case("sequence_enumerate", {"X": create_ids(9)}, win_size=3, pad_value=-2)
    yield create_case("sequence_erase", {"X": create_ids(4, NESTED)}, tokens=[0, 2])
    yield create_case("sequence_expand", {"X": random_floats(4, 2), "Y": create_rows(1, lod=[WITH_EMPTY])})
    yield create_case("sequence_expand", {"X": create_rows(2, lod=[[0, 1, 4]]), "Y": nested}, ref_level=0)
    yield create_case("sequence_expand", {"X": x, "Y": nested}, ref_level=1)
    yield create_case("sequence_expand_as", {"X": random_floats(3, 2), "Y": x})
    yield create_case("sequence_concat", {"X": [x, create_rows(4, lod=[[0, 1, 3, 4]])]})
    yield create_case("sequence_pad", {"X": x, "_PadValue": random_floats(1)}, "Out Length")
    yield create_case("sequence_pad", {"X": x, "_PadValue": random_floats(4)}, "Out Length", padded_length=7)
    for shape in ((3, 5), (3, 5, 2, 2)):
        yield create_case("sequence_unpad", {"X": random_floats(*shape), "Length": np.int64([3, 1, 5])})
    yield create_case("sequence_reshape", {"X": x}, new_dim=2)
    yield create_case("sequence_reverse", {"X": x}, "Y")
    yield create_case(
        "sequence_slice", {"X": x, "Offset": np.int64([[1], [0], [2]]), "Length": np.int64([[2], [1], [2]])}
    )
    inputs = {"X": random_floats(3, 4), "Ids": create_ids(4), "Updates": create_rows(1)}
    yield create_case("sequence_scatter", inputs, opsets=(16,))
    yield create_case(
        "im2sequence", {"X": random_floats(2, 3, 5, 6)}, kernels=[2, 3], strides=[2, 1], paddings=[1, 0, 2, 1]
    )
    yield create_case("im2sequence", {"X": random_floats(3, 2, 2, 2)}, kernels=[2, 2])
    yield create_case("lod_reset", {"X": x}, target_lod=[0, 1, 9])
    yield create_case("lod_reset", {"X": x.array, "Y": nested})
    yield create_case("lod_reset", {"X": x, "Y": np.int32([0, 8, 9])})
    yield create_case("lod_reset", {"X": x}, target_lod=list(range(10)), append=True)
    yield create_case("row_conv", {"X": x, "_Filter": random_floats(3, 4)})
    yield create_case("add_position_encoding", {"X": x}, alpha=0.5, beta=2.0)
    crf = {"Emission": x, "_Transition": random_floats(6, 4)}
    yield create_case("crf_decoding", crf, "ViterbiPath")
    yield create_case("crf_decoding", crf | {"Label": create_ids(4)}, "ViterbiPath")
    tokens = LodTensor(np.int64([1, 0, 2, 2, 2, 2, 0, 2, 1])[:, None], [OFFSETS])
    for merge_repeated in (False, True):
        yield create_case("ctc_align", {"Input": tokens}, "Output", merge_repeated=merge_repeated)
    yield create_case("ctc_align", {"Input": create_ids(1)}, "Output", blank=0)
    lod = [[0, 2, 3, 5], [0, 1, 2, 3, 4, 5]]
    beams = {
        "pre_ids": LodTensor(np.int64([[1], [0], [0], [2], [3]]), lod),
        "pre_scores": LodTensor(random_floats(5, 1), lod),
        "scores": LodTensor(random_floats(5, 3, low=0.1), lod),
    }
    outputs, attrs = "selected_ids selected_scores parent_idx", {"level": 0, "end_id": 0}
    yield create_case("beam_search", beams, outputs, beam_size=2, is_accumulated=False, **attrs)
    yield create_case("beam_search", beams | {"ids": LodTensor(random_ints(5, 3), lod)}, outputs, beam_size=5, **attrs)


def create_boxes(*shape, seed=0):
    corners = random_floats(9, *shape, 2, low=0, high=30, seed=seed)
    return LodTensor(np.concatenate([corners, corners + random_floats(9, *shape, 2, low=2, high=40)], -1), [OFFSETS])


def generate_detection_cases():
    inputs, attrs = {"X": random_floats(3, 8, 9, 9), "ROIs": create_boxes()}, {"pooled_height": 2, "pooled_width": 2}
    yield create_case("roi_align", inputs, spatial_scale=0.125, **attrs)
    yield create_case("roi_pool", inputs, unused="Argmax", spatial_scale=0.125, **attrs)
    yield create_case("psroi_pool", inputs, spatial_scale=0.125, output_channels=2, **attrs)
    im_info = np.float32([[40, 30, 1], [50, 60, 2], [20, 30, 0.5]])
    yield create_case("box_clip", {"Input": create_boxes(2), "ImInfo": im_info}, "Output")
    scores = [create_rows(1), create_rows(1, seed=1)]
    inputs = {"MultiLevelRois": [create_boxes(), create_boxes(seed=1)], "MultiLevelScores": scores}
    yield create_case("collect_fpn_proposals", inputs, "FpnRois", post_nms_topN=14)


@pytest.mark.parametrize(
    ("name", "inputs", "outputs", "unused", "opsets", "attrs"),
    [*generate_recurrent_cases(), *generate_sequence_cases(), *generate_detection_cases()],
)
def test_lod_operator_matches_paddle(tmp_path, name, inputs, outputs, unused, opsets, attrs):
    if name not in paddle.base.core.get_all_op_names() or (SAVES_PIR and name == "beam_search"):
        pytest.skip(f"Paddle {paddle.__version__} cannot run {name}")
    ports, tensors = {}, {}
    for port, value in inputs.items():
        items = {f"{port}{i}": item for i, item in enumerate(value if isinstance(value, list) else [value])}
        ports[port.lstrip("_")], tensors = list(items), tensors | items
    weights = {key: tensors.pop(key) for key in list(tensors) if key.startswith("_")}
    op = make_legacy_op(name, ports, {port: port for port in outputs + unused}, **attrs)
    check_model(*write_model(tmp_path, [op], tensors, outputs, weights, {port: {} for port in unused}), opsets)


def create_op(name, inputs, outputs, **attrs):
    """Ports are written as `X=a Y=b,c`."""
    ports = [{port.split("=")[0]: port.split("=")[1].split(",") for port in text.split()} for text in (inputs, outputs)]
    return make_legacy_op(name, *ports, **attrs)


def declare_variables(names, **options):
    return dict.fromkeys(names.split(), options)


def create_counter(name, value):
    return create_op("fill_constant", "", f"Out={name}", shape=[1], dtype=3, value=float(value))


def create_while(inputs, outputs, variables, ops):
    """Return an operator that runs `ops` while `i < count`, and its block."""
    step = [*ops, create_op("less_than", "X=i Y=count", "Out=more")]
    block = make_legacy_block([make_legacy_var(name) for name in variables.split()], step, index=1, parent=0)
    ports = f"X=i,count,{inputs} Condition=more", f"Out=i,more,{outputs} StepScopes=scopes"
    return [step[-1], create_op("while", *ports, sub_block=1, is_test=True)], [block]


LOOP_VARIABLES = {
    **declare_variables("i count", shape=[1], dtype="int64"),
    "more": {"shape": [1], "dtype": "bool"},
    "scopes": {"kind": STEP_SCOPES},
}


@requires_paddle_2
def test_dynamic_rnn_with_static_input_matches_paddle(tmp_path):
    step = [
        create_op("read_from_array", "X=steps I=i", "Out=word"),
        create_op("read_from_array", "X=states I=i", "Out=previous"),
        create_op("shrink_rnn_memory", "X=previous I=i RankTable=table", "Out=state"),
        create_op("shrink_rnn_memory", "X=ranked_context I=i RankTable=table", "Out=active_context"),
        create_op("sequence_pool", "X=active_context", "Out=pooled MaxIndex=unused"),
        create_op("sum", "X=word,state,pooled", "Out=total"),
        create_op("sin", "X=total", "Out=next"),
        create_op("write_to_array", "X=next I=i", "Out=results"),
        create_op("increment", "X=i", "Out=i"),
        create_op("write_to_array", "X=next I=i", "Out=states"),
    ]
    step_variables = "word previous state active_context pooled unused total next"
    loop, blocks = create_while("steps,states,table,ranked_context", "results,states", step_variables, step)
    ops = [
        create_counter("i", 0),
        create_op("lod_rank_table", "X=x", "Out=table"),
        create_op("max_sequence_len", "RankTable=table", "Out=count"),
        create_op("lod_tensor_to_array", "X=x RankTable=table", "Out=steps"),
        create_op("reorder_lod_tensor_by_rank", "X=initial RankTable=table", "Out=ranked_initial"),
        create_op("reorder_lod_tensor_by_rank", "X=context RankTable=table", "Out=ranked_context"),
        create_op("write_to_array", "X=ranked_initial I=i", "Out=states"),
        *loop,
        create_op("array_to_lod_tensor", "X=results RankTable=table", "Out=y"),
    ]
    variables = LOOP_VARIABLES | declare_variables("steps states results", kind=TENSOR_ARRAY)
    variables |= {"table": {"kind": RANK_TABLE}, **declare_variables("ranked_initial ranked_context")}
    inputs = {"x": create_rows(2), "initial": random_floats(3, 2), "context": create_rows(2, lod=[[0, 1, 5, 7]])}
    check_model(*write_model(tmp_path, ops, inputs, ["y"], None, variables, blocks), opsets=(13, None))


@requires_paddle_2
@pytest.mark.parametrize("end_id", [1, 3])
def test_beam_search_loop_matches_paddle(tmp_path, end_id):
    step = [
        create_op("read_from_array", "X=ids I=i", "Out=pre_ids"),
        create_op("read_from_array", "X=scores I=i", "Out=pre_scores"),
        create_op("lookup_table", "W=table Ids=pre_ids", "Out=probabilities"),
        create_op(
            "beam_search",
            "pre_ids=pre_ids pre_scores=pre_scores scores=probabilities",
            "selected_ids=next_ids selected_scores=next_scores parent_idx=parents",
            level=0,
            beam_size=2,
            end_id=end_id,
            is_accumulated=False,
        ),
        create_op("increment", "X=i", "Out=i"),
        create_op("write_to_array", "X=next_ids I=i", "Out=ids"),
        create_op("write_to_array", "X=next_scores I=i", "Out=scores"),
    ]
    loop, blocks = create_while(
        "ids,scores,table", "ids,scores", "pre_ids pre_scores probabilities next_ids next_scores parents", step
    )
    ops = [
        create_counter("i", 0),
        create_counter("count", 4),
        create_op("write_to_array", "X=first_ids I=i", "Out=ids"),
        create_op("write_to_array", "X=first_scores I=i", "Out=scores"),
        *loop,
        create_op(
            "beam_search_decode", "Ids=ids Scores=scores", "SentenceIds=a SentenceScores=b", beam_size=2, end_id=end_id
        ),
    ]
    lod = [[0, 1, 2, 3]] * 2
    inputs = {
        "first_ids": LodTensor(np.int64([[0], [2], [4]]), lod),
        "first_scores": LodTensor(random_floats(3, 1), lod),
    }
    variables = LOOP_VARIABLES | {"ids": {"kind": TENSOR_ARRAY, "dtype": "int64"}, "scores": {"kind": TENSOR_ARRAY}}
    weights = {"table": random_floats(5, 5, low=0.1, high=1)}
    variables["a"] = {"dtype": "int64"}
    check_model(*write_model(tmp_path, ops, inputs, ["a", "b"], weights, variables, blocks), opsets=(13, None))


@pytest.mark.parametrize("is_reverse", [False, True])
@pytest.mark.parametrize("count", [1, 6, 41])
def test_gru_on_groups_of_sequences_matches_paddle(tmp_path, count, is_reverse):
    offsets = np.cumsum([0, 1, *random_ints(count - 1, low=0, high=7)]).tolist()
    ops = [
        create_op("mul", "X=x Y=w", "Out=product"),
        create_op("elementwise_add", "X=product Y=b", "Out=sum", axis=1),
        create_op(
            "gru",
            "Input=sum H0=h0 Weight=r",
            "Hidden=y BatchGate=p BatchResetHiddenPrev=q BatchHidden=s",
            is_reverse=is_reverse,
        ),
    ]
    inputs = {"x": create_rows(3, lod=[offsets]), "h0": random_floats(count, 2)}
    weights = {"w": random_floats(3, 6), "b": random_floats(6), "r": random_floats(2, 6)}
    path, inputs = write_model(tmp_path, ops, inputs, ["y"], weights, declare_variables("product sum p q s"))
    check_model(path, inputs, opsets=[None])
    assert "MatMul" not in {node.op_type for node in onnx.load(path.with_suffix(".onnx")).graph.node}


@pytest.mark.parametrize("score_threshold", [0.5, 9.0])
def test_fpn_head_assigns_boxes_to_images_by_lod(tmp_path, score_threshold):
    levels = {"min_level": 3, "max_level": 4, "refer_level": 4, "refer_scale": 22}
    nms = {"score_threshold": score_threshold, "nms_top_k": -1, "keep_top_k": 4, "normalized": False}
    ops = [
        create_op("distribute_fpn_proposals", "FpnRois=rois", "MultiFpnRois=small,large RestoreIndex=index", **levels),
        create_op("roi_align", "X=x ROIs=large", "Out=features"),
        create_op("multiclass_nms", "BBoxes=boxes Scores=scores", "Out=detections", **nms),
    ]
    inputs = {
        "x": random_floats(3, 1, 70, 70),
        "rois": create_boxes(),
        "boxes": create_boxes(3),
        "scores": create_rows(3),
    }
    outputs = ["small", "features", "detections"]
    check_model(*write_model(tmp_path, ops, inputs, outputs, None, declare_variables("large index")), opsets=[None])


def test_lod_propagates_through_ordinary_operators_as_in_paddle(tmp_path):
    ops = [
        create_op("relu", "X=x", "Out=a"),
        create_op("lod_reset", "X=a", "Out=a", target_lod=[0, 8, 9]),
        create_op("elementwise_add", "X=a Y=x", "Out=b"),
        create_op("elementwise_add", "X=dense Y=x", "Out=c"),
        create_op("concat", "X=x,a", "Out=d", axis=1),
        create_op("reshape", "X=x", "Out=e", shape=[-1, 2, 2]),
        create_op("sum", "X=a,dense", "Out=f"),
        create_op("arg_max", "X=x", "Out=g", axis=1),
        create_op("fill_constant_batch_size_like", "Input=x", "Out=h", shape=[-1, 2], value=1.0),
    ]
    variables = declare_variables("d e f", shape=[-1, 4]) | {"a": {}, "g": {"dtype": "int64"}}
    inputs = {"x": create_rows(4), "dense": random_floats(9, 4)}
    check_model(*write_model(tmp_path, ops, inputs, list("bcdefgh"), None, variables), opsets=[None])


@pytest.mark.parametrize(("target", "has_lstm_node"), [("onnx", True), ("openvino", False), ("mnn", False)])
def test_peepholes_are_decomposed_for_targets_that_ignore_them(tmp_path, target, has_lstm_node):
    ops = [create_op("lstm", "Input=x Weight=w Bias=b", "Hidden=y")]
    weights = {"w": random_floats(2, 8), "b": random_floats(1, 14)}
    path, _ = write_model(tmp_path, ops, {"x": create_rows(8)}, ["y"], weights)
    model = onnx.load_from_string(paddlemap.export(path, None, target=target, input_shape={"x.lod": [4]}))
    assert any(node.op_type == "LSTM" for node in model.graph.node) == has_lstm_node


def list_boundary(path, **options):
    graph = onnx.load_from_string(paddlemap.export(path, None, **options)).graph
    return [value.name for value in graph.input], [value.name for value in graph.output]


def test_each_level_of_lod_is_an_input_and_follows_the_outputs(tmp_path):
    ops = [create_op("sequence_pool", "X=words", "Out=pooled"), create_op("relu", "X=words", "Out=y")]
    path, _ = write_model(tmp_path, ops, {"words": create_rows(2, lod=NESTED)}, ["pooled", "y"])
    expected = ["words", "words.lod", "words.lod.1"], ["pooled", "y", "pooled.lod", "y.lod", "y.lod.1"]
    inspection = paddlemap.inspect(path)
    assert list_boundary(path) == expected
    assert tuple([tensor.name for tensor in side] for side in (inspection.inputs, inspection.outputs)) == expected


def test_model_that_needs_no_lod_keeps_its_inputs_and_outputs(tmp_path):
    ops = [create_op("box_clip", "Input=boxes ImInfo=info", "Output=y")]
    path, _ = write_model(tmp_path, ops, {"boxes": create_boxes(), "info": random_floats(3, 3)}, ["y"])
    assert list_boundary(path, input_shape={"info": [1, 3]}) == (["boxes", "info"], ["y"])
    assert list_boundary(path) == (["boxes", "boxes.lod", "info"], ["y", "y.lod"])


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (create_op("sequence_reverse", "X=a", "Y=y"), "sequence_reverse: .* has no known LoD"),
        (create_op("sequence_expand", "X=a Y=x", "Out=y"), "not known after flip"),
    ],
)
def test_export_refuses_lod_after_operator_without_propagation_rule(tmp_path, op, message):
    ops = [create_op("flip", "X=x", "Out=a", axis=[1]), op]
    with pytest.raises(paddlemap.PaddlemapError, match=message):
        list_boundary(write_model(tmp_path, ops, {"x": create_rows(2)}, ["y"], None, {"a": {}})[0])


def test_export_refuses_nms_on_boxes_of_unknown_images(tmp_path):
    ops = [
        create_op("box_clip", "Input=boxes ImInfo=info", "Output=clipped"),
        create_op("flip", "X=clipped", "Out=flipped", axis=[1]),
        create_op(
            "multiclass_nms", "BBoxes=flipped Scores=p", "Out=y", score_threshold=0.1, nms_top_k=-1, keep_top_k=4
        ),
    ]
    inputs = {"boxes": create_boxes(3), "info": random_floats(3, 3), "p": create_rows(3)}
    with pytest.raises(paddlemap.PaddlemapError, match="not known after flip"):
        list_boundary(write_model(tmp_path, ops, inputs, ["y"], None, declare_variables("clipped flipped"))[0])


@pytest.mark.parametrize("axis", [0, -2, 1])
def test_lod_is_shared_only_through_operators_that_keep_axis_0(tmp_path, axis):
    ops = [create_op("concat", "X=x,x", "Out=y", axis=axis), create_op("sequence_reverse", "X=x", "Y=z")]
    path, _ = write_model(tmp_path, ops, {"x": create_rows(2)}, ["y", "z"], None, declare_variables("y", shape=[-1, 2]))
    assert ("y.lod" in list_boundary(path)[1]) == (axis == 1)


@pytest.mark.parametrize(
    "op",
    [
        create_op("sequence_pool", "X=x", "Out=y", pooltype="FIRST"),
        create_op("sequence_pool", "X=x", "Out=y", pooltype="MAX"),
        create_op("sequence_reverse", "X=x", "Y=y"),
        create_op("sequence_concat", "X=x,x", "Out=y"),
    ],
    ids=["first", "max", "reverse", "concat"],
)
def test_invalid_offsets_fail_at_run_time(tmp_path, op):
    path, inputs = write_model(tmp_path, [op], {"x": create_rows(2)}, ["y"])
    paddlemap.export(path, tmp_path / "model.onnx")
    run_model = load_model(tmp_path / "model.onnx")
    for offsets in ([3, 1, 5], [1, 9], [0, 3, 20], [0, 3, 5], [0, 6, 4, 9], [9]):
        with pytest.raises(paddlemap.PaddlemapError, match=r"x\.lod must ascend from 0"):
            run_model(create_onnx_feed(inputs) | {"x.lod": np.int64(offsets)})
    assert len(run_model(create_onnx_feed(inputs))[0])


def test_invalid_outer_level_and_lod_reset_fail_at_run_time(tmp_path):
    ops = [create_op("sequence_pool", "X=x", "Out=y"), create_op("lod_reset", "X=x Y=offsets", "Out=z")]
    path, inputs = write_model(tmp_path, ops, {"x": create_rows(2, lod=NESTED), "offsets": np.int32([0, 9])}, "yz")
    paddlemap.export(path, tmp_path / "model.onnx")
    for invalid_input in ({"x.lod": np.int64([0, 1, 2])}, {"offsets": np.int32([0, 8])}):
        with pytest.raises(paddlemap.PaddlemapError, match="must ascend from 0"):
            load_model(tmp_path / "model.onnx")(create_onnx_feed(inputs) | invalid_input)


@pytest.mark.parametrize(
    ("op", "width"),
    [
        (create_op("sequence_pool", "X=x", "Out=y MaxIndex=unused", pooltype="SQRT"), 2),
        (create_op("sequence_pool", "X=x", "Out=y MaxIndex=unused", pooltype="MAX"), 2),
        (create_op("sequence_softmax", "X=x", "Out=y"), 1),
        (create_op("add_position_encoding", "X=x", "Out=y"), 4),
        (create_op("gru", "Input=x Weight=w", "Hidden=y BatchGate=a BatchResetHiddenPrev=b BatchHidden=c"), 6),
    ],
    ids=["sqrt", "max", "softmax", "position", "gru"],
)
def test_one_long_sequence_among_many_needs_no_full_padding(tmp_path, op, width):
    """Padded to the longest, these sequences would take 80 GB for each feature and int64 index."""
    count, variables = 100_000, declare_variables("unused a b c")
    rows = create_rows(width, lod=[[*range(count + 1), 2 * count]])
    path, inputs = write_model(
        tmp_path, [op], {"x": rows}, ["y"], {"w": random_floats(2, 6) / 2} if width == 6 else None, variables
    )
    check_model(path, inputs)


def test_verify_generates_and_compares_offsets(tmp_path):
    ops = [create_op("sequence_pool", "X=words", "Out=y MaxIndex=unused")]
    path, inputs = write_model(tmp_path, ops, {"words": create_rows(2, lod=NESTED)}, ["y"], None, {"unused": {}})
    paddlemap.export(path, tmp_path / "model.onnx")
    result = paddlemap.verify(path, tmp_path / "model.onnx")
    assert result.passed
    assert [output.name for output in result.outputs] == ["y", "y.lod"]
    with pytest.raises(paddlemap.PaddlemapError, match=r"words\.lod\.1 should hold offsets that ascend from 0 to 9"):
        paddlemap.verify(path, tmp_path / "model.onnx", data=create_onnx_feed(inputs) | {"words.lod.1": [0, 3, 4, 12]})
