"""What fusion can see through, and the way from a value to the elements of a kernel."""

from __future__ import annotations

from typing import NamedTuple

from pullback.compiler.passes.costs import size_of
from pullback.graph import Node, Op, TensorIr
from pullback.ops.arithmetic import Scale
from pullback.ops.creation import Full
from pullback.ops.elementwise import Elementwise
from pullback.ops.fusion import Window
from pullback.ops.movement import Expand, Permute, Reshape, Slice, Unslice
from pullback.ops.normalization import Moments, Projections
from pullback.ops.reduction import Reduction
from pullback.ops.sampling import GridSampleBackward, Sampling

VIEWS = (Expand, Permute, Reshape, Slice)
_STREAMED = (
    ((Reduction, Moments), ("x",)),
    (Projections, ("x", "output_grad")),
    (GridSampleBackward, ("dout", "grid")),
    (Sampling, ("grid",)),
)
"""The inputs of which an op reads each element once, or nearly: a prologue can compute them."""


def is_mappable(node: Node) -> bool:
    """Whether it can be a step of a `Map`."""
    if isinstance(node.op, Unslice):
        return set(node.op.steps) == {1} and size_of(node.inputs[0]) > 1
    return isinstance(node.op, Elementwise | Scale | Full) and size_of(node.outputs[0]) > 0


def is_view(node: Node) -> bool:
    """Whether it can move past any elementwise op, and costs nothing on any strides."""
    if not isinstance(node.op, VIEWS) or 0 in node.outputs[0].shape:
        return False
    if isinstance(node.op, Reshape):
        return [n for n in node.inputs[0].shape if n != 1] == [n for n in node.op.shape if n != 1]
    return True


def prologue_positions(node: Node) -> list[int]:
    streamed = next((names for kind, names in _STREAMED if isinstance(node.op, kind)), ())
    positions = map(node.op.input_names.index, streamed)
    return [at for at in positions if size_of(node.inputs[at]) > 1]


def is_splatted(node: Node, position: int | None) -> bool:
    """Whether the input is a splat's `dout`, which is read several times and out of order."""
    return isinstance(node.op, GridSampleBackward) and node.op.input_grad and position == 0


class Route(NamedTuple):
    """How a value reaches a kernel's own elements: through views, and then perhaps a window."""

    views: tuple[Op, ...] = ()
    window: Window | None = None

    def into(self, node: Node, x: TensorIr) -> Route:
        """The route of an input of `node`, given that of its output."""
        if isinstance(node.op, Unslice):
            return Route((), Window(node.op.starts, x.shape))
        if is_view(node):
            return Route((node.op, *self.views), self.window)
        shape = node.outputs[0].shape
        return self if x.shape == shape else Route((Expand(shape), *self.views), self.window)
