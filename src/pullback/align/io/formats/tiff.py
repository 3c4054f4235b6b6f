"""TIFF pictures and stacks, with the calibration that ImageJ or OME gives them."""

import contextlib
import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pullback.align.geometry import Array, Matrix, Shape, reversal, transform
from pullback.align.images import Image
from pullback.align.io.formats import pictures
from pullback.align.io.formats.limits import check_size

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_MILLIMETRES = {"nm": 1e-6, "um": 1e-3, "µm": 1e-3, "μm": 1e-3, "\\u00b5m": 1e-3, "micron": 1e-3,
                "microns": 1e-3, "mm": 1.0, "cm": 10.0, "m": 1e3, "å": 1e-7}  # fmt: skip
_MOST_IMAGEJ_CHANNELS = 7
"""ImageJ shows no more at once, and writers call a plain stack's slices channels by default."""
_WHITE_IS_ZERO, _GREY, _RGB, _PALETTE, _YCBCR = 0, 1, 2, 3, 6
_JPEG_COMPRESSIONS = (6, 7)
_ALPHAS = (1, 2)


def read(path: Path, megapixels: float) -> Image:
    import tifffile

    with _complaints_raised(), tifffile.TiffFile(path) as file:
        parts, page = _parts(file), file.series[0].keyframe
        is_decoded = page.photometric == _YCBCR and page.compression in _JPEG_COMPRESSIONS
        if page.photometric > _PALETTE and not is_decoded:
            return replace(pictures.read(path, megapixels), format="tiff")  # CMYK and the like.
        shape = (len(parts), *parts[0].shape)
        spatial, channel = _axes(f"I{parts[0].axes}", shape, file.is_imagej)
        channels = math.prod(shape[axis] for axis in channel)
        check_size([shape[axis] for axis in spatial], channels, megapixels)
        stored = np.stack([part.asarray().reshape(part.shape) for part in parts])
        pixels = np.moveaxis(stored, spatial + channel, range(len(spatial + channel)))
        pixels = pixels.reshape(*pixels.shape[: len(spatial)], *[channels] * (channels > 1))
        if page.photometric == _WHITE_IS_ZERO and pixels.dtype.kind in "bu":
            pixels = pixels ^ pixels.dtype.type(2**page.bitspersample - 1)
        orientation, is_plain = int(page.tags.valueof("Orientation", 1)), len(channel) < 2
        return Image(
            str(path),
            pictures.upright(pixels, orientation, rows=len(spatial) - 2),
            len(spatial),
            _calibration(file, page, len(spatial), is_turned=orientation > 4),
            is_rgb=is_plain and page.photometric in (_RGB, _YCBCR),
            has_alpha=is_plain and bool(page.extrasamples) and page.extrasamples[-1] in _ALPHAS,
            format="tiff",
            palette=_palette(file, page) if channels == 1 else None,
            profile=page.iccprofile,
        )


@contextlib.contextmanager
def _complaints_raised() -> Iterator[None]:
    """tifffile only logs that a stack is cut short, and returns the pages that it found."""
    messages: list[str] = []

    def keep(record: logging.LogRecord) -> bool:
        messages.append(record.getMessage())
        return False

    logger = logging.getLogger("tifffile")
    logger.addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)
    for message in messages:
        if any(sign in message for sign in ("page", "corrupt", "missing", "failed to read")):
            raise EOFError(message)


def _parts(file: Any) -> list[Any]:
    """The file's images. A stack that was written page by page has one for each slice."""
    if not file.series:
        raise EOFError("it has no pages")
    first = file.series[0]
    others = [part for part in file.series[1:] if not part.keyframe.is_reduced]
    if all((part.shape, part.dtype) == (first.shape, first.dtype) for part in others):
        return [first, *others]
    if all(16 * part.size <= first.size for part in others):  # Thumbnails.
        return [first]
    raise ValueError(f"it holds {len(others) + 1} images of different sizes; save one of them")


def _axes(letters: str, shape: tuple[int, ...], is_imagej: bool) -> tuple[list[int], list[int]]:
    """The spatial axes, and those of channels."""
    long = [axis for axis, size in enumerate(shape) if size > 1]
    channel = [axis for axis in long if letters[axis] in "CS"]
    depth = [axis for axis in long if letters[axis] not in "CSYX"]
    if is_imagej and not depth and channel and shape[channel[0]] > _MOST_IMAGEJ_CHANNELS:
        depth, channel = channel[:1], channel[1:]
    if len(depth) > 1:
        sizes = ", ".join(f"{letters[axis]} = {shape[axis]}" for axis in long)
        raise ValueError(f"it has more than three axes besides channels ({sizes}); save one stack")
    return [*depth, letters.index("Y"), letters.index("X")], channel


