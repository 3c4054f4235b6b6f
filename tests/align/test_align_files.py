"""Reading and writing the files that people have."""

import gzip
import locale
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
from pullback.align.io.formats import (
    SUFFIXES,
    Reading,
    open_series,
    read_image,
    write_image,
    write_series,
)
from pullback.align.io.formats.itk import library

imagecodecs = pytest.importorskip("imagecodecs")
pytest.importorskip("SimpleITK")
itk = library()  # On Windows it makes ITK understand names that are not ASCII.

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


def mgh(path, pixels):
    nibabel.MGHImage(pixels, OBLIQUE).to_filename(path)


def by_itk(path, pixels, rank=3):
    turned = np.moveaxis(pixels, range(rank), range(rank)[::-1])
    image = itk.GetImageFromArray(turned, isVector=pixels.ndim > rank)
    image.SetSpacing((1.5, 2, 2.5)[:rank])
    image.SetOrigin((-10.1, 20.2, 30.3)[:rank])
    image.SetDirection((0, 0.8, -0.6, 1, 0, 0, 0, 0.6, 0.8) if rank == 3 else (0, 1, 1, 0))
    itk.WriteImage(image, path)


def flat_by_itk(path, pixels):
    by_itk(path, pixels, 2)


# A name begins with its ending.
# The writer, the pixels, then the rank, whether they are RGB, and whether they have alpha.
FILES = {
    "png grey": (png, noise(9, 11), 2, False, False),
    "png grey and alpha": (png, noise(9, 11, 2), 2, False, True),
    "png bilevel": (pillow("PNG"), noise(9, 11) > 99, 2, False, False),
    "png 12 bits": (png, noise(9, 11, dtype=np.uint16, top=4096), 2, False, False),
    "png 16-bit colour": (png, noise(9, 11, 3, dtype=np.uint16), 2, True, False),
    "png 16-bit colour and alpha": (png, noise(9, 11, 4, dtype=np.uint16), 2, True, True),
    "png 16-bit grey and alpha": (png, noise(9, 11, 2, dtype=np.uint16), 2, False, True),
    "bmp": (pillow("BMP"), noise(9, 11, 3), 2, True, False),
    "pgm 16 bits": (pillow("PPM"), noise(9, 11, dtype=np.uint16), 2, False, False),
    "tif float": (tiff(compression="zlib"), noise(9, 11, dtype=np.float32), 2, False, False),
    "tif big-endian": (tiff(byteorder=">"), noise(9, 11, dtype=np.int16), 2, False, False),
    "tif lzw colour": (tiff(compression="lzw"), noise(9, 11, 3, dtype=np.uint16), 2, True, False),
    "tif alpha": (pillow("TIFF"), noise(9, 11, 4), 2, True, True),
    "tif grey and alpha": (pillow("TIFF"), noise(9, 11, 2), 2, False, True),
    "tif bilevel": (pillow("TIFF"), noise(9, 11) > 99, 2, False, False),
    "tif planar": (planar, noise(9, 11, 3), 2, True, False),
    "tif white is zero": (white_is_zero, noise(9, 11), 2, False, False),
    "tif two channels": (hyperstack, noise(9, 11, 2, dtype=np.uint16), 2, False, False),
    "tif stack": (tiff(bigtiff=True), noise(7, 9, 11, dtype=np.float64), 3, False, False),
    "tif stack by pages": (page_by_page, noise(3, 9, 11), 3, False, False),
    "tif stack by Pillow": (pillow_stack, noise(4, 9, 11, dtype=np.uint16), 3, False, False),
    "tif colour stack": (tiff(photometric="rgb"), noise(5, 9, 11, 3), 3, True, False),
    "tif ImageJ": (tiff(imagej=True, metadata={"axes": "ZYX"}), noise(2, 9, 11), 3, False, False),
    "tif hyperstack": (hyperstack, noise(5, 9, 11, 2, dtype=np.uint16), 3, False, False),
    "nii": (nifti(), noise(7, 9, 11, dtype=np.int16), 3, False, False),
    "nii.gz": (nifti(compress=gzip.compress), noise(7, 9, 3), 3, False, False),
    "nii big-endian": (nifti(endianness=">"), noise(7, 9, 11, dtype=np.float32), 3, False, False),
    "nii 2": (nifti(nibabel.Nifti2Image), noise(7, 9, 11, dtype=np.int64), 3, False, False),
    "nii vectors": (nifti(), noise(7, 9, 11, 1, 3), 3, False, False),
    "nii slice": (nifti(), noise(9, 11), 2, False, False),
    "mgz": (mgh, noise(7, 9, 11, dtype=np.int16), 3, False, False),
    "nrrd": (by_itk, noise(7, 9, 11, dtype=np.int16), 3, False, False),
    "nrrd vectors": (by_itk, noise(7, 9, 11, 2, dtype=np.float32), 3, False, False),
    "mha": (by_itk, noise(7, 9, 11, dtype=np.float64), 3, False, False),
    "mha colour": (flat_by_itk, noise(9, 11, 3), 2, True, False),
    "npy": (npy, noise(9, 11, 3, dtype=np.float16), 2, True, False),
    "npy volume": (npy, noise(7, 9, 11, dtype=np.uint32), 3, False, False),
}


