"""LoD tensors: the rows of several sequences, concatenated, with the offsets at which the sequences start."""

from __future__ import annotations

import re

from paddlemap.core.paddle_ir.program import Op

MAX_LOD_LEVELS = 8
# Detection operator -> its count of boxes for each image, and the input whose LoD stands for a missing count.
BOX_COUNT_INPUTS = {
    **dict.fromkeys(("psroi_pool", "roi_align", "roi_pool"), ("boxes_num", ("boxes",))),
    **dict.fromkeys(("multiclass_nms", "multiclass_nms2", "multiclass_nms3"), ("rois_num", ("bboxes", "b_boxes"))),
    "collect_fpn_proposals": ("multi_level_rois_num", ("multi_level_scores",)),
    "distribute_fpn_proposals": ("rois_num", ("fpn_rois",)),
}
_SEQUENCE_OPS = frozenset(
    """
    beam_search gru im2sequence lod_rank_table lod_reset lstm lstmp sequence_concat sequence_conv sequence_enumerate
    sequence_erase sequence_expand sequence_expand_as sequence_pad sequence_pool sequence_reshape sequence_reverse
    sequence_scatter sequence_slice sequence_softmax sequence_unpad
    fusion_gru fusion_lstm fusion_seqconv_eltadd_relu fusion_seqpool_concat
    """.split()
)
# Operator -> the input, if it has one, that selects its form without LoD.
_DUAL_FORM_OPS = {
    **dict.fromkeys(("add_position_encoding", "box_clip", "row_conv"), ""),
    **dict.fromkeys(("psroi_pool", "roi_align", "roi_pool"), "boxes_num"),
    "collect_fpn_proposals": "multi_level_rois_num",
    "crf_decoding": "length",
    "ctc_align": "input_length",
}


def is_lod_required(op: Op) -> bool:
    return op.name in _SEQUENCE_OPS


def may_read_lod(op: Op) -> bool:
    """Return True if `op` needs a LoD for some inputs, such as a batch of more than one image."""
    return op.name in _SEQUENCE_OPS or (op.name in _DUAL_FORM_OPS and _DUAL_FORM_OPS[op.name] not in op.inputs)


def format_lod_name(name: str, level: int) -> str:
    return f"{name}.lod.{level}" if level else f"{name}.lod"


def parse_lod_name(name: str) -> tuple[str, int]:
    """Return the name of the tensor, and the level, whose offsets are called `name`."""
    match = re.fullmatch(r"(.*)\.lod(?:\.(\d+))?(?:@\d+)?", name, re.DOTALL)
    return (match[1], int(match[2] or 0)) if match else ("", 0)
