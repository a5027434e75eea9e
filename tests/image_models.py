"""Small image models with their toolkits' configuration files, and images for them."""

import cv2
import numpy as np
import paddle
import paddle.nn.functional as F
from paddle.static import InputSpec

from tests.oracle import _save_static

CLASSIFIER_CONFIG = """\
PreProcess:
  transform_ops:
  - ResizeImage: {resize_short: 36}
  - CropImage: {size: 32}
  - NormalizeImage: {channel_num: 3, order: '', scale: 0.00392156862745098, mean: [0.485, 0.456, 0.406]}
  - ToCHWImage: null
PostProcess:
  Topk: {topk: 5, label_list: [a, b, c, d, e, f, <script>]}
"""
RECOGNIZER_CONFIG = """\
PreProcess:
  transform_ops:
  - DecodeImage: {channel_first: false, img_mode: BGR}
  - MultiLabelEncode: {gtc_encode: NRTRLabelEncode}
  - RecResizeImg: {image_shape: [3, 16, 64]}
  - KeepKeys: {keep_keys: [image]}
PostProcess: {name: CTCLabelDecode, character_dict: [a, b, c, 中, '0']}
"""
DETECTOR_CONFIG = """\
draw_threshold: 0.4
Preprocess:
- {type: Resize, interp: 2, keep_ratio: true, target_size: [32, 48]}
- {type: NormalizeImage, is_scale: true, mean: [0.4, 0.5, 0.6], std: [0.2, 0.3, 0.4]}
- {type: Permute}
- {type: PadStride, stride: 32}
label_list: [person, <b>cat</b>]
"""
SEGMENTER_CONFIG = """\
Deploy:
  transforms:
  - {type: Resize, target_size: [40, 24]}
  - {type: Normalize}
"""
TEXT_DETECTOR_CONFIG = """\
Global: {model_name: PP-OCRv5_mobile_det}
PreProcess:
  transform_ops:
  - DecodeImage: {channel_first: false, img_mode: BGR}
  - DetLabelEncode: null
  - DetResizeForTest: {resize_long: 96}
  - NormalizeImage: {mean: [0.485, 0.456, 0.406], order: hwc, scale: 1./255., std: [0.229, 0.224, 0.225]}
  - ToCHWImage: null
PostProcess: {name: DBPostProcess, thresh: 0.3, box_thresh: 0.6, unclip_ratio: 1.5}
"""


def convolve(x, channel_count=7):
    weight = np.random.default_rng(0).normal(0, 0.3, (channel_count, 3, 3, 3)).astype("float32")
    initializer = paddle.nn.initializer.Assign(weight)
    bias = paddle.linspace(0, 0.3, channel_count)  # without it, all classes tie on a padded region
    parameter = paddle.create_parameter(weight.shape, "float32", default_initializer=initializer)
    return F.conv2d(x, parameter, bias, padding=1)


def detect_boxes(image, im_shape, scale_factor):
    """One box over the whole original image, whose score depends on the pixels."""
    size = (im_shape / scale_factor).flip(1)
    score = 0.7 + 0.2 * paddle.tanh(convolve(image).mean([1, 2, 3])).reshape([-1, 1])
    return paddle.concat([paddle.ones_like(score), score, size * 0, size], 1)


MODELS = {
    "classification": (lambda x: F.softmax(F.silu(convolve(x)).mean([2, 3])), "inference.yml", CLASSIFIER_CONFIG),
    "text_recognition": (
        lambda x: F.softmax(F.avg_pool2d(convolve(x), [16, 4]).squeeze(2).transpose([0, 2, 1])),
        "inference.yml",
        RECOGNIZER_CONFIG,
    ),
    "detection": (detect_boxes, "infer_cfg.yml", DETECTOR_CONFIG),
    "segmentation": (convolve, "deploy.yaml", SEGMENTER_CONFIG),
    "text_detection": (lambda x: F.sigmoid(x.mean(1, keepdim=True) * 20), "inference.yml", TEXT_DETECTOR_CONFIG),
}


def write_model(task, directory):
    function, config_name, config = MODELS[task]
    size_names = ["im_shape", "scale_factor"] if task == "detection" else []
    specs = [InputSpec([None, 3, None, None], name="x"), *(InputSpec([None, 2], name=name) for name in size_names)]
    _save_static(function, specs, str(directory / "model"))
    (directory / config_name).write_text(config, "utf-8")
    return directory


def write_images(directory):
    """Colored stripes on a dark background, with one white rectangle."""
    generator = np.random.default_rng(0)
    for index, (height, width) in enumerate([(64, 96), (50, 240), (120, 70), (45, 45)]):
        stripes = generator.integers(0, 256, (1, 6, 3), np.uint8)
        image = cv2.resize(stripes, (width, height), interpolation=cv2.INTER_NEAREST)
        image[: height // 2] = 0
        image[5 : height // 2 - 5, 8:-8] = 255
        cv2.imwrite(str(directory / f"{index}.png"), image)
    return directory
