"""Copies of operands that tensor cores cannot read quickly, or accurately, where they lie."""

from collections.abc import Sequence
from math import gcd, prod
from typing import NamedTuple

from msgspec.structs import replace

from pullback import lang
from pullback.backends.array import dense_strides
from pullback.dtypes import float32
from pullback.kernels.matmul.tensor_cores.walks import CHUNK_BYTES
from pullback.lang import Builder, Value, warp
from pullback.planning.arguments import Scalar, TensorRef, scalars
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand, collapse
from pullback.rounding import ceil_div, round_up

_THREADS = 128


class Packing(NamedTuple):
    """`x` with one axis fastest, and float32 rounded to TF32.

    If it `pads`, zeros fill each of that axis's groups up to a multiple of 16 bytes.
    """

    x: Operand
    axis: int
    groups: int = 1
    pads: bool = True

    @property
    def length(self) -> int:
        """Of a group."""
        return self.x.shape[self.axis] // self.groups

    @property
    def padded_length(self) -> int:
        return round_up(self.length, CHUNK_BYTES // self.x.dtype.itemsize if self.pads else 1)

    @property
    def nbytes(self) -> int:
        return self.x.size // self.length * self.padded_length * self.x.dtype.itemsize

    def plan(self, p: PlanBuilder, spent: Operand | None = None) -> Operand:
        """The copy. It may take the place of an earlier one, `spent`, that is no smaller."""
        x, axis, groups, _ = self
        shape = (*x.shape[:axis], groups * self.padded_length, *x.shape[axis + 1 :])
        order = (*(other for other in range(x.rank) if other != axis), axis)
        out = spent or p.empty(shape, x.dtype, order)
        out = replace(out, shape=shape, strides=dense_strides(shape, order))
        # The kernel sees (batch..., position), and the packed axis apart.
        source, packed = collapse([self._lines(x), self._lines(out)])
        chunk, step = CHUNK_BYTES // x.dtype.itemsize, x.strides[axis]
        *batch, positions = source.shape
        run, is_turned = gcd(chunk, self.padded_length), source.strides[-1] == 1
        lanes = gcd(chunk, positions, step, source.offset, *source.strides[:-1])
        lanes = lanes if is_turned and x.slot_aligned else 1
        sharing = min(4 * chunk // lanes, 16) if is_turned else 1
        grid = (*batch, ceil_div(positions, sharing * lanes), self.padded_length // run)
        views = _with_axis(source, self.length, step), _with_axis(packed, self.padded_length, 1)
        arguments = (*views, scalars(grid), Scalar(prod(grid)), sharing, lanes, run)
        p.launch(_pack, ceil_div(prod(grid) * sharing, _THREADS), *arguments, threads=_THREADS)
        return out

    def _lines(self, x: Operand) -> Operand:
        """The first element of each group, with the groups outermost."""
        axes = x.axes()
        size, stride = axes.pop(self.axis)
        return x.with_axes([(self.groups, size // self.groups * stride), *axes])


def _with_axis(x: Operand, size: int, stride: int) -> Operand:
    return x.with_axes([(size, stride), *x.axes()])


def _pack(
    k: Builder,
    x: TensorRef,
    out: TensorRef,
    grid: Sequence[Value],
    count: Value,
    sharing: int,
    lanes: int,
    run: int,
) -> None:
    """A thread turns a block over in registers: `lanes` positions by a `run` of the packed axis.

    `sharing` neighbours take neighbouring positions, and then the next ones take the next run, so
    both the loads and the stores of a warp fill whole sectors.
    """
    flat, own = divmod(k.group * k.threads + k.thread, sharing)
    *batch, block, number = lang.unravel(flat, grid)
    position, first = (block * sharing + own) * lanes, number * run
    with k.when((flat < count) & (position < x.shape[-1])):
        loaded = [
            x.load((first + i, *batch, position), lanes, first + i < x.shape[0], aligned=True)
            for i in range(run)
        ]
        for lane in range(lanes):
            values = lang.pack([line[lane] for line in loaded])
            if x.dtype is float32:
                values = warp.to_words(values, float32).bitcast(float32)
            index = out.offset((0, *batch, position + lane)) + first
            out.buffer.store(index, values, aligned=True)
