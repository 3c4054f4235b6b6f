"""Where pixels lie in the world.

A transform is a homogeneous matrix. Positions in a grid have x, the last array axis, first.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pullback.align.errors import InputError, as_array

THINNEST = 8
"""Shrinking leaves at least this many pixels on an axis."""

Array = NDArray[Any]
Matrix = NDArray[np.float64]
Shape = tuple[int, ...]


def transform(linear: ArrayLike, shift: ArrayLike = 0.0) -> Matrix:
    matrix = np.eye(np.shape(linear)[0] + 1)
    matrix[:-1, :-1], matrix[:-1, -1] = linear, shift
    return matrix


def translations(vectors: Array) -> Array:
    """A matrix for each row."""
    matrices = np.tile(np.eye(vectors.shape[1] + 1), (len(vectors), 1, 1))
    matrices[:, :-1, -1] = vectors
    return matrices


def inverse(matrix: Matrix) -> Matrix:
    return np.asarray(np.linalg.inv(matrix), np.float64)


def zoom_of(matrix: Matrix) -> float:
    """By how much a transform lengthens things, on average."""
    return float(abs(np.linalg.det(matrix)) ** (1 / (len(matrix) - 1)))


def nearest_rotation(linear: Array) -> Matrix:
    """For one matrix, or for each of a stack."""
    left, _, right = np.linalg.svd(linear)
    return np.asarray(left @ right)


def reversal(rank: int) -> Matrix:
    """Turns array indices into positions, and back."""
    return transform(np.eye(rank)[::-1])


def check_affine(data: ArrayLike, rank: int, name: str) -> Matrix:
    """`data` as a matrix, if it can place an image of `rank` axes."""
    affine = as_array(data, f"the affine of {name}")
    if affine.shape != (rank + 1, rank + 1) or affine.dtype.kind not in "iuf":
        raise InputError(
            f"the affine of {name} must be {rank + 1}×{rank + 1} numbers; "
            f"got {affine.dtype} of shape {affine.shape}"
        )
    if not (
        np.isfinite(affine).all()
        and np.allclose(affine[-1], np.eye(rank + 1)[-1])
        and np.linalg.matrix_rank(affine[:-1, :-1].astype(np.float64)) == rank
    ):
        raise InputError(
            f"the affine of {name} must be finite and invertible, with a last row of 0 … 0 1; "
            f"got {affine.tolist()}"
        )
    return affine.astype(np.float64)


@dataclass(frozen=True, eq=False)
class Grid:
    """An array's spatial shape, and the transform from its indices to the world."""

    shape: Shape
    affine: Matrix

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def pixels(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def to_world(self) -> Matrix:
        """From positions."""
        return self.affine @ reversal(self.rank)

    @functools.cached_property
    def from_world(self) -> Matrix:
        return inverse(self.to_world)

    @functools.cached_property
    def spacing(self) -> Matrix:
        """Along each array axis."""
        return np.asarray(np.linalg.norm(self.affine[:-1, :-1], axis=0))

    @functools.cached_property
    def extent(self) -> Matrix:
        return self.spacing * self.shape

    @functools.cached_property
    def size(self) -> float:
        """The side of a square or cube that holds as much."""
        return float(self.extent.prod() ** (1 / self.rank))

    @property
    def centre(self) -> Matrix:
        return np.asarray(self.affine[:-1] @ np.append((np.array(self.shape) - 1) / 2, 1))

    def corners(self) -> Matrix:
        """In the world, as homogeneous columns."""
        ends = np.indices((2,) * self.rank).reshape(self.rank, -1).T * self.shape - 0.5
        return np.asarray(self.affine @ np.column_stack([ends, np.ones(len(ends))]).T)

    def onto(self, other: Self, motion: Matrix | None = None) -> Matrix:
        """From our positions to the other's, through a `motion` of the world."""
        to_world = self.to_world if motion is None else motion @ self.to_world
        return np.asarray(other.from_world @ to_world)

    def moved(self, motion: Matrix) -> "Grid":
        return Grid(self.shape, motion @ self.affine)


class Orientation:
    """The swaps and flips that make a grid's positions grow along the world's x, y and z.

    Alignment works on arrays turned so, which is why the order of storage cannot matter.
    """

    def __init__(self, grid: Grid) -> None:
        cosines = grid.affine[:-1, :-1] / grid.spacing
        free, self.axes = np.abs(cosines), [0] * grid.rank
        self.places = range(-grid.rank, 0)
        turned = np.zeros((grid.rank + 1, grid.rank + 1))
        turned[-1, -1] = 1
        # The world axis and the array axis that are most nearly parallel pair off, then the next.
        for _ in range(grid.rank):
            world, axis = divmod(int(free.argmax()), grid.rank)
            free[world, :] = free[:, axis] = -1
            place, sign = grid.rank - 1 - world, 1 if cosines[world, axis] > 0 else -1
            self.axes[place] = axis - grid.rank
            turned[axis, place], turned[axis, -1] = sign, (sign < 0) * (grid.shape[axis] - 1)
        self.flipped = tuple(place for place in self.places if turned[:-1, place - 1].sum() < 0)
        self.grid = Grid(tuple(grid.shape[axis] for axis in self.axes), grid.affine @ turned)

    def turn(self, array: Array) -> Array:
        """An array whose last axes are the grid's."""
        return np.flip(np.moveaxis(array, self.axes, self.places), self.flipped)
