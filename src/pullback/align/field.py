"""What alignment finds: for each fixed pixel, a position in the moving image."""

import os
from collections.abc import Mapping as Entries
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

import pullback as pb
from pullback.align.content import fill_for
from pullback.align.errors import InputError, as_array, as_path, reading
from pullback.align.geometry import Array, Matrix, Shape, check_affine, inverse, transform
from pullback.align.images import Image, from_array, outline
from pullback.align.io.staging import staged
from pullback.align.mapping import Mapping
from pullback.align.resampling import Interpolation, inside, moved, positions_under, resample, times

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
    _moving_header: bytes | None = None
    _is_placed: bool = True
    """False if the world is only a calibration of the pixels, and no scanner's."""
    _inverse_of: "Field | None" = None
    """If it is known, points go through it backwards, which is exact between pixels too."""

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
        self,
        image: ArrayLike,
        *,
        affine: ArrayLike | None = None,
        labels: bool = False,
        interpolation: Literal["linear", "cubic"] = "linear",
        fill: float | None = None,
        device: str = "cpu",
    ) -> Array:
        """Warps an image as the moving one was warped.

        It has the moving image's shape, and perhaps a last axis of channels; or it has any shape,
        and an `affine` into the moving image's world. With `labels`, neighbours vote and values are
        never blended. Where it does not reach is `fill`, or by default its own background.
        """
        if affine is not None and self.moving_affine is None:
            raise InputError(
                "the image cannot be placed by an affine, since the field has no world; "
                "give align a fixed_affine and a moving_affine"
            )
        if interpolation not in ("linear", "cubic"):
            raise InputError(f"interpolation must be 'linear' or 'cubic'; got {interpolation!r}")
        source = from_array(image, "the image", affine, rank=len(self.moving_shape))
        way: Interpolation = "labels" if labels else interpolation
        return warp_image(self, source, way, fill, device=device).pixels

    def inverse(self, *, device: str = "cpu") -> "Field":
        """The field that warps the fixed image onto the moving one."""
        if self._inverse_of is not None:
            return self._inverse_of
        fixed, moving = sides_of(self)
        here = _pixels_of(moving.shape, device)
        there = _invertible(self, device).sources(here)
        return replace(between(moving, fixed, (there - here)[0].numpy()), _inverse_of=self)

    def then(self, other: "Field", *, device: str = "cpu") -> "Field":
        """One field that warps an image as this one and then the other would.

        The other's moving image lies as this one's fixed image does.
        """
        if not isinstance(other, Field):
            raise InputError(f"then: other must be a Field; got {type(other).__name__}")
        (fixed, middle), (start, moving) = sides_of(other), sides_of(self)
        link = onto(replace(start, name="the first field's fixed image"), middle)
        here = _pixels_of(fixed.shape, device)
        there = _followed(self, moved(inverse(link), here + _uploaded(other, device)))
        if fixed.affine is None or moving.affine is None:
            fixed, moving = (outline(side.name, side.shape) for side in (fixed, moving))
        return between(fixed, moving, (there - here)[0].numpy())

    def jacobian(self, *, device: str = "cpu") -> NDArray[np.float32]:
        """At each fixed pixel, how many times larger its match is. At 0 or less, it folds."""
        fixed, moving = (np.linalg.det(side.grid().affine) for side in sides_of(self))
        return (Mapping(self.displacement, device).jacobian() * float(moving / fixed)).numpy()

    def map_points(self, points: ArrayLike) -> NDArray[np.float64]:
        """Takes points (n, rank) from the fixed image to the moving one.

        They are in the world if there is a geometry, and otherwise in pixels with x first.
        """
        return mapped_points(self, points)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a NumPy `.npz` file for `load_field`, whole or not at all."""
        path = as_path(path)
        with staged(path.parent, force=True) as aside:
            write_field(self, aside / path.name)


def between(fixed: Image, moving: Image, displacement: Array) -> Field:
    """The field for two images. One with no geometry borrows the other's."""
    has_world = fixed.affine is not None or moving.affine is not None
    return Field(
        displacement,
        moving.shape,
        fixed_affine=fixed.grid(moving.affine).affine if has_world else None,
        moving_affine=moving.grid(fixed.affine).affine if has_world else None,
        _fixed_header=fixed.header,
        _moving_header=moving.header,
        _is_placed=any(side.is_placed and side.affine is not None for side in (fixed, moving)),
    )


def from_matrix(fixed: Image, moving: Image, matrix: Matrix, device: str = "cpu") -> Field:
    """The field of a matrix from the fixed image's positions to the moving one's."""
    change = (matrix - np.eye(len(matrix)))[None, :-1]
    return between(fixed, moving, positions_under(change, fixed.shape, device)[0].numpy())


