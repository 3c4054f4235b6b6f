"""PNG, JPEG and other 2-D pictures. Pillow reads 8-bit ones, and imagecodecs deeper ones."""

import contextlib
import struct
import warnings
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import PIL.ExifTags
import PIL.Image

from pullback.align.geometry import Array
from pullback.align.images import Image, from_array
from pullback.align.io.formats.limits import check_size

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "PPM", "TIFF")
_PNG_DEPTH = 24
_PNG_HEADER_END = 33
_JPEG_FRAMES = (0xC0, 0xC1, 0xC2, 0xC3, 0xC9, 0xCA, 0xCB)


def upright(pixels: Array, orientation: int, rows: int = 0) -> Array:
    """Turns the axis `rows` and the next as an EXIF or TIFF orientation says."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(rows, rows + 1)
    flips = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}.get(orientation, ())
    return np.flip(pixels, tuple(rows + axis for axis in flips))


def read(path: Path, megapixels: float) -> Image:
    try:
        with _without_pillows_limit(), PIL.Image.open(path, formats=_FORMATS) as picture:
            check_size(picture.size, 1, megapixels)
            # A camera's JPEG may carry a preview as a second frame; others would be lost data.
            if picture.format != "MPO" and (frames := getattr(picture, "n_frames", 1)) > 1:
                raise ValueError(f"it has {frames} frames; save one, or a TIFF stack of them all")
            pixels, palette = _decode(picture, path)
            orientation = picture.getexif().get(PIL.ExifTags.Base.Orientation, 1)
            is_converted = picture.mode in ("CMYK", "LAB")
            profile = None if is_converted else picture.info.get("icc_profile")
    except PIL.UnidentifiedImageError:
        pixels, palette, orientation, profile = _decode_deep_jpeg(path, megapixels), None, 1, None
    image = from_array(upright(pixels, orientation), str(path), rank=2)
    return replace(
        image, format="png" if fits_png(image) else "tiff", palette=palette, profile=profile
    )


@contextlib.contextmanager
def _without_pillows_limit() -> Iterator[None]:
    """Ours applies in its place. Pillow's warnings are about metadata that we do not read."""
    limit, PIL.Image.MAX_IMAGE_PIXELS = PIL.Image.MAX_IMAGE_PIXELS, None
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        PIL.Image.MAX_IMAGE_PIXELS = limit


def _decode(picture: PIL.Image.Image, path: Path) -> tuple[Array, Array | None]:
    """The pixels, and the palette if they have one."""
    with path.open("rb") as file:
        start = file.read(_PNG_HEADER_END)
    if picture.format == "PNG" and start[_PNG_DEPTH] == 16:
        import imagecodecs

        picture.load()  # Its messages about a cut file are the clearer.
        return imagecodecs.png_decode(path.read_bytes()), None
    if start.startswith(b"P6") and path.stat().st_size > 6 * picture.width * picture.height:
        raise ValueError("16-bit PPM is not read; save it as PNG or TIFF")
    colour = "RGBA" if picture.has_transparency_data else "RGB"
    if picture.mode == "P":
        swatch = picture.crop((0, 0, 256, 1))
        swatch.frombytes(bytes(range(256)))
        return np.asarray(picture), np.asarray(swatch.convert(colour))[0]
    if picture.mode == "I":  # 16-bit PGM.
        return np.asarray(picture).astype(np.uint16), None
    if picture.mode in ("1", "L", "LA") and colour == "RGBA":
        return np.asarray(picture.convert("LA")), None
    return np.asarray(picture if picture.mode in ("1", "L", "F") else picture.convert(colour)), None


def _decode_deep_jpeg(path: Path, megapixels: float) -> Array:
    """A JPEG of 12 or 16 bits, which Pillow does not know for one."""
    with path.open("rb") as file:
        start = file.read(4)
        if start.startswith(b"\xff\xd8"):
            file.seek(2)
            while (marker := struct.unpack(">BBH", file.read(4)))[1] not in _JPEG_FRAMES:
                file.seek(max(marker[2] - 2, 0), 1)
            _, height, width = struct.unpack(">BHH", file.read(5))
            check_size((width, height), 1, megapixels)
            import imagecodecs

            if b"\xff\xd9" not in file.read():
                raise EOFError("it has no end marker")
            return np.asarray(imagecodecs.jpeg8_decode(path.read_bytes()))
    if start == b"\x89PNG":
        raise EOFError("its header cannot be read")
    raise ValueError("it is not an image in a known format: PNG, JPEG, TIFF, NIfTI or .npy")


def fits_png(image: Image) -> bool:
    channels = image.channels.shape[-1]
    is_bilevel = image.pixels.dtype == np.bool_ and channels == 1
    return (
        image.rank == 2
        and (is_bilevel or image.pixels.dtype in (np.uint8, np.uint16))
        and channels == (3 if image.is_rgb else 1) + image.has_alpha
    )


def write(image: Image, path: Path) -> None:
    """As PNG. Harder compression takes several times as long to save a tenth."""
    if image.pixels.dtype != np.uint8:
        image = image.without_palette()
    pixels = image.channels[..., 0] if image.channels.shape[-1] == 1 else image.pixels
    if pixels.dtype == np.uint16:
        import imagecodecs

        data = bytes(imagecodecs.png_encode(np.ascontiguousarray(pixels), level=2))
        extra = b"" if image.profile is None else _profile_chunk(image.profile)
        path.write_bytes(data[:_PNG_HEADER_END] + extra + data[_PNG_HEADER_END:])
        return
    picture = PIL.Image.fromarray(pixels)
    if image.palette is not None:
        picture.putpalette(
            image.palette.astype(np.uint8).tobytes(), "RGBA"[: image.palette.shape[1]]
        )
    picture.save(path, "PNG", compress_level=2, icc_profile=image.profile)


def _profile_chunk(profile: bytes) -> bytes:
    body = b"iCCPICC Profile\0\0" + zlib.compress(profile)
    return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
