import numpy as np

from tests.oracle import Row, append_legacy_op, paddle, parametrize_rows, random_floats, random_ints

F = paddle.nn.functional
X, P, Q = (
    random_floats(4, 5, low=-6, high=6),
    random_floats(4, 5, low=0.01, high=0.99),
    random_floats(4, 5, low=0, high=1, seed=1),
)
LABELS = np.array([0, 4, 2, 2])
BINARY_LABELS = random_ints(4, 1, low=0, high=2, dtype="float32")
LEGACY = {"until": "3.0", "dynamic": False}


@parametrize_rows(
    Row("cross_entropy", lambda x, y: F.cross_entropy(x, y, ignore_index=2), X, LABELS),
    Row(
        "cross_entropy-axis",
        lambda x, y: F.softmax_with_cross_entropy(x, y, axis=1, return_softmax=True),
        random_floats(2, 3, 4),
        random_ints(2, 1, 4, low=0, high=3),
    ),
    Row("cross_entropy-soft", lambda x, y: F.cross_entropy(x, y, soft_label=True, reduction="none"), X, Q),
    Row("cross_entropy-far-apart", lambda x, y: F.cross_entropy(x, y, reduction="none"), X * 20, LABELS),
    Row("cross_entropy-probabilities", lambda x, y: F.cross_entropy(x, y, use_softmax=False), P, LABELS),
    Row(
        "cross_entropy-legacy",
        lambda x, y: append_legacy_op("cross_entropy", {"X": x, "Label": y}, {}, "Y"),
        P,
        LABELS[:, None],
        **LEGACY,
    ),
    Row(
        "nll_loss",
        lambda x, y, w: [F.nll_loss(x, y, w, 4, reduction) for reduction in ("mean", "sum", "none")],
        X,
        LABELS,
        P[0],
        dynamic=[[0], True, False],
    ),
    Row("bce", F.binary_cross_entropy, np.float32([0, 1, 0.3, 1]), np.float32([1, 0, 0.5, 1])),
    Row("bce-logits", lambda x, y: F.binary_cross_entropy_with_logits(x, y, reduction="none"), X, Q),
    Row("bce-pos_weight", lambda x, y, w: F.binary_cross_entropy_with_logits(x, y, pos_weight=w), X, Q, P * 3),
    Row("focal", F.sigmoid_focal_loss, X, Q.round()),
    Row(
        "kl_div",
        lambda x, y: [F.kl_div(x, y, reduction) for reduction in ("mean", "batchmean", "none")],
        X,
        Q.round() * P,
    ),
    Row("kl_div-log", lambda x, y: F.kl_div(x, y, log_target=True), X, Q, since="3.0"),
    Row("smooth_l1", lambda x, y: F.smooth_l1_loss(x, y, "none", 2.0), X, Q),
    Row("log_loss", F.log_loss, P[:, :1], BINARY_LABELS),
    Row(
        "hinge",
        lambda x, y: append_legacy_op("hinge_loss", {"Logits": x, "Labels": y}, {}, "Loss"),
        X[:, :1],
        BINARY_LABELS,
        **LEGACY,
    ),
    Row(
        "rank",
        lambda y, a, b: append_legacy_op("rank_loss", {"Label": y, "Left": a, "Right": b}),
        BINARY_LABELS,
        X[:, :1],
        P[:, :1],
        **LEGACY,
    ),
    Row(
        "modified_huber",
        lambda x, y: append_legacy_op("modified_huber_loss", {"X": x, "Y": y}, {}, ["IntermediateVal", "Out"]),
        X[:, :1],
        BINARY_LABELS,
        **LEGACY,
    ),
    Row("identity_loss", lambda x: [paddle.incubate.identity_loss(x, reduction) for reduction in ("sum", "mean")], X),
    Row("label_smooth", lambda y, prior: [F.label_smooth(y), F.label_smooth(y, prior, 0.3)], Q, P[:1]),
    Row("accuracy", lambda x, y: paddle.metric.accuracy(x, y, 2), X, LABELS[:, None]),
)
def test_loss_matches_paddle(row):
    row.check()
