"""`pullback align` and `pullback apply`, as people run them."""

import json
import os
import signal
import subprocess
import sys

import nibabel
import numpy as np
import PIL.Image
import pytest
import tifffile
from scipy import ndimage
from skimage import data, transform

import pullback as pb
from benchmarks.align_pairs import brain, motorcycle, moved_brain
from pullback.align.io import report
from pullback.align.io.formats import read_image

pytestmark = pytest.mark.slow

QUICK = ("--steps", 10)


@pytest.fixture
def no_report(monkeypatch):
    """Drawing takes longer than aligning small images, so only some tests draw."""
    monkeypatch.setattr(report, "draw_report", lambda pair, result, path: path.touch())


@pytest.fixture
def files(tmp_path):
    """Two colour pictures, the second shifted by (3, -2)."""
    photograph = data.astronaut()[60:, 150:]
    paths = tmp_path / "fixed $é$ 図.PNG", tmp_path / "moving.png"
    PIL.Image.fromarray(photograph[10:74, 10:100]).save(paths[0], "PNG")
    PIL.Image.fromarray(photograph[12:76, 7:97]).save(paths[1])
    return paths


@pytest.fixture(scope="module")
def scans():
    """Two brains of different shapes and spacings, of which the moving one is oblique."""
    volume, affine = brain(2)
    fixed = moved_brain(transform.downscale_local_mean(volume, 3), pixels=1.5).fixed
    moving = transform.downscale_local_mean(volume, (2, 3, 4))
    tilt = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.2, 0, -0.1), (5, -7, 3))
    return (
        nibabel.Nifti1Image(fixed, affine @ np.diag([3, 3, 3, 1])),
        nibabel.Nifti1Image(moving, tilt @ affine @ np.diag([2, 3, 4, 1])),
    )


def saved(folder, scans):
    folder.mkdir(exist_ok=True)
    paths = folder / "fixed.nii", folder / "moving.nii.gz"
    for scan, path in zip(scans, paths, strict=True):
        scan.to_filename(path)
    return paths


def median_shift(folder):
    field = np.load(folder / "displacement.npy")
    return np.median(field.reshape(len(field), -1), axis=1)


def test_the_example_meets_its_bound(device, is_software, tmp_path):
    if is_software:
        pytest.skip("the full-size example is slow on a software adapter")
    arguments = ["align", "--example", "--out", tmp_path, "--device", device]
    subprocess.run([sys.executable, "-m", "pullback", *arguments], check=True)
    pair, field = motorcycle(), np.load(tmp_path / "displacement.npy")
    assert (field.shape, field.dtype) == (pair.truth.shape, np.float32)
    assert pair.error(field) <= 2.0
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["similarity_after"] > summary["similarity_before"] + 0.3
    assert (summary["folded_share"], summary["warnings"]) == (0, [])
    assert (summary["device"], summary["seconds"] > 0) == (device, True)
    assert sorted(summary["files"]) == sorted(os.listdir(tmp_path))
    assert read_image(tmp_path / summary["warped"]).pixels.shape == pair.fixed.shape
    assert read_image(tmp_path / "report.png").shape[1] > 1000


def test_the_written_field_gives_the_written_image(command, files, tmp_path):
    out = tmp_path / "a" / "b"
    status, printed = command("align", *files, "--out", out, "--threads", 1)
    assert (status, "warning" in printed.err) == (0, False)
    np.testing.assert_allclose(median_shift(out), [3, -2], atol=0.05)
    moving, warped = read_image(files[1]).pixels, read_image(out / "warped.png").pixels
    positions = np.indices(moving.shape[:2]) + np.load(out / "displacement.npy")[::-1]
    inside = ((positions.T >= -0.5) & (np.array(moving.shape[:2]) - 0.5 > positions.T)).all(-1).T
    assert command("apply", out, files[1], "--fill", 0, "--out", tmp_path / "black.png")[0] == 0
    black = read_image(tmp_path / "black.png").pixels
    np.testing.assert_array_equal(warped[inside], black[inside])
    for channel in range(3):
        expected = ndimage.map_coordinates(moving[..., channel], positions, float, 1, "nearest")
        np.testing.assert_allclose(black[..., channel], expected * inside, atol=0.51)
    assert command("apply", out, files[1])[0] == 0
    assert (out / "moving_warped.png").read_bytes() == (out / "warped.png").read_bytes()


