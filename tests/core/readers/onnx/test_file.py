import random
import shutil
from collections import Counter

import numpy as np
import onnx
import pytest

import paddlemap
from paddlemap import PaddlemapError
from paddlemap.core.readers.onnx.model_file import MAX_NESTING, OnnxFile
from paddlemap.core.tensors.weights import FileTensor
from tests.onnx_files import optimize_model, parse_model, run_model, save_model
from tests.rewrites import random_floats

WEIGHT, FEED = random_floats(64, 64), {"x": random_floats(1, 64)}


def make_matmul_model():
    return parse_model("g (float[1,64] x) => (float[1,64] y) { y = MatMul(x, w) }", w=WEIGHT)


def save_with_external_data(directory, location="in.data"):
    directory.mkdir(exist_ok=True)
    model = make_matmul_model()
    (directory / "in.data").write_bytes(b"head" + WEIGHT.tobytes())
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "in.data", offset=4)
    model.graph.initializer[0].external_data[0].value = location
    model.graph.initializer[0].ClearField("raw_data")
    return save_model(model, directory)


def test_reader_does_not_load_weights_in_any_encoding(tmp_path):
    model = make_matmul_model()
    model.graph.initializer.append(onnx.helper.make_tensor("listed", 1, WEIGHT.shape, WEIGHT.reshape(-1)))
    model.graph.node.append(onnx.helper.make_node("Constant", [], ["c"], value=model.graph.initializer[0]))
    file = OnnxFile(save_model(model, tmp_path))
    assert file.model.ByteSize() < 1000
    for tensor in (*file.model.graph.initializer, file.model.graph.node[1].attribute[0].t):
        assert isinstance(file.get_tensor_data(tensor), FileTensor)
        np.testing.assert_array_equal(file.get_tensor_data(tensor).load(), WEIGHT)


def test_reader_loads_external_data(tmp_path):
    result = onnx.load_from_string(paddlemap.optimize(save_with_external_data(tmp_path)))
    np.testing.assert_array_equal(run_model(result, FEED), run_model(make_matmul_model(), FEED))


def test_reader_rejects_missing_truncated_or_outside_data(tmp_path):
    save_with_external_data(tmp_path)
    subdirectory = tmp_path / "inner"
    subdirectory.mkdir()
    (subdirectory / "link").symlink_to(tmp_path / "in.data")
    (subdirectory / "short").write_bytes(b"head")
    outside = dict.fromkeys(("../in.data", str(tmp_path / "in.data"), "link"), "outside its directory")
    for location, message in {**outside, "gone": "is missing", "short": "does not reach"}.items():
        with pytest.raises(PaddlemapError, match=message):
            paddlemap.optimize(save_with_external_data(subdirectory, location))


def test_optimize_refuses_to_overwrite_inputs(tmp_path):
    path = save_with_external_data(tmp_path)
    shutil.copy(path, tmp_path / "copy.onnx")
    for name, message in {"in.onnx": "is the input", "in.data": "is the input", "copy.onnx": "shares in.data"}.items():
        with pytest.raises(PaddlemapError, match=message):
            paddlemap.optimize(path, tmp_path / name)


def test_reader_rejects_truncated_and_non_onnx_files(tmp_path):
    serialized = make_matmul_model().SerializeToString()
    for content in (b"", b"<html>", b"\x08" * 99, serialized[:5], serialized[:100], serialized[:-200]):
        (tmp_path / "in.onnx").write_bytes(content)
        with pytest.raises(PaddlemapError, match=r"in\.onnx is not"):
            paddlemap.optimize(tmp_path / "in.onnx")


def test_reader_rejects_excessive_nesting(tmp_path):
    def make_nested_model(depth):
        text = "y0 = Neg(x)"
        for i in range(depth):
            branches = f"then_branch = t () => (y{i}) {{ {text} }}, else_branch = e () => (z{i}) {{ z{i} = Abs(x) }}"
            text = f"y{i + 1} = If<{branches}>(c)"
        return parse_model(f"g (float x, bool c) => (float y{depth}) {{ {text} }}")

    assert run_model(
        optimize_model(make_nested_model(MAX_NESTING), tmp_path), {"x": np.ones((), "float32"), "c": np.array(True)}
    ) == [-1]
    with pytest.raises(PaddlemapError, match=f"more than {MAX_NESTING} deep"):
        optimize_model(make_nested_model(MAX_NESTING + 1), tmp_path)


def test_corrupt_file_is_read_or_rejected(tmp_path):
    text = """g (float[n,2,4,4] x, int64 count) => (float[n,m] y) <int64[2] flat = {0, -1}, bool go = {1}> {
        c = Conv<pads=[1,1,1,1]>(x, w) p = MaxPool<kernel_shape=[2,2]>(c) r = Reshape(p, flat)
        y = Loop<body = b (int64 i, bool k, float[] v) => (bool again, float[] s) {
            again = Identity(k) s = Softmax<axis=1>(v) }>(count, go, r) }"""
    serialized, generator, outcomes = (
        parse_model(text, w=random_floats(1, 2, 2, 2)).SerializeToString(),
        random.Random(0),
        Counter(),
    )
    for _ in range(600):
        content = bytearray(serialized)
        content[generator.randrange(len(content))] ^= 1 << generator.randrange(8)
        (tmp_path / "in.onnx").write_bytes(content)
        try:
            outcomes[type(paddlemap.optimize(tmp_path / "in.onnx", fp16=True))] += 1
        except PaddlemapError:
            outcomes[PaddlemapError] += 1
    assert min(outcomes[bytes], outcomes[PaddlemapError]) > 50
