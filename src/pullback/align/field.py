"""What alignment finds: for each fixed pixel, a position in the moving image."""

import os
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

import pullback as pb
from pullback.align.errors import InputError, as_array, as_path, reading
from pullback.align.geometry import Array, Grid, Matrix, Shape, check_affine, inverse, reversal
from pullback.align.images import Image, from_array
from pullback.align.io.staging import staged
from pullback.align.resampling import mapped, resample

FORMAT = "pullback field"
VERSION = 1
FILE_NAME = "field.npz"
CONVENTIONS = (
    "warped[p] = moving[p + displacement[:, p]]. The displacement is in pixels, and its components "
    "run from the last array axis to the first. Pixel centres lie at whole positions. The world is "
    "in mm for a file that has a geometry, and is RAS for NIfTI; for images with none, it is their "
    "positions, last array axis first."
)
"""Results carry this, for someone who has them but not the manual. Nothing reads it."""


@dataclass(frozen=True, eq=False)
class Field:
    """A displacement and the geometry of both images, so that it can warp others."""

    displacement: NDArray[np.float32]
    """(rank, *fixed shape) in pixels, x first: warped[p] = moving[p + displacement[p]]."""
    moving_shape: Shape
    """The moving image's spatial shape."""
    _: KW_ONLY
    fixed_affine: Matrix | None = None
    """From the fixed image's indices to the world, or None if neither image had one."""
    moving_affine: Matrix | None = None
    """The same for the moving image."""
    _fixed_header: bytes | None = None

    def __post_init__(self) -> None:
        displacement = as_array(self.displacement, "the displacement")
        shape = as_array(self.moving_shape, "moving_shape")
        if shape.shape not in ((2,), (3,)) or shape.dtype.kind not in "iu" or min(shape) < 1:
            raise InputError(f"moving_shape must be 2 or 3 sizes above 0; got {self.moving_shape}")
        rank = len(shape)
        is_shaped = displacement.ndim == rank + 1 and len(displacement) == rank
        if not (is_shaped and displacement.size and displacement.dtype.kind in "iuf"):
            raise InputError(
                f"the displacement must be real numbers of shape ({rank}, *fixed shape), with "
                f"{rank} spatial axes; got {displacement.dtype} of shape {displacement.shape}"
            )
        object.__setattr__(self, "displacement", displacement.astype(np.float32, copy=False))
        object.__setattr__(self, "moving_shape", tuple(shape.tolist()))
        if (self.fixed_affine is None) != (self.moving_affine is None):
            raise InputError("a field needs both fixed_affine and moving_affine, or neither")
        for side in ("fixed", "moving") if self.fixed_affine is not None else ():
            affine = check_affine(getattr(self, f"{side}_affine"), rank, f"the {side} image")
            object.__setattr__(self, f"{side}_affine", affine)

    def apply(
        self, image: ArrayLike, *, affine: ArrayLike | None = None, labels: bool = False
    ) -> Array:
        """Warps an image as the moving one was warped, with zeros where that does not reach.

        It has the moving image's shape, and perhaps a last axis of channels; or it has any shape,
        and an `affine` into the moving image's world. With `labels`, values are never blended.
        """
        if affine is not None and self.moving_affine is None:
            raise InputError(
                "the image cannot be placed by an affine, since the field has no world; "
                "give align a fixed_affine and a moving_affine"
            )
        source = from_array(image, "the image", affine, rank=len(self.moving_shape))
        return warp_image(self, source, labels=labels).pixels

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a NumPy `.npz` file for `load_field`, whole or not at all."""
        path = as_path(path)
        with staged(path.parent, force=True) as aside:
            write_field(self, aside / path.name)


def write_field(field: Field, path: Path) -> None:
    entries: dict[str, Any] = {
        "format": FORMAT,
        "version": VERSION,
        "pullback_version": pb.__version__,
        "conventions": f"{CONVENTIONS} An affine maps indices, in the array's order, to the world.",
        "displacement": field.displacement,
        "moving_shape": field.moving_shape,
        "fixed_affine": field.fixed_affine,
        "moving_affine": field.moving_affine,
        "fixed_header": field._fixed_header and np.frombuffer(field._fixed_header, np.uint8),
    }
    with path.open("wb") as file:  # Given a name, NumPy would add ".npz" to it.
        np.savez(file, **{name: value for name, value in entries.items() if value is not None})


def load_field(path: str | os.PathLike[str]) -> Field:
    """Reads what `Field.save` wrote, in this release or any before it.

    Given a folder of the `align` command's results, it reads the field there.
    """
    path = as_path(path)
    path = path / FILE_NAME if os.path.isdir(path) else path
    with reading(path):
        entries = _read_entries(path)
        try:
            return Field(
                entries["displacement"],
                entries["moving_shape"],
                fixed_affine=entries.get("fixed_affine"),
                moving_affine=entries.get("moving_affine"),
                _fixed_header=bytes(entries.get("fixed_header", b"")) or None,
            )
        except InputError as error:
            raise ValueError(error) from None  # So that the message names the file.


def _read_entries(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        is_archive = file.read(2) == b"PK"
        file.seek(0)
        saved = np.load(file) if is_archive else {}
        if str(saved.get("format")) != FORMAT:
            raise ValueError(f"it is not a field; use the {FILE_NAME} that align wrote")
        if (version := saved["version"].tolist()) not in range(1, VERSION + 1):
            raise ValueError(
                f"its format is version {version}, and this release reads up to {VERSION}; "
                "upgrade pullback"
            )
        return dict(saved)


def grids_of(field: Field) -> tuple[Grid, Grid]:
    """The fixed grid and the moving one."""
    fixed, moving = (
        reversal(len(field.moving_shape)) if affine is None else affine
        for affine in (field.fixed_affine, field.moving_affine)
    )
    return Grid(field.displacement.shape[1:], fixed), Grid(field.moving_shape, moving)


def world_displacement(field: Field) -> NDArray[np.float32]:
    """(rank, *fixed shape): from each fixed pixel to its match, along the world's axes."""
    fixed, moving = (grid.to_world[:-1] for grid in grids_of(field))
    return mapped(field.displacement, moving[:, :-1], moving - fixed)


def warp_image(field: Field, image: Image, *, labels: bool = False) -> Image:
    """The image on the fixed grid, with its own dtype, channels and format."""
    matrix = _onto(field, image)[:-1]
    positions = mapped(field.displacement, matrix[:, :-1], matrix)
    labels = labels or image.pixels.dtype == np.bool_
    if not labels:
        image = image.without_palette()
    pixels = resample(image.channels, positions, labels=labels)
    return replace(
        image,
        pixels=pixels if image.pixels.ndim > image.rank else pixels[..., 0],
        affine=field.fixed_affine,
        header=field._fixed_header,
    )


def _onto(field: Field, image: Image) -> Matrix:
    """From the moving image's positions to those of `image`."""
    rank = len(field.moving_shape)
    if image.rank == rank and image.affine is not None and field.moving_affine is not None:
        grid, moving = image.grid(), grids_of(field)[1]
        if not np.array_equal(grid.affine, moving.affine):
            return inverse(grid.to_world) @ moving.to_world
    elif image.shape != field.moving_shape:
        raise InputError(
            f"{image.name} is {image.description}, but the field warps those of shape "
            f"{field.moving_shape}, as its moving image was"
        )
    return np.eye(rank + 1)