def sides_of(field: Field) -> tuple[Image, Image]:
    """Outlines of the fixed image and the moving one."""
    shape, is_placed = field.displacement.shape[1:], field._is_placed
    fixed, moving = field._fixed_header, field._moving_header
    return (
        outline("the fixed image", shape, field.fixed_affine, header=fixed, is_placed=is_placed),
        outline(
            "the moving image",
            field.moving_shape,
            field.moving_affine,
            header=moving,
            is_placed=is_placed,
        ),
    )


def entries_of(field: Field) -> dict[str, Any]:
    """What a file holds of a field."""
    entries = {
        "displacement": field.displacement,
        "moving_shape": field.moving_shape,
        "fixed_affine": field.fixed_affine,
        "moving_affine": field.moving_affine,
        "fixed_header": field._fixed_header and np.frombuffer(field._fixed_header, np.uint8),
        "moving_header": field._moving_header and np.frombuffer(field._moving_header, np.uint8),
        "is_placed": field._is_placed,
        "inverse_of": field._inverse_of and field._inverse_of.displacement,
    }
    return {name: value for name, value in entries.items() if value is not None}


def from_entries(entries: Entries[str, Any]) -> Field:
    try:
        field = Field(
            entries["displacement"],
            entries["moving_shape"],
            fixed_affine=entries.get("fixed_affine"),
            moving_affine=entries.get("moving_affine"),
            _fixed_header=bytes(entries.get("fixed_header", b"")) or None,
            _moving_header=bytes(entries.get("moving_header", b"")) or None,
            _is_placed=bool(entries.get("is_placed", "fixed_header" in entries)),
        )
        if "inverse_of" not in entries:
            return field
        fixed, moving = sides_of(field)
        original = between(moving, fixed, entries["inverse_of"])
        if original.displacement.shape[1:] != moving.shape:
            raise InputError("its entry inverse_of does not have the moving image's shape")
        return replace(field, _inverse_of=original)
    except InputError as error:
        raise ValueError(error) from None  # So that `reading` names the file.


def write_field(field: Field, path: Path) -> None:
    with path.open("wb") as file:  # Given a name, NumPy would add ".npz" to it.
        np.savez(file, **heading(FORMAT), **entries_of(field))


def heading(format: str) -> dict[str, Any]:
    return {
        "format": format,
        "version": VERSION,
        "pullback_version": pb.__version__,
        "conventions": f"{CONVENTIONS} An affine maps indices, in the array's order, to the world.",
    }


def load_field(path: str | os.PathLike[str]) -> Field:
    """Reads what `Field.save` wrote, in this release or any before it.

    Given a folder of the `align` command's results, it reads the field there.
    """
    path = as_path(path)
    path = path / FILE_NAME if os.path.isdir(path) else path
    with reading(path), open_archive(path, FORMAT) as entries:
        return from_entries(entries)


def open_archive(path: Path, format: str) -> Any:
    if path.suffix.lower() == ".npy":
        raise ValueError(f"it is not a field; use the {FILE_NAME} that align wrote")
    saved = np.lib.npyio.NpzFile(path.open("rb"), own_fid=True)
    if str(saved.get("format")) != format:
        raise ValueError(f"it is not a field; use the {FILE_NAME} that align wrote")
    if (version := saved["version"].tolist()) not in range(1, VERSION + 1):
        raise ValueError(
            f"its format is version {version}, and this release reads up to {VERSION}; "
            "upgrade pullback"
        )
    return saved


def _uploaded(field: Field, device: str) -> pb.Tensor:
    return pb.tensor(field.displacement[None], device=device)


def _pixels_of(shape: Shape, device: str) -> pb.Tensor:
    return positions_under(np.eye(len(shape) + 1)[None, :-1], shape, device)


def _invertible(field: Field, device: str) -> Mapping:
    mapping = Mapping(field.displacement, device)
    if np.linalg.cond(mapping.matrix[:-1, :-1]) > 1e6:
        raise InputError("the field has no inverse: it flattens the image")
    return mapping


def _followed(field: Field, points: pb.Tensor, *, backwards: bool = False) -> pb.Tensor:
    """Positions in the fixed image, as positions in the moving one."""
    if field._inverse_of is not None:
        field, backwards = field._inverse_of, not backwards
    if backwards:
        return _invertible(field, points.device).sources(points)
    return Mapping(field.displacement, points.device)(points)


def mapped_points(
    field: Field, points: ArrayLike, *, backwards: bool = False
) -> NDArray[np.float64]:
    """`Field.map_points`, or its inverse. A point that is not finite gives NaN."""
    rank, given = len(field.moving_shape), as_array(points, "the points")
    if given.ndim != 2 or given.shape[1] != rank or given.dtype.kind not in "iuf":
        raise InputError(
            f"the points must be numbers of shape (n, {rank}); "
            f"got {given.dtype} of shape {given.shape}"
        )
    start, end = (side.grid().to_world for side in sides_of(field)[:: -1 if backwards else 1])
    known, result = np.isfinite(given).all(1), np.full(given.shape, np.nan)
    if known.any():
        here = pb.tensor(np.float32(transformed(inverse(start), given[known]).T[None]))
        there = _followed(field, here, backwards=backwards)[0].numpy().T
        result[known] = transformed(end, there)
    return result


