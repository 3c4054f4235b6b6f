"""The models of motion. The stages ask a model what it allows, and never which it is."""

import functools
import itertools
import math

import numpy as np

from pullback.align.geometry import Array, Matrix


class Translation:
    """A shift."""

    has_field = False
    """Whether a dense stage follows the matrix."""
    may_fold = False
    may_zoom = False

    def generators(self, rank: int) -> Array:
        """(count, rank + 1, rank + 1): the small motions of the world that it may make."""
        return _entries(rank)[:, rank]

    def turns(self, rank: int) -> Array:
        """(count, rank, rank): the linear maps that the search should try."""
        return np.eye(rank)[None]


class Rigid(Translation):
    """A turn and a shift."""

    def generators(self, rank: int) -> Array:
        entries = _entries(rank)
        spins = [entries[i, j] - entries[j, i] for i, j in itertools.combinations(range(rank), 2)]
        return np.concatenate([super().generators(rank), spins])

    def turns(self, rank: int) -> Array:
        return _rotations(rank)


class Affine(Rigid):
    """Any matrix."""

    may_zoom = True

    def generators(self, rank: int) -> Array:
        return _entries(rank).reshape(-1, rank + 1, rank + 1)

    def turns(self, rank: int) -> Array:
        zooms = 1.14 ** np.arange(-3, 4) if rank == 2 else 1.22 ** np.arange(-1, 2)
        return np.concatenate([zoom * _rotations(rank) for zoom in zooms])


class FoldFree(Affine):
    """A matrix, and a field that turns no pixel over."""

    has_field = True


class Dense(FoldFree):
    """A matrix, and a field that may fold where one thing hides another."""

    may_fold = True


Transform = Translation
TRANSFORMS: dict[str, Transform] = {
    "translation": Translation(),
    "rigid": Rigid(),
    "affine": Affine(),
    "fold-free": FoldFree(),
    "dense": Dense(),
}


def exponential(generator: Array) -> Matrix:
    """Cayley's form of it, which is exactly a rotation for a spin and a shift for a shift."""
    identity = np.eye(generator.shape[-1])
    return np.asarray(np.linalg.solve(identity - generator / 2, identity + generator / 2))


def _entries(rank: int) -> Array:
    """[i, j] is the homogeneous matrix that has a 1 there alone."""
    return np.eye((rank + 1) ** 2).reshape((rank + 1,) * 4)[:rank]


@functools.cache
def _rotations(rank: int) -> Array:
    """Every 10° in a plane.

    In space, a lattice of 15° up to 45° about any axis; and the quarter turns, for a volume whose
    header has its axes wrong.
    """
    if rank == 2:
        angles = np.radians(np.arange(0, 360, 10))
        return np.array([[[math.cos(a), -math.sin(a)], [math.sin(a), math.cos(a)]] for a in angles])
    turns = []
    for steps in itertools.product(range(-3, 4), repeat=3):
        if (length := math.hypot(*steps)) <= 3:
            cross, angle = np.cross(np.eye(3), steps) / max(length, 1), math.radians(15 * length)
            turns.append(
                np.eye(3) + math.sin(angle) * cross + (1 - math.cos(angle)) * cross @ cross
            )
    for order, signs in itertools.product(
        itertools.permutations(range(3)), itertools.product((1, -1), repeat=3)
    ):
        turn = np.eye(3)[list(order)] * signs
        if np.linalg.det(turn) > 0 and np.trace(turn) < 3:
            turns.append(turn)
    return np.array(turns)
