"""TIFF pictures, stacks, series and pyramids. tifffile says what their axes are."""

import itertools
import math
import operator
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pullback.align.geometry import Array
from pullback.align.images import Image
from pullback.align.io.formats import dialects, pictures
from pullback.align.io.formats.stored import (
    LETTERS,
    Arrays,
    Reading,
    Stored,
    all_at_once,
    as_stored,
    own_axes,
)

OME = (".ome.tif", ".ome.tiff")
_WHITE_IS_ZERO, _RGB, _PALETTE, _YCBCR = 0, 2, 3, 6
_JPEG_COMPRESSIONS = (6, 7)
_ALPHAS = (1, 2)
_MOST_CLASSIC_BYTES = 2**32 - 2**25


def open_file(path: Path, how: Reading) -> Stored:
    import tifffile

    with tifffile.TiffFile(path) as file:
        _check_whole(file)
        index, parts = _parts(file, how)
        levels = parts[0].levels
        if how.level >= len(levels) > 1:
            raise ValueError(f"--level is {how.level}, but its levels are {_listed(levels)}")
        parts = [part.levels[how.level if len(levels) > 1 else 0] for part in parts]
        page = parts[0].keyframe
        is_decoded = page.photometric == _YCBCR and page.compression in _JPEG_COMPRESSIONS
        if page.photometric > _PALETTE and not is_decoded:
            return pictures.open_file(path, how)  # CMYK and the like.
        axes, shape = parts[0].axes, parts[0].shape
        if len(parts) > 1:
            axes, shape = f"I{axes}", (len(parts), *shape)
        kept = [n for n, letter in enumerate(axes) if shape[n] > 1 or letter in "YX"]
        axes, shape = "".join(axes[n] for n in kept), tuple(shape[n] for n in kept)
        shrink = [
            whole / ours for whole, ours in zip(*map(_sides, (levels[0], parts[0])), strict=True)
        ]
        spacing, facts = dialects.read(file, levels[0].keyframe, index)
        facts |= _colours(file, page, axes)
        if how.axes is None and not set(axes) <= set(LETTERS):
            facts["metadata"] = {**facts.get("metadata", {}), "is_unnamed": True}
        orientation = int(page.tags.valueof("Orientation", 1))
        pages = _Pages(file, parts, axes, shape, orientation)
    affine = None if spacing is None else np.diag([*np.multiply(spacing, [*shrink, 1]), 1])
    if orientation > 4:
        rows = axes.index("Y")
        shape = (*shape[:rows], shape[rows + 1], shape[rows], *shape[rows + 2 :])
        affine = None if affine is None else np.diag(np.diag(affine)[[1, 0, 2, 3]])
    if "C" not in axes and not (facts["is_rgb"] or axes.endswith("S")):
        axes = axes.replace("S", "C")
    advice = f"pick a --level of {_listed(levels)}" if len(levels) > 1 else "shrink it"
    facts |= {"format": "tiff", "is_placed": False}
    return Stored(axes, shape, pages.read, affine, facts, advice=advice)


def _sides(series: Any) -> tuple[int, int]:
    """Its width and height, by axis letter: the keys of `sizes` differ between releases."""
    sizes = dict(zip(series.axes, series.shape, strict=True))
    return sizes["X"], sizes["Y"]


def _listed(levels: list[Any]) -> str:
    sizes = ("{} × {}".format(*_sides(x)) for x in levels)
    return ", ".join(f"{number} ({size})" for number, size in enumerate(sizes))


