"""ITK's transforms and displacement fields, which ANTs, 3D Slicer and SimpleITK read and write.

They act in the world as ITK sees each image, which is not always as nibabel does.
"""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

import pullback as pb
from pullback.align.errors import InputError, reading
from pullback.align.field import (
    Field,
    between,
    load_field,
    sides_of,
    vectors_between,
    write_field,
)
from pullback.align.geometry import Matrix, Shape, inverse, transform
from pullback.align.images import Image, outline
from pullback.align.io import formats
from pullback.align.io.formats import itk, nifti
from pullback.align.mapping import affine_part
from pullback.align.resampling import positions_under, times

SUFFIXES = (".tfm", ".txt", ".mat", ".h5", ".hdf5")
_IMAGES = (".nii", ".nii.gz", ".nrrd", ".mha")
_MOST_AFFINE_MISS = 0.01
"""In pixels."""


@dataclass(frozen=True)
class _View:
    """An image as ITK reads it. A slice of a medical image may have three axes there."""

    affine: Matrix
    """4×4, from ITK's indices to its world."""
    box: Shape
    axes: list[int]
    """Which of those indices each of our positions is."""

    def to_world(self, rank: int) -> Matrix:
        return self.affine[np.ix_([*range(rank), 3], [*self.axes, 3])]

    @property
    def order(self) -> list[int]:
        """`axes`, and then any other."""
        return [*self.axes, *(axis for axis in range(4) if axis not in self.axes)]


def _view_of(image: Image) -> _View:
    if image.header is None and (image.affine is None or not image.is_placed):
        return _View(np.eye(4), image.shape[::-1], [*range(image.rank)])
    header, box = nifti.place_of(image)
    affine = _itk_affine(header)
    if not np.linalg.det(affine[:2, :2]):  # Two axes cannot place a slice that stands upright.
        box = (*box, 1)[:3]
    axes = [*range(len(box))]
    if len(box) > image.rank:
        axes.remove(max(axis for axis in axes if box[axis] == 1))
    return _View(affine, box, axes[::-1])


def _itk_affine(header: Any) -> Matrix:
    """Unless the header gives just one answer, ITK is asked: its choice has changed before."""
    forms = [x for x, code in (header.get_qform(True), header.get_sform(True)) if code]
    if forms and np.allclose(forms[0], forms[-1], atol=1e-4):
        return itk.lps(3) @ nifti.affine_of(header)
    voxel = outline("", (1, 1, 1), header=header.binaryblock)
    with tempfile.TemporaryDirectory() as folder:
        formats.write_image(voxel, path := Path(folder) / "place.nii")
        return itk.affine_of(itk.header_of(path))


def check_name(path: Path) -> None:
    if not path.name.lower().endswith(endings := (".npz", *_IMAGES, *SUFFIXES)):
        raise InputError(f"cannot write {path}: its name must end in one of {', '.join(endings)}")


def write_transform(field: Field, path: Path, device: str = "cpu") -> None:
    """As our field, an ITK displacement field or an ITK matrix, as the name says."""
    if path.suffix.lower() == ".npz":
        write_field(field, path)
    elif path.name.lower().endswith(_IMAGES):
        _write_vectors(field, path, device)
    else:
        _write_matrix(field, path)


def _write_vectors(field: Field, path: Path, device: str) -> None:
    fixed, moving = map(_view_of, sides_of(field))
    rank, box = len(fixed.box), fixed.box
    vectors = vectors_between(field, fixed.to_world(rank), moving.to_world(rank), device)
    order = np.argsort(fixed.axes[::-1])[::-1] + 1  # The device turns them to the file's order.
    voxels = vectors.permute(0, *order.tolist()).contiguous().numpy().reshape(rank, *box[::-1]).T
    if box[2:] == (1,) and formats.format_of(path) == "nifti":  # ITK would read two axes.
        voxels, box = voxels.repeat(2, 2), (*box[:2], 2)
    header = nifti.placement(itk.lps(3) @ fixed.affine, box)
    formats.write_image(Image("", voxels, rank, header=header), path)


def _write_matrix(field: Field, path: Path) -> None:
    matrix, miss = affine_part(field.displacement)
    if miss > _MOST_AFFINE_MISS:
        raise InputError(
            f"cannot write {path.name}: the field is {miss:.2g} pixels from a matrix; write it as "
            ".nii.gz, or align with --model affine"
        )
    fixed, moving = map(_view_of, sides_of(field))
    rank, indices = len(fixed.box), np.zeros((4, 4))
    indices[moving.order, fixed.order] = 1
    indices[np.ix_([*moving.axes, 3], [*fixed.axes, 3])] = matrix
    motion = (moving.affine @ indices @ inverse(fixed.affine))[:rank]
    stored = itk.library().AffineTransform(motion[:, :rank].ravel().tolist(), motion[:, 3].tolist())
    with itk.saving():
        itk.library().WriteTransform(stored, str(path))


