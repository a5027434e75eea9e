import numpy as np
import pytest

from paddlemap import PaddlemapError
from paddlemap.core.image_tasks import config as tasks
from paddlemap.core.image_tasks.config import TaskConfig
from paddlemap.measurement.accuracy_guard import AccuracyGuard, compute_confidence_interval
from paddlemap.measurement.pixel_noise import add_pixel_noise
from paddlemap.measurement.samples import Samples
from paddlemap.measurement.task_losses import select_metric


def create_samples(count):
    return Samples([lambda index=index: {"x": np.array([[index]])} for index in range(count)])


def create_classifier(wrong_indices=(), seen_indices=None):
    def classify(feed):
        if seen_indices is not None:
            seen_indices.append(feed["x"].item())
        return [np.float32([[0, 1] if feed["x"].item() in wrong_indices else [1, 0]])]

    return classify


def test_guard_uses_three_disjoint_splits(tmp_path):
    guard, selection, test = AccuracyGuard(create_samples(200), create_classifier(), tmp_path), [], []
    assert guard.is_accurate(create_classifier(seen_indices=selection))
    report = guard.run_final_test(create_classifier(seen_indices=test))
    calibration = [feed["x"].item() for feed in guard.calibration.iterate_feeds()]
    assert sorted(calibration + selection + test) == list(range(200))
    assert (len(calibration), len(selection), report.sample_count) == (50, 50, 100)
    with pytest.raises(AssertionError):
        guard.run_final_test(create_classifier())


def test_final_test_rejects_a_model_that_is_right_only_on_the_samples_that_shaped_it(tmp_path):
    guard, seen_indices = AccuracyGuard(create_samples(200), create_classifier(), tmp_path), []
    guard.is_accurate(create_classifier(seen_indices=seen_indices))
    seen_indices += [feed["x"].item() for feed in guard.calibration.iterate_feeds()]
    overfitted_model = create_classifier(sorted(set(range(200)) - set(seen_indices))[:5])
    assert guard.is_accurate(overfitted_model)
    assert not guard.is_accurate(create_classifier(seen_indices[:1]))
    with pytest.raises(PaddlemapError, match=r"fails the final test, which needs 99.00%.* 100 test samples: 95.00%"):
        guard.run_final_test(overfitted_model)


def test_guard_names_the_sample_count_that_suffices(tmp_path):
    with pytest.raises(PaddlemapError, match=r"too few to support --min-agreement 0\.99.*at least 200 such"):
        AccuracyGuard(create_samples(60), create_classifier(), tmp_path)
    AccuracyGuard(create_samples(60), create_classifier(), tmp_path, min_agreement=0.95)


def test_noise_floor_lowers_the_required_agreement_by_at_most_five_points(tmp_path):
    image = np.arange(256, dtype="float32").reshape(1, 1, 16, 16)

    def classify_parity(feed):
        return [np.eye(2, dtype="float32")[[int(feed["x"].sum()) % 2]]]

    guard = AccuracyGuard(Samples([lambda: {"x": image}] * 200), classify_parity, tmp_path)
    report = guard.run_final_test(classify_parity)
    assert 0.3 < report.noise_floor < 0.7
    assert report.required_agreement == pytest.approx(0.94)


def test_pixel_noise_is_one_level_and_ignores_outliers_and_other_inputs():
    random = np.random.default_rng(0)
    pixels = (random.integers(0, 256, (1, 3, 32, 32)) / 127.5 - 1).astype("float32")
    features = random.standard_normal((1, 3, 32, 32), "float32")
    features[..., 0, 0] = 1e4
    feed = {"pixels": pixels, "features": features, "table": pixels[0, 0]}
    changes = {name: np.abs(array - feed[name]).max() for name, array in add_pixel_noise(feed, random).items()}
    assert changes == pytest.approx({"pixels": 1 / 127.5, "features": 0, "table": 0}, abs=3e-3)


def test_confidence_interval_equals_clopper_pearson_for_binary_losses():
    assert compute_confidence_interval(np.zeros(60), np.ones(60)) == pytest.approx((0.9404, 1), abs=5e-3)
    assert compute_confidence_interval(np.arange(100) < 5, np.ones(100)) == pytest.approx((0.8872, 0.9836), abs=5e-3)


@pytest.mark.parametrize("shape", [(1, 1000), (1, 1, 9), (1, 5, 1, 1)])
def test_unknown_task_loses_the_probability_of_a_changed_top_1(shape):
    expected, actual = np.full((2, np.prod(shape)), 80, "float32")
    expected[:2], actual[:2] = (100, 100 - np.log(2)), (100 - np.log(2), 100)
    loss = select_metric(None).compute_loss([expected.reshape(shape)], [actual.reshape(shape)])
    assert (loss.loss / loss.weight, loss.identical_count) == pytest.approx((0.5, 0), abs=1e-4)


def test_class_loss_counts_nan_as_wrong():
    compute_loss = select_metric(TaskConfig(tasks.CLASSIFICATION)).compute_loss
    assert compute_loss([np.float32([[0.75, 0.25]])], [np.float32([[0.4, 0.6]])])[:2] == (0.5, 0.75)
    assert compute_loss([np.float32([[0.75, 0.25]])], [np.float32([[np.nan, np.nan]])])[:2] == (0.75, 0.75)


@pytest.mark.parametrize(("actual_ids", "distance"), [([3, 1, 3, 2, 3], 0), ([1, 2], 1), ([2, 3, 1], 2)])
def test_text_loss_is_the_edit_distance_after_trimming(actual_ids, distance):
    compute_loss = select_metric(TaskConfig(tasks.TEXT_RECOGNITION, ("", "a", "b", " "))).compute_loss
    assert compute_loss([np.eye(4)[None, [1, 3, 2]]], [np.eye(4)[None, actual_ids]])[:3] == (distance, 3, 0)


@pytest.mark.parametrize(
    ("expected_score", "actual_score", "loss"), [(0.51, 0.49, 0.05), (0.9, 0.49, 1), (0.9, 0.6, 0)]
)
def test_box_loss_grows_with_the_margin_over_the_threshold(expected_score, actual_score, loss):
    pytest.importorskip("cv2")
    expected, actual = ([np.float32([[0, score, 0, 0, 9, 9]])] for score in (expected_score, actual_score))
    assert select_metric(TaskConfig(tasks.DETECTION)).compute_loss(expected, actual).loss == pytest.approx(loss, 1e-4)
