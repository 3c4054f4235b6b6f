"""Tensors that are never in memory: a formula runs where a kernel reads or writes one.

The kernel's own code does not change. It is handed an object that acts as the tensor's buffer, and
that finds from each index the matching elements of the formula's other tensors. Several results of
one layout can feed a formula, if the kernel writes them all at each index.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, NoReturn, cast

from pullback import lang
from pullback.backends.array import ALIGNMENT
from pullback.dtypes import DType, widened
from pullback.kernels.common.mapping import constants_of
from pullback.lang import Builder, Term, Value
from pullback.lang.memory import as_index
from pullback.ops.fusion import Formula, Map, rounded
from pullback.planning.arguments import Scalar, TensorRef, map_tuple, scalars
from pullback.planning.builder import KernelFunction, PlanBuilder, PlannedLaunch
from pullback.planning.operand import Operand, collapse


class UnfusableError(Exception):
    """A kernel uses a tensor in a way that needs its memory."""


class _Linked(NamedTuple):
    data: Any
    """With the axes of the virtual tensor in memory order, merged where they can be."""
    run: int
    """Runs of this many elements neither cross a row nor break the alignment."""


class Recipe(NamedTuple):
    """What a virtual tensor is made from, or if it has `outputs`, what is made from it."""

    formula: Formula
    inputs: Sequence[_Linked | int]
    """A number stands for the element that the kernel writes to that virtual tensor."""
    constants: Sequence[Any]
    outputs: Sequence[_Linked]

    @staticmethod
    def of(
        p: PlanBuilder,
        op: Map,
        wholes: Sequence[Operand],
        inputs: Sequence[Operand],
        outputs: Sequence[Operand] = (),
    ) -> Recipe:
        """`wholes` are the virtual tensors. They are dense, and lie alike."""
        slots = [x.slot for x in wholes]
        link = functools.partial(_link, p, wholes[0])
        linked = [slots.index(x.slot) if x.slot in slots else link(x) for x in inputs]
        return Recipe(op.formula, linked, constants_of(op), [*map(link, outputs)])


def _link(p: PlanBuilder, whole: Operand, x: Operand) -> _Linked:
    _, view = collapse([y.expand(whole.shape).permute(whole.order) for y in (whole, x)])

    def holds(run: int) -> bool:
        is_cut = view.rank > 1 and view.shape[-1] % run != 0
        return not is_cut and (view.strides[-1] != 1 or view.has_aligned_vectors(run))

    # A run that no access could use would only make another kernel for some sizes.
    widest = ALIGNMENT // whole.dtype.itemsize if p.target.is_gpu else 1
    return _Linked(view, next((run for run in (16, 8, 4, 2) if run <= widest and holds(run)), 1))


class _View(NamedTuple):
    """One view of a virtual tensor, as it travels among a kernel's arguments."""

    depth: int
    """How many formulas the kernel had before this one."""
    number: int
    dtype: DType
    offset: Any
    shape: Sequence[Any]
    strides: Sequence[Any]


def virtualise(p: PlanBuilder, first: int, wholes: Sequence[Operand], recipe: Recipe) -> bool:
    """Rewrites the launches from number `first` on to do without `wholes`, if they all can."""
    planned = p.launches[first:]
    del p.launches[first:]
    try:
        for launch in planned:
            if touches(launch, *wholes):
                _relaunch(p, launch, wholes, recipe)
            else:
                p.launches.append(launch)
    except UnfusableError:
        p.launches[first:] = planned
        return False
    return True


def touches(launch: PlannedLaunch, *tensors: Operand) -> bool:
    return any(operand.slot == x.slot for operand in launch.values.operands for x in tensors)


