"""Walking through a shape without dividing at each step."""

from collections.abc import Sequence

from pullback import lang
from pullback.lang import Builder, Term, Value


class Odometer:
    """The row-major coordinates of a flat index that goes up by `step` at a time.

    As with `lang.unravel`, the first coordinate is not bounded by its size.
    """

    def __init__(self, k: Builder, shape: Sequence[Term], start: Value, step: int = 1) -> None:
        self._shape = shape
        self._wheels = [k.variable(coordinate) for coordinate in lang.unravel(start, shape)]
        self._steps: Sequence[Term] = [0] * (len(shape) - 1) + [1]
        if step > 1:
            self._steps = lang.unravel(lang.constant(step, k.index), shape)

    @property
    def coordinates(self) -> list[Value]:
        return [wheel.value for wheel in self._wheels]

    def advance(self) -> None:
        carry: Term = 0
        for axis in reversed(range(len(self._wheels))):
            coordinate = self._wheels[axis].value + self._steps[axis] + carry
            if axis:
                wraps = coordinate >= self._shape[axis]
                coordinate = lang.where(wraps, coordinate - self._shape[axis], coordinate)
                carry = lang.where(wraps, 1, 0)
            self._wheels[axis].value = coordinate
