"""Recurrent layers, as ONNX's LSTM, GRU and RNN."""

from typing import Any, NamedTuple

from paddlemap import Builder, Mapper, Unsupported, Value, Values, register
from paddlemap.core.tensors import dtypes
from paddlemap.core.tensors.dimensions import Shape, format_shape
from paddlemap.mappers.common.indices import require_length, require_positive
from paddlemap.mappers.common.operands import lookup_option

_MAX_LAYERS = 100


class _Cell(NamedTuple):
    op: str
    gates: tuple[int, ...]  # the index of each ONNX gate in Paddle's gate order
    activation: str = ""


_CELLS = {
    "LSTM": _Cell("LSTM", (0, 3, 1, 2)),
    "GRU": _Cell("GRU", (1, 0, 2)),
    "RNN_TANH": _Cell("RNN", (0,), "Tanh"),
    "RNN_RELU": _Cell("RNN", (0,), "Relu"),
}


def _is_zero(x: Value) -> bool:
    while node := x.get_producer("Expand", "Cast"):
        x = node.get_input(0)
    if node := x.get_producer("ConstantOfShape"):
        return "value" not in node.attrs or not node.attrs["value"].any()
    return (array := x.const) is not None and not array.any()


def _check_shapes(
    x: Value, states: list[Value], weights: list[Value], gate_count: int, directions: int, layers: int, hidden_size: int
) -> None:
    if x.rank != 3:
        raise Unsupported(f"the input {x} should have the axes [time, batch, feature]")
    rows, cell_count = gate_count * hidden_size, layers * directions
    input_size = x.dims[2] if isinstance(x.dims[2], int) else weights[0].known_size(-1)
    widths = [input_size] * directions + [directions * hidden_size] * (cell_count - directions)
    shapes: list[Shape] = [(rows, columns) for width in widths for columns in (width, hidden_size)]
    shapes += [(rows,)] * len(shapes)
    checks = [(f"weight_list[{i}]", *pair) for i, pair in enumerate(zip(weights, shapes))]
    checks += [("the initial state", state, (cell_count, x.dims[1], hidden_size)) for state in states]
    for name, value, expected in checks:
        if value.shape is not None and (
            value.rank != len(expected)
            or any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in zip(value.shape, expected))
        ):
            raise Unsupported(
                f"{name} is {value}, but the input {x} and hidden_size {hidden_size} "
                f"need the shape {format_shape(expected)}"
            )


def _emit_layers(
    g: Builder,
    cell: _Cell,
    x: Value,
    states: list[Value],
    weights: list[Value],
    lengths: Value | None,
    directions: int,
    layers: int,
    hidden_size: int,
) -> tuple[Value, list[Value]]:
    """`weights` holds an input and a hidden matrix for each layer and direction, and then as many biases."""
    require_positive("num_layers and hidden_size", layers, hidden_size)
    require_length(2 if cell.op == "LSTM" else 1, states, "the initial state")
    count = 2 * layers * directions
    if len(weights) != count:
        require_length(2 * count, weights, "weight_list")
    dtype, attrs = (
        x.dtype,
        dict[str, Any](hidden_size=hidden_size, direction="bidirectional" if directions == 2 else None),
    )
    if cell.op == "GRU":
        attrs["linear_before_reset"] = 1
    elif cell.activation:
        attrs["activations"] = [cell.activation] * directions
    if dtype == dtypes.FLOAT64:
        raise Unsupported(f"ONNX Runtime has no float64 kernel for {cell.op}; cast the layer to float32")
    _check_shapes(x, states, weights, len(cell.gates), directions, layers, hidden_size)
    gate_order = g.flatten(g.const(cell.gates)[:, None] * hidden_size + g.arange(hidden_size))
    # ONNX Runtime runs these nodes in float32 alone.
    x, weights = g.cast(x, dtypes.FLOAT32), [g.cast(g.Gather(weight, gate_order), dtypes.FLOAT32) for weight in weights]
    sequence_lens = None if lengths is None else g.cast(g.flatten(lengths), dtypes.INT32)
    final_states = []
    for layer in range(layers):
        weight_indices = range(2 * layer * directions, 2 * (layer + 1) * directions, 2)
        w, r = (g.stack([weights[i + part] for i in weight_indices], 0) for part in (0, 1))
        biases = [g.concat(weights[count + i : count + i + 2], 0) for i in weight_indices if len(weights) > count]
        rows = slice(layer * directions, (layer + 1) * directions) if layers > 1 else slice(None)
        initial_states = [None if _is_zero(state) else g.cast(state[rows], dtypes.FLOAT32) for state in states]
        inputs = [x, w, r, g.stack(biases, 0) if biases else None, sequence_lens, *initial_states]
        y, *last_states = g.emit(cell.op, inputs, attrs, 1 + len(states))
        if sequence_lens is not None:  # an empty sequence keeps its state, where ONNX Runtime gives zeros
            last_states = [
                final_state
                if initial_state is None
                else g.Where(sequence_lens[:, None] > 0, final_state, initial_state)
                for final_state, initial_state in zip(last_states, initial_states)
            ]
        final_states.append(last_states)
        x = g.squeeze(y, [1]) if directions == 1 else g.Reshape(g.transpose(y, [0, 2, 1, 3]), [0, 0, 2 * hidden_size])
    return g.cast(x, dtype), [g.cast(g.concat(parts, 0), dtype) for parts in zip(*final_states)]