def _relaunch(
    p: PlanBuilder, launch: PlannedLaunch, wholes: Sequence[Operand], recipe: Recipe
) -> None:
    numbers = {x.slot: number for number, x in enumerate(wholes)}
    depth = cast(int, launch.args[0]) + 1 if launch.function is _fused else 0

    def swap(x: Any) -> Any:
        if not (isinstance(x, Operand) and x.slot in numbers):
            return map_tuple(swap, x)
        if x.dtype is not wholes[number := numbers[x.slot]].dtype:
            raise UnfusableError
        strides: list[Any] = list(scalars(x.strides))
        if x.rank and x.strides[-1] in (0, 1):  # Kernels are specialised on these.
            strides[-1] = x.strides[-1]
        offset = x.offset and Scalar(x.offset)
        return _View(depth, number, x.dtype, offset, scalars(x.shape), strides)

    # The last argument makes the kernel's indices wide enough for the whole tensor.
    arguments = (depth, launch.function, swap(launch.args), recipe, Scalar(wholes[0].size))
    own, other = launch.name, recipe.formula.name
    name = f"{own}_{other}" if recipe.outputs else f"{other}_{own}"
    p.launch(_fused, launch.groups, *arguments, threads=launch.threads, name=name)
    fused = p.launches[-1]
    if touches(fused, *wholes) or len(fused.kernel.buffers) > p.target.max_buffers:
        raise UnfusableError


_Waiting = dict[Hashable, dict[int, Value]]
"""For an index, the values that have been written there, while some have not."""


def _fused(
    k: Builder,
    depth: int,
    function: KernelFunction,
    arguments: Sequence[Any],
    recipe: Recipe,
    _: Value,
) -> None:
    """The kernel `function`, with a stand-in for the buffer of each view of a virtual tensor."""
    waiting: _Waiting = {}

    def open_view(x: Any) -> Any:
        if not isinstance(x, _View):
            return map_tuple(open_view, x)
        if x.depth < depth:
            return x
        buffer = _Buffer(recipe, x.number, waiting, x.dtype, as_index(x.offset))
        strides = tuple(map(as_index, x.strides))
        return TensorRef(cast(lang.Buffer, buffer), tuple(x.shape), strides)

    function(k, *open_view(arguments))
    if waiting:
        raise UnfusableError("it writes its results apart")


@dataclasses.dataclass(frozen=True)
class _Buffer:
    """Has the ordinary reads of a `Buffer`, or its ordinary writes. All else refuses to fuse."""

    recipe: Recipe
    number: int
    waiting: _Waiting
    dtype: DType
    start: Value

    def at(self, index: Term) -> _Buffer:
        return dataclasses.replace(self, start=self.start + as_index(index))

    def load(
        self, index: Term, lanes: int = 1, mask: Value | None = None, *, aligned: bool = False
    ) -> Value:
        return self._read(self._run(index, lanes, mask, aligned), lanes, mask)

    def gather(self, base: Term, offsets: Value, mask: Value | None = None) -> Value:
        return self._read(self._scattered(base, offsets, mask), offsets.lanes, mask)

    def store(
        self, index: Term, value: Term, mask: Value | None = None, *, aligned: bool = False
    ) -> None:
        lanes = max(x.lanes if isinstance(x, Value) else 1 for x in (value, mask))
        fetch, flat = self._run(index, lanes, mask, aligned), self.start + as_index(index)
        for out, result in self._write(fetch, value, lanes, (flat, mask)):
            data, known = out.data, self._known_run(out, lanes, aligned)
            if len(data.shape) > 1 and known % lanes:
                data.buffer.scatter(
                    *_locate(data, flat, lang.iota(lanes, flat.dtype)), result, mask
                )
            else:
                wide = aligned and known % _multiple(data.dtype, lanes) == 0
                data.store(_unravel(flat, data), result, mask, aligned=wide)

    def scatter(self, base: Term, offsets: Value, value: Term, mask: Value | None = None) -> None:
        fetch, flat = self._scattered(base, offsets, mask), self.start + as_index(base)
        for out, result in self._write(fetch, value, offsets.lanes, (flat, offsets, mask)):
            out.data.buffer.scatter(*_locate(out.data, flat, offsets), result, mask)

    def prefetch(self, index: Term) -> None:
        """Nothing."""

    __getitem__, __setitem__ = load, store

    def __getattr__(self, name: str) -> NoReturn:
        raise UnfusableError(name)

    def _read(self, fetch: Callable[[_Linked], Value], lanes: int, mask: Value | None) -> Value:
        formula, inputs, constants, outputs = self.recipe
        if outputs:
            raise UnfusableError("it reads what it has written")
        (value,) = formula(*(fetch(x) for x in inputs if isinstance(x, _Linked)), *constants)
        value = rounded(value, self.dtype).splat(lanes)
        return value if mask is None else lang.where(mask, value, lang.lift(0, value.dtype))

    def _write(
        self,
        fetch: Callable[[_Linked], Value],
        value: Term,
        lanes: int,
        place: Sequence[Value | None],
    ) -> list[tuple[_Linked, Value]]:
        """What to store, which is nothing until each virtual tensor has a value at `place`."""
        formula, inputs, constants, outputs = self.recipe
        if not outputs:
            raise UnfusableError("it writes its input")
        key = (lanes, *((x.id, x.constant) for x in place if x is not None))
        own = self.waiting.setdefault(key, {})
        own[self.number] = rounded(lang.lift(value, widened(self.dtype), lanes), self.dtype)
        if any(isinstance(x, int) and x not in own for x in inputs):
            return []
        del self.waiting[key]
        results = formula(*(own[x] if isinstance(x, int) else fetch(x) for x in inputs), *constants)
        return [(out, x.splat(lanes)) for out, x in zip(outputs, results, strict=True)]

    def _run(
        self, index: Term, lanes: int, mask: Value | None, aligned: bool
    ) -> Callable[[_Linked], Value]:
        """How to read an input at `lanes` consecutive elements of the virtual tensor."""
        flat = self.start + as_index(index)

        def fetch(x: _Linked) -> Value:
            data, known = x.data, self._known_run(x, lanes, aligned)
            if len(data.shape) == 1 and data.strides[0].constant == 0:
                return cast(Value, data.buffer[0])
            if len(data.shape) > 1 and known % lanes:
                return _load_across_rows(data, flat, lanes, mask)
            wide = known % _multiple(data.dtype, lanes) == 0
            return cast(Value, data.load(_unravel(flat, data), lanes, mask, aligned=wide))

        return fetch

    def _known_run(self, x: _Linked, lanes: int, aligned: bool) -> int:
        """So many elements from the start of an access are sure to lie together in `x`, aligned."""
        return min(x.run, _multiple(self.dtype, lanes)) if aligned else 1

    def _scattered(
        self, base: Term, offsets: Value, mask: Value | None
    ) -> Callable[[_Linked], Value]:
        flat = self.start + as_index(base)

        def fetch(x: _Linked) -> Value:
            data: TensorRef = x.data
            if len(data.shape) == 1 and data.strides[0].constant == 0:
                return data.buffer[0]
            return data.buffer.gather(*_locate(data, flat, offsets), mask)

        return fetch


