"""Generated inputs for decoders with caches."""

import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest

import paddlemap
from paddlemap.core.paddle_ir.program import Var
from paddlemap.verification.inputs import Input, InputProfile, generate_feed
from tests.oracle import paddle


@pytest.fixture(scope="module")
def decoder_directory(tmp_path_factory):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/decoder.py"))
    decoder = example["Decoder"](example["TINY_CONFIG"] | {"num_hidden_layers": 1})
    directory = tmp_path_factory.mktemp("decoder")
    decoder.eval()
    static_decoder = paddle.jit.to_static(decoder, input_spec=decoder.create_input_spec(), full_graph=True)
    paddle.jit.save(static_decoder, str(directory / "model"))
    return directory


def test_verify_finds_an_error_that_only_decoding_shows(decoder_directory, tmp_path):
    summary = paddlemap.export(decoder_directory, tmp_path / "model.onnx")
    model = onnx.load(summary.path)
    concat = next(node for node in model.graph.node if node.op_type == "Concat" and "past_value_0" in node.input)
    concat.input.reverse()
    onnx.save(model, summary.path)
    result = paddlemap.verify(decoder_directory, summary.path)
    assert not result.passed
    assert "The mismatch is in decoding step 1." in result.notes


def test_caches_masks_and_positions_are_consistent():
    declarations = {
        "inputs_embeds": ("float32", ["a", "b", 8]),
        "attn_mask": ("float32", ["c", 1, "d", "e"]),
        "position_ids": ("int64", ["f", "g"]),
        "cache_k": ("float32", ["h", 3, "i", 4]),
        "cache_v": ("float32", ["j", "k", 3, 4]),
    }
    inputs = [
        Input(name, Var(name, np.dtype(dtype), None), np.dtype(dtype), shape)
        for name, (dtype, shape) in declarations.items()
    ]
    _, mask, positions, keys, values = generate_feed(inputs, InputProfile(2, 9, 9, 6, 0), lambda _: 0).values()
    assert (mask.shape, keys.shape, values.shape) == ((2, 1, 6, 8), (2, 3, 2, 4), (2, 2, 3, 4))
    assert positions.tolist() == [[2, 3, 4, 5, 6, 7]] * 2
    assert (mask[0, 0] == 0).sum(axis=1).tolist() == [3, 4, 5, 6, 7, 8]
