"""The three matrices of the algorithm on one axis, by Toom and Cook's construction."""

import functools
from collections.abc import Sequence
from fractions import Fraction
from math import prod
from typing import NamedTuple

Matrix = tuple[tuple[float, ...], ...]

_POINTS = {1: (), 4: (0, 1, -1), 6: (0, 0.625, -0.625, 1.5, -1.5)}
"""Besides infinity. The last five err half as much as 0, ±1 and ±2, and are still exact."""


class Matrices(NamedTuple):
    """Each has a row for every point: out = `output`ᵀ ((`weight` w) ⊙ (`source` x))."""

    source: Matrix
    weight: Matrix
    output: Matrix


@functools.cache
def matrices(outputs: int, taps: int) -> Matrices:
    size = outputs + taps - 1
    points = [Fraction(x) for x in _POINTS[size]]
    others = [[y for y in points if y != x] for x in points]
    scales = [prod(x - y for y in rest) for x, rest in zip(points, others, strict=True)]
    source = tuple(_polynomial(roots, size) for roots in (*others, points))
    return Matrices(source, _powers(points, taps, scales), _powers(points, outputs, [1] * size))


def _powers(points: Sequence[Fraction], count: int, scales: Sequence[Fraction | int]) -> Matrix:
    """Evaluates a polynomial at each point. At infinity only its last coefficient counts."""
    pairs = zip(points, scales, strict=False)
    finite = [tuple(float(x**n / scale) for n in range(count)) for x, scale in pairs]
    return (*finite, (0.0,) * (count - 1) + (1.0,))


def _polynomial(roots: Sequence[Fraction], size: int) -> tuple[float, ...]:
    """Its coefficients, the constant first."""
    found = [Fraction(1)] + [Fraction(0)] * (size - 1)
    for root in roots:
        found = [
            lower - root * own for lower, own in zip([Fraction(0), *found], found, strict=False)
        ]
    return tuple(map(float, found))


def transposed(matrix: Matrix) -> Matrix:
    return tuple(zip(*matrix, strict=True))
