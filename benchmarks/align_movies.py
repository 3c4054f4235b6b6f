"""Synthetic series whose motion is known."""

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation


def drift(count, rank, pixels, degrees, seed=0):
    """(count, rank + 1, rank + 1) about the origin, with x first: a slow drift, and jitter."""
    random = np.random.default_rng(seed)
    slow = np.linspace(-1, 1, count)[:, None] * random.choice([-0.6, 0.6], 6)
    amounts = slow + random.uniform(-0.4, 0.4, (count, 6))
    angles = amounts[:, 3:] * degrees * ((0, 0, 1) if rank == 2 else 1)
    matrices = np.tile(np.eye(rank + 1), (count, 1, 1))
    matrices[:, :-1, :-1] = Rotation.from_rotvec(angles, degrees=True).as_matrix()[:, :rank, :rank]
    matrices[:, :-1, -1] = amounts[:, :rank] * pixels
    return matrices


def about_middle(matrices, shape):
    shift = np.eye(len(shape) + 1)
    shift[:-1, -1] = (np.array(shape[::-1]) - 1) / 2
    return shift @ matrices @ np.linalg.inv(shift)


def filmed(scene, shape, matrices):
    """Frames from the middle of a scene. Each matrix takes a still position to that frame's."""
    coefficients, rank = ndimage.spline_filter(np.float32(scene), output=np.float32), len(shape)
    order, corner = [*range(rank)][::-1], (np.array(scene.shape) - shape) // 2
    for back in np.linalg.inv(matrices):
        linear, offset = back[np.ix_(order, order)], back[order, -1] + corner
        yield ndimage.affine_transform(coefficients, linear, offset, shape, prefilter=False)


def misses(found, truth, shape):
    """For each frame, how far its worst corner is from the truth, wherever the reference lies."""
    corners = np.indices((2,) * len(shape)).reshape(len(shape), -1).T * (np.array(shape[::-1]) - 1)
    places = np.linalg.inv(truth) @ found @ np.column_stack([corners, np.ones(len(corners))]).T
    return np.linalg.norm(places - np.median(places, 0), axis=1).max(1)