def written(kind, folder, stem):
    """The file, its pixels, and how a job that knows their rank reads it."""
    write, pixels, rank, *_ = FILES[kind]
    write(path := folder / f"{stem}.{kind.split()[0]}", pixels)
    return path, pixels.squeeze(), Reading(rank=rank)


@pytest.mark.parametrize("kind", FILES)
def test_a_file_is_read_whole_and_written_whole(kind, tmp_path):
    path, pixels, how = written(kind, tmp_path, "naïve name")
    image, facts = read_image(path, how), list(FILES[kind][2:])
    write_image(image, copy := tmp_path / f"copy{SUFFIXES[image.format][0]}")
    for read in image, read_image(copy):
        np.testing.assert_array_equal(read.pixels, pixels, strict=True)
        assert [read.rank, read.is_rgb, read.has_alpha] == facts
        np.testing.assert_allclose(read.grid().affine, image.grid().affine, atol=1e-5)


@pytest.mark.parametrize("kind", FILES)
def test_a_cut_file_is_refused_or_has_lost_nothing(kind, tmp_path, capfd):
    path, pixels, how = written(kind, tmp_path, "cut")
    whole, refusals = path.read_bytes(), []
    for length in np.linspace(0, len(whole) - 1, 12).astype(int):
        path.write_bytes(whole[:length])
        try:
            np.testing.assert_array_equal(read_image(path, how).pixels, pixels)
        except pb.PullbackError as error:
            refusals.append(str(error))
    assert len(refusals) >= 6
    assert all(str(path) in message for message in refusals)
    assert capfd.readouterr().err == "" or kind.startswith("mha")  # Its reader prints too.


@pytest.mark.parametrize("kind", FILES)
def test_the_size_limit_holds_for_each_format(kind, tmp_path):
    path, _, how = written(kind, tmp_path, "large")
    with pytest.raises(pb.PullbackError, match=r"large.*: .* past the limit of 5e-05"):
        read_image(path, Reading(50e-6, rank=how.rank))


def test_a_huge_image_is_refused_from_its_header_alone(tmp_path):
    data = imagecodecs.png_encode(noise(9, 11))
    header = b"IHDR" + struct.pack(">II", 60000, 50000) + data[24:29]
    (tmp_path / "a.png").write_bytes(
        data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]
    )
    header = nibabel.Nifti1Header()
    header.set_data_shape((2000, 1500, 1000))
    header["vox_offset"] = 352
    (tmp_path / "b.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(4)))
    for name in "a.png", "b.nii.gz":
        with pytest.raises(pb.PullbackError, match="3000 megapixels, past the limit of 100"):
            read_image(tmp_path / name)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
def test_exif_orientation_is_applied(format, orientation, tmp_path):
    picture = PIL.Image.fromarray(noise(9, 11, 3))
    (exif := picture.getexif())[0x0112] = orientation
    picture.save(path := tmp_path / f"turned.{format}", exif=exif)
    seen = PIL.Image.open(path) if format == "JPEG" else picture
    np.testing.assert_array_equal(read_image(path).pixels, PIL.ImageOps.exif_transpose(seen))


@pytest.mark.parametrize(
    ("format", "options"), [("PNG", {}), ("PNG", {"transparency": 3}), ("GIF", {}), ("TIFF", {})]
)
def test_a_palette_gives_both_indices_and_colours(format, options, tmp_path):
    PIL.Image.fromarray(noise(9, 11, 3)).quantize(16).save(
        path := tmp_path / f"indexed.{format}", **options
    )
    picture, image = PIL.Image.open(path), read_image(path)
    write_image(image, copy := tmp_path / f"copy{SUFFIXES[image.format][0]}")
    for read in image, read_image(copy):
        np.testing.assert_array_equal(read.pixels, picture)
        colours = picture.convert("RGBA" if options else "RGB")
        np.testing.assert_array_equal(read.without_palette().pixels, colours)


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_cmyk_is_read_as_rgb(format, tmp_path):
    PIL.Image.new("RGB", (11, 9), (200, 100, 50)).convert("CMYK").save(
        path := tmp_path / f"print.{format}"
    )
    np.testing.assert_allclose(read_image(path).pixels[4, 4], (200, 100, 50), atol=2)


@pytest.mark.parametrize(
    ("dtype", "name"), [(np.uint8, "copy.png"), (np.uint8, "copy.tif"), (np.uint16, "copy.tif")]
)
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
    stored.header.set_dim_info(slice=2)
    stored.header.set_slice_times(np.arange(11) * 50.0)
    stored.header["descrip"], stored.header["cal_max"] = "a run", 400
    stored.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"kept"))
    stored.to_filename(tmp_path / "scan.nii")
    series = open_series(tmp_path / "scan.nii")
    image = series.frame(1)
    np.testing.assert_array_equal(image.pixels, raw[..., 1] * 0.5 - 1024)
    np.testing.assert_allclose(image.affine[:3], OBLIQUE[:3] / 1000, rtol=1e-6)
    write_series(series.frames(), 2, tmp_path / "copy.nii")
    assert (tmp_path / "copy.nii").read_bytes() == (tmp_path / "scan.nii").read_bytes()


