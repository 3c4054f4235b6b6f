"""Reading and writing image files."""

import io
from pathlib import Path

import numpy as np
import PIL.Image
import PIL.ImageOps

from pullback.align.errors import InputError
from pullback.align.registration import Image, check_image

_KEPT_MODES = ("L", "LA", "RGB", "RGBA", "I", "F", "I;16", "I;16L", "I;16B")


def read_image(path: Path) -> Image:
    """A `.npy` array, or any picture that Pillow reads, turned as its EXIF data says."""
    try:
        if path.suffix.lower() == ".npy":
            with path.open("rb") as file:
                pixels = np.lib.format.read_array(file, allow_pickle=False)
        else:
            pixels = _read_picture(path)
    except PIL.UnidentifiedImageError:
        raise InputError(f"cannot read {path}: it is not an image in a known format") from None
    except (OSError, ValueError, EOFError, SyntaxError, PIL.Image.DecompressionBombError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', '') or error}") from None
    image = check_image(pixels, str(path))
    return image.astype(image.dtype.newbyteorder("="), copy=False)


def _read_picture(path: Path) -> Image:
    with PIL.Image.open(path) as opened:
        # A camera's JPEG may carry a preview as a second frame; other frames would be lost data.
        if opened.format != "MPO" and (frames := getattr(opened, "n_frames", 1)) > 1:
            raise ValueError(f"it has {frames} frames, and only single images can be aligned")
        picture = PIL.ImageOps.exif_transpose(opened)
        if picture.mode not in _KEPT_MODES:
            colour = "RGBA" if picture.has_transparency_data else "RGB"
            picture = picture.convert("L" if picture.mode == "1" else colour)
        return np.asarray(picture)


def example_pair() -> tuple[Image, Image]:
    """The left and right views of a motorcycle, from the Middlebury 2014 stereo data set."""
    from skimage import data

    left, right, _ = data.stereo_motorcycle()
    return left, right


def encode_array(array: Image) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def encode_image(image: Image) -> tuple[str, bytes]:
    """A file's suffix and bytes: PNG where Pillow can hold the image whole, else `.npy`."""
    pixels = image[:, :, 0] if image.shape[2:] == (1,) else image
    if not (pixels.dtype == np.uint8 or (pixels.dtype == np.uint16 and pixels.ndim == 2)):
        return ".npy", encode_array(image)
    buffer = io.BytesIO()
    PIL.Image.fromarray(pixels).save(buffer, "PNG")
    return ".png", buffer.getvalue()
