"""PNG, JPEG and other 2-D pictures. Pillow reads them, but for colour of 16 bits."""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import PIL.ExifTags
import PIL.Image
import PIL.ImageOps

from pullback.align.geometry import Array
from pullback.align.images import Image, from_array
from pullback.align.io.formats.stored import Reading, Stored, all_at_once, own_axes

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "PPM", "TIFF")
_ORIENTATION = PIL.ExifTags.Base.Orientation
_SETTINGS = threading.Lock()


def upright(pixels: Array, orientation: int, rows: int = 0) -> Array:
    """Turns the axis `rows` and the next as an EXIF or TIFF orientation says.

    Pillow turns a picture of their indices, since it cannot hold every dtype.
    """
    if orientation == 1:
        return pixels
    height, width = pixels.shape[rows : rows + 2]
    indices = PIL.Image.fromarray(np.arange(height * width, dtype=np.int32).reshape(height, width))
    indices.getexif()[_ORIENTATION] = orientation
    turned = np.asarray(PIL.ImageOps.exif_transpose(indices))
    return pixels.reshape(*pixels.shape[:rows], -1, *pixels.shape[rows + 2 :]).take(turned, rows)


def open_file(path: Path, how: Reading) -> Stored:
    """It decodes at once: only then are a picture's channels and orientation known."""
    with _opened(path) as picture:
        how.check_size(picture.size, 1)
        # A camera's JPEG may carry a preview as a second frame; others would be lost data.
        if picture.format != "MPO" and (frames := getattr(picture, "n_frames", 1)) > 1:
            raise ValueError(f"it has {frames} frames; save one, or a TIFF stack of them all")
        pixels, palette = _decode(picture, path)
        pixels = upright(pixels, picture.getexif().get(_ORIENTATION, 1))
        profile = None if picture.mode in ("CMYK", "LAB") else picture.info.get("icc_profile")
        is_tiff = picture.format == "TIFF"
    image = from_array(pixels, str(path), rank=2)
    facts: dict[str, Any] = {"is_rgb": image.is_rgb, "has_alpha": image.has_alpha}
    facts |= {"palette": palette, "profile": profile}
    facts["format"] = "png" if fits_png(Image("", pixels, 2, **facts)) and not is_tiff else "tiff"
    return Stored(own_axes(image), pixels.shape, all_at_once(lambda: pixels), facts=facts)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[PIL.Image.Image]:
    """Our size limit applies in place of Pillow's. It warns of metadata that we do not read."""
    with _SETTINGS, warnings.catch_warnings(action="ignore"):
        limit, PIL.Image.MAX_IMAGE_PIXELS = PIL.Image.MAX_IMAGE_PIXELS, None
        try:
            with PIL.Image.open(path, formats=_FORMATS) as picture:
                yield picture
        except PIL.UnidentifiedImageError:
            raise ValueError(
                "it is not an image that Pillow can open, such as a PNG or a JPEG of 8 bits. The "
                "name of any other must end as its format's do (.tif, .nii.gz, .nrrd, .mha, .mgz, "
                ".dcm, .npy), and a DICOM series is given by its folder"
            ) from None
        finally:
            PIL.Image.MAX_IMAGE_PIXELS = limit


def _decode(picture: Any, path: Path) -> tuple[Array, Array | None]:
    """The pixels, and the palette if they have one."""
    # Pillow would keep only the high bytes of these two. Its plan for decoding says their depth.
    if picture.format == "PNG" and ";16" in picture.tile[0][3]:
        import imagecodecs

        picture.load()  # Its messages about a cut file are the clearer.
        return imagecodecs.png_decode(path.read_bytes()), None
    if picture.format == "PPM" and picture.mode == "RGB":
        codec, *_, options = picture.tile[0]
        if codec != "raw" and options[-1] > 255:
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


def fits_png(image: Image) -> bool:
    """Neither library writes a profile with several channels of 16 bits."""
    dtype, channels = image.pixels.dtype, image.channels.shape[-1]
    is_deep = dtype == np.uint16 and (channels == 1 or image.profile is None)
    return (
        image.rank == 2
        and (dtype == np.uint8 or is_deep or (dtype == np.bool_ and channels == 1))
        and channels == (3 if image.is_rgb else 1) + image.has_alpha
    )


def write(image: Image, frames: Iterator[Image], count: int, path: Path) -> None:
    """As PNG. Harder compression takes several times as long to save a tenth."""
    pixels = image.channels[..., 0] if image.channels.shape[-1] == 1 else image.pixels
    if pixels.dtype == np.uint16 and pixels.ndim == 3:
        import imagecodecs

        path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(pixels), level=2))
        return
    picture = PIL.Image.fromarray(pixels)
    if image.palette is not None:
        picture.putpalette(image.palette.tobytes(), "RGBA"[: image.palette.shape[1]])
    picture.save(path, "PNG", compress_level=2, icc_profile=image.profile)
