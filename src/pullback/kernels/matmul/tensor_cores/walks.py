"""A contraction as each operand sees it, so that each merges the axes that it can.

The phases of a strided transpose differ only in a few numbers, and so share one launch.
"""

from collections.abc import Sequence
from math import gcd
from typing import Any, NamedTuple

from msgspec.structs import replace

from pullback.backends.array import reach
from pullback.kernels.matmul.contraction import Axes, Axis, Bound, Contraction, Factor, count
from pullback.lang import Builder, Value
from pullback.planning.arguments import Scalar, scalars
from pullback.planning.operand import Operand

CHUNK_BYTES = 16
"""The widest access."""


class Walk(NamedTuple):
    """A batch of matrices in one operand. Its axes hold their strides in `a`.

    Both factors have the depth `across`, and the rows or the columns `down`.
    """

    shift: Any
    bounds: tuple[Bound, ...]
    batch: Axes
    down: Axes
    across: Axes


class Runs(NamedTuple):
    """Which way an operand is contiguous, and in aligned runs of how many elements."""

    across: bool
    length: int
    split_sectors: bool
    """Whether the lines of a factor may start inside one of memory's sectors of 32 bytes."""


class Matrices(NamedTuple):
    """An operand: its memory as one axis, and its walk in each phase."""

    data: Any
    phases: Any
    runs: Runs

    @property
    def nbytes(self) -> int:
        return int(self.data.size * self.data.dtype.itemsize)

    @property
    def run_bytes(self) -> int:
        return int(self.runs.length * self.data.dtype.itemsize)

    @property
    def is_quick(self) -> bool:
        """Whether its runs are long enough that a copy with longer ones would not pay."""
        return self.run_bytes >= 8

    def transposed(self) -> "Matrices":
        phases = [walk._replace(down=walk.across, across=walk.down) for walk in self.phases]
        return Matrices(self.data, phases, self.runs._replace(across=not self.runs.across))

    def for_launch(self) -> "Matrices":
        """With one walk, whose numbers are given at launch. `walk` finds it in the kernel.

        Only here does a misaligned address shorten the runs, so it never changes a sum's order.
        """
        length = gcd(self.runs.length, self.data.offset) if self.data.slot_aligned else 1
        return Matrices(self.data, _given(self.phases), self.runs._replace(length=length))

    def walk(self, k: Builder, phase: Value) -> Walk:
        walk: Walk = _chosen(k, phase, self.phases)
        return walk


class Product(NamedTuple):
    """out = bias + a times the transpose of b."""

    a: Matrices
    b: Matrices
    out: Matrices
    bias: Matrices | None
    is_rounded: bool = False
    """Whether a float32 `b` is TF32 already. Warpgroups cut bits off, which shrinks sums."""
    is_strict: bool = False
    """Whether float32 must keep all its bits."""

    def transposed(self) -> "Product":
        bias = self.bias and self.bias.transposed()
        return self._replace(a=self.b, b=self.a, out=self.out.transposed(), bias=bias)

    def for_launch(self) -> "Product":
        a, b, out = (x.for_launch() for x in (self.a, self.b, self.out))
        return Product(a, b, out, self.bias and self.bias.for_launch())

    def sizes(self) -> list[tuple[int, int, int, int]]:
        """The batch, rows, columns and depth of each phase."""
        pairs = zip(self.a.phases, self.b.phases, strict=True)
        return [(count(a.batch), count(a.down), count(b.down), count(a.across)) for a, b in pairs]


_Phased = tuple[Axis, ...]
"""One axis, in each phase."""


def product_of(phases: Sequence[Contraction]) -> Product:
    """The contractions must have the same axes and bounds, but for their sizes and starts."""
    batch = _ordered([c.batch for c in phases], "out")
    rows = _ordered([c.rows for c in phases], "a")
    columns = _ordered([c.columns for c in phases], "b")
    depth = _ordered([c.depth for c in phases], "a")
    biases = [Factor(c.bias) for c in phases if c.bias is not None]
    return Product(
        _matrices([c.a for c in phases], "a", (batch, rows, depth)),
        _matrices([c.b for c in phases], "b", (batch, columns, depth)),
        _matrices([Factor(c.out) for c in phases], "out", (batch, rows, columns)),
        _matrices(biases, "bias", (batch, rows, columns)) if biases else None,
    )


