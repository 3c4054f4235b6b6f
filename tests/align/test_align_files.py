"""Reading and writing the files that people have."""

import gzip
import struct
import zlib

import nibabel
import numpy as np
import PIL.Image
import PIL.ImageCms
import PIL.ImageOps
import pytest
import tifffile

import pullback as pb
from pullback.align.io.formats import SUFFIXES, read_image, write_image

imagecodecs = pytest.importorskip("imagecodecs")

OBLIQUE = np.array([[0, -1.6, 1.8, 30], [1, 0, 0, -20], [0, 1.2, 2.4, 5], [0, 0, 0, 1]])
PROFILE = PIL.ImageCms.ImageCmsProfile(PIL.ImageCms.createProfile("sRGB")).tobytes()


def noise(*shape, dtype=np.uint8, top=None):
    top = top or (np.iinfo(dtype).max if np.dtype(dtype).kind in "iu" else 1000)
    return np.random.default_rng(0).integers(0, top, shape).astype(dtype)


def png(path, pixels):
    path.write_bytes(imagecodecs.png_encode(pixels))


def pillow(format, **options):
    return lambda path, pixels: PIL.Image.fromarray(pixels).save(path, format, **options)


def tiff(**options):
    return lambda path, pixels: tifffile.imwrite(path, pixels, **options)


def page_by_page(path, pixels):
    for page in pixels:
        tifffile.imwrite(path, page, append=True)


def pillow_stack(path, pixels):
    first, *others = map(PIL.Image.fromarray, pixels)
    first.save(path, "TIFF", save_all=True, append_images=others)


def nifti(kind=nibabel.Nifti1Image, compress=bytes, endianness="<"):
    def write(path, pixels):
        header = kind.header_class(endianness=endianness)
        path.write_bytes(compress(kind(pixels, OBLIQUE, header, dtype=pixels.dtype).to_bytes()))

    return write


def npy(path, pixels):
    with path.open("wb") as file:
        np.save(file, np.asfortranarray(pixels.astype(pixels.dtype.newbyteorder(">"))))


def planar(path, pixels):
    tifffile.imwrite(path, np.moveaxis(pixels, -1, 0), photometric="rgb", planarconfig="separate")


def hyperstack(path, pixels):
    tifffile.imwrite(path, np.moveaxis(pixels, -1, -3), imagej=True)


def white_is_zero(path, pixels):
    tifffile.imwrite(path, 255 - pixels, photometric="miniswhite")


def deep_jpeg(path, pixels):
    path.write_bytes(imagecodecs.jpeg8_encode(pixels, lossless=True, bitspersample=12))


