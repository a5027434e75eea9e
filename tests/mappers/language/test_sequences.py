"""Recurrent layers and decoding."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.oracle import Row, append_legacy_op, check, paddle, parametrize_rows, random_floats, random_ints

nn = paddle.nn
LENGTHS = np.array([3, 1, 4])


def decode_crf(emission, transition, length, label=None):
    inputs = {"Emission": emission, "Transition": transition, "Length": length}
    return append_legacy_op(
        "crf_decoding", inputs | ({} if label is None else {"Label": label}), {}, {"ViterbiPath": "int64"}
    )


def align_ctc(x, lengths):
    attrs = {"blank": 1, "merge_repeated": True, "padding_value": 9}
    return append_legacy_op("ctc_align", {"Input": x, "InputLength": lengths}, attrs, ["Output", "OutputLength"])


@parametrize_rows(
    *(
        Row(
            f"viterbi-{tags}-{lengths.max()}",
            lambda *xs, t=tags: paddle.text.viterbi_decode(*xs, t),
            random_floats(3, 5, 4),
            random_floats(4, 4),
            lengths,
        )
        for tags in (False, True)
        for lengths in (LENGTHS, np.ones(3, "int64"))
    ),
    Row("gather_tree", nn.functional.gather_tree, random_ints(4, 2, 3), random_ints(4, 2, 3, low=0, high=3)),
    Row(
        "crf_decoding",
        decode_crf,
        random_floats(3, 5, 4),
        random_floats(6, 4),
        LENGTHS,
        dynamic=[[0, 1], False, True],
        until="3.0",
    ),
    Row(
        "crf_decoding-label",
        decode_crf,
        random_floats(3, 5, 2),
        random_floats(4, 2),
        LENGTHS,
        random_ints(3, 5, low=0, high=2),
        dynamic=False,
        until="3.0",
    ),
    Row("ctc_align", align_ctc, random_ints(3, 6, low=0, high=3), LENGTHS[:, None] + 2, until="3.0"),
)
def test_decoding_operator_matches_paddle(row):
    row.check()


class RecurrentModel(nn.Layer):
    def __init__(self, layer, with_lengths):
        super().__init__()
        self.layer, self.with_lengths = layer, with_lengths

    def forward(self, x, h, lengths):
        state = (h, h * 0.5) if isinstance(self.layer, nn.LSTM) else h
        y, final_state = self.layer(x, state, lengths if self.with_lengths else None)
        return y, final_state, lengths * 2


@given(
    st.sampled_from(["LSTM", "GRU", "tanh", "relu"]),
    st.integers(1, 2),
    st.integers(1, 2),
    st.booleans(),
    st.booleans(),
    st.sampled_from([9, 14, 22]),
)
def test_rnn_matches_paddle_without_a_loop(kind, layers, directions, time_major, with_lengths, opset):
    options = {"direction": ["forward", "bidirect"][directions - 1], "time_major": time_major, "dropout": 0.2}
    layer_class, cell_options = (getattr(nn, kind), {}) if kind.isupper() else (nn.SimpleRNN, {"activation": kind})
    paddle.seed(0)
    net = RecurrentModel(layer_class(2, 5, layers, **options, **cell_options), with_lengths)
    x, h = random_floats(*((4, 3) if time_major else (3, 4)), 2), random_floats(layers * directions, 3, 5)
    model = check(net, x, h, np.array([3, 0, 4]), opsets=[opset], dynamic=[[0, 1], [1], True], dygraph=True)
    nodes_per_layer = directions if with_lengths else 1  # the reverse direction reads its own order of steps
    assert sum(node.op_type in ("LSTM", "GRU", "RNN") for node in model.graph.node) == layers * nodes_per_layer
