"""Pairs of images whose true displacement is known, for the benchmarks and tests of `align`."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation
from skimage import color, data, transform

GAIN, OFFSET = 0.7, 20


class Known(NamedTuple):
    """fixed[p] shows what moving[p + truth[p]] does. Errors count where `scored` is true."""

    fixed: np.ndarray
    moving: np.ndarray
    truth: np.ndarray
    scored: np.ndarray

    def error(self, displacement):
        return float(np.linalg.norm(displacement - self.truth, axis=0)[self.scored].mean())


def picture(name, side=None):
    """One of scikit-image's, in grey from 0 to 255, perhaps resized to a short `side`."""
    pixels = getattr(data, name)()
    grey = color.rgb2gray(pixels[..., :3]) * 255 if pixels.ndim == 3 else pixels.astype(float)
    if side is not None:
        grey = transform.resize(grey, np.round(np.array(grey.shape) * side / min(grey.shape)))
    return grey.astype(np.float32)


def brain(millimetres):
    """The MNI152 template as nilearn ships it, from 0 to 255, and its affine."""
    from nilearn import datasets

    template = datasets.load_mni152_template(resolution=millimetres)
    return 255 * template.get_fdata(dtype=np.float32), template.affine


def smooth_field(shape, pixels, seed=0):
    """A cubic spline through 5 random knots an axis, whose longest vector is `pixels`."""
    field = np.random.default_rng(seed).normal(size=(len(shape), *(5,) * len(shape)))
    for axis, size in enumerate(shape, 1):
        basis = ndimage.zoom(np.eye(5), (size / 5, 1), order=3, mode="nearest")
        field = np.moveaxis(np.tensordot(basis, field, (1, axis)), 0, axis)
    return field * pixels / np.linalg.norm(field, axis=0).max()


def moved(image, pixels=0, shift=0, turn=0, zoom=1, noise=0, outside="nearest", seed=0):
    """The image under a smooth warp, an affine motion and a change of brightness.

    `shift` is a share of each side, and `turn` is in degrees: a rotation vector, for a volume.
    Pixels whose match lies outside the image are not scored.
    """
    rank, sides = image.ndim, np.array(image.shape[::-1])
    vector = (0, 0, turn) if rank == 2 else np.broadcast_to(turn, 3)
    linear = zoom * Rotation.from_rotvec(np.array(vector), degrees=True).as_matrix()[:rank, :rank]
    here, centre = np.indices(image.shape)[::-1], (sides - 1) / 2
    there = (here + smooth_field(image.shape, pixels, seed)).T - centre
    there = there @ linear.T + centre + sides * shift
    inside = ((there >= 0) & (there <= sides - 1)).all(-1).T
    fixed = GAIN * ndimage.map_coordinates(image, there.T[::-1], np.float32, mode=outside) + OFFSET
    random = np.random.default_rng(seed)
    fixed, moving = (
        x + noise * random.standard_normal(x.shape, np.float32) for x in (fixed, image)
    )
    return Known(fixed, moving, (there.T - here).astype(np.float32), inside)


def moved_brain(template, **motion):
    """As `moved`, but scored in the brain alone."""
    pair = moved(template, **motion)
    there = (np.indices(template.shape)[::-1] + pair.truth)[::-1]
    return pair._replace(scored=ndimage.map_coordinates(template, there, order=1) > 0.2 * 255)


def motorcycle():
    left, right, disparity = data.stereo_motorcycle()
    known = np.isfinite(disparity)
    return Known(left, right, np.stack([-np.where(known, disparity, 0), 0 * known]), known)
