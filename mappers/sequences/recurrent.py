"""Recurrent layers over LoD tensors. Their input is already multiplied by the input weight."""

from collections.abc import Callable, Sequence

from paddlemap import Builder, Mapper, Unsupported, Value, Values, register
from paddlemap.core.tensors.dtypes import FLOAT32
from paddlemap.mappers.common.lod import MIN_GROUP_SIZE, Batch, Lod, Sequences
from paddlemap.mappers.common.operands import lookup_option
from paddlemap.mappers.common.windows import emit_int_max

_GROUP_COUNT = 8
_ACTIVATIONS = {"sigmoid": "Sigmoid", "tanh": "Tanh", "relu": "Relu", "identity": "Identity", "": "Identity"}


class TimeSteps:
    """Converts between rows and [step, sequence, feature]. Reversed sequences also start at step 0."""

    def __init__(self, sequences: Sequences, is_reverse: bool) -> None:
        self.g, self.sequences, self.is_reverse = sequences.g, sequences, is_reverse

    def _pad_rows(self, batch: Batch, x: Value) -> Value:
        steps = self.g.arange(batch.max_length)[:, None]
        rows = batch.starts + batch.lengths - 1 - steps if self.is_reverse else batch.starts + steps
        return batch.gather_steps(x, rows)

    def run_layer(self, emit_layer: Callable[..., Value], x: Value, states: Sequence[Value | None], size: int) -> Value:
        """Return the rows of `emit_layer(padded, *states)`, which has `size` features.

        Runtimes compute the padding too, so the layer runs on several groups of sequences of similar length.
        """
        g, sequences = self.g, self.sequences

        def run_batch(batch: Batch) -> Value:
            padded = self._pad_rows(batch, x)
            y = emit_layer(padded, *(None if state is None else batch.select_members(state) for state in states))
            return g.reshape(y, [g.size(padded, 0), batch.count, size])

        steps = sequences.row_coordinates[1]
        steps = sequences.repeat_rows(sequences.lengths - 1) - steps if self.is_reverse else steps
        group_size = emit_int_max(g, (sequences.count + (_GROUP_COUNT - 1)) // _GROUP_COUNT, MIN_GROUP_SIZE)
        return sequences.map_batches(run_batch, [size], x.dtype, steps, group_size)

    def run_loop(self, run_step: Callable[..., list[Value]], x: Value, states: Sequence[Value]) -> list[Value]:
        """Return the rows of each state, where `run_step(x, *states)` gives the next states."""
        g, sizes = self.g, [state.known_size(1) for state in states]

        def emit_loop(padded: Value, *initial_states: Value) -> Value:
            def run_iteration(i: Value, *previous_states: Value) -> list[Value | None]:
                results = run_step(padded[i], *previous_states)
                next_states = [g.reshape(result, g.sizes(state)) for result, state in zip(results, initial_states)]
                return [None, *next_states, g.concat(next_states, 1)]

            y: Value = g.Loop(run_iteration, initial_states, count=g.size(padded, 0))[-1]
            return y

        rows = self.run_layer(emit_loop, x, states, sum(sizes))
        return list(g.split(rows, sizes, 1)) if len(sizes) > 1 else [rows]

    def get_initial_state(self, state: Value | None, size: int, x: Value) -> Value:
        shape = [self.sequences.count, size]
        return self.g.full(shape, 0, x.dtype) if state is None else self.g.reshape(state, shape)


def _get_activation(name: str) -> str:
    return lookup_option("the activation", name, _ACTIVATIONS)


def _apply_activation(g: Builder, name: str, x: Value) -> Value:
    return g.emit(_get_activation(name), [x], {})[0]


def _split_projection(g: Builder, x: Value, bias: Value | None, width: int) -> tuple[Value, Value, Value]:
    """Return (input, weight, bias) whose affine map is `x + bias`. ONNX's layers always multiply by a weight."""
    bias = g.full([width], 0, x.dtype) if bias is None else g.flatten(bias)
    if node := x.get_producer("Add"):
        augend, addend = node.operands
        if addend.is_constant and addend.shape in ((width,), (1, width)) and augend.shape == x.shape:
            x, bias = augend, bias + g.flatten(addend)
    if (node := x.get_producer("MatMul")) and node.get_input(1).is_constant and node.get_input(1).rank == 2:
        return node.get_input(0), node.get_input(1), bias
    return x, g.cast(g.Equal(g.arange(width)[:, None], g.arange(width)), x.dtype), bias


def _emit_layer(
    steps: TimeSteps,
    op: str,
    x: Value,
    weight: Value,
    bias: Value | None,
    states: Sequence[Value | None],
    activations: Sequence[str],
    reorder_gates: Callable[[Value], Value],
    peepholes: Value | None = None,
) -> Value:
    """Emit ONNX's `op`. `reorder_gates` converts the first axis of a weight from Paddle's gates to ONNX's."""
    g, size = steps.g, weight.known_size(0)
    x, input_weight, bias = _split_projection(g, x, bias, weight.known_size(1))
    w, r = (reorder_gates(g.transpose(matrix, [1, 0]))[None] for matrix in (input_weight, weight))
    b = g.concat([reorder_gates(bias), g.full_like(bias, 0)], 0)[None]
    attrs = {
        "hidden_size": size,
        "activations": None if _are_default(activations) else [*map(_get_activation, activations)],
    }

    def emit_node(padded: Value, *states: Value | None) -> Value:
        inputs = [None if value is None else value[None] for value in (*states, *[peepholes] * (op == "LSTM"))]
        return g.emit(op, [padded, w, r, b, None, *inputs], attrs, 1 + len(states))[0]

    return steps.run_layer(
        emit_node, x, [s if s is None else steps.get_initial_state(s, size, x) for s in states], size
    )


def _are_default(activations: Sequence[str]) -> bool:
    return activations[0] == "sigmoid" and set(activations[1:]) == {"tanh"}


def _has_onnx_kernel(g: Builder, op: str, x: Value, activations: Sequence[str]) -> bool:
    if f"{op}.activations" in g.avoid and not _are_default(activations):
        return False
    return x.dtype == FLOAT32 and "Identity" not in map(_get_activation, activations)


def _check_shapes(x: Value, weight: Value, gate_count: int, size: int) -> None:
    if x.rank != 2 or weight.rank != 2 or not x.known_size(1) == weight.known_size(1) == gate_count * size:
        raise Unsupported(f"the input {x} and the weight {weight} should be matrices with {gate_count * size} columns")


def emit_gru(
    steps: TimeSteps,
    x: Value,
    h0: Value | None,
    weight: Value,
    bias: Value | None,
    activations: tuple[str, str],
    origin_mode: bool,
) -> Value:
    """`activations` are the gates' and the candidate's. The weight's memory holds the gates' matrix first."""
    g, size, flat_weight = steps.g, weight.known_size(0), steps.g.flatten(weight)
    _check_shapes(x, weight, 3, size)
    gate_weight, candidate_weight = (g.reshape(w, [size, -1]) for w in g.split(flat_weight, [2 * size**2, size**2], 0))

    def reorder_gates(w: Value) -> Value:
        return w if origin_mode else g.concat([-w[:size], w[size:]], 0)  # 1 - sigmoid(x) = sigmoid(-x)

    def run_step(x: Value, hidden: Value) -> list[Value]:
        gates = _apply_activation(g, activations[0], x[:, : 2 * size] + g.MatMul(hidden, gate_weight))
        candidate = x[:, 2 * size :] + g.MatMul(gates[:, size:] * hidden, candidate_weight)
        candidate = _apply_activation(g, activations[1], candidate)
        start, end = (candidate, hidden) if origin_mode else (hidden, candidate)
        return [start + gates[:, :size] * (end - start)]

    if _has_onnx_kernel(g, "GRU", x, activations) and (origin_mode or activations[0] == "sigmoid"):
        weight = g.concat([gate_weight, candidate_weight], 1)
        return _emit_layer(steps, "GRU", x, weight, bias, [h0], activations, reorder_gates)
    return steps.run_loop(run_step, x if bias is None else x + bias, [steps.get_initial_state(h0, size, x)])[0]


def emit_lstm(
    steps: TimeSteps,
    x: Value,
    states: Sequence[Value | None],
    weight: Value,
    bias: Value,
    activations: tuple[str, str, str],
    use_peepholes: bool,
    is_cell_used: bool,
    project_hidden_state: Callable[[Value], Value] | None = None,
    cell_clip: float = 0,
) -> list[Value]:
    """Return the hidden rows and, if `is_cell_used`, the cell's. `activations`: of the gates, candidate and cell.

    The gates are the candidate, input, forget and output. The bias ends with the peepholes of the last three.
    """
    g, size = steps.g, weight.known_size(1) // 4
    _check_shapes(x, weight, 4, size)
    bias = g.flatten(bias)
    peepholes = [bias[i * size : (i + 1) * size] for i in (4, 5, 6)] if use_peepholes else []

    def reorder_gates(w: Value) -> Value:
        return g.concat([w[i * size : (i + 1) * size] for i in (1, 3, 2, 0)], 0)

    def run_step(x: Value, hidden: Value, cell: Value) -> list[Value]:
        candidate, *gates = g.split(x + g.MatMul(hidden, weight), 4, 1)

        def compute_gate(i: int, cell: Value) -> Value:
            return _apply_activation(g, activations[0], gates[i] + cell * peepholes[i] if peepholes else gates[i])

        cell = _apply_activation(g, activations[1], candidate) * compute_gate(0, cell) + cell * compute_gate(1, cell)
        cell = g.Clip(cell, -cell_clip, cell_clip) if cell_clip > 0 else cell
        hidden = compute_gate(2, cell) * _apply_activation(g, activations[2], cell)
        return [project_hidden_state(hidden) if project_hidden_state else hidden, cell]

    needs_loop = is_cell_used or project_hidden_state or (peepholes and "LSTM.P" in g.avoid)
    if _has_onnx_kernel(g, "LSTM", x, activations) and not needs_loop:
        p = g.concat([peepholes[i] for i in (0, 2, 1)], 0) if peepholes else None
        return [_emit_layer(steps, "LSTM", x, weight, bias[: 4 * size], states, activations, reorder_gates, p)]
    initial_states = [steps.get_initial_state(*pair, x) for pair in zip(states, (weight.known_size(0), size))]
    return steps.run_loop(run_step, x + bias[: 4 * size], initial_states)


@register("gru")
class Gru(Mapper):
    def opset11(
        self,
        g: Builder,
        input: Value,
        input_lod: Lod,
        h0: Value | None,
        weight: Value,
        bias: Value | None,
        *,
        activation: str,
        gate_activation: str,
        is_reverse: bool,
        origin_mode: bool,
    ) -> Values:
        steps = TimeSteps(Sequences.from_lod(g, input, input_lod), is_reverse)
        return None, None, None, emit_gru(steps, input, h0, weight, bias, (gate_activation, activation), origin_mode)


@register("lstm", "lstmp")
class Lstm(Mapper):
    """`lstmp` projects the hidden state."""

    def opset11(
        self,
        g: Builder,
        input: Value,
        input_lod: Lod,
        h0: Value | None,
        c0: Value | None,
        weight: Value,
        proj_weight: Value | None,
        bias: Value,
        *,
        use_peepholes: bool,
        is_reverse: bool,
        gate_activation: str,
        cell_activation: str,
        candidate_activation: str,
        proj_activation: str = "tanh",
        cell_clip: float = 0,
        proj_clip: float = 0,
    ) -> Values:
        def project_hidden_state(hidden: Value) -> Value:
            assert proj_weight is not None
            # Paddle applies cell_activation wherever proj_activation is not the identity.
            name = proj_activation if _get_activation(proj_activation) == "Identity" else cell_activation
            projection = _apply_activation(g, name, g.MatMul(hidden, proj_weight))
            return g.Clip(projection, -proj_clip, proj_clip) if proj_clip > 0 else projection

        return emit_lstm(
            TimeSteps(Sequences.from_lod(g, input, input_lod), is_reverse),
            input,
            [h0, c0],
            weight,
            bias,
            (gate_activation, candidate_activation, cell_activation),
            use_peepholes,
            self.op.is_used(1),
            None if proj_weight is None else project_hidden_state,
            cell_clip,
        )