def _check_inference(dropout_prob: float, num_layers: int, is_test: bool) -> None:
    if dropout_prob and num_layers > 1 and not is_test:
        raise Unsupported("dropout_prob is not 0 and is_test is False; call eval() on the layer before saving")


@register("rnn")
class Recurrent(Mapper):
    limits = "inference mode only; not float64"
    ignores = ("dropout_state_in", "input_size", "seed")

    def opset7(
        self,
        g: Builder,
        x: Value,
        pre_state: list[Value],
        weight_list: list[Value],
        sequence_length: Value | None,
        *,
        mode: str,
        is_bidirec: bool,
        num_layers: int,
        hidden_size: int,
        dropout_prob: float,
        is_test: bool,
    ) -> Values:
        _check_inference(dropout_prob, num_layers, is_test)
        cell = lookup_option("mode", mode, _CELLS)
        y, states = _emit_layers(
            g, cell, x, pre_state, weight_list, sequence_length, 1 + is_bidirec, num_layers, hidden_size
        )
        return y, g.const([], dtypes.UINT8), states


@register("gru_unit")
class GruStep(Mapper):
    """The weight's memory holds the matrix of both gates, and then that of the candidate."""

    def opset7(
        self,
        g: Builder,
        input: Value,
        hidden_prev: Value,
        weight: Value,
        bias: Value | None,
        *,
        activation: int,
        gate_activation: int,
        origin_mode: bool,
    ) -> Values:
        activation_ops = {"0": "Identity", "1": "Sigmoid", "2": "Tanh", "3": "Relu"}

        def apply_activation(x: Value, activation_id: int) -> Value:
            return g.emit(lookup_option("the activation", str(activation_id), activation_ops), [x], {})[0]

        size, flat_weight = weight.known_size(0), g.flatten(weight)
        gate_weight, candidate_weight = (
            g.reshape(w, [size, -1]) for w in (flat_weight[: 2 * size**2], flat_weight[2 * size**2 :])
        )
        x = input if bias is None else input + bias
        gates = apply_activation(x[:, : 2 * size] + g.MatMul(hidden_prev, gate_weight), gate_activation)
        update, reset_hidden = gates[:, :size], gates[:, size:] * hidden_prev
        candidate = apply_activation(x[:, 2 * size :] + g.MatMul(reset_hidden, candidate_weight), activation)
        start, end = (candidate, hidden_prev) if origin_mode else (hidden_prev, candidate)
        return g.concat([gates, candidate], 1), reset_hidden, start + update * (end - start)


@register("cudnn_lstm")
class CudnnLstm(Mapper):
    """Its weights may be one vector, in the order of the list."""

    limits = f"{Recurrent.limits}; up to {_MAX_LAYERS} layers in one vector"
    ignores = ("cache", "input_size", "max_len", "seed")

    def opset7(
        self,
        g: Builder,
        x: Value,
        init_h: Value,
        init_c: Value,
        w: Value | None,
        weight_list: list[Value] | None,
        sequence_length: Value | None,
        *,
        is_bidirec: bool,
        num_layers: int,
        hidden_size: int,
        dropout_prob: float,
        is_test: bool,
    ) -> Values:
        _check_inference(dropout_prob, num_layers, is_test)
        directions, rows = 1 + is_bidirec, 4 * hidden_size
        if w is not None and not weight_list:
            if num_layers > _MAX_LAYERS:
                raise Unsupported(f"num_layers is {num_layers}; the limit is {_MAX_LAYERS}")
            widths = [x.known_size(-1), *[directions * hidden_size] * (num_layers - 1)]
            shapes = [[rows, n] for width in widths for _ in range(directions) for n in (width, hidden_size)]
            flat_weights = g.split(g.flatten(w), [a * b for a, b in shapes] + [rows] * len(shapes), 0)
            weight_list = [*map(g.reshape, flat_weights, shapes), *flat_weights[len(shapes) :]]
        y, states = _emit_layers(
            g,
            _CELLS["LSTM"],
            x,
            [init_h, init_c],
            weight_list or [],
            sequence_length,
            directions,
            num_layers,
            hidden_size,
        )
        return y, *states