def _multiple(dtype: DType, lanes: int) -> int:
    """The multiple of elements at which an aligned access starts."""
    return min(lanes, ALIGNMENT // dtype.itemsize)


def _unravel(flat: Value, x: TensorRef) -> tuple[Value, ...]:
    """A masked access may have a negative index, which must not be divided."""
    return lang.unravel(flat if len(x.shape) == 1 else lang.maximum(flat, 0), x.shape)


def _load_across_rows(x: TensorRef, flat: Value, lanes: int, mask: Value | None) -> Value:
    """One load if the run turns out to lie within a row of `x`, and else one for each lane."""
    k, coordinates = lang.current_builder.get(), _unravel(flat, x)
    loaded = k.variable(0, widened(x.dtype), lanes)
    left = x.shape[-1] - coordinates[-1]
    fits = lanes <= left
    if mask is not None and not k.target.is_gpu:  # At the end of a row, only spare lanes leave it.
        fits = ~lang.any_lane(mask & ~lang.first_lanes(lanes, lang.minimum(left, lanes)))
    with k.when((flat >= 0) & fits):
        loaded.value = x.load(coordinates, lanes, mask)
    with k.otherwise():
        loaded.value = x.buffer.gather(*_locate(x, flat, lang.iota(lanes, flat.dtype)), mask)
    return loaded.value


def _locate(x: TensorRef, flat: Value, steps: Value) -> tuple[Term, Value]:
    """Where in `x` the virtual tensor's elements `flat + steps` lie: a base, and offsets."""
    if len(x.shape) == 1:
        return flat * x.strides[0], steps * x.strides[0]
    k, indices, lanes = lang.current_builder.get(), flat + steps, steps.lanes
    if k.target.is_gpu or lanes == 1:
        return 0, lang.pack([x.offset(_unravel(indices[lane], x)) for lane in range(lanes)])
    places = k.local(indices.dtype, lanes)  # A CPU's vectors are too long to write each lane out.
    places.store(0, indices)
    for lane in k.range(lanes):
        places[lane] = x.offset(_unravel(places[lane], x))
    return 0, places.load(0, lanes)
