"""An image or a volume, with what its file says about it."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from pullback.align.errors import InputError, as_array
from pullback.align.geometry import Array, Grid, Matrix, Shape, check_affine, reversal

MOST_ARRAY_CHANNELS = 4
"""A bare array's last axis holds channels if it is no longer than this."""

Format = Literal["png", "tiff", "nifti", "npy"]


@dataclass(frozen=True, eq=False)
class Image:
    """Pixels of shape (*spatial) or (*spatial, channels), with `rank` spatial axes."""

    name: str
    pixels: Array
    rank: int
    affine: Matrix | None = None
    """From indices to the world, which files measure in mm. None if nothing says."""
    is_rgb: bool = False
    has_alpha: bool = False
    """Whether the last channel is opacity."""
    format: Format = "npy"
    """The format that keeps all of it."""
    palette: Array | None = None
    """(entries, 3 or 4) colours, if the pixels are indices into them."""
    profile: bytes | None = None
    """The ICC colour profile."""
    header: bytes | None = None
    """The NIfTI header that places it."""
    storage: tuple[np.dtype[Any], float, float] | None = None
    """The dtype, slope and intercept with which NIfTI stores scaled values."""
    frame_time: tuple[float, int] | None = None
    """The step and the code of its unit, if the channels are a NIfTI time series."""

    def __post_init__(self) -> None:
        if self.pixels.dtype.kind not in "biuf":
            raise InputError(f"{self.name} must hold real numbers; got {self.pixels.dtype}")
        if self.pixels.size == 0:
            raise InputError(f"{self.name} has no pixels: its shape is {self.pixels.shape}")
        if self.affine is not None:
            object.__setattr__(self, "affine", check_affine(self.affine, self.rank, self.name))

    @property
    def shape(self) -> Shape:
        return tuple(self.pixels.shape[: self.rank])

    @property
    def channels(self) -> Array:
        """The pixels as (*spatial, channels)."""
        return self.pixels if self.pixels.ndim > self.rank else self.pixels[..., None]

    @property
    def colours(self) -> Array:
        """The channels but alpha."""
        return self.channels[..., :-1] if self.has_alpha else self.channels

    @property
    def description(self) -> str:
        return f"{'a volume' if self.rank == 3 else 'a 2-D image'} of shape {self.shape}"

    def grid(self, partner: Matrix | None = None) -> Grid:
        """Without an affine it takes its `partner`'s; failing that, its world is its positions."""
        affine = self.affine if self.affine is not None else partner
        return Grid(self.shape, reversal(self.rank) if affine is None else affine)

    def without_palette(self) -> "Image":
        if self.palette is None:
            return self
        colours = np.take(self.palette, self.pixels, axis=0, mode="clip")
        has_alpha = self.palette.shape[1] == 4
        return replace(self, pixels=colours, is_rgb=True, has_alpha=has_alpha, palette=None)


def from_array(
    data: ArrayLike, name: str, affine: ArrayLike | None = None, rank: int | None = None
) -> Image:
    """An image from a bare array. Unless `rank` is known, its affine or else its shape tells."""
    pixels = data.data if isinstance(data, np.ma.MaskedArray) else as_array(data, name)
    if isinstance(data, np.ma.MaskedArray) and data.mask.any():
        pixels = np.where(data.mask, np.float32("nan"), pixels)
    matrix: Array | None = None if affine is None else as_array(affine, f"the affine of {name}")
    has_channels = pixels.ndim > 2 and pixels.shape[-1] <= MOST_ARRAY_CHANNELS
    if rank is None:
        rank = pixels.ndim - has_channels
        if matrix is not None and matrix.shape == (4, 4) and pixels.ndim >= 3:
            rank = 3
    if rank not in (2, 3) or pixels.ndim - rank not in (0, 1):
        raise InputError(
            f"{name} must be (H, W) or (D, H, W), with perhaps a last axis of up to "
            f"{MOST_ARRAY_CHANNELS} channels; got shape {pixels.shape}"
        )
    channels = pixels.shape[-1] if pixels.ndim > rank else 1
    return Image(
        name,
        np.asarray(pixels, pixels.dtype.newbyteorder("=")),
        rank,
        matrix,
        is_rgb=channels in (3, 4),
        has_alpha=channels in (2, 4),
    )


def example_pair() -> tuple[Image, Image]:
    """The left and right views of a motorcycle, from the Middlebury 2014 stereo data set."""
    from skimage import data

    left, right, _ = data.stereo_motorcycle()
    return (
        replace(from_array(left, "motorcycle_left"), format="png"),
        replace(from_array(right, "motorcycle_right"), format="png"),
    )
