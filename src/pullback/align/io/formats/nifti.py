"""NIfTI, Analyze and MGH, through nibabel. Arrays have its order, (i, j, k), in RAS and mm."""

import io
import itertools
import math
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import recfunctions

from pullback.align.geometry import Array, Matrix, Shape, transform
from pullback.align.images import Image
from pullback.align.io.formats.stored import Arrays, Reading, Stored, all_at_once

_MILLIMETRES = {1: 1e3, 3: 1e-3}
"""By the code of a header's spatial unit. Any other means mm."""
_GZIP_WINDOW = 16 + zlib.MAX_WBITS
_SECONDS = {8: 1.0, 16: 1e-3, 24: 1e-6}
_VECTOR_INTENTS = (*range(1004, 1011), 2003, 2004)
"""Matrices, vectors and colours, whose parts some tools put on the fourth axis."""
_PLACEMENT = ("qform_code", "sform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x",
              "qoffset_y", "qoffset_z", "srow_x", "srow_y", "srow_z")  # fmt: skip


def open_file(path: Path, how: Reading) -> Stored:
    import nibabel
    from nibabel.arrayproxy import ArrayProxy
    from nibabel.openers import ImageOpener

    stored = nibabel.load(path, mmap=False)
    if not isinstance(stored, nibabel.AnalyzeImage | nibabel.MGHImage):
        raise ValueError(f"it holds a {type(stored).__name__}, which is not a volume")
    proxy, header = stored.dataobj, stored.header
    sizes = (*map(int, proxy.shape), 1, 1, 1)
    shape = (*sizes[:4], math.prod(sizes[4:]))
    is_nifti = isinstance(stored, nibabel.Nifti1Pair)
    letters = "XYZCT" if is_nifti and shape[4] == 1 and _holds_vectors(header) else "XYZTC"
    kept = [axis for axis in range(5) if axis < 3 or shape[axis] > 1]
    axes, shape = "".join(letters[axis] for axis in kept), tuple(shape[axis] for axis in kept)
    colours = len(proxy.dtype.names or ())
    is_scaled = (proxy.slope, proxy.inter) != (1, 0) and not colours

    def streamed(time: int | None, indices: Iterable[int]) -> Arrays:
        with ImageOpener(stored.file_map["image"].filename) as file:
            spec = shape, proxy.dtype, proxy.offset
            voxels, index = ArrayProxy(file, spec, mmap=False), 0
            for index in indices:
                array = voxels[...] if time is None else voxels[..., index]
                if colours:
                    array = recfunctions.structured_to_unstructured(array)
                elif is_scaled:
                    wide = np.result_type(array.dtype, np.float32).type
                    array = array * wide(proxy.slope) + wide(proxy.inter)
                yield array
            if time is None or index == shape[time] - 1:
                file.read()  # gzip checks its sum only at the end.

    def everything() -> Array:
        [array] = streamed(None, [0])
        return array

    whole = all_at_once(everything)
    place = header.binaryblock if is_nifti else placement(stored.affine, sizes[:3])
    facts = {
        "format": "mgh" if isinstance(stored, nibabel.MGHImage) else "nifti",
        "header": place,
        "is_placed": not is_nifti or bool(header["qform_code"] or header["sform_code"]),
        "is_rgb": bool(colours),
        "has_alpha": colours == 4,
        "storage": (proxy.dtype, proxy.slope, proxy.inter) if is_scaled else None,
        "interval": _interval(header) if is_nifti and "T" in axes else None,
        "metadata": {"nifti" if is_nifti else type(stored).__name__: header},
    }
    return Stored(
        axes + "S" * bool(colours),
        (*shape, *[colours] * bool(colours)),
        lambda time, at: (streamed if time in (None, len(shape) - 1) else whole)(time, at),
        affine_of(header_from(place)),
        facts,
        is_streamed=len(axes) < 5,
    )


def _holds_vectors(header: Any) -> bool:
    return int(header["intent_code"]) in _VECTOR_INTENTS


def _interval(header: Any) -> float | None:
    return float(header["pixdim"][4]) * _SECONDS.get(int(header["xyzt_units"]) & 56, 0) or None


def header_from(block: bytes) -> Any:
    import nibabel

    kinds = nibabel.Nifti1Header, nibabel.Nifti2Header
    return kinds[len(block) == nibabel.Nifti2Header.sizeof_hdr](block, check=False)


def affine_of(header: Any) -> Matrix:
    """The sform, or else the qform, or else the spacing alone, as the standard has it."""
    affine = np.array(header.get_best_affine(), np.float64)
    if not (header["qform_code"] or header["sform_code"]):  # nibabel would mirror it.
        affine = transform(np.diag(np.where(header["pixdim"][1:4], header["pixdim"][1:4], 1.0)))
    affine[:3] *= _MILLIMETRES.get(int(header["xyzt_units"]) & 7, 1.0)
    return affine


def placement(affine: Matrix, box: Shape) -> bytes:
    """A header that places voxels. It is of NIfTI-2, which keeps all the digits."""
    import nibabel

    header = nibabel.Nifti2Header()
    header.set_data_shape(box)
    header.set_xyzt_units("mm")
    header.set_sform(affine, "scanner")
    header.set_qform(affine, "scanner")
    if not np.allclose(header.get_qform(), affine, atol=1e-4):  # It cannot say a shear.
        header["qform_code"] = 0
    return bytes(header.binaryblock)


