"""The optimizations that are profitable on every runtime, in the order in which they run."""

from __future__ import annotations

from paddlemap.core.passes.general import (
    affine,
    convolutions,
    elementwise,
    gather_pushdown,
    hoisting,
    matmuls,
    pointwise,
    tokens,
    upsampling,
)
from paddlemap.core.passes.infrastructure.manager import PassList

GENERAL_OPTIMIZATIONS: PassList = [
    (
        elementwise.fuse_hard_swish,
        elementwise.factor_gated_residual,
        convolutions.merge_parallel_convs,
        convolutions.fold_pad_into_conv,
        convolutions.fold_slice_into_conv,
        affine.fold_affine_after_conv,
        affine.fold_affine_before_conv,
        affine.merge_affine_chain,
        matmuls.merge_consecutive_matmuls,
        matmuls.merge_sibling_matmuls,
        gather_pushdown.push_down_gather,
        tokens.transpose_before_flattening,
        tokens.transpose_after_unflattening,
        pointwise.replace_tile_with_expand,
    ),
    hoisting.hoist_invariants,
    # These need the biases to be folded, which makes the convolutions adjacent.
    (
        convolutions.merge_pointwise_convs,
        upsampling.move_pointwise_conv_before_resize,
        pointwise.move_pointwise_conv_before_broadcast,
    ),
    pointwise.merge_linear_into_pointwise_conv,
    convolutions.flush_tiny_weights_to_zero,
]
