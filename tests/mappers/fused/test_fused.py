"""Programs that Paddle Inference's optimizer saved, against Paddle's results for the original ones."""

import numpy as np
import pytest

import paddlemap
from paddlemap.core.paddle_ir.program import walk_ops
from paddlemap.core.readers.paddle.locate import locate_model
from paddlemap.core.readers.paddle.reader import read_program
from tests.mappers.language.test_lod import check_model, create_rows, write_model
from tests.oracle import SAVES_PIR, assert_close, paddle, random_floats, run_onnx, run_paddle, save_model
from tests.programs import make_legacy_op

nn, F = paddle.nn, paddle.nn.functional
ACTIVATIONS = [
    *(paddle.abs, F.gelu, F.hardsigmoid, F.hardswish, F.mish, F.relu, F.relu6, F.sigmoid, F.swish, F.tanh),
    *(lambda x: x.clip(-0.5, 1), lambda x: F.gelu(x, True)),
    *([] if SAVES_PIR else [lambda x: F.leaky_relu(x, 0.3)]),  # Paddle 3.3 crashes when it fuses this
]


def convolve(x):
    outputs = [activation(nn.Conv2D(4, 4, 3, padding=1, bias_attr=False)(x * 5)) for activation in ACTIVATIONS]
    norm = nn.BatchNorm2D(4)
    norm.eval()
    return [
        *outputs,
        F.relu(nn.Conv3D(4, 2, 1, bias_attr=False)(x[:, :, None])),
        F.conv3d(
            x[:, :, None], paddle.create_parameter([2, 4, 1, 2, 2], "float32"), paddle.create_parameter([2], "float32")
        ),
        nn.Conv2DTranspose(4, 2, 2, 2)(x),
        nn.Conv2DTranspose(4, 2, 2, bias_attr=False)(x),
        F.relu(nn.Conv2D(4, 4, 1, bias_attr=False)(x) + x.sin()),
        F.relu(norm(x.cos())),
    ]


def attend(x):
    query, key = (nn.Linear(8, 8)(x).reshape([0, 0, 2, 4]).transpose([0, 2, 1, 3]) for _ in range(2))
    weights = F.softmax(paddle.matmul(query, key, transpose_y=True) * 0.5)
    output = paddle.matmul(weights, key.sin()).transpose([0, 2, 1, 3]).reshape([0, 0, 8])
    return output, F.gelu(nn.Linear(8, 4)(x)), nn.Linear(8, 4)(x) * 0.5, nn.Linear(8, 4)(x).reshape([0, -1, 2])


def combine_elements(x):
    y = nn.LayerNorm(5)(x).exp()
    transposed = x.sin()[:, :, :1].squeeze(2).transpose([0, 2, 1])
    return (y + y.exp()).sqrt(), (x * y).unsqueeze(1), (x - y) * 0.5, F.tanh(F.softplus(x, 2)), transposed


def stack_layers(x):
    return F.relu(nn.Linear(6, 3)(F.relu(nn.Linear(8, 6)(x)))), nn.Linear(128, 128)(x.tile([1, 16]))


@pytest.mark.parametrize("uses_onednn", [False, True])
@pytest.mark.parametrize(
    ("fn", "shape", "onednn_op"),
    [
        (convolve, (2, 4, 5, 5), "fused_conv2d"),
        (attend, (2, 3, 8), "fused_matmul"),
        (combine_elements, (2, 3, 4, 5), "fused_elementwise_add"),
        (stack_layers, (2, 8), "fc"),
    ],
)
def test_optimized_program_matches_original(fn, shape, onednn_op, uses_onednn, tmp_path):
    feed = {"x0": random_floats(*shape)}
    program = save_model(lambda x: [y.cos() for y in fn(x)], feed.values(), tmp_path, [[0]])
    config = paddle.inference.Config(str(program), str(program.with_suffix(".pdiparams")))
    config.disable_glog_info()
    config.enable_save_optim_model(True)
    (config.enable_mkldnn if uses_onednn else config.disable_mkldnn)()
    config.set_optim_cache_dir(str(tmp_path / "optimized"))
    (tmp_path / "optimized").mkdir()
    paddle.inference.create_predictor(config)
    optimized = next(tmp_path.rglob(f"_optimized{program.suffix}"))
    with locate_model(optimized) as files:
        op_names = {op.name for op in walk_ops(read_program(files).body)}
    assert onednn_op in op_names or not uses_onednn
    assert_close(run_onnx(paddlemap.export(optimized), feed), run_paddle(program, feed))


def create_weights(**shapes):
    return {name: random_floats(*shape) / 2 for name, shape in shapes.items()}


LEGACY_CASES = {
    "fusion_gru": (
        create_weights(WeightX=(4, 9), WeightH=(3, 9), Bias=(1, 9)),
        "Hidden ReorderedH0 XX BatchedInput BatchedOut",
        {"is_reverse": True},
    ),
    "fusion_lstm": (
        create_weights(WeightX=(4, 12), WeightH=(3, 12), Bias=(1, 21)),
        "Hidden Cell XX BatchedInput BatchedHidden BatchedCell ReorderedH0 ReorderedC0 CheckedCell",
        {},
    ),
    "fusion_seqconv_eltadd_relu": (
        create_weights(Filter=(12, 2), Bias=(1, 2)),
        "Out ColMat",
        {"contextLength": 3, "contextStart": -1},
    ),
    "fusion_seqpool_concat": ({}, "Out", {"pooltype": "SQRT"}),
    "fusion_squared_mat_sub": (create_weights(Y=(4, 3)), "Out SquaredX SquaredY SquaredXY", {"scalar": 0.5}),
}


@pytest.mark.skipif(SAVES_PIR, reason="needs Paddle 2.6's kernels for LoD tensors")
@pytest.mark.parametrize("name", LEGACY_CASES)
def test_legacy_fusion_matches_paddle(name, tmp_path):
    weights, ports, attrs = LEGACY_CASES[name]
    outputs = ports.split()
    x = ["x", "x"] if name == "fusion_seqpool_concat" else "x"
    op = make_legacy_op(name, {"X": x} | {port: port for port in weights}, {port: port for port in outputs}, **attrs)
    variables = {output: {} for output in outputs}
    check_model(*write_model(tmp_path, [op], {"x": create_rows(4)}, outputs[:1], weights, variables))


def test_self_dp_attention_matches_unfused_operators(tmp_path):
    """Paddle's kernel needs AVX-512."""
    x = random_floats(2, 5, 3, 2, 4)
    op = make_legacy_op("self_dp_attention", {"X": "x"}, {"Out": "y"}, alpha=0.5, head_number=2)
    query, key, value = paddle.to_tensor(x).transpose([2, 0, 3, 1, 4])
    expected = (F.softmax(paddle.matmul(query, key, transpose_y=True) * 0.5) @ value).transpose([0, 2, 1, 3])
    program, _ = write_model(tmp_path, [op], {"x": x}, ["y"])
    assert_close(run_onnx(paddlemap.export(program), {"x": x}), [np.array(expected)])
