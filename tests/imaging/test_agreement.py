import numpy as np
import pytest

from paddlemap.core.image_tasks.config import TaskConfig
from paddlemap.imaging.agreement import measure_agreement

BOX = [0, 0, 10, 10]


@pytest.mark.parametrize(
    ("expected", "actual", "counts"),
    [
        ([[1, 0.9, *BOX]], [[1, 0.8, 0, 0, 10, 9]], (1, 1)),
        ([[1, 0.9, *BOX]], [[1, 0.9, 0, 0, 10, 7]], (0, 2)),
        ([[1, 0.9, *BOX]], [[2, 0.9, *BOX]], (0, 2)),
        ([[1, 0.9, *BOX]], [[1, 0.9, *BOX]] * 2, (1, 2)),
        ([[1, 0.501, *BOX]], [[1, 0.499, *BOX]], (1, 1)),
        ([[1, 0.9, *BOX]], [[1, 0.3, *BOX]], (0, 1)),
        ([[1, 0.49, *BOX]], [], (0, 0)),
    ],
)
def test_boxes_match_by_iou_label_and_threshold(expected, actual, counts):
    outputs = [[np.float32(rows).reshape(-1, 6)] for rows in (expected, actual)]
    assert measure_agreement(TaskConfig("detection"), *outputs)[:2] == counts


def test_masks_agree_by_mean_iou_at_different_sizes():
    expected, actual = np.int32([[[0, 1]]]), np.int32([[0, 0, 0, 1]])
    assert measure_agreement(TaskConfig("segmentation"), [expected], [actual]).ratio == pytest.approx(
        (2 / 3 + 1 / 2) / 2
    )


@pytest.mark.parametrize(("steps", "matched_count"), [([1, 0, 2, 2], 1), ([1, 0, 1, 2], 0)])
def test_text_agrees_after_ctc_decoding(steps, matched_count):
    expected, actual = np.eye(3)[None, [1, 1, 2, 0]], np.eye(3)[None, steps]
    assert measure_agreement(TaskConfig("text_recognition"), [expected], [actual])[:2] == (matched_count, 1)


def test_nan_scores_do_not_agree():
    assert measure_agreement(TaskConfig("classification"), [np.float32([[1, 0]])], [np.full((1, 2), np.nan)]).ratio == 0