def place_of(image: Image) -> tuple[Any, Shape]:
    """The header that places the image, and its sizes along the two or three axes of that."""
    if image.header is None:
        affine = image.grid().affine
        if image.rank == 2:
            affine = transform(transform(affine[:2, :2]), [*affine[:2, 2], 0])
        return header_from(placement(affine, image.shape)), image.shape
    header = header_from(image.header)
    box = tuple(map(int, header.get_data_shape()[:3]))
    is_whole = math.prod(box) == math.prod(image.shape)  # Not if its third axis was time.
    return header, box if is_whole else image.shape


def write(first: Image, frames: Iterator[Image], count: int, path: Path) -> None:
    voxels = _voxels(first)
    header = _header(first, voxels.dtype, count, voxels.shape[-1])
    arrays: Iterable[Array] = map(_voxels, frames)
    if count > 1 and voxels.shape[-1] > 1:  # Each channel has all its frames together.
        arrays = [np.stack(list(arrays), -2)]
    save(header, arrays, path)


def _voxels(image: Image) -> Array:
    """(*spatial, channels), as the file stores them."""
    pixels = image.channels
    if image.storage is not None:
        dtype, slope, intercept = image.storage
        pixels = (pixels - intercept) / slope
        if dtype.kind != "f":
            pixels = pixels.round().clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
        return pixels.astype(dtype)
    if image.is_rgb and pixels.dtype == np.uint8 and pixels.shape[-1] <= 4:
        colours = np.dtype([(name, "u1") for name in "RGBA"[: pixels.shape[-1]]])
        return np.ascontiguousarray(pixels).view(colours)
    return widened(pixels)


def widened(pixels: Array) -> Array:
    """In a dtype that the medical formats have."""
    wider = {"bool": np.uint8, "float16": np.float32}
    return pixels.astype(wider.get(pixels.dtype.name, pixels.dtype), copy=False)


def _header(image: Image, dtype: np.dtype[Any], count: int, channels: int) -> Any:
    """The image's own, with its intent, timing and extensions, but placed where it now lies."""
    import nibabel

    (place, box), own = place_of(image), image.metadata.get("nifti")
    last = (count, channels) if channels > 1 else (count,) * (count > 1)
    if own is not None and math.prod(own.get_data_shape()[3:]) == count * channels:
        last = own.get_data_shape()[3:]
    shape = (*(*box, 1)[:3], *last) if last else box
    is_wide = max(shape) > 32767 or isinstance(own, nibabel.Nifti2Header)
    header = (nibabel.Nifti2Header if is_wide else nibabel.Nifti1Header).from_header(own)
    header.set_data_dtype(dtype.newbyteorder("="))
    steps = header["pixdim"][4:].copy()
    header.set_data_shape(shape)
    header["pixdim"] = [*place["pixdim"][:4], *steps]
    header["magic"], header["vox_offset"] = header.single_magic, 0
    for name in _PLACEMENT:
        header[name] = place[name]
    header["xyzt_units"] = header["xyzt_units"] & 56 | place["xyzt_units"] & 7
    header.set_slope_inter(*(image.storage[1:] if image.storage else (1, 0)))
    if (axis := header.get_dim_info()[2]) is not None:
        header["slice_end"] = min(header["slice_end"], (*box, 1)[axis] - 1)
    if own is None and channels > 1:
        header.set_intent("vector")
    if own is None and image.interval:
        header["pixdim"][4], header["xyzt_units"] = image.interval, header["xyzt_units"] | 8
    return header


def save(header: Any, arrays: Iterable[Array], path: Path) -> None:
    """Writes the header and then each array, with its first axis running fastest."""
    start, dtype = io.BytesIO(), header.get_data_dtype()
    header.write_to(start)
    head = start.getvalue().ljust(header.get_data_offset(), b"\0")
    voxels = (array.astype(dtype, copy=False).tobytes("F") for array in arrays)
    blocks = itertools.chain([head], voxels)
    with path.open("wb") as file:
        if path.name.lower().endswith(".gz"):
            # Scans repeat little but their background. Looking only for runs is twice as quick.
            gzip = zlib.compressobj(1, wbits=_GZIP_WINDOW, memLevel=9, strategy=zlib.Z_RLE)
            file.writelines(map(gzip.compress, blocks))
            file.write(gzip.flush())
        else:
            file.writelines(blocks)


def fits_mgh(image: Image, count: int) -> bool:
    names = "uint8", "int16", "uint16", "int32", "float32"
    return widened(image.pixels[:0]).dtype.name in names and 1 in (count, image.channels.shape[-1])


def write_mgh(first: Image, frames: Iterator[Image], count: int, path: Path) -> None:
    import nibabel

    place, box = place_of(first)
    voxels = np.concatenate([widened(frame.channels) for frame in frames], -1)
    voxels = voxels.reshape(*(*box, 1)[:3], *[-1] * (voxels.shape[-1] > 1))
    stored = nibabel.MGHImage(voxels, affine_of(place), first.metadata.get("MGHImage"))
    stored.set_data_dtype(voxels.dtype)
    stored.to_filename(path)
