"""The table of planners. An op takes that of its own class, or else of its nearest base."""

from pullback.kernels.convolution import planners as convolution
from pullback.kernels.fusion import batches, maps
from pullback.kernels.fusion import planners as fusion
from pullback.kernels.gathering import compaction, gather, mentions, scatter
from pullback.kernels.linalg import cross, elimination, exponential
from pullback.kernels.matmul import planners as matmul
from pullback.kernels.ordering import searching, selecting, sorting
from pullback.kernels.pointwise import checks, creation, elementwise, movement
from pullback.kernels.pooling import average, maximum
from pullback.kernels.reduction import planners as reduction
from pullback.kernels.reduction import products
from pullback.kernels.regions import align, nms, pool
from pullback.kernels.resampling import interpolation, padding
from pullback.kernels.rows import planners as rows
from pullback.kernels.sampling import planners as sampling
from pullback.kernels.scan import planners as scan
from pullback.kernels.stencil import planners as stencil
from pullback.kernels.weighted import planners as weighted
from pullback.ops.arithmetic import Scale
from pullback.ops.assignment import LastMention, ScatterExtreme, TruePlaces
from pullback.ops.checks import Check, Checked, Kept
from pullback.ops.convolution import BiasBackward, Conv, ConvTranspose, ConvWeightBackward
from pullback.ops.creation import Full, Ramp, Random
from pullback.ops.elementwise import Elementwise
from pullback.ops.fusion import Map, Maps, Samples, WithEpilogue, WithPrologue
from pullback.ops.gathering import Gather, ScatterAdd
from pullback.ops.linalg import Cofactors, Cross, Det, MatrixExp, Solve
from pullback.ops.matmul import Matmul
from pullback.ops.movement import (
    Arrange,
    Barrier,
    Cat,
    Copy,
    Detach,
    Expand,
    Flip,
    Overwrite,
    Permute,
    Reshape,
    Roll,
    Slice,
    Split,
    Unslice,
)
from pullback.ops.normalization import Moments, Norm, NormGradient, Projections
from pullback.ops.ordering import Argsort, SearchSorted, Select
from pullback.ops.pooling import Averaging, Maximising, Routing
from pullback.ops.reduction import ArgExtreme, Max, Mean, Min, Sum
from pullback.ops.regions import Nms, RoiAlign, RoiAlignBackward, RoiPool, RoiPoolBackward
from pullback.ops.resampling import Interpolation, Pad, PadBackward
from pullback.ops.sampling import GridSample, GridSampleBackward
from pullback.ops.scans import Prod, ProdBackward, Scan
from pullback.ops.softmax import (
    PickLogShare,
    PickLogShareGradient,
    Softmax,
    SoftmaxGradient,
    SumExp,
)
from pullback.ops.squares import SumSquares
from pullback.ops.stencil import Stencil
from pullback.ops.weighted import TableProducts, TableSample, TableSplat
from pullback.planning.builder import Planners

PLANNERS: Planners = {
    Full: creation.plan_full,
    Ramp: creation.plan_ramp,
    Random: creation.plan_random,
    Elementwise: elementwise.plan_elementwise,
    Scale: elementwise.plan_scale,
    Arrange: movement.plan_arrange,
    Barrier: movement.plan_identity,
    Detach: movement.plan_identity,
    Cat: movement.plan_cat,
    Copy: movement.plan_copy,
    Expand: movement.plan_expand,
    Flip: movement.plan_flip,
    Overwrite: movement.plan_overwrite,
    Permute: movement.plan_permute,
    Reshape: movement.plan_reshape,
    Roll: movement.plan_roll,
    Slice: movement.plan_slice,
    Split: movement.plan_split,
    Unslice: movement.plan_unslice,
    **dict.fromkeys((Sum, Mean, Max, Min, Prod, SumSquares), reduction.plan_reduction),
    **dict.fromkeys((Moments, Projections, SumExp), reduction.plan_statistics),
    ArgExtreme: reduction.plan_arg_extreme,
    ProdBackward: products.plan_prod_backward,
    Check: checks.plan_check,
    Checked: checks.plan_checked,
    Kept: checks.plan_kept,
    Softmax: rows.plan_softmax,
    SoftmaxGradient: rows.plan_softmax_gradient,
    PickLogShare: rows.plan_pick,
    PickLogShareGradient: rows.plan_pick_gradient,
    Norm: rows.plan_norm,
    NormGradient: rows.plan_norm_gradient,
    Scan: scan.plan_scan,
    Gather: gather.plan_gather,
    LastMention: mentions.plan_last_mention,
    ScatterAdd: scatter.plan_scatter,
    ScatterExtreme: mentions.plan_scatter_extreme,
    TruePlaces: compaction.plan_true_places,
    Argsort: sorting.plan_argsort,
    Select: selecting.plan_select,
    SearchSorted: searching.plan_search,
    Matmul: matmul.plan_matmul,
    Cofactors: elimination.plan_cofactors,
    Cross: cross.plan_cross,
    Det: elimination.plan_det,
    Solve: elimination.plan_solve,
    MatrixExp: exponential.plan_matrix_exp,
    Conv: convolution.plan_layer,
    ConvTranspose: convolution.plan_layer,
    ConvWeightBackward: convolution.plan_weight_backward,
    BiasBackward: convolution.plan_bias_backward,
    GridSample: sampling.plan_grid_sample,
    Samples: sampling.plan_samples,
    GridSampleBackward: sampling.plan_grid_sample_backward,
    TableSample: weighted.plan_table_sample,
    TableProducts: weighted.plan_table_products,
    TableSplat: weighted.plan_table_splat,
    Interpolation: interpolation.plan_interpolation,
    Pad: padding.plan_padding,
    PadBackward: padding.plan_padding,
    Averaging: average.plan_average,
    Maximising: maximum.plan_maximum,
    Routing: maximum.plan_routing,
    Nms: nms.plan_nms,
    RoiAlign: align.plan_roi_align,
    RoiAlignBackward: align.plan_roi_align_backward,
    RoiPool: pool.plan_roi_pool,
    RoiPoolBackward: pool.plan_roi_pool_backward,
    Map: maps.plan_map,
    Maps: batches.plan_maps,
    Stencil: stencil.plan_stencil,
    WithEpilogue: fusion.plan_with_epilogue,
    WithPrologue: fusion.plan_with_prologue,
}
