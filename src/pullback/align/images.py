"""An image or a volume, with what its file says about it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from pullback.align.errors import InputError, as_array
from pullback.align.geometry import Array, Grid, Matrix, Shape, check_affine, reversal, transform

MOST_ARRAY_CHANNELS = 4
"""A bare array's last axis holds channels if it is no longer than this."""

Format = Literal["png", "tiff", "nifti", "mgh", "nrrd", "metaimage", "npy"]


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
    """A NIfTI header that places it, if it is from any medical format. Its world is then RAS."""
    is_placed: bool = True
    """False if the affine gives the spacing alone, and its directions and origin are made up."""
    storage: tuple[np.dtype[Any], float, float] | None = None
    """The dtype, slope and intercept with which NIfTI stores scaled values."""
    axes: str = ""
    """The file's axes in its own order, as letters of TZYXCS, of which S is colour."""
    channel_names: tuple[str, ...] = ()
    interval: float | None = None
    """The seconds between frames, if it is one of a series."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """What else the file says, under a key that only its own format's writer reads."""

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
        return replace(
            self, pixels=colours, is_rgb=True, has_alpha=has_alpha, palette=None, axes=""
        )

    def channel(self, choice: str | None) -> "Image":
        """One channel, by its name or its number from 0, with any alpha. A grey image is itself."""
        image = self.without_palette()
        count = image.colours.shape[-1]
        if choice is None or count == 1:
            return image
        numbers = {str(n): n for n in range(count)}
        index = ({name: n for n, name in enumerate(self.channel_names)} | numbers).get(choice)
        if index is None:
            names = "".join(f", {name!r}" for name in self.channel_names)
            raise InputError(
                f"{self.name} has no channel {choice!r}; it has 0 to {count - 1}{names}"
            )
        kept = [index, -1] if image.has_alpha else index
        return replace(image, pixels=image.pixels[..., kept], is_rgb=False, axes="")

    def as_mean(self) -> "Image":
        """As a mean of such images is kept: with no alpha, and as floats unless it is a picture."""
        image = self.without_palette()
        is_picture = image.format == "png" and image.pixels.dtype != np.bool_
        colours = image.colours if image.colours.shape[-1] > 1 else image.colours[..., 0]
        return replace(
            image,
            pixels=colours if is_picture else colours.astype(np.float32),
            format="png" if is_picture else "nifti" if image.header else "tiff",
            has_alpha=False,
            storage=None,
            axes="",
            interval=None,
            metadata={},
        )

    def beside(self, other: "Image") -> "Image":
        """With its own spacing, but the other's directions and outer corner."""
        stretch = self.grid().spacing / other.grid().spacing
        stretch[np.isclose(stretch, 1, rtol=1e-6)] = 1  # Headers round to float32.
        affine = other.grid().affine @ transform(np.diag(stretch), (stretch - 1) / 2)
        return replace(self, affine=affine, is_placed=other.is_placed)

    def lying_as(self, place: "Image", pixels: Array) -> "Image":
        """Its other facts, for `pixels` of shape (*spatial, channels) on the grid of `place`."""
        return replace(
            self,
            pixels=pixels if self.pixels.ndim > self.rank else pixels[..., 0],
            affine=place.affine,
            header=place.header,
            is_placed=place.is_placed,
        )


def outline(name: str, shape: Shape, affine: Matrix | None = None, **facts: Any) -> Image:
    """An image that only says where its pixels lie, and takes no memory."""
    return Image(name, np.broadcast_to(False, shape), len(shape), affine, **facts)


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