def test_depth_and_colour_are_kept_across_formats(command, files, tmp_path, no_report):
    imagecodecs = pytest.importorskip("imagecodecs")
    fixed, moving = (read_image(path).pixels for path in files)
    tifffile.imwrite(tmp_path / "grey.TIFF", fixed[:, :80, 1].astype(np.uint16) * 16)
    deep = np.dstack(
        [moving.astype(np.uint16) + 40000, np.full(moving.shape[:2], 65535, np.uint16)]
    )
    deep[20:30, 20:40] = 0
    (tmp_path / "deep.png").write_bytes(imagecodecs.png_encode(deep))
    assert (
        command("align", tmp_path / "grey.TIFF", tmp_path / "deep.png", "--out", tmp_path)[0] == 0
    )
    np.testing.assert_allclose(median_shift(tmp_path), [3, -2], atol=0.1)
    warped = imagecodecs.png_decode((tmp_path / "warped.png").read_bytes())
    assert (warped.shape, warped.dtype) == ((64, 80, 4), np.uint16)
    assert np.abs(warped[40:, :, :3] - 40000.0 - fixed[40:, :80]).mean() < 2


def test_options_and_masks_reach_the_alignment(command, files, tmp_path, no_report):
    """The two halves move apart, and the mask picks which the matrix follows."""
    fixed = read_image(files[0]).pixels
    np.save(
        tmp_path / "split.npy", np.vstack([np.roll(fixed[:32], 3, 1), np.roll(fixed[32:], -3, 1)])
    )
    for shift, rows in (3, np.s_[:28]), (-3, np.s_[36:]):
        mask = np.zeros(fixed.shape[:2], np.uint8)
        mask[rows, 5:-5] = 255
        PIL.Image.fromarray(mask).save(tmp_path / "mask.png")
        options = ["--model", "affine", "--metric", "squares", "--smoothness", 2, "--steps", 20]
        options += ["--fixed-mask", tmp_path / "mask.png", "--out", tmp_path, "--force"]
        assert command("align", files[0], tmp_path / "split.npy", *options)[0] == 0
        np.testing.assert_allclose(median_shift(tmp_path), [shift, 0], atol=0.1)
    summary = json.loads((tmp_path / "summary.json").read_text())
    chosen = [summary[name] for name in ("model", "metric", "smoothness", "steps")]
    assert chosen == ["affine", "squares", 2, 20]
    assert (summary["fixed_mask"], summary["moving_mask"]) == (str(tmp_path / "mask.png"), None)


def test_a_poor_result_is_reported(command, tmp_path):
    for name in "camera", "gravel":
        np.save(tmp_path / name, getattr(data, name)()[::4, ::4])
    status, printed = command("align", *tmp_path.glob("*.npy"), "--out", tmp_path, *QUICK)
    assert (status, "warning: the match is poor" in printed.err) == (0, True)
    assert "poor" in json.loads((tmp_path / "summary.json").read_text())["warnings"][0]


def resampled_by_itk(image, folder, interpolator="sitkLinear"):
    itk = pytest.importorskip("SimpleITK")
    field = itk.ReadImage(folder / "field_itk.nii", itk.sitkVectorFloat64)
    motion = itk.DisplacementFieldTransform(itk.Image(field))
    result = itk.Resample(itk.ReadImage(image), field, motion, getattr(itk, interpolator))
    return itk.GetArrayFromImage(result).T


