"""Putting a `Map` together from steps, and from other maps."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from pullback.dtypes import DType, Number
from pullback.graph import Node, Shape, TensorIr
from pullback.ops.elementwise import Elementwise
from pullback.ops.fusion import Constant, Formula, Map, Step, Window
from pullback.ops.logic import Cast
from pullback.planning.arguments import launch_dtype


class _Load(NamedTuple):
    x: TensorIr
    window: Window | None


class _Number(NamedTuple):
    constant: Constant
    text: str
    """Tells -0.0 from 0.0."""


class _Inside(NamedTuple):
    window: Window


class _Result(NamedTuple):
    step: int
    number: int


_T = TypeVar("_T")


class FormulaBuilder:
    """Its methods return values by number. Equal values get one number."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._values: list[object] = []
        self._steps: list[Step] = []
        self._step_numbers: dict[Step, int] = {}

    def _intern(self, value: tuple[Hashable, ...]) -> int:
        number = self._numbers.setdefault((type(value), value), len(self._values))
        if number == len(self._values):
            self._values.append(value)
        return number

    def load(self, x: TensorIr, window: Window | None = None) -> int:
        return self._intern(_Load(x, window))

    def inside(self, window: Window) -> int:
        return self._intern(_Inside(window))

    def constant(self, value: Number, dtype: DType) -> int:
        carrier = launch_dtype(dtype)
        number = self._intern(_Number(Constant(value, carrier), repr(value)))
        return number if carrier is dtype else self.step(Cast(dtype), [number], carrier, [dtype])[0]

    def step(
        self, op: Elementwise, arguments: Sequence[int], compute: DType, dtypes: Sequence[DType]
    ) -> list[int]:
        step = Step(op, tuple(arguments), compute, tuple(dtypes))
        at = self._step_numbers.setdefault(step, len(self._steps))
        if at == len(self._steps):
            self._steps.append(step)
        return [self._intern(_Result(at, number)) for number in range(len(dtypes))]

    def include(self, node: Node, known: Mapping[TensorIr, int]) -> dict[TensorIr, int]:
        """Adds a map's steps, and returns its outputs. `known` values are not loaded again."""
        op = node.op
        assert isinstance(op, Map)
        windows = (None if number is None else op.windows[number] for number in op.placed)
        pairs = zip(node.inputs, windows, strict=True)
        values = [known[x] if x in known else self.load(x, window) for x, window in pairs]
        values += [self.constant(*constant) for constant in op.constants]
        values += map(self.inside, op.windows)
        for step in op.formula.steps:
            values += self.step(step.op, [values[at] for at in step.arguments], *step[2:])
        return dict(zip(node.outputs, (values[at] for at in op.formula.results), strict=True))

    def finish(
        self, shape: Shape, results: Sequence[int], dtypes: Sequence[DType]
    ) -> tuple[Map, tuple[TensorIr, ...]]:
        """The map that gives `results`, with nothing that they do not need, and its inputs."""
        needed, steps = set(results), {}
        for number, value in reversed(list(enumerate(self._values))):
            if number in needed and isinstance(value, _Result):
                steps[value.step] = self._steps[value.step]
                needed.update(steps[value.step].arguments)

        def chosen(kind: type[_T]) -> dict[int, _T]:
            return {n: x for n in sorted(needed) if isinstance(x := self._values[n], kind)}

        loads, numbers = chosen(_Load), chosen(_Number)
        wanted = [x.window for x in loads.values()] + [x.window for x in chosen(_Inside).values()]
        windows = [window for window in dict.fromkeys(wanted) if window is not None]
        order = [*loads, *numbers, *map(self.inside, windows)]
        for at in sorted(steps):
            order += [self._intern(_Result(at, n)) for n in range(len(steps[at].dtypes))]
        place = {number: at for at, number in enumerate(order)}
        renumbered = tuple(
            steps[at]._replace(arguments=tuple(place[n] for n in steps[at].arguments))
            for at in sorted(steps)
        )
        op = Map(
            shape,
            Formula(renumbered, tuple(place[number] for number in results)),
            tuple(dtypes),
            tuple(x.constant for x in numbers.values()),
            tuple(windows),
            tuple(None if x.window is None else windows.index(x.window) for x in loads.values()),
        )
        return op, tuple(x.x for x in loads.values())


def joined(nodes: Sequence[Node], outputs: Sequence[TensorIr]) -> Node:
    """One map for several of one shape, of which each may read those before it."""
    builder, known = FormulaBuilder(), dict[TensorIr, int]()
    for node in nodes:
        known |= builder.include(node, known)
    results, dtypes = [known[x] for x in outputs], [x.dtype for x in outputs]
    return Node(*builder.finish(outputs[0].shape, results, dtypes), tuple(outputs))