def _check_whole(file: Any) -> None:
    """tifffile gives the pages that it finds of a cut file, and raises nothing."""
    if not len(file.pages):
        raise EOFError("it has no pages")
    file.filehandle.seek(file.pages.next_page_offset)
    [after] = struct.unpack(file.tiff.offsetformat, file.filehandle.read(file.tiff.offsetsize))
    if after >= file.filehandle.size - file.tiff.tagsize:
        raise EOFError(f"its pages break off after {len(file.pages)}")
    stated = (file.imagej_metadata or {}).get("images", 1)
    if stated > (found := sum(part.size // part.keyframe.size for part in file.series)):
        raise EOFError(f"it has {found} of its {stated} images")


def _parts(file: Any, how: Reading) -> tuple[int, list[Any]]:
    """The image that is meant, and its number. A stack written page by page has many parts."""
    first, *others = file.series
    if first.kind in ("shaped", "generic"):
        others = [part for part in others if not part.keyframe.is_reduced]
        if all((part.shape, part.dtype) == (first.shape, first.dtype) for part in others):
            return 0, [first, *others]
    if all(16 * part.size <= first.size for part in others) and not how.part:  # Thumbnails.
        return 0, [first]
    names = [f"{part.name or 'unnamed'}, {part.axes} {part.shape}" for part in file.series]
    index = how.pick(names, "positions or images")
    return index, [file.series[index]]


def _colours(file: Any, page: Any, axes: str) -> dict[str, Any]:
    """Four planes are channels: tifffile labels any such array as colour with alpha.

    A lookup table of ImageJ's, or one for more than 8 bits, only tints measurements.
    """
    is_planes = bool(page.extrasamples) and not axes.endswith("S")
    facts = {
        "is_rgb": page.photometric in (_RGB, _YCBCR) and not is_planes,
        "has_alpha": not is_planes and any(kind in _ALPHAS for kind in page.extrasamples[-1:]),
        "profile": page.iccprofile,
    }
    is_indexed = page.photometric == _PALETTE and page.colormap is not None
    if is_indexed and page.dtype == np.uint8 and not (file.is_imagej or {"C", "S"} & set(axes)):
        colours = page.colormap.T
        facts["palette"] = np.asarray(colours >> 8 if colours.max() > 255 else colours, np.uint8)
    return facts


class _Pages:
    """Reads frames, each from its own pages."""

    def __init__(
        self, file: Any, parts: list[Any], axes: str, shape: tuple[int, ...], orientation: int
    ) -> None:
        self.file, self.page, self.shape = file, parts[0].keyframe, shape
        self.orientation, self.rows = orientation, axes.index("Y")
        # A long file of ImageJ's lists only its first page, and the rest follow that.
        self.offset = parts[0].dataoffset if len(parts) == 1 else None
        self.pages = [] if self.offset else [page for part in parts for page in part.pages]
        count = math.prod(shape) // self.page.size
        if not self.offset and (len(self.pages) < count or any(x is None for x in self.pages)):
            raise EOFError("some of its pages are missing")
        for page in self.pages:  # Some releases of tifffile pad a strip that is cut short.
            ends = map(operator.add, page.dataoffsets, page.databytecounts)
            if max(ends, default=0) > page.parent.filehandle.size:
                raise EOFError("its pixels break off")
        outer = next(n for n in range(len(shape) + 1) if math.prod(shape[:n]) == count)
        self.numbers = np.arange(count).reshape(shape[:outer])
        self.whole = all_at_once(lambda: self._gathered(self.numbers, shape))

    def read(self, time: int | None, indices: Iterable[int]) -> Arrays:
        rows = self.rows - (time is not None and time < self.rows)
        for array in self._frames(time, indices):
            if self.page.photometric == _WHITE_IS_ZERO and array.dtype.kind in "bu":
                array = array ^ array.dtype.type(2**self.page.bitspersample - 1)
            yield pictures.upright(array, self.orientation, rows)

    def _frames(self, time: int | None, indices: Iterable[int]) -> Iterator[Array]:
        if time is None or time >= self.numbers.ndim:
            return self.whole(time, indices)
        shape = self.shape[:time] + self.shape[time + 1 :]
        return (self._gathered(self.numbers.take(index, time), shape) for index in indices)

    def _gathered(self, numbers: Array, shape: tuple[int, ...]) -> Array:
        handle, page = self.file.filehandle, self.page
        frame = np.empty((np.size(numbers), page.size), page.dtype)
        handle.open()
        try:
            for plane, number in zip(frame, np.ravel(numbers).tolist(), strict=True):
                if self.offset:
                    handle.seek(self.offset + number * page.nbytes)
                    handle.read_array(self.file.byteorder + page.dtype.char, page.size, out=plane)
                else:
                    plane[:] = self.pages[number].asarray().ravel()
        finally:
            handle.close()
        return frame.reshape(shape)


def fits_ome(image: Image) -> bool:
    return image.pixels.dtype.name not in ("int64", "uint64", "float16")


def write(first: Image, frames: Iterator[Image], count: int, path: Path) -> None:
    import tifffile

    is_ome = fits_ome(first) and (path.name.lower().endswith(OME) or "ome" in first.metadata)
    axes = own_axes(first)
    if axes.endswith("C"):
        axes = axes[:-1].replace("YX", "CYX") if first.format != "tiff" else f"{axes[:-1]}S"
    shape = (*[count] * (count > 1), *as_stored(first, axes).shape)
    options = _layout(first, axes) | dialects.options(first, axes, count, is_ome=is_ome)
    is_big = count * first.pixels.nbytes > _MOST_CLASSIC_BYTES and "imagej" not in options
    page = shape[-3:] if "S" in axes else shape[-2:]
    pages = itertools.chain.from_iterable(as_stored(x, axes).reshape(-1, *page) for x in frames)
    tifffile.imwrite(path, pages, shape=shape, dtype=first.pixels.dtype, bigtiff=is_big, **options)


def _layout(image: Image, axes: str) -> dict[str, Any]:
    """What the samples of a page mean."""
    options: dict[str, Any] = {"photometric": "rgb" if image.is_rgb else "minisblack"}
    if "S" in axes:
        extras = image.channels.shape[-1] - (3 if image.is_rgb else 1) - image.has_alpha
        options["extrasamples"] = ["unspecified"] * extras + ["unassalpha"] * image.has_alpha
        options["planarconfig"] = "contig" if axes.endswith("S") else "separate"
    table = image.metadata.get("colormap")
    if image.palette is not None:
        table = np.zeros((3, 256), np.uint16)
        table[:, : len(image.palette)] = image.palette.T[:3].astype(np.uint16) * 257
    if table is not None and "S" not in axes and table.shape[1] == 256**image.pixels.itemsize:
        options |= {"photometric": "palette", "colormap": table}
    return options | {"iccprofile": image.profile}