def _ordered(phases: Sequence[Axes], leader: str) -> list[_Phased]:
    axes = [axis for axis in zip(*phases, strict=True) if any(x.size > 1 for x in axis)]
    return sorted(axes, key=lambda axis: -abs(getattr(axis[0], leader)))


def _matrices(factors: Sequence[Factor], field: str, kinds: Sequence[list[_Phased]]) -> Matrices:
    data = _span([x.data for x in factors])
    merged = [_merged(axes, field, factors) for axes in kinds]
    walks = [
        Walk(x.data.offset + x.shift - data.offset, x.bounds, *axes)
        for x, *axes in zip(factors, *merged, strict=True)
    ]
    down, across = (abs(axes[-1].a) for axes in walks[0][3:])
    is_across = across != 0 and (down == 0 or across <= down)
    multiple = gcd(*(_alignment(x, is_across, factors[0].is_padded) for x in walks))
    chunk = CHUNK_BYTES // data.dtype.itemsize
    split_sectors = field in ("a", "b") and multiple % (2 * chunk) != 0
    return Matrices(data, walks, Runs(is_across, gcd(multiple, chunk), split_sectors))


def _span(views: Sequence[Operand]) -> Operand:
    """The memory from the first element of any of the views to the last."""
    ends = [x.offset + end for x in views for end in reach(x.shape, x.strides)]
    return replace(views[0].with_axes([(max(ends) - min(ends), 1)]), offset=min(ends))


def _merged(axes: list[_Phased], field: str, factors: Sequence[Factor]) -> list[Axes]:
    """For each phase, the axes of one operand: as few as can be, but at least one."""
    is_bounded = bool(factors[0].bounds)
    merged: list[_Phased] = []
    for axis in axes:
        own = tuple(Axis(x.size, getattr(x, field), moves=x.moves * is_bounded) for x in axis)
        pairs = list(zip(merged[-1], own, strict=True)) if merged else []
        if pairs and all(outer[1:] == x.map_strides(x.size.__mul__)[1:] for outer, x in pairs):
            merged[-1] = tuple(x._replace(size=outer.size * x.size) for outer, x in pairs)
        else:
            merged.append(own)
    return list(zip(*merged, strict=True)) or [(Axis(1),)] * len(factors)


def _alignment(walk: Walk, is_across: bool, is_padded: bool) -> int:
    """A number of elements that divides the start and the length of every contiguous stretch."""
    along, other = (walk.across, walk.down) if is_across else (walk.down, walk.across)
    *slower, fastest = along
    if fastest.a != 1 or fastest.moves:
        return 1
    strides = [axis.a for axis in (*walk.batch, *other, *slower)]
    size = 0 if is_padded and not slower else fastest.size
    return gcd(size, walk.shift, *strides)


class _EachPhase(NamedTuple):
    numbers: tuple[Any, ...]


def _given(phases: Sequence[Any]) -> Any:
    """Like trees of numbers as one. Zero strides specialise a kernel, and no other numbers do."""
    first = phases[0]
    if not isinstance(first, tuple):
        return Scalar(first) if len(set(phases)) == 1 else _EachPhase(scalars(phases))
    if isinstance(first, Axis):
        given = Axis._make(map(_given, zip(*phases, strict=True)))
        return given.map_strides(lambda stride: 0 if stride == Scalar(0) else stride)
    return getattr(first, "_make", tuple)(map(_given, zip(*phases, strict=True)))


def _chosen(k: Builder, phase: Value, tree: Any) -> Any:
    if isinstance(tree, _EachPhase):
        return k.choose(phase, tree.numbers)
    if not isinstance(tree, tuple):
        return tree
    return getattr(tree, "_make", tuple)(_chosen(k, phase, item) for item in tree)