# The writer, the pixels, then the rank, whether they are RGB, and whether they have alpha.
FILES = {
    "png grey": (png, noise(9, 11), 2, False, False),
    "png grey and alpha": (png, noise(9, 11, 2), 2, False, True),
    "png bilevel": (pillow("PNG"), noise(9, 11) > 99, 2, False, False),
    "png 12 bits": (png, noise(9, 11, dtype=np.uint16, top=4096), 2, False, False),
    "png 16-bit colour": (png, noise(9, 11, 3, dtype=np.uint16), 2, True, False),
    "png 16-bit colour and alpha": (png, noise(9, 11, 4, dtype=np.uint16), 2, True, True),
    "png 16-bit grey and alpha": (png, noise(9, 11, 2, dtype=np.uint16), 2, False, True),
    "jpeg 12 bits": (deep_jpeg, noise(9, 11, dtype=np.uint16, top=4096), 2, False, False),
    "bmp": (pillow("BMP"), noise(9, 11, 3), 2, True, False),
    "pgm 16 bits": (pillow("PPM"), noise(9, 11, dtype=np.uint16), 2, False, False),
    "tiff float": (tiff(compression="zlib"), noise(9, 11, dtype=np.float32), 2, False, False),
    "tiff big-endian": (tiff(byteorder=">"), noise(9, 11, dtype=np.int16), 2, False, False),
    "tiff lzw colour": (tiff(compression="lzw"), noise(9, 11, 3, dtype=np.uint16), 2, True, False),
    "tiff alpha": (pillow("TIFF"), noise(9, 11, 4), 2, True, True),
    "tiff grey and alpha": (pillow("TIFF"), noise(9, 11, 2), 2, False, True),
    "tiff bilevel": (pillow("TIFF"), noise(9, 11) > 99, 2, False, False),
    "tiff planar": (planar, noise(9, 11, 3), 2, True, False),
    "tiff white is zero": (white_is_zero, noise(9, 11), 2, False, False),
    "tiff two channels": (hyperstack, noise(9, 11, 2, dtype=np.uint16), 2, False, False),
    "tiff stack": (tiff(bigtiff=True), noise(7, 9, 11, dtype=np.float64), 3, False, False),
    "tiff stack by pages": (page_by_page, noise(3, 9, 11), 3, False, False),
    "tiff stack by Pillow": (pillow_stack, noise(4, 9, 11, dtype=np.uint16), 3, False, False),
    "tiff colour stack": (tiff(photometric="rgb"), noise(5, 9, 11, 3), 3, True, False),
    "tiff ImageJ stack": (tiff(imagej=True), noise(12, 9, 11), 3, False, False),
    "tiff hyperstack": (hyperstack, noise(5, 9, 11, 2, dtype=np.uint16), 3, False, False),
    "nifti": (nifti(), noise(7, 9, 11, dtype=np.int16), 3, False, False),
    "nifti gzip": (nifti(compress=gzip.compress), noise(7, 9, 3), 3, False, False),
    "nifti big-endian": (nifti(endianness=">"), noise(7, 9, 11, dtype=np.float32), 3, False, False),
    "nifti 2": (nifti(nibabel.Nifti2Image), noise(7, 9, 11, dtype=np.int64), 3, False, False),
    "nifti series": (nifti(), noise(7, 9, 11, 4), 3, False, False),
    "nifti slice": (nifti(), noise(9, 11), 2, False, False),
    "npy": (npy, noise(9, 11, 3, dtype=np.float16), 2, True, False),
    "npy volume": (npy, noise(7, 9, 11, dtype=np.uint32), 3, False, False),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_file_is_read_whole_and_written_whole(kind, tmp_path):
    write, pixels, *facts = FILES[kind]
    write(path := tmp_path / "naïve name.DAT", pixels)
    image = read_image(path)
    write_image(image, copy := tmp_path / f"copy{SUFFIXES[image.format][0].upper()}")
    for read in image, read_image(copy):
        np.testing.assert_array_equal(read.pixels, pixels, strict=True)
        assert [read.rank, read.is_rgb, read.has_alpha] == facts
        np.testing.assert_equal(read.affine, image.affine)


@pytest.mark.parametrize("kind", FILES)
def test_a_cut_file_is_refused_or_has_lost_nothing(kind, tmp_path, capfd):
    write, pixels, *_ = FILES[kind]
    write(path := tmp_path / "cut", pixels)
    whole, refusals = path.read_bytes(), []
    for length in np.linspace(0, len(whole) - 1, 12).astype(int):
        path.write_bytes(whole[:length])
        try:
            np.testing.assert_array_equal(read_image(path).pixels, pixels)
        except pb.PullbackError as error:
            refusals.append(str(error))
    assert len(refusals) >= 6
    assert all(str(path) in message for message in refusals)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("kind", FILES)
def test_the_size_limit_holds_for_each_format(kind, tmp_path):
    write, pixels, *_ = FILES[kind]
    write(path := tmp_path / "large", pixels)
    with pytest.raises(pb.PullbackError, match=r"large: .* past the limit of 5e-05"):
        read_image(path, megapixels=50e-6)


def test_a_huge_image_is_refused_from_its_header_alone(tmp_path):
    data = imagecodecs.png_encode(noise(9, 11))
    header = b"IHDR" + struct.pack(">II", 60000, 50000) + data[24:29]
    (tmp_path / "a").write_bytes(
        data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]
    )
    header = nibabel.Nifti1Header()
    header.set_data_shape((2000, 1500, 1000))
    header["vox_offset"] = 352
    (tmp_path / "b").write_bytes(gzip.compress(header.binaryblock + bytes(4)))
    for name in "ab":
        with pytest.raises(pb.PullbackError, match="3000 megapixels, past the limit of 100"):
            read_image(tmp_path / name)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