def test_simpleitk_reproduces_the_warped_volume_and_labels(command, scans, tmp_path):
    paths = saved(tmp_path, scans)
    status, printed = command("align", *paths, "--out", tmp_path, *QUICK)
    assert (status, "warning" in printed.err) == (0, False)
    warped = nibabel.load(tmp_path / "warped.nii.gz")
    np.testing.assert_array_equal(warped.affine, scans[0].affine)
    assert np.corrcoef(warped.get_fdata().ravel(), scans[0].get_fdata().ravel())[0, 1] > 0.99
    np.testing.assert_allclose(resampled_by_itk(paths[1], tmp_path), warped.get_fdata(), atol=0.02)
    # An atlas on another grid in the moving image's world.
    finer = scans[1].affine @ np.diag([1, 0.5, 0.5, 1])
    labels = np.kron(scans[1].get_fdata() // 60 * 1001, np.ones((1, 2, 2))).astype(np.int16)
    nibabel.Nifti1Image(labels, finer).to_filename(atlas := tmp_path / "atlas.nii.gz")
    assert command("apply", tmp_path / "field.npz", atlas, "--labels")[0] == 0
    ours = np.asarray(nibabel.load(tmp_path / "atlas_warped.nii.gz").dataobj)
    assert (ours.dtype, set(ours.flat) <= set(labels.flat)) == (np.int16, True)
    assert (ours != resampled_by_itk(atlas, tmp_path, "sitkLabelLinear")).mean() < 1e-4


def test_simpleitk_reproduces_a_warped_slice(command, files, tmp_path, no_report):
    affine = np.diag([-0.5, 0.75, 1, 1])
    slices = [nibabel.Nifti1Image(np.float32(read_image(x).pixels[..., 1]), affine) for x in files]
    paths = saved(tmp_path, slices)
    assert command("align", *paths, "--out", tmp_path, *QUICK)[0] == 0
    np.testing.assert_allclose(median_shift(tmp_path), [3, -2], atol=0.1)
    warped = nibabel.load(tmp_path / "warped.nii.gz").get_fdata()
    expected = resampled_by_itk(paths[1], tmp_path)
    np.testing.assert_allclose(expected, warped * (expected != 0), atol=0.02)
    assert (expected != 0).mean() > 0.9


def test_the_order_of_storage_does_not_matter(command, scans, tmp_path, no_report):
    """The affines are exact in float32 here, so that the bits can be the same."""
    rounded = [nibabel.Nifti1Image(x.dataobj, np.round(x.affine * 16) / 16) for x in scans]
    outputs = []
    for codes in ("RAS", "RAS"), ("LAS", "PIL"):
        turns = (nibabel.orientations.axcodes2ornt(code) for code in codes)
        start = nibabel.orientations.axcodes2ornt("RAS")
        turned = [
            scan.as_reoriented(nibabel.orientations.ornt_transform(start, turn))
            for scan, turn in zip(rounded, turns, strict=True)
        ]
        out = tmp_path / codes[0]
        assert command("align", *saved(out, turned), "--out", out, *QUICK)[0] == 0
        read = (nibabel.load(out / name) for name in ("warped.nii.gz", "field_itk.nii"))
        outputs.append([nibabel.as_closest_canonical(scan).get_fdata() for scan in read])
        outputs[-1].append(json.loads((out / "summary.json").read_text())["similarity_after"])
    for first, second, tolerance in zip(*outputs, (0.01, 1e-4, 0), strict=True):
        np.testing.assert_allclose(first, second, rtol=0, atol=tolerance)


def test_results_are_replaced_only_by_force(command, files, tmp_path, no_report):
    (tmp_path / "summary.json").write_text("mine")
    assert "--force" in command("align", *files, "--out", tmp_path)[0]
    assert (tmp_path / "summary.json").read_text() == "mine"
    assert command("align", *files, "--out", tmp_path, "--force", *QUICK)[0] == 0
    assert json.loads((tmp_path / "summary.json").read_text())["fixed"] == str(files[0])
    apply = "apply", tmp_path, files[1], "--out", tmp_path / "other.tif"
    (tmp_path / "other.tif").write_text("mine")
    assert "--force" in command(*apply)[0]
    assert (tmp_path / "other.tif").read_text() == "mine"
    assert command(*apply, "--force")[0] == 0
    # The warped image of the earlier run does not stay beside a later field.
    assert command("align", files[0], apply[-1], "--out", tmp_path, "--force", *QUICK)[0] == 0
    assert [path.name for path in tmp_path.glob("warped*")] == ["warped.tif"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_nothing(command, files, tmp_path, monkeypatch, number, request):
    # A shell starts its background jobs with SIGINT ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def interrupted(pair, result, path):
        path.write_text("half")
        signal.raise_signal(number)

    monkeypatch.setattr(report, "draw_report", interrupted)
    assert command("align", *files, "--out", tmp_path / "out", *QUICK)[0] == 128 + number
    assert os.listdir(tmp_path / "out") == []


def animation(path, good):
    frames = [PIL.Image.open(good), PIL.Image.open(good).rotate(9)]
    frames[0].save(path, save_all=True, append_images=frames[1:])


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("absent.png", lambda path, good: None, "No such file"),
        ("folder.png", lambda path, good: path.mkdir(), "directory"),
        ("empty.png", lambda path, good: path.touch(), "empty"),
        ("text.png", lambda path, good: path.write_text("hello"), "not an image"),
        ("cut.png", lambda path, good: path.write_bytes(good.read_bytes()[:2000]), "cut short"),
        ("flat.png", lambda path, good: PIL.Image.new("L", (20, 20)).save(path), "constant"),
        ("film.gif", animation, "2 frames"),
        ("small.npy", lambda path, good: np.save(path, np.eye(4)), "at least 8"),
        ("volume.npy", lambda path, good: np.save(path, np.ones((9, 9, 9))), "is a volume"),
        ("holes.npy", lambda path, good: np.save(path, np.full((9, 9), np.nan)), "NaN"),
        ("objects.npy", lambda path, good: np.save(path, np.full((9, 9), None)), "objects"),
        ("stack.tif", lambda path, good: tifffile.imwrite(path, np.ones((9, 9, 9))), "--axes"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(command, files, tmp_path, name, write, cause):
    write(tmp_path / name, files[0])
    message, _ = command("align", files[0], tmp_path / name, "--out", tmp_path / "out")
    assert name in message
    assert cause in message.replace(str(tmp_path / name), "")
    assert not (tmp_path / "out").exists()


def test_bad_options_end_with_a_message(command, files, tmp_path):
    assert "got 'tpu'" in command("align", *files, "--out", tmp_path, "--device", "tpu")[0]
    assert "it is a file" in command("align", *files, "--out", files[0])[0]
    assert "limit" in command("align", *files, "--out", tmp_path, "--max-megapixels", 0.001)[0]
    assert command("align", files[0], "--out", tmp_path)[0] == 2
    assert command("align", *files, "--example", "--out", tmp_path)[0] == 2
    assert command("align", *files, "--model", "elastic", "--out", tmp_path)[0] == 2


def test_apply_explains_what_does_not_fit(command, files, tmp_path):
    pb.align.Field(np.zeros((2, 9, 9), np.float32), (9, 9)).save(field := tmp_path / "field.npz")
    np.save(floats := tmp_path / "floats.npy", np.eye(9))
    assert "warps those of shape (9, 9)" in command("apply", field, files[1])[0]
    assert "not a field" in command("apply", floats, floats)[0]
    assert "PNG cannot hold float64" in command("apply", field, floats, "--out", files[0])[0]
    assert "must end in" in command("apply", field, floats, "--out", tmp_path / "a.jpg")[0]
    field.write_bytes(field.read_bytes()[:-40])
    assert "cut short" in command("apply", field, floats)[0]


def test_a_path_that_cannot_be_looked_at_ends_with_a_message(command, files, tmp_path):
    """As in a folder that is not ours, which a test that runs as root cannot make."""
    pb.align.Field(np.zeros((2, 9, 9)), (64, 90)).save(field := tmp_path / "field.npz")
    long = tmp_path / f"{'x' * 300}.png"
    assert "too long" in command("align", *files, "--out", long)[0]
    assert "too long" in command("apply", long, files[1])[0]
    assert "too long" in command("apply", field, files[1], "--out", long)[0]


def test_version(command):
    status, printed = command("--version")
    assert (status, printed.out) == (0, f"pullback {pb.__version__}\n")


def test_devices_lists_each_one_or_why_it_is_missing(command):
    status, printed = command("devices")
    assert status == 0
    for info in pb.device_info():
        assert f"{info.name}\n" in printed.out
        assert (info.problem or info.model) in printed.out


def test_an_input_is_never_replaced(command, files, tmp_path):
    warped = files[1].rename(tmp_path / "warped.png")
    before = warped.read_bytes()
    assert "is an input" in command("align", files[0], warped, "--out", tmp_path, "--force")[0]
    assert warped.read_bytes() == before


def test_what_an_earlier_field_warped_is_put_aside(command, files, tmp_path, no_report):
    (tmp_path / "older_warped.png").write_text("mine")
    align = "align", *files, "--out", tmp_path, "--force", *QUICK
    assert command(*align, "--export", "itk,itk-inverse")[0] == 0
    assert command("apply", tmp_path, files[1])[0] == 0
    assert command(*align, "--export", "none")[0] == 0
    found = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*_*")}
    assert found == {"older_warped.png", os.path.join("earlier", "moving_warped.png")}


def test_one_channel_leads_and_the_others_follow(command, files, tmp_path, no_report):
    """The brighter channel does not move."""
    fixed, moving = (read_image(path).pixels[..., 1].astype(np.uint16) for path in files)
    paths = tmp_path / "a.tif", tmp_path / "b.tif"
    for path, planes in zip(paths, ([fixed * 50, fixed], [fixed * 50, moving]), strict=True):
        metadata = {"axes": "CYX", "Labels": ["GFP", "DAPI"]}
        tifffile.imwrite(path, np.array(planes), imagej=True, metadata=metadata)
    assert command("align", *paths, "--out", tmp_path, "--channel", "DAPI", *QUICK)[0] == 0
    np.testing.assert_allclose(median_shift(tmp_path), [3, -2], atol=0.1)
    warped = tifffile.imread(tmp_path / "warped.tif")
    assert np.median(np.abs(warped[0, 2:, :-3] / 50 - fixed[:-2, 3:])) < 0.5
    assert "has 0 to 1, 'GFP'" in command("align", *paths, "--out", tmp_path, "--channel", 2)[0]


@pytest.mark.parametrize("sign", [1, -1])
def test_a_scan_with_no_orientation_is_not_mirrored(command, files, tmp_path, no_report, sign):
    fixed, moving = (np.float32(read_image(path).pixels[..., 1]) for path in files)
    scans = (
        nibabel.Nifti1Image(fixed, np.diag([sign * 2, 2, 1, 1])),
        nibabel.Nifti1Image(moving, None),
    )
    scans[1].header.set_zooms((2, 2))
    paths = saved(tmp_path, scans)
    assert command("align", *paths, "--out", tmp_path, *QUICK)[0] == 0
    np.testing.assert_allclose(median_shift(tmp_path), [3, -2], atol=0.1)
    assert command("apply", tmp_path, paths[1])[0] == 0
    warped = nibabel.load(tmp_path / "warped.nii.gz").get_fdata()
    np.testing.assert_array_equal(nibabel.load(tmp_path / "moving_warped.nii.gz").dataobj, warped)
    expected = resampled_by_itk(paths[1], tmp_path)
    np.testing.assert_allclose(expected[5:-5, 5:-5], warped[5:-5, 5:-5], atol=0.02)
