"""Copies of operands that tensor cores cannot read quickly where they lie."""

from typing import NamedTuple

from pullback.kernels.elementwise import fill
from pullback.kernels.matmul.tensor_cores.walks import CHUNK_BYTES
from pullback.kernels.movement import copy
from pullback.kernels.operand import Operand
from pullback.kernels.planning import PlanBuilder
from pullback.rounding import round_up


class Packing(NamedTuple):
    """`x` with one axis fastest, and each of that axis's groups padded with zeros to whole runs."""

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

    def plan(self, p: PlanBuilder) -> Operand:
        x, axis, groups, _ = self
        shape = (*x.shape[:axis], groups * self.padded_length, *x.shape[axis + 1 :])
        out = p.empty(shape, x.dtype, (*(other for other in range(x.rank) if other != axis), axis))
        grouped, length = self._grouped(out), self.length
        if self.padded_length > length:
            fill(p, grouped.narrow(axis + 1, length, self.padded_length - length), 0)
        copy(p, self._grouped(x), grouped.narrow(axis + 1, 0, length))
        return out

    def _grouped(self, x: Operand) -> Operand:
        axis = self.axis
        size = x.shape[axis] // self.groups
        view = x.reshape((*x.shape[:axis], self.groups, size, *x.shape[axis + 1 :]))
        assert view is not None
        return view
