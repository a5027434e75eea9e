import cv2
import numpy as np
import onnx
import pytest

import paddlemap
from paddlemap import PaddlemapError
from paddlemap.measurement import int8_search, ocr_int8_search
from paddlemap.runtimes.loading import load_model
from tests import ocr_models
from tests.oracle import paddle


def prepend_convolution(function):
    def apply_layers(x):
        initializer = paddle.nn.initializer.Assign(np.eye(3, dtype="float32")[..., None, None])
        return function(paddle.nn.Conv2D(3, 3, 1, weight_attr=initializer)(x))

    return apply_layers


def test_export_ocr_quantizes_on_pages_and_reads_the_same_text(tmp_path, monkeypatch):
    monkeypatch.setattr(int8_search, "measure_cpu_speedup", lambda *_: 1.0)
    monkeypatch.setattr(ocr_int8_search, "_MAX_SAMPLE_COUNTS", {"detector": 1, "recognizer": 4})
    for name in ("detect_lines", "recognize_blocks"):
        monkeypatch.setattr(ocr_models, name, prepend_convolution(getattr(ocr_models, name)))
    models, path = ocr_models.write_models(tmp_path), tmp_path / "int8.onnx"
    (pages := tmp_path / "pages").mkdir()
    for index in range(10):
        cv2.imwrite(str(pages / f"{index}.png"), ocr_models.draw_page(index / 2)[0][..., ::-1])
    options = {"path": path, "quantize": True, "images": pages, "min_agreement": 0.9}
    report = paddlemap.export_ocr(**models, **options).quantization
    assert (report.int8_layer_count, report.sample_count) == (2, 5)
    assert "paddlemap.quantization.recognizer" in {entry.key for entry in onnx.load(path).metadata_props}
    feed, float_path = (
        {"image": ocr_models.draw_page(-3)[0]},
        paddlemap.export_ocr(**models, path=tmp_path / "f.onnx").path,
    )
    assert load_model(path)(feed)[2].tobytes() == load_model(float_path)(feed)[2].tobytes() != b""

    monkeypatch.setattr(int8_search, "measure_cpu_speedup", lambda *_: 2.0)
    with pytest.raises(PaddlemapError, match="Neither the detector nor the recognizer"):
        paddlemap.export_ocr(**models, **options)
