"""The tests replace the clock with a cost function, so that they do not depend on the machine."""

import itertools
import json
from types import SimpleNamespace

import onnx
import pytest

import paddlemap
from paddlemap import PaddlemapError
from paddlemap.measurement import timing, tuning
from paddlemap.measurement.timing import SpeedComparison
from paddlemap.tools.cli import main
from tests.onnx_files import count_operators, parse_model, run_model, save_model
from tests.rewrites import assert_same_tensor, random_floats

MODEL = (
    "g (float[1,64,H,16] x) => (float[1,96,H,16] y) { h = Conv<pads=[1,1,1,1]>(x, a) y = Conv<pads=[1,1,1,1]>(h, b) }"
)
FEED = {"x": random_floats(1, 64, 16, 16)}


@pytest.fixture
def model_path(tmp_path):
    weights = {"a": random_floats(64, 64, 3, 3) / 20, "b": random_floats(96, 64, 3, 3) / 20}
    return save_model(parse_model(MODEL, **weights), tmp_path)


def compare_costs(baseline, candidate, seconds):
    return SpeedComparison(baseline() / candidate(), candidate() < baseline())


def search_costs(monkeypatch, savings, timeout=60):
    """`savings` has what applying the rule saves on each layer."""
    monkeypatch.setattr(tuning, "compare_speed", compare_costs)

    def load_variant(choices):
        choices.defaults = {f"rule: {layer}": False for layer in savings}
        return lambda: 100 - sum(saving for layer, saving in savings.items() if choices.overrides.get(f"rule: {layer}"))

    return tuning.tune_choices(load_variant, timeout, str)


@pytest.mark.parametrize("savings", [{"a": 10, "b": -2, "c": 3}, {"a": 1, "b": -20, "c": 3}])
def test_tuning_keeps_only_the_layers_that_win(monkeypatch, savings):
    result = search_costs(monkeypatch, savings)
    assert result.choices == {"rule: a": True, "rule: c": True}
    assert result.speedup == 100 / (100 - savings["a"] - savings["c"])


def test_tuning_stops_at_the_timeout(monkeypatch):
    assert search_costs(monkeypatch, {"a": 10}, timeout=1e-9) == ({}, 1.0, 0, True)


@pytest.mark.parametrize(("candidate_seconds", "is_faster"), [([0.9], True), ([1.0], False), ([0.5, 1.6, 0.95], False)])
def test_speed_comparison_needs_a_gain_beyond_noise(monkeypatch, candidate_seconds, is_faster):
    clock, durations = [0.0], itertools.cycle(candidate_seconds)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    runs = [lambda get=get: clock.append(clock.pop() + get()) for get in (lambda: 1, lambda: next(durations))]
    assert timing.compare_speed(*runs, seconds=20).is_faster == is_faster


def test_tuned_file_records_choices_that_repeat_it(model_path, tmp_path, monkeypatch):
    outcomes = itertools.chain([True, True], itertools.repeat(False))  # Winograd wins, but not on its first layer
    monkeypatch.setattr(
        tuning, "compare_speed", lambda *_: SpeedComparison(2.0, next(outcomes) or not next(remaining_trials))
    )
    remaining_trials = itertools.count(1, -1)
    options, tuned_path = {"target": "onnxruntime"}, tmp_path / "tuned.onnx"
    summary = paddlemap.optimize(model_path, tuned_path, tune=True, data=FEED, threads=1, **options)
    tuned = onnx.load(tuned_path)
    assert count_operators(tuned)["Conv"] == 1
    assert json.loads(tuned.metadata_props[0].value) == summary.tuning.choices
    assert_same_tensor(run_model(tuned, FEED)[0], run_model(onnx.load(model_path), FEED)[0], atol=1e-4)
    monkeypatch.setattr(tuning, "compare_speed", None)
    assert paddlemap.optimize(model_path, tune_from=tuned_path, **options) == tuned_path.read_bytes()
    assert count_operators(onnx.load_from_string(paddlemap.optimize(model_path, **options))) == {"Conv": 2}


def test_tune_command_runs_on_the_real_clock(model_path, tmp_path, capsys):
    flags = ["--target", "onnxruntime", "--tune", "--tune-timeout", "1", "--input-shape", "x=1,64,16,16", "--json"]
    assert main(["optimize", str(model_path), "-o", str(tmp_path / "tuned.onnx"), *flags]) == 0
    assert json.loads(capsys.readouterr().out)["tuning"]["speedup"] >= 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tune": True}, "shape of the input x.*--input-shape"),
        ({"tune": True, "target": "rknn"}, "target rknn has none"),
        ({"threads": 1}, "needs tune=True"),
        ({"data": FEED}, "needs tune=True .* or fp16=True"),
    ],
)
def test_tuning_rejects_unusable_options(model_path, options, message):
    with pytest.raises(PaddlemapError, match=message):
        paddlemap.optimize(model_path, **options)


def test_fp16_with_data_keeps_overflowing_layers_in_float32(tmp_path):
    text = "g (float[N,64] x) => (float[N,64] y) { h = MatMul(x, a) s = Sigmoid(h) t = MatMul(s, b) y = Tanh(t) }"
    path = save_model(parse_model(text, a=random_floats(64, 64) * 300, b=random_floats(64, 64, seed=1) / 8), tmp_path)
    model = onnx.load_from_string(paddlemap.optimize(path, fp16=True, data={"x": random_floats(4, 64) * 300}))
    dtypes = {tensor.name: tensor.data_type for tensor in model.graph.initializer}
    assert (dtypes["a"], dtypes["b"]) == (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)


def test_fp16_with_data_keeps_imprecise_layers_in_float32(tmp_path):
    text = "g (float[N,64] x) => (float[N,64] y) { h = MatMul(x, a) s = Sin(h) t = MatMul(s, b) y = Tanh(t) }"
    path = save_model(parse_model(text, a=random_floats(64, 64) * 30, b=random_floats(64, 64, seed=1) / 8), tmp_path)
    summary = paddlemap.optimize(path, tmp_path / "float16.onnx", fp16=True, data={"x": random_floats(4, 64)})
    assert summary.float16_layers == (1, 2)
    dtypes = {tensor.name: tensor.data_type for tensor in onnx.load(summary.path).graph.initializer}
    assert (dtypes["a"], dtypes["b"]) == (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)


def test_tuning_drops_a_gain_that_the_final_comparison_does_not_repeat(monkeypatch):
    comparisons = iter([SpeedComparison(1.1, True), SpeedComparison(1.0, False)])
    monkeypatch.setattr(tuning, "compare_speed", lambda *_: next(comparisons))

    def load_variant(choices):
        choices.defaults = {"rule: a": False}
        return lambda: None

    assert tuning.tune_choices(load_variant, 60, str) == ({}, 1.0, 1, False)


def test_fp16_with_data_refuses_a_model_without_an_accurate_layer(tmp_path):
    text = "g (float[N,64] x) => (float[N,64] y) { h = MatMul(x, a) y = Sin(h) }"
    path = save_model(parse_model(text, a=random_floats(64, 64) * 30), tmp_path)
    with pytest.raises(PaddlemapError, match="No layer can run in float16"):
        paddlemap.optimize(path, fp16=True, data={"x": random_floats(4, 64)})
