"""The ops, one module for each family. An op's options, shape rule and derivatives stand together.

A module's `__all__` lists the ops that a trace can hold. That makes them public in
`pullback.ir`, and their names and options part of the graph file format.
"""

from pullback.graph import Leaf, Op
from pullback.ops import (
    activations,
    arithmetic,
    assignment,
    checks,
    convolution,
    creation,
    elementwise,
    gathering,
    linalg,
    logic,
    losses,
    matmul,
    movement,
    normalization,
    ordering,
    pooling,
    reduction,
    regions,
    resampling,
    sampling,
    scans,
    softmax,
    squares,
    training,
    unary,
    weighted,
)

_FAMILIES = (activations, arithmetic, checks, convolution, creation, elementwise, gathering, logic,
             losses, matmul, movement, normalization, pooling, reduction, regions, resampling,
             sampling, scans, softmax, squares, training, unary, assignment, linalg,
             ordering, weighted)  # fmt: skip

OPS: dict[str, type[Op]] = {
    "Leaf": Leaf,
    **{name: getattr(family, name) for family in _FAMILIES for name in family.__all__},
}
