"""What alignment finds: for each fixed pixel, a position in the moving image."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

import pullback as pb
from pullback.align.errors import InputError, reading
from pullback.align.geometry import Array, Grid, Matrix, Shape, check_affine, inverse, reversal
from pullback.align.images import Image, from_array
from pullback.align.layers import sample
from pullback.align.staging import staged

FORMAT = "pullback field"
VERSION = 1
FILE_NAME = "field.npz"


@dataclass(frozen=True, eq=False)
class Field:
    """A displacement and the geometry of both images, so that it can warp others."""

    displacement: NDArray[np.float32]
    """(rank, *fixed shape) in pixels, x first: warped[p] = moving[p + displacement[p]]."""
    moving_shape: Shape
    fixed_affine: Matrix | None = None
    """From the fixed image's indices to the world, or None if neither image had one."""
    moving_affine: Matrix | None = None
    _fixed_header: bytes | None = None

    def apply(
        self, image: ArrayLike, *, affine: ArrayLike | None = None, labels: bool = False
    ) -> Array:
        """Warps an image as the moving one was warped, with zeros where that does not reach.

        It has the moving image's shape, and perhaps a last axis of channels; or it has any shape,
        and an `affine` into the moving image's world. With `labels`, values are never blended.
        """
        source = from_array(image, "the image", affine, rank=len(self.moving_shape))
        return warp_image(self, source, labels=labels).pixels

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a NumPy `.npz` file, whole or not at all."""
        entries: dict[str, Any] = {
            "format": FORMAT,
            "version": VERSION,
            "displacement": self.displacement,
            "moving_shape": self.moving_shape,
            "fixed_affine": self.fixed_affine,
            "moving_affine": self.moving_affine,
            "fixed_header": self._fixed_header and np.frombuffer(self._fixed_header, np.uint8),
        }
        path = Path(path)
        with staged(path.parent, force=True) as aside, (aside / path.name).open("wb") as file:
            arrays = {name: value for name, value in entries.items() if value is not None}
            np.savez(file, **arrays)


def load_field(path: str | os.PathLike[str]) -> Field:
    """Reads what `Field.save` wrote, in this release or any before it."""
    path = Path(path)
    with reading(path):
        with path.open("rb") as file:
            if file.read(2) != b"PK":
                raise ValueError("it is not a field; use the field.npz that align wrote")
        with np.load(path) as saved:
            if str(saved.get("format")) != FORMAT:
                raise ValueError("it is not a field; use the field.npz that align wrote")
            if (version := int(saved["version"])) > VERSION:
                raise ValueError(
                    f"its format is version {version}, and this release reads up to {VERSION}; "
                    "upgrade pullback"
                )
            displacement, shape = saved["displacement"], tuple(map(int, saved["moving_shape"]))
            rank, header = len(shape), saved.get("fixed_header")
            if rank not in (2, 3) or (len(displacement), displacement.ndim) != (rank, rank + 1):
                raise ValueError(
                    f"a displacement of shape {displacement.shape} cannot point into an image of "
                    f"shape {shape}"
                )
            fixed, moving = (
                check_affine(saved[name], rank, str(path)) if "fixed_affine" in saved else None
                for name in ("fixed_affine", "moving_affine")
            )
    displacement = displacement.astype(np.float32, copy=False)
    return Field(displacement, shape, fixed, moving, None if header is None else header.tobytes())


def grids_of(field: Field) -> tuple[Grid, Grid]:
    """The fixed grid and the moving one."""
    fixed, moving = (
        reversal(len(field.moving_shape)) if affine is None else affine
        for affine in (field.fixed_affine, field.moving_affine)
    )
    return Grid(field.displacement.shape[1:], fixed), Grid(field.moving_shape, moving)


def mapped(vectors: Array, linear: Matrix, offset: Matrix) -> NDArray[np.float32]:
    """linear · vectors[p] + offset · (p, 1), for `vectors` (rank, *shape) and positions p."""
    axes = [*np.indices(vectors.shape[1:], np.float64, sparse=True)[::-1], 1.0]
    result = np.empty(vectors.shape, np.float32)
    for row, (gains, slopes) in enumerate(zip(linear, offset, strict=True)):
        total = np.zeros(vectors.shape[1:])
        for weight, term in zip((*gains, *slopes), (*vectors, *axes), strict=True):
            if weight:
                total += weight * term
        result[row] = total
    return result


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


def resample(channels: Array, positions: Array, *, labels: bool = False) -> Array:
    """(*spatial, channels) at `positions` (rank, *points), on the CPU.

    As in ITK, an image ends half a pixel past its outer centres, and beyond that is 0.
    """
    sides = np.reshape(channels.shape[-2::-1], (-1, *(1,) * (positions.ndim - 1)))
    outside = ~((positions >= -0.5) & (positions < sides - 0.5)).all(0)
    if labels:
        nearest = np.where(outside, 0, np.floor(positions + 0.5)).astype(np.int32)
        result = channels[tuple(np.minimum(nearest, sides - 1)[::-1])]
    else:
        result = np.empty((*positions.shape[1:], channels.shape[-1]), channels.dtype)
        is_wide = np.result_type(channels.dtype, np.float32) != np.float32
        dtype = np.float64 if is_wide else np.float32
        points = pb.tensor(positions[None].astype(dtype, copy=False))
        for index in range(channels.shape[-1]):
            plane = pb.tensor(np.ascontiguousarray(channels[None, None, ..., index], dtype))
            values = sample(plane, points, "border")[0, 0].numpy()
            result[..., index] = values if channels.dtype.kind == "f" else values.round()
    result[outside] = 0
    return np.asarray(result)