def transformed(matrix: Matrix, points: Array) -> Matrix:
    return np.asarray(points @ matrix[:-1, :-1].T + matrix[:-1, -1], np.float64)


def vectors_between(field: Field, fixed: Matrix, moving: Matrix, device: str) -> pb.Tensor:
    """(rows, *fixed shape): from each fixed pixel to its match, given both maps to some world."""
    offsets = positions_under((moving - fixed)[None, :-1], field.displacement.shape[1:], device)
    return (times(moving[:-1, :-1], _uploaded(field, device)) + offsets)[0]


class Warp:
    """A field made ready for images that lie as one does, such as the frames of a series.

    They go onto the fixed image's pixels, or else onto those of `like`. With `like`, an image with
    no geometry may be its side of the field at another resolution. `backwards` takes the inverse.
    """

    def __init__(
        self,
        field: Field,
        image: Image,
        device: str,
        like: Image | None = None,
        *,
        backwards: bool = False,
    ) -> None:
        target, source = sides_of(field)[:: -1 if backwards else 1]
        self.place = target if like is None else like
        first = inverse(onto(target, self.place, may_scale=True))
        last = onto(source, image, may_scale=like is not None)
        here = moved(first, _pixels_of(self.place.shape, device))
        if like is None and not backwards:
            there = here + _uploaded(field, device)
        else:
            there = _followed(field, here, backwards=backwards)
        self.positions = moved(last, there)

    def reaches(self, image: Image) -> bool:
        return bool(inside(self.positions, image.shape).any())

    def __call__(self, image: Image, interpolation: Interpolation, fill: Array) -> Image:
        pixels = resample(image.channels[None], self.positions, interpolation, fill)
        return image.lying_as(self.place, pixels[0])


def kept_on(image: Image, mask: Image, kept: Array, device: str = "cpu") -> Array:
    """The pixels that are `kept` of a mask in the image's world, on the image's own grid."""
    matrix = onto(image, mask)
    if mask.shape == image.shape and np.allclose(matrix, np.eye(len(matrix)), atol=1e-5):
        return kept
    positions = positions_under(matrix[None, :-1], image.shape, device)
    return resample(kept[None, ..., None], positions, "labels", np.zeros(1, bool))[0, ..., 0]


def made_ready(
    image: Image, interpolation: Interpolation, fill: float | None
) -> tuple[Image, Array]:
    """The image as it is to be sampled, and its fill."""
    if interpolation != "labels":
        image = image.without_palette()
    values = fill_for(image, fill, labels=interpolation == "labels")
    if fill is not None and image.storage is not None:
        dtype, slope, intercept = image.storage
        with np.errstate(all="ignore"):
            stored = np.asarray((fill - intercept) / slope).round().astype(dtype)
        if not np.isclose(stored * np.float64(slope) + intercept, fill):
            image = replace(image, storage=None)  # It is written as floats.
    return image, values


def warp_image(
    field: Field,
    image: Image,
    interpolation: Interpolation = "linear",
    fill: float | None = None,
    *,
    device: str = "cpu",
) -> Image:
    """The image on the fixed grid, with its own dtype, channels and format."""
    image, values = made_ready(image, interpolation, fill)
    return Warp(field, image, device)(image, interpolation, values)


def onto(known: Image, image: Image, *, may_scale: bool = False) -> Matrix:
    """From the positions of an image that is `known` to those of one that shows the same scene."""
    same = np.eye(known.rank + 1)
    if image.rank == known.rank and image.affine is not None and known.affine is not None:
        grids = known.grid(), (image if image.is_placed else image.beside(known)).grid()
        is_same = np.array_equal(grids[0].affine, grids[1].affine)
        return same if is_same else grids[0].onto(grids[1])
    if image.shape == known.shape:
        return same
    hint = ""
    if image.rank == known.rank:
        zooms = np.divide(image.shape, known.shape)[::-1]
        # Each side of the smaller may have been rounded by a pixel.
        if zooms.max() / zooms.min() <= 1 + 2 / min(*image.shape, *known.shape):
            if may_scale:
                return transform(np.diag(zooms), (zooms - 1) / 2)
            hint = "; for the same view at another resolution, `pullback apply` has --like"
    raise InputError(
        f"{image.name} is {image.description}, but the field warps those of shape "
        f"{known.shape}, as {known.name} is{hint}"
    )
