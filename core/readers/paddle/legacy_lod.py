"""Make LoD explicit: each level of a tensor's LoD becomes an int64 variable of offsets, the outermost first.

This runs on statements, before SSA, so control flow carries offsets as it does any other variable. An operator that
reads the LoD of its input `x` gets the input `x_lod`, and one that computes offsets gets them as a last result.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from paddlemap.core.paddle_ir.lod import BOX_COUNT_INPUTS, format_lod_name
from paddlemap.core.paddle_ir.program import Block, Op, Var, flatten_ports, walk_ops
from paddlemap.core.tensors.dtypes import INT64

type _Levels = Sequence[Var | None]  # None is a level that the operator computes
_NEW = (None,)


class _Rule(NamedTuple):
    inputs: str  # those whose LoD the mapper takes
    get_levels: Callable[..., _Levels]  # from the LoD of these inputs to that of the results
    results: Sequence[int] = (0,)


_RULES = {
    "add_position_encoding": _Rule("x", lambda x: x),
    "array_to_lod_tensor": _Rule("x", lambda x: _NEW),
    "beam_search": _Rule("scores", lambda scores: _NEW * 2, (0, 1)),
    "beam_search_decode": _Rule("ids", lambda ids: _NEW * 2, (0, 1)),
    "box_clip": _Rule("input", lambda input: input),
    "crf_decoding": _Rule("emission", lambda emission: emission),
    "ctc_align": _Rule("input", lambda input: _NEW if input else ()),
    "fusion_gru": _Rule("x", lambda x: x, (4,)),
    "fusion_lstm": _Rule("x", lambda x: x, (0, 1)),
    "fusion_repeated_fc_relu": _Rule("x", lambda x: x, (1,)),
    "fusion_seqconv_eltadd_relu": _Rule("x", lambda x: x),
    "fusion_seqpool_concat": _Rule("x", lambda x: _NEW),
    "gru": _Rule("input", lambda input: input, (3,)),
    "im2sequence": _Rule("", lambda: _NEW),
    "lod_rank_table": _Rule("x", lambda x: ()),
    "lod_reset": _Rule("y", lambda y: y or _NEW),
    "lod_tensor_to_array": _Rule("x", lambda x: ()),
    "lstm": _Rule("input", lambda input: input, (0, 1)),
    "lstmp": _Rule("input", lambda input: input, (0, 1)),
    "reorder_lod_tensor_by_rank": _Rule("x", lambda x: _NEW * len(x)),
    "row_conv": _Rule("x", lambda x: x),
    "sequence_concat": _Rule("x", lambda x: _NEW),
    "sequence_conv": _Rule("x", lambda x: x),
    "sequence_enumerate": _Rule("x", lambda x: x),
    "sequence_erase": _Rule("x", lambda x: (*x[:-1], None)),
    "sequence_expand": _Rule("x y", lambda x, y: _NEW if x else ()),
    "sequence_expand_as": _Rule("y", lambda y: y),
    "sequence_pad": _Rule("x", lambda x: ()),
    "sequence_pool": _Rule("x", lambda x: x[:-1]),
    "sequence_reshape": _Rule("x", lambda x: _NEW),
    "sequence_reverse": _Rule("x", lambda x: x),
    "sequence_scatter": _Rule("ids", lambda ids: ()),
    "sequence_slice": _Rule("x", lambda x: _NEW),
    "sequence_softmax": _Rule("x", lambda x: x),
    "sequence_unpad": _Rule("", lambda: _NEW),
    "shrink_rnn_memory": _Rule("x", lambda x: _NEW * len(x)),
}
# These inputs are valid with and without a LoD, with different results.
_OPTIONAL_LOD_INPUTS = {
    "full_batch_size_like": "input",
    "lod_reset": "y",
    "reorder_lod_tensor_by_rank": "x",
    "sequence_expand": "x",
    "shrink_rnn_memory": "x",
}
# Detection operator -> the index of its count of boxes for each image, and those of the results that this counts.
_BOX_COUNT_RESULTS = {
    "collect_fpn_proposals": (1, (0,)),
    "distribute_fpn_proposals": (1, (0,)),
    **dict.fromkeys(("generate_proposals", "legacy_generate_proposals"), (2, (0, 1))),
    **dict.fromkeys(("matrix_nms", "multiclass_nms", "multiclass_nms2", "multiclass_nms3"), (2, (0, 1))),
}
# The results of these operators have the LoD of the first operand.
_SHARING_OPS = frozenset(
    """
    abs acos add add_n affine_channel argsort asin assign atan batch_norm bitwise_and bitwise_not bitwise_or cast ceil
    clip conv2d cos cos_sim cosh cross_entropy cross_entropy2 cumsum depthwise_conv2d divide dropout elementwise_pow elu
    embedding equal erf exp fc fill_zeros_like floor floor_divide full_like gelu greater_equal greater_than hardshrink
    hardsigmoid hardswish hardtanh increment iou_similarity label_smooth layer_norm leaky_relu legacy_embedding
    legacy_matmul legacy_one_hot less_equal less_than log log_softmax logical_and logical_not logical_or logical_xor
    logsigmoid lrn matmul matmul_with_flatten maximum minimum multiply not_equal one_hot pool2d pow prelu reciprocal
    relu relu6 remainder round rsqrt scale selu sigmoid sign silu sin sinh soft_relu softmax softplus softshrink
    softsign sqrt square stanh subtract swish tanh tanh_shrink thresholded_relu topk topk_v1
    fused_elementwise_add fused_elementwise_div fused_elementwise_mul fused_elementwise_sub fused_softplus
    """.split()
)
# These share it if they keep the number of rows, and those if they do not work along axis 0.
_RESHAPING_OPS = frozenset("flatten flatten2 reshape squeeze unsqueeze".split())
_AXIS_OPS = frozenset("concat max mean min prod slice split split_with_num stack sum".split())
# Paddle 1 shares the LoD through these, and Paddle 2.6 does not.
_PADDLE_1_SHARING_OPS = frozenset("abs conv2d depthwise_conv2d max mean min prod sum".split())
_DROPPING_OPS = frozenset(
    """
    argmax argmin array_length full_batch_size_like gru_unit is_empty lstm_unit max_sequence_len psroi_pool
    roi_align roi_pool shape transpose
    """.split()
)


def add_lod_variables(body: Block, input_levels: Mapping[Var, int], version: tuple[int, ...]) -> list[str]:
    """Rewrite `body` in place. Return the names of the outputs that are appended to its results."""
    rewriter, inputs = _Rewriter(body, version), body.args
    body.args = []
    for var in inputs:
        rewriter.lods[var] = [rewriter.get_lod_var(var, level) for level in range(input_levels.get(var, 0))]
        body.args += [var, *rewriter.lods[var]]
    rewriter.rewrite_block(body)
    body.ops[:0] = [Op("create_array", {}, {}, [var]) for var in rewriter.lod_vars.values() if var.is_array]
    outputs = {
        format_lod_name(var.name, level): offsets
        for var in body.results
        for level, offsets in enumerate(rewriter.lods.get(var, ()))
    }
    body.results += outputs.values()
    return list(outputs)


def _create_lod_var(name: str, is_array: bool = False) -> Var:
    var = Var(name, INT64, (-1,), is_array)
    var.is_lod = True
    return var


class _Rewriter:
    def __init__(self, body: Block, version: tuple[int, ...]) -> None:
        self._uncertain_ops = _PADDLE_1_SHARING_OPS if version >= (2, 3) else frozenset()
        self.lods: dict[Var, Sequence[Var]] = {}
        self.lod_vars: dict[tuple[Var, int], Var] = {}
        self._unknown_lods: dict[Var, str] = {}  # the operator after which the variable's LoD is not known
        writes = Counter([*body.args, *(var for op in walk_ops(body) for var in flatten_ports(op.results))])
        self._mutable_vars = {var for var, count in writes.items() if count > 1}
        self._ops: list[Op] = []

    def get_lod_var(self, var: Var, level: int) -> Var:
        if (var, level) not in self.lod_vars:
            self.lod_vars[var, level] = _create_lod_var(format_lod_name(var.name, level), var.is_array)
            if var in self._mutable_vars:
                self._mutable_vars.add(self.lod_vars[var, level])
        return self.lod_vars[var, level]

    def rewrite_block(self, block: Block) -> None:
        outer_ops, self._ops = self._ops, []
        for op in block.ops:
            if op.blocks:
                self._rewrite_control_flow(op)
            else:
                self._rewrite_op(op)
        block.ops, self._ops = self._ops, outer_ops

    def _rewrite_control_flow(self, op: Op) -> None:
        for block in op.blocks:
            level_counts = {var: len(lod) for var, lod in self.lods.items()}
            self.rewrite_block(block)
            for var, count in level_counts.items():
                if len(self.lods[var]) != count:
                    self._set_unknown_lod([var], op.name)
        self._ops.append(op)
        self._set_unknown_lod(flatten_ports(op.results), op.name)

    def _get_lod(self, op: Op, name: str) -> list[Var]:
        """For a list of tensors, return the levels of each in turn."""
        return [offsets for var in flatten_ports([op.inputs.get(name)]) for offsets in self.lods.get(var, ())]

    def _set_lod(self, results: Sequence[Var], lod: Sequence[Var]) -> None:
        for var in results:
            self._unknown_lods.pop(var, None)
            self.lods[var] = lod
            if not self._mutable_vars.isdisjoint((var, *lod)):
                self.lods[var] = [self.get_lod_var(var, level) for level in range(len(lod))]
                self._ops += [Op("assign", {"x": a}, {}, [b]) for a, b in zip(lod, self.lods[var]) if a is not b]

    def _set_unknown_lod(self, results: Sequence[Var], op_name: str) -> None:
        self._set_lod(results, ())
        self._unknown_lods |= dict.fromkeys(results, op_name)

    def _rewrite_op(self, op: Op) -> None:
        results = flatten_ports(op.results)
        for var in flatten_ports([op.inputs.get(_OPTIONAL_LOD_INPUTS.get(op.name, ""))]):
            if var in self._unknown_lods:
                op.attrs["lod_after"] = self._unknown_lods[var]  # lowering refuses it
        if op.name == "full_batch_size_like" and not op.attrs.get("input_dim_idx"):
            for var in filter(self.lods.get, flatten_ports([op.inputs.get("input")])):
                op.inputs["input"] = self._emit_lengths(var)  # the batch size is the number of sequences
        if op.name in BOX_COUNT_INPUTS:
            self._add_box_counts(op, *BOX_COUNT_INPUTS[op.name])
        self._ops.append(op)
        if op.name in _RULES and results:
            self._apply_rule(op, _RULES[op.name])
        elif op.name in _BOX_COUNT_RESULTS:
            self._add_box_offsets(op, *_BOX_COUNT_RESULTS[op.name])
        elif op.name == "array_write":
            self._write_array(op, results[0])
        elif op.name == "array_read" and (arrays := self._get_lod(op, "array")):
            lod = [self.get_lod_var(results[0], level) for level in range(len(arrays))]
            self._ops += [Op(op.name, op.inputs | {"array": a}, {}, [b]) for a, b in zip(arrays, lod)]
            self._set_lod(results, lod)
        elif op.name != "create_array":
            self._propagate_lod(op, results)

    def _apply_rule(self, op: Op, rule: _Rule) -> None:
        lods = {f"{name}_lod": self._get_lod(op, name) for name in rule.inputs.split()}
        op.inputs |= {name: lod for name, lod in lods.items() if lod}
        levels = rule.get_levels(*lods.values())
        if op.name == "lod_reset" and op.attrs.get("append") and not lods["y_lod"]:
            levels = (*self._get_lod(op, "x"), None)
        results = flatten_ports(op.results[index] for index in rule.results)
        self._set_lod(flatten_ports(op.results), ())
        if results:
            lod = [offsets or self.get_lod_var(results[0], level) for level, offsets in enumerate(levels)]
            if new_vars := [var for var, offsets in zip(lod, levels) if offsets is None]:
                op.results.append(new_vars)
            self._set_lod(results, lod)

    def _emit_lengths(self, var: Var) -> Var:
        lengths = _create_lod_var(f"{self.lods[var][-1].name}.lengths")
        self._ops.append(Op("lod_to_lengths", {"x": var, "x_lod": list(self.lods[var])}, {}, [lengths]))
        return lengths

    def _add_box_counts(self, op: Op, counts_name: str, boxes_names: Sequence[str]) -> None:
        boxes = flatten_ports(op.inputs.get(name) for name in boxes_names)
        if counts_name in op.inputs or not boxes:
            return
        scores = op.inputs.get("scores")
        if boxes[0] in self._unknown_lods and isinstance(scores, Var) and len(scores.shape or ()) == 2:
            op.attrs["lod_after"] = self._unknown_lods[boxes[0]]  # without counts, NMS assumes one image
        if all(self.lods.get(var) for var in boxes):
            counts = [self._emit_lengths(var) for var in boxes]
            op.inputs[counts_name] = counts if isinstance(op.inputs.get(boxes_names[0]), list) else counts[0]

    def _add_box_offsets(self, op: Op, counts_index: int, indices: Sequence[int]) -> None:
        self._set_lod(flatten_ports(op.results), ())
        boxes = flatten_ports(op.results[:1])
        if not boxes or (op.name == "distribute_fpn_proposals" and "rois_num" not in op.inputs):
            return
        op.results += [None] * (counts_index + 1 - len(op.results))
        if not op.results[counts_index]:
            counts = [_create_lod_var(f"{var.name}.lengths") for var in boxes]
            op.results[counts_index] = counts if isinstance(op.results[0], list) else counts[0]
        for var, lengths in zip(boxes, flatten_ports([op.results[counts_index]])):
            offsets = self.get_lod_var(var, 0)
            self._ops.append(Op("lengths_to_lod", {"x": lengths}, {}, [offsets]))
            self._set_lod([var, *flatten_ports(op.results[index] for index in indices[1:])], [offsets])

    def _write_array(self, op: Op, array: Var) -> None:
        lod, (item,) = self._get_lod(op, "x"), flatten_ports([op.inputs["x"]])
        if item in self._unknown_lods or array in self._unknown_lods or len(self.lods.get(array, lod)) != len(lod):
            self._set_unknown_lod([array], self._unknown_lods.get(item, op.name))
            return
        self.lods[array] = [self.get_lod_var(array, level) for level in range(len(lod))]
        self._ops += [Op(op.name, op.inputs | {"array": a, "x": x}, {}, [a]) for a, x in zip(self.lods[array], lod)]

    def _propagate_lod(self, op: Op, results: list[Var]) -> None:
        sources = flatten_ports(op.inputs.values())
        if is_shared := op.name not in self._uncertain_ops and _is_lod_shared(op):
            name = next((name for name in ("x", "input", "inputs") if name in op.inputs), next(iter(op.inputs), ""))
            if op.name == "box_coder":
                is_by_prior = op.attrs.get("axis") == 1 and op.attrs.get("code_type") == "decode_center_size"
                name = "prior_box" if is_by_prior else "target_box"
            sources = flatten_ports([op.inputs.get(name)])[:1]
        elif op.name in _DROPPING_OPS:
            sources = []
        if causes := [self._unknown_lods[var] for var in sources if var in self._unknown_lods]:
            self._set_unknown_lod(results, causes[0])
        elif is_shared or not any(map(self.lods.get, sources)):
            self._set_lod(results, self.lods.get(sources[0], ()) if sources else ())
        else:
            self._set_unknown_lod(results, op.name)


def _is_lod_shared(op: Op) -> bool:
    if op.name == "legacy_expand":
        return list(op.attrs.get("shape", ()))[:1] == [1]
    if op.name == "pad":
        return list(op.attrs.get("paddings", ()))[:2] == [0, 0]
    if op.name not in _RESHAPING_OPS and op.name not in _AXIS_OPS:
        return op.name in _SHARING_OPS or op.name == "box_coder"
    shapes = [var.shape for var in flatten_ports([op.inputs.get("x") or op.inputs.get("input"), *op.results[:1]])]
    if not shapes or not (before := shapes[0]) or not (after := shapes[-1]):
        return False
    if op.name in _RESHAPING_OPS:
        if -1 in (*before[1:], *after[1:]):
            return before[0] == after[0]
        return math.prod(before[1:]) == math.prod(after[1:])
    axes = op.attrs.get("axes", op.attrs.get("axis", 0))
    axes = axes if isinstance(axes, list) else [axes]
    return bool(axes) and "axis" not in op.inputs and not {0, -len(before)} & set(axes)