def _read(path: Path) -> Any:
    library = itk.library()
    path.open("rb").close()  # The system says best why a file will not open.
    if path.name.lower().endswith(SUFFIXES):
        return library.ReadTransform(str(path))
    header = itk.header_of(path)
    if header.GetNumberOfComponents() != header.GetDimension():
        raise ValueError("it is not a field: it has no vector at each pixel")
    return library.DisplacementFieldTransform(
        library.ReadImage(str(path), library.sitkVectorFloat64)
    )


def read_matrix(path: Path, *, is_anatomical: bool) -> Matrix | None:
    """A transform from the fixed image's world to the moving one's, if it is linear.

    For anatomical images, those with a `header`, that world is RAS. For others it is ITK's own.
    """
    with reading(path):
        stored = _read(path)
    if not stored.IsLinear():
        return None
    rank = stored.GetDimension()
    origin, *ends = map(stored.TransformPoint, np.eye(rank + 1, rank, -1).tolist())
    matrix = transform(np.subtract(ends, origin).T, origin)
    return itk.lps(rank) @ matrix @ itk.lps(rank) if is_anatomical else matrix


def is_itks(path: Path) -> bool:
    return path.name.lower().endswith((*SUFFIXES, *_IMAGES, ".mhd", ".nhdr"))


def read_transform(path: Path, fixed: Image | None = None, moving: Image | None = None) -> Field:
    """Our field, or ITK's transform. That knows no images, so it becomes a field between these."""
    if not is_itks(path):
        return load_field(path)
    with reading(path):
        stored = _read(path)
        rank = stored.GetDimension()
        if fixed is None and not path.name.lower().endswith(SUFFIXES):
            fixed = _own_grid(itk.header_of(path), is_picture=bool(moving and not moving.header))
        if not (fixed or moving or stored.IsLinear()):
            raise ValueError(f"its {stored.GetName()} needs the fixed image, as --like")
        fixed = fixed or moving or _any_grid(rank)
        moving = moving or fixed
        views = _view_of(fixed), _view_of(moving)
        for image, view in zip((fixed, moving), views, strict=True):
            if not image.rank <= rank <= len(view.box) or image.rank != fixed.rank:
                raise ValueError(f"it is {rank}-D, but {image.name} is {image.description}")
        return between(fixed, moving, _displacement(stored, fixed.shape, *views))


def _own_grid(header: Any, *, is_picture: bool) -> Image:
    box = header.GetSize()
    if is_picture and np.array_equal(itk.affine_of(header), np.eye(4)):
        return outline("the field", box[::-1])
    return _placed(itk.lps(3) @ itk.affine_of(header), box)


def _any_grid(rank: int) -> Image:
    """A field on any grid holds a matrix, since it goes on beyond that as its affine part."""
    return outline("the grid", (64, 64)) if rank == 2 else _placed(np.diag([8, 8, 8, 1]), (8,) * 3)


def _placed(affine: Matrix, box: Shape) -> Image:
    axes = [*range(len(box)), 3]
    image = outline("the field", box, affine[np.ix_(axes, axes)])
    return replace(image, header=nifti.placement(affine, box))


def _displacement(stored: Any, shape: Shape, fixed: _View, moving: _View) -> Any:
    library, rank = itk.library(), stored.GetDimension()
    grid = itk.placed(np.zeros((1,) * (rank + 1), np.uint8), fixed.affine, is_vector=False)
    place = fixed.box[:rank], grid.GetOrigin(), grid.GetSpacing(), grid.GetDirection()
    image = library.TransformToDisplacementField(stored, library.sitkVectorFloat32, *place)
    order = np.argsort(fixed.axes[::-1])[::-1]
    vectors = library.GetArrayFromImage(image).reshape(*np.take(shape, order), rank)
    vectors = pb.tensor(vectors[None]).permute(0, -1, *(np.argsort(order) + 1).tolist())
    back = inverse(moving.affine)[moving.axes]
    still = back @ fixed.affine[:, [*fixed.axes, 3]] - np.eye(len(shape), len(shape) + 1)
    return (times(back[:, :rank], vectors) + positions_under(still[None], shape, "cpu"))[0].numpy()