def test_exif_orientation_is_applied(format, orientation, tmp_path):
    picture = PIL.Image.fromarray(noise(9, 11, 3))
    (exif := picture.getexif())[0x0112] = orientation
    picture.save(tmp_path / "turned", format, exif=exif)
    seen = PIL.Image.open(tmp_path / "turned") if format == "JPEG" else picture
    np.testing.assert_array_equal(
        read_image(tmp_path / "turned").pixels, PIL.ImageOps.exif_transpose(seen)
    )


@pytest.mark.parametrize(
    ("format", "options"), [("PNG", {}), ("PNG", {"transparency": 3}), ("GIF", {}), ("TIFF", {})]
)
def test_a_palette_gives_both_indices_and_colours(format, options, tmp_path):
    PIL.Image.fromarray(noise(9, 11, 3)).quantize(16).save(tmp_path / "indexed", format, **options)
    picture, image = PIL.Image.open(tmp_path / "indexed"), read_image(tmp_path / "indexed")
    write_image(image, copy := tmp_path / f"copy{SUFFIXES[image.format][0]}")
    for read in image, read_image(copy):
        np.testing.assert_array_equal(read.pixels, picture)
        colours = picture.convert("RGBA" if options else "RGB")
        np.testing.assert_array_equal(read.without_palette().pixels, colours)


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_cmyk_is_read_as_rgb(format, tmp_path):
    PIL.Image.new("RGB", (11, 9), (200, 100, 50)).convert("CMYK").save(tmp_path / "print", format)
    np.testing.assert_allclose(read_image(tmp_path / "print").pixels[4, 4], (200, 100, 50), atol=2)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("name", ["copy.png", "copy.tif"])
def test_a_colour_profile_is_kept(dtype, name, tmp_path):
    tifffile.imwrite(tmp_path / "wide.tif", noise(9, 11, 3, dtype=dtype), iccprofile=PROFILE)
    write_image(read_image(tmp_path / "wide.tif"), tmp_path / name)
    assert PIL.Image.open(tmp_path / name).info["icc_profile"] == PROFILE


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (
            np.uint16,
            {"imagej": True, "resolution": (4, 2), "metadata": {"spacing": 3, "unit": "um"}},
        ),
        (
            np.float64,
            {
                "ome": True,
                "metadata": {"PhysicalSizeX": 250, "PhysicalSizeXUnit": "nm"}
                | {"PhysicalSizeY": 0.5, "PhysicalSizeZ": 3},
            },
        ),
    ],
)
def test_a_microscope_stack_keeps_its_calibration(dtype, options, tmp_path):
    options = options | {"metadata": options["metadata"] | {"axes": "ZYX"}}
    tifffile.imwrite(tmp_path / "stack.tif", noise(5, 9, 11, dtype=dtype), **options)
    write_image(image := read_image(tmp_path / "stack.tif"), tmp_path / "copy.tif")
    for read in image, read_image(tmp_path / "copy.tif"):
        np.testing.assert_allclose(read.grid().spacing, [3e-3, 0.5e-3, 0.25e-3])


def test_dots_per_inch_are_not_a_calibration(tmp_path):
    PIL.Image.fromarray(noise(9, 11)).save(tmp_path / "scan.tif", dpi=(300, 300))
    assert read_image(tmp_path / "scan.tif").affine is None


def test_nifti_keeps_its_scaling_units_and_timing(tmp_path):
    stored = nibabel.Nifti1Image(raw := noise(7, 9, 11, 2, dtype=np.int16), OBLIQUE)
    stored.header.set_slope_inter(0.5, -1024)
    stored.header.set_xyzt_units("micron", "msec")
    stored.header["pixdim"][4] = 800
    stored.header["sform_code"] = 4
    stored.to_filename(tmp_path / "scan.nii")
    image = read_image(tmp_path / "scan.nii")
    np.testing.assert_array_equal(image.pixels, raw * 0.5 - 1024)
    np.testing.assert_allclose(image.affine[:3], OBLIQUE[:3] / 1000, rtol=1e-6)
    write_image(image, tmp_path / "copy.nii")
    assert (tmp_path / "copy.nii").read_bytes() == (tmp_path / "scan.nii").read_bytes()


def test_a_damaged_compressed_volume_is_refused(tmp_path):
    nifti(compress=gzip.compress)(path := tmp_path / "scan.nii.gz", noise(20, 20, 20))
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(pb.PullbackError, match="damaged"):
        read_image(path)