def test_a_damaged_compressed_volume_is_refused(tmp_path):
    nifti(compress=gzip.compress)(path := tmp_path / "scan.nii.gz", noise(20, 20, 20))
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(pb.PullbackError, match="damaged"):
        read_image(path)


def copied(path, name, how=None):
    series = open_series(path, how)
    write_series(series.frames(), series.count, path.with_name(name))
    return path.with_name(name)


@pytest.mark.parametrize("dialect", [{"imagej": True}, {"ome": True}, {"compression": "zlib"}])
@pytest.mark.parametrize(
    ("axes", "shape", "count", "frame"),
    [
        ("CYX", (12, 9, 11), 1, (9, 11, 12)),
        ("ZYX", (3, 9, 11), 1, (3, 9, 11)),
        ("TYX", (4, 9, 11), 4, (9, 11)),
        ("TZCYX", (3, 5, 2, 9, 11), 3, (5, 9, 11, 2)),
    ],
)
def test_a_tiff_has_the_axes_that_it_names(dialect, axes, shape, count, frame, tmp_path):
    pixels, path = noise(*shape, dtype=np.uint16), tmp_path / "a.tif"
    tifffile.imwrite(path, pixels, photometric="minisblack", metadata={"axes": axes}, **dialect)
    series, last = open_series(path), pixels[-1] if count > 1 else pixels
    assert (series.count, series.outline.pixels.shape) == (count, frame)
    expected = np.moveaxis(last, -3, -1) if "C" in axes else last
    np.testing.assert_array_equal(series.frame(count - 1).pixels, expected)
    with tifffile.TiffFile(copied(path, "copy.tif")) as copy:
        assert (copy.series[0].axes, copy.is_ome) == (axes, "ome" in dialect)
        np.testing.assert_array_equal(copy.asarray(), pixels, strict=True)


def test_an_axis_with_no_name_needs_the_option(tmp_path):
    tifffile.imwrite(path := tmp_path / "stack.tif", noise(6, 9, 11))
    with pytest.raises(pb.PullbackError, match=r"\? = 6, Y = 9, X = 11.*--axes"):
        open_series(path)
    found = [open_series(path, Reading(axes=axes)) for axes in ("zyx", "TYX", "CYX")]
    assert [x.outline.pixels.shape for x in found] == [(6, 9, 11), (9, 11), (9, 11, 6)]
    assert open_series(path, Reading(axes="YXC")).outline.shape == (6, 9)
    with pytest.raises(pb.PullbackError, match="TZYX does not fit"):
        open_series(path, Reading(axes="TZYX"))
    with pytest.raises(pb.PullbackError, match="each at most once"):
        Reading(axes="TTYX")


