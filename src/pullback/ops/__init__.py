"""The ops, one module for each family. An op's options, shape rule and derivatives stand together.

A module's `__all__` lists the ops that may stand in a graph. That makes them public in
`pullback.ir`, and their names and options part of the graph file format.
"""

from pullback.graph import Leaf, Op
from pullback.ops import (
    arithmetic,
    convolution,
    creation,
    elementwise,
    gathering,
    logic,
    matmul,
    movement,
    pooling,
    reduction,
    regions,
    resampling,
    sampling,
    training,
    unary,
)

_FAMILIES = (arithmetic, convolution, creation, elementwise, gathering, logic, matmul, movement,
             pooling, reduction, regions, resampling, sampling, training, unary)  # fmt: skip

OPS: dict[str, type[Op]] = {
    "Leaf": Leaf,
    **{name: getattr(family, name) for family in _FAMILIES for name in family.__all__},
}