def _palette(file: Any, page: Any) -> Array | None:
    """ImageJ's lookup table only tints measurements, so they are kept as they are."""
    if page.photometric != _PALETTE or page.colormap is None or file.is_imagej:
        return None
    colours = page.colormap.T
    return np.asarray(colours >> 8 if colours.max() > 255 else colours, np.uint8)


def _calibration(file: Any, page: Any, rank: int, *, is_turned: bool) -> Matrix | None:
    """The affine in mm. A resolution in dots per inch is about printing, and does not count."""
    if file.is_ome:
        from xml.etree import ElementTree

        pixels = ElementTree.fromstring(file.ome_metadata).find(".//{*}Pixels")
        stated = {} if pixels is None else pixels.attrib
        sizes = [stated.get(f"PhysicalSize{axis}") for axis in "XYZ"]
        units = [stated.get(f"PhysicalSize{axis}Unit", "µm") for axis in "XYZ"]
    elif file.is_imagej:
        stated = file.imagej_metadata
        sizes = [
            *(1 / dots if dots else None for dots in page.resolution),
            stated.get("spacing", 1),
        ]
        units = [stated.get(f"{axis}unit", stated.get("unit", "")) for axis in ("x", "y", "z")]
    else:
        return None
    spacing = [
        float(size or 0) * _MILLIMETRES.get(str(unit).lower(), 0)
        for size, unit in zip(sizes, units, strict=True)
    ]
    if not (spacing[0] > 0 and spacing[1] > 0):
        return None
    x, y, z = spacing[is_turned], spacing[not is_turned], abs(spacing[2]) or spacing[0]
    return transform(np.diag([x, y, z][:rank])) @ reversal(rank)


def write(image: Image, path: Path) -> None:
    import tifffile

    pixels, axes = image.channels, "ZYX"[-image.rank :]
    options: dict[str, Any] = {"photometric": "rgb" if image.is_rgb else "minisblack"}
    if image.is_rgb or image.has_alpha:
        axes += "S"
        extras = pixels.shape[-1] - (3 if image.is_rgb else 1) - image.has_alpha
        options["extrasamples"] = ["unspecified"] * extras + ["unassalpha"] * image.has_alpha
        options["planarconfig"] = "contig"
    elif pixels.shape[-1] > 1:
        pixels, axes = np.moveaxis(pixels, -1, -3), f"{axes[:-2]}CYX"
    else:
        pixels = pixels[..., 0]
    if image.palette is not None:
        colours = np.zeros((3, 256**pixels.itemsize), np.uint16)
        colours[:, : len(image.palette)] = image.palette.T[:3].astype(np.uint16) * 257
        options |= {"photometric": "palette", "colormap": colours}
    options |= _description(image, axes, pixels.shape)
    tifffile.imwrite(path, pixels, iccprofile=image.profile, **options)


def _description(image: Image, axes: str, shape: Shape) -> dict[str, Any]:
    """Calibration and channels go in ImageJ's form where it has the dtype, or else in OME's."""
    metadata: dict[str, object] = {"axes": axes}
    options: dict[str, Any] = {"metadata": metadata}
    dtype = image.pixels.dtype
    microns = [] if image.affine is None else (image.grid().spacing[::-1] * 1e3).tolist()
    suits_imagej = image.palette is None and not image.has_alpha and shape[-3:-2] != (1,)
    suits_imagej &= dtype.char in ("B" if image.is_rgb else "BHf")
    suits_imagej &= image.channels.shape[-1] <= (3 if image.is_rgb else _MOST_IMAGEJ_CHANNELS)
    if suits_imagej and (microns or "C" in axes):
        options["imagej"] = True
        if microns:
            options["resolution"] = 1 / microns[0], 1 / microns[1]
            metadata |= {"unit": "um"} | ({"spacing": microns[2]} if image.rank == 3 else {})
    elif microns and dtype.name not in ("int64", "uint64", "float16"):
        options["ome"] = True
        metadata |= {
            f"PhysicalSize{axis}": size for axis, size in zip("XYZ", microns, strict=False)
        }
    return options