@pytest.mark.parametrize("axes", ["TYX", "YXT", "CYX", "TCYX", "XYZ"])
def test_an_array_file_keeps_the_axes_that_it_is_given(axes, tmp_path):
    np.save(path := tmp_path / "a.npy", pixels := noise(*range(3, 3 + len(axes))))
    np.testing.assert_array_equal(np.load(copied(path, "b.npy", Reading(axes=axes))), pixels)


def test_one_page_needs_no_name_and_text_need_not_be_ascii(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", noise(1, 9, 11))
    assert read_image(path).pixels.shape == (9, 11)
    tifffile.imwrite(path, noise(9, 11), description=b"ImageJ=1.53\nvunit=\xb0C\n", metadata=None)
    with tifffile.TiffFile(copied(path, "copy.tif")) as copy:
        assert copy.imagej_metadata["vunit"] == "\\u00B0C"


def test_four_planes_are_four_channels(tmp_path):
    pixels, path = noise(4, 9, 11, dtype=np.uint16), tmp_path / "a.tif"
    tifffile.imwrite(path, pixels, photometric="rgb", planarconfig="separate")
    assert read_image(path).colours.shape == (9, 11, 4)
    np.testing.assert_array_equal(tifffile.imread(copied(path, "copy.tif")), pixels)


@pytest.mark.parametrize("options", [{"imagej": True}, {}])
def test_a_lookup_table_leaves_deep_values_alone(options, tmp_path):
    pixels, path = noise(9, 11, dtype=np.uint16, top=3825), tmp_path / "a.tif"
    table = noise(3, 256 if options else 65536, dtype=np.uint16)
    tifffile.imwrite(path, pixels, colormap=table, **options)
    np.testing.assert_array_equal(read_image(path).without_palette().pixels, pixels, strict=True)
    with tifffile.TiffFile(copied(path, "copy.tif")) as copy:
        np.testing.assert_array_equal(copy.pages[0].colormap, table)


def test_positions_and_levels_are_picked(tmp_path):
    pixels, path = noise(4, 32, 48), tmp_path / "slide.ome.tif"
    with tifffile.TiffWriter(path) as file:
        for number, position in enumerate(pixels, 1):
            file.write(position, subifds=1, metadata={f"PhysicalSize{x}": number for x in "XY"})
            file.write(position[::4, ::4], subfiletype=1)
    with pytest.raises(pb.PullbackError, match=r"4 positions.*--part"):
        read_image(path)
    with pytest.raises(pb.PullbackError, match=r"--level of 0 \(48 × 32\), 1 \(12 × 8\)"):
        read_image(path, Reading(1e-3, part=2))
    image = read_image(path, Reading(1e-3, part=2, level=1))
    np.testing.assert_array_equal(image.pixels, pixels[2, ::4, ::4])
    np.testing.assert_allclose(image.grid().spacing, 0.012)


def test_names_ranges_and_timing_are_kept_and_cross_to_ome(tmp_path):
    stated = {"Labels": ["DAPI", "GFP"] * 3, "Ranges": (0.0, 10.0, 5.0, 99.0), "finterval": 2.5}
    stated |= {"Info": "a note", "mode": "composite"}
    path, tables = tmp_path / "a.tif", list(noise(2, 3, 256))
    metadata = stated | {"axes": "TCYX", "LUTs": tables}
    tifffile.imwrite(path, noise(3, 2, 9, 11, dtype=np.uint16), imagej=True, metadata=metadata)
    with tifffile.TiffFile(copied(path, "copy.tif")) as copy:
        assert {key: copy.imagej_metadata[key] for key in stated} == stated
        np.testing.assert_array_equal(copy.imagej_metadata["LUTs"], tables)
    with tifffile.TiffFile(copied(copied(path, "b.ome.tif"), "c.tif")) as copy:
        found = tifffile.xml2dict(copy.ome_metadata)["OME"]["Image"]["Pixels"]
    assert [channel["Name"] for channel in found["Channel"]] == ["DAPI", "GFP"]
    assert found["TimeIncrement"] == 2.5


@pytest.mark.parametrize("name", ["b.nii.gz", "b.mgz", "b.nrrd", "b.mha"])
@pytest.mark.parametrize("shape", [(7, 9, 11), (7, 9, 11, 3), (7, 1, 11)])
def test_medical_formats_agree_on_voxels_and_place(name, shape, tmp_path):
    nifti()(path := tmp_path / "a.nii", pixels := noise(*shape, dtype=np.int16))
    back = nibabel.load(copied(copied(path, name), "c.nii"))
    np.testing.assert_array_equal(back.dataobj, pixels, strict=True)
    np.testing.assert_allclose(back.affine, OBLIQUE, atol=1e-5)


def test_a_vector_image_keeps_its_layout_and_intent(tmp_path):
    stored = nibabel.Nifti1Image(pixels := noise(9, 8, 10, 1, 3, dtype=np.float32), OBLIQUE)
    stored.header.set_intent("vector")
    stored.to_filename(path := tmp_path / "a.nii")
    copy = nibabel.load(copied(path, "b.nii.gz"))
    np.testing.assert_array_equal(copy.dataobj, pixels)
    assert copy.header.get_intent()[0] == "vector"


@pytest.mark.parametrize("kind", [nibabel.Nifti1Pair, nibabel.Spm2AnalyzeImage])
@pytest.mark.parametrize("name", ["a.hdr", "a.img"])
def test_a_header_and_image_pair_is_read(kind, name, tmp_path):
    kind(pixels := noise(7, 9, 11, dtype=np.int16), OBLIQUE).to_filename(tmp_path / "a.hdr")
    copy = nibabel.load(copied(tmp_path / name, "b.nii"))
    np.testing.assert_array_equal(copy.dataobj, pixels, strict=True)
    np.testing.assert_allclose(copy.affine, OBLIQUE, atol=1e-5)


def dicom_series(folder, pixels, heights, uid="1.2.3"):
    """Its files are named against the order of their slices."""
    writer, encoding = itk.ImageFileWriter(), locale.setlocale(locale.LC_CTYPE)
    writer.KeepOriginalImageUIDOn()
    for index, height in enumerate(heights):
        image = itk.GetImageFromArray(pixels[None, ..., index].transpose(0, 2, 1))
        image.SetSpacing((0.5, 0.75, 1))
        image.SetOrigin((10, -20, height))
        tags = {"0008|0060": "CT", "0020|000d": "1.2", "0020|000e": uid, "0008|103e": f"scan {uid}"}
        for tag, text in (tags | {"0020|0032": f"10\\-20\\{height}"}).items():
            image.SetMetaData(tag, text)
        writer.SetFileName(str(folder / f"{uid}-{9 - index}.dcm"))
        writer.Execute(image)
    locale.setlocale(locale.LC_CTYPE, encoding)  # The writer leaves the process with ASCII.


def test_dicom_is_read_as_a_series_or_a_slice(tmp_path):
    pixels = noise(7, 9, 4, dtype=np.int16, top=3000) - 1024
    dicom_series(tmp_path, pixels, [5, 7.5, 10, 12.5])
    image = read_image(tmp_path)
    np.testing.assert_array_equal(image.pixels, pixels, strict=True)
    np.testing.assert_allclose(image.affine @ (2, 4, 2, 1), (-11, 17, 10, 1))
    np.testing.assert_array_equal(read_image(tmp_path / "1.2.3-8.dcm").pixels, pixels[..., 1])
    dicom_series(tmp_path, pixels, [5, 7.5, 10, 15], "1.2.4")
    with pytest.raises(pb.PullbackError, match=r"2 DICOM series.*scan 1.2.4, 4 files.*--part"):
        read_image(tmp_path)
    with pytest.raises(pb.PullbackError, match=r"from 2\.5 to 5 mm apart"):
        read_image(tmp_path, Reading(part=1))


def test_big_endian_doses_are_refused_and_not_misread(tmp_path):
    def element(order, group, number, kind, value):
        size = struct.pack(order + ("2xI" if kind == "OW" else "H"), len(value))
        return struct.pack(f"{order}2H", group, number) + kind.encode() + size + value

    def dose(order, syntax):
        sizes = {0x2: 1, 0x10: 8, 0x11: 8, 0x100: 32, 0x101: 32, 0x102: 31, 0x103: 0}
        parts = [element("<", 2, 0x10, "UI", f"1.2.840.10008.1.2.{syntax}\0".encode())]
        parts += [element(order, 0x28, x, "US", struct.pack(f"{order}H", sizes[x])) for x in sizes]
        parts += [element(order, 0x7FE0, 0x10, "OW", struct.pack(f"{order}64I", *range(64)))]
        (path := tmp_path / "dose.dcm").write_bytes(bytes(128) + b"DICM" + b"".join(parts))
        return path

    assert read_image(dose("<", 1)).pixels.T.ravel().tolist() == [*range(64)]
    with pytest.raises(pb.PullbackError, match="big-endian"):
        read_image(dose(">", 2))
