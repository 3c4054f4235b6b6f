"""NIfTI-1 and NIfTI-2. Arrays have nibabel's order, (i, j, k), and the world is RAS in mm."""

import gzip
import io
import math
import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import recfunctions

from pullback.align.field import Field, world_displacement
from pullback.align.geometry import Array, Matrix, Shape, transform
from pullback.align.images import Image
from pullback.align.io.formats.limits import check_size

_GZIP = b"\x1f\x8b"
_VERSIONS = {struct.pack(f"{order}i", size): version
             for order in "<>" for size, version in ((348, 1), (540, 2))}  # fmt: skip
SIGNATURES = (_GZIP, *_VERSIONS)
_MILLIMETRES = {1: 1e3, 3: 1e-3}
"""By the code of a header's spatial unit. Any other means mm."""
_PLACEMENT = ("qform_code", "sform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x",
              "qoffset_y", "qoffset_z", "srow_x", "srow_y", "srow_z")  # fmt: skip


def _kind(start: bytes) -> Any:
    import nibabel

    if start[:4] not in _VERSIONS:
        raise ValueError("it is compressed with gzip, but is not NIfTI")
    return nibabel.Nifti1Image if _VERSIONS[start[:4]] == 1 else nibabel.Nifti2Image


def read(path: Path, megapixels: float) -> Image:
    with path.open("rb") as raw:
        file: io.BufferedIOBase = gzip.open(raw) if raw.peek(2).startswith(_GZIP) else raw  # noqa: SIM115
        kind = _kind(file.read(4))
        file.seek(0)
        stored = kind.from_stream(file)
        header, proxy = stored.header, stored.dataobj
        if proxy.offset < header.sizeof_hdr:
            raise ValueError("it is the header of a .hdr and .img pair; save them as one .nii")
        shape = tuple(_box(header)[axis] for axis in _axes(header))
        channels = math.prod(proxy.shape[3:])
        check_size(shape, channels, megapixels)
        pixels = np.array(proxy.get_unscaled(), proxy.dtype.newbyteorder("="))
        file.read(1)  # gzip checks its sum only at the end.
    is_rgb, is_scaled = pixels.dtype.names is not None, (proxy.slope, proxy.inter) != (1, 0)
    if is_rgb:
        pixels, channels = (
            recfunctions.structured_to_unstructured(pixels),
            channels * pixels.itemsize,
        )
    elif is_scaled:
        wide = np.result_type(pixels.dtype, np.float32).type
        pixels = pixels * wide(proxy.slope) + wide(proxy.inter)
    return Image(
        str(path),
        pixels.reshape(*shape, *[channels] * (channels > 1)),
        len(shape),
        _affine(header),
        is_rgb=is_rgb and channels <= 4,
        has_alpha=is_rgb and channels == 4,
        format="nifti",
        header=header.binaryblock,
        storage=(proxy.dtype, proxy.slope, proxy.inter) if is_scaled and not is_rgb else None,
        frame_time=(float(header["pixdim"][4]), int(header["xyzt_units"]) & ~7),
    )


def _box(header: Any) -> Shape:
    return (*map(int, header.get_data_shape()), 1, 1)[:3]


def _axes(header: Any) -> list[int]:
    """The spatial axes. A volume of one slice is a 2-D image."""
    box = _box(header)
    flat = max((axis for axis in range(3) if box[axis] == 1), default=None)
    return [axis for axis in range(3) if axis != flat]


def _affine(header: Any) -> Matrix:
    """A slice is placed in the plane of the two world axes that it is nearest to."""
    affine, axes = np.array(header.get_best_affine(), np.float64), _axes(header)
    affine[:3] *= _MILLIMETRES.get(int(header["xyzt_units"]) & 7, 1.0)
    world = [0, 1, 2]
    if len(axes) == 2:
        world.pop(int(np.abs(np.cross(*affine[:3, axes].T)).argmax()))
    return affine[np.ix_([*world, 3], [*axes, 3])]


def write(image: Image, path: Path) -> None:
    pixels = image.channels
    if image.storage is not None:
        dtype, slope, intercept = image.storage
        pixels = (pixels - intercept) / slope
        if dtype.kind != "f":
            pixels = pixels.round().clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
        pixels = pixels.astype(dtype)
    elif pixels.dtype in (np.bool_, np.float16):
        pixels = pixels.astype(np.uint8 if pixels.dtype == np.bool_ else np.float32)
    elif image.is_rgb and pixels.dtype == np.uint8 and pixels.shape[-1] <= 4:
        colours = np.dtype([(name, "u1") for name in "RGBA"[: pixels.shape[-1]]])
        pixels = np.ascontiguousarray(pixels).view(colours)
    stored = _placed(pixels, pixels.shape[-1:] if pixels.shape[-1] > 1 else (), image)
    if image.storage is not None:
        stored.header.set_slope_inter(*image.storage[1:])
    if image.frame_time is not None:
        stored.header["pixdim"][4] = image.frame_time[0]
        stored.header["xyzt_units"] |= image.frame_time[1]
    _save(stored, path)


def write_itk_field(field: Field, fixed: Image, path: Path) -> None:
    """The field as ITK and ANTs read it: at each fixed voxel, a vector in mm and LPS."""
    vectors = np.moveaxis(world_displacement(field), 0, -1)
    vectors[..., :2] *= -1
    stored = _placed(vectors, (1, vectors.shape[-1]), fixed)
    stored.header.set_intent("vector")
    _save(stored, path)


def _placed(pixels: Array, last_axes: Shape, place: Image) -> Any:
    """A NIfTI image that lies where `place` does, with both of its header's transforms."""
    import nibabel

    if place.header is None:
        affine, box = place.grid().affine, (*place.shape, 1)[:3]
        if place.rank == 2:
            affine = transform(transform(affine[:2, :2]), [*affine[:2, 2], 0])
        stored = nibabel.Nifti1Image(pixels.reshape(*box, *last_axes), affine, dtype=pixels.dtype)
        stored.header.set_xyzt_units("mm")
        return stored
    kind = _kind(place.header)
    source = kind.header_class(place.header)
    box = _box(source) if last_axes else source.get_data_shape()[:3]
    stored = kind(pixels.reshape(*box, *last_axes), None, dtype=pixels.dtype)
    for name in _PLACEMENT:
        stored.header[name] = source[name]
    stored.header["pixdim"][:4] = source["pixdim"][:4]
    stored.header["xyzt_units"] = source["xyzt_units"] & 7
    return stored


def _save(stored: Any, path: Path) -> None:
    with path.open("wb") as raw:
        if path.name.lower().endswith(".gz"):
            with gzip.GzipFile("", "wb", compresslevel=1, fileobj=raw, mtime=0) as file:
                stored.to_stream(file)
        else:
            stored.to_stream(raw)
