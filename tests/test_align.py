"""The main job, from Python and from the command line."""

import json
import subprocess
import sys

import numpy as np
import PIL.Image
import pytest
from scipy import ndimage
from skimage import data

import pullback as pb
from pullback.align import align
from pullback.align.images import read_image
from pullback.cli import main


def warped_pair(photograph, pixels, seed=0):
    """(fixed, moving, true field), with a smooth warp and a change of brightness."""
    shape = photograph.shape
    coarse = np.random.default_rng(seed).normal(size=(2, 5, 5))
    field = ndimage.zoom(coarse, (1, shape[0] / 5, shape[1] / 5), order=3, mode="nearest")
    field *= pixels / np.hypot(*field).max()
    moving = photograph.astype(np.float64)
    fixed = ndimage.map_coordinates(
        moving, np.indices(shape) + field[::-1], order=3, mode="nearest"
    )
    return 0.7 * fixed + 20, moving, field


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `pullback` in this process, and gives its exit status or message and its output."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["pullback", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, capsys.readouterr().out

    return run


@pytest.fixture
def files(tmp_path):
    """Two colour pictures, the second shifted by (3, -2)."""
    photograph = data.astronaut()[60:, 150:]
    paths = tmp_path / "fixed $é$.PNG", tmp_path / "moving.png"
    PIL.Image.fromarray(photograph[10:74, 10:100]).save(paths[0], "PNG")
    PIL.Image.fromarray(photograph[12:76, 7:97]).save(paths[1])
    return paths


def test_the_example_meets_its_bound(device, is_software, tmp_path):
    if is_software:
        pytest.skip("the full-size example is slow on a software adapter")
    arguments = ["align", "--example", "--out", tmp_path, "--device", device]
    subprocess.run([sys.executable, "-m", "pullback", *arguments], check=True)
    left, _, disparity = data.stereo_motorcycle()
    x, y = field = np.load(tmp_path / "displacement.npy")
    assert (field.shape, field.dtype) == ((2, *left.shape[:2]), np.float32)
    assert np.hypot(x + disparity, y)[np.isfinite(disparity)].mean() <= 2.7
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["similarity_after"] > summary["similarity_before"] + 0.3
    assert summary["folded_share"] < 0.01
    assert (summary["device"], summary["seconds"] > 0) == (device, True)
    assert read_image(tmp_path / summary["warped"]).shape == left.shape
    assert read_image(tmp_path / "report.png").shape[1] > 1000


def test_a_smooth_warp_is_recovered_despite_a_change_of_brightness():
    fixed, moving, truth = warped_pair(data.camera(), pixels=12)
    assert np.hypot(*(align(fixed, moving).displacement - truth)).mean() <= 0.3


def test_a_bright_flat_spot_on_black_does_not_upset_the_similarity():
    fixed = np.zeros((200, 200), np.float32)
    fixed[90:101, 90:101] = 1
    result = align(fixed, np.roll(fixed, 2, axis=1))
    assert 0 < result.similarity_before < result.similarity_after <= 1
    assert result.losses.min() >= -1
    np.testing.assert_allclose(
        result.displacement[:, 90:101, 90:101].mean((1, 2)), [2, 0], atol=0.3
    )


def test_each_device_finds_the_field_with_the_same_bits_twice(device, is_software, threads):
    side = 64 if is_software else 256
    fixed, moving, truth = warped_pair(data.gravel()[:side, :side], pixels=4)
    fields = []
    for count in (1, 3):
        threads(count)
        fields.append(align(fixed, moving, device=device).displacement)
    assert fields[0].tobytes() == fields[1].tobytes()
    assert np.hypot(*(fields[0] - truth)).mean() <= 0.3


def test_the_written_field_gives_the_written_image(command, files, tmp_path):
    assert command("align", *files, "--out", tmp_path / "a" / "b")[0] == 0
    field = np.load(tmp_path / "a" / "b" / "displacement.npy")
    np.testing.assert_allclose(np.median(field, axis=(1, 2)), [3, -2], atol=0.05)
    moving, warped = read_image(files[1]), read_image(tmp_path / "a" / "b" / "warped.png")
    positions = np.indices(field.shape[1:]) + field[::-1]
    for channel in range(3):
        expected = ndimage.map_coordinates(
            moving[..., channel] * 1.0, positions, order=1, mode="nearest"
        )
        np.testing.assert_allclose(warped[..., channel], expected, atol=0.51)


def test_sizes_may_differ_and_depth_is_kept(files):
    fixed, moving = (read_image(path) for path in files)
    result = align(fixed[:, :80], moving[:56, :, 1].astype(np.uint16) * 257)
    assert (result.warped.shape, result.warped.dtype) == ((64, 80), np.uint16)
    np.testing.assert_allclose(np.median(result.displacement, axis=(1, 2)), [3, -2], atol=0.1)


def test_results_are_replaced_only_by_force(command, files, tmp_path):
    (tmp_path / "summary.json").write_text("mine")
    assert "--force" in command("align", *files, "--out", tmp_path)[0]
    assert (tmp_path / "summary.json").read_text() == "mine"
    assert command("align", *files, "--out", tmp_path, "--force")[0] == 0
    assert json.loads((tmp_path / "summary.json").read_text())["fixed"] == str(files[0])


def test_exif_rotation_and_palettes_are_read_as_they_look(files, tmp_path):
    picture = PIL.Image.open(files[1]).quantize(64)
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # Turn clockwise to view.
    picture.save(tmp_path / "turned.png", exif=exif)
    expected = np.rot90(np.asarray(picture.convert("RGB")), -1)
    np.testing.assert_array_equal(read_image(tmp_path / "turned.png"), expected)


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("absent.png", lambda path, good: None, "No such file"),
        ("text.png", lambda path, good: path.write_text("hello"), "not an image"),
        ("cut.png", lambda path, good: path.write_bytes(good.read_bytes()[:2000]), "truncated"),
        ("flat.png", lambda path, good: PIL.Image.new("L", (20, 20)).save(path), "one colour"),
        ("picture.npy", lambda path, good: path.write_bytes(good.read_bytes()), "magic string"),
        ("small.npy", lambda path, good: np.save(path, np.eye(4)), "at least 8"),
        ("volume.npy", lambda path, good: np.save(path, np.ones((9, 9, 9))), "(H, W)"),
        ("holes.npy", lambda path, good: np.save(path, np.full((9, 9), np.nan)), "NaN"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(command, files, tmp_path, name, write, cause):
    write(tmp_path / name, files[0])
    message, _ = command("align", files[0], tmp_path / name, "--out", tmp_path / "out")
    assert name in message
    assert cause in message
    assert not (tmp_path / "out").exists()


def test_bad_options_end_with_a_message(command, files, tmp_path):
    assert "got 'tpu'" in command("align", *files, "--out", tmp_path, "--device", "tpu")[0]
    assert "cannot write" in command("align", *files, "--out", files[0])[0]
    assert command("align", files[0], "--out", tmp_path)[0] == 2
    assert command("align", *files, "--example", "--out", tmp_path)[0] == 2


def test_devices_lists_each_one_or_why_it_is_missing(command):
    status, output = command("devices")
    assert status == 0
    for info in pb.device_info():
        assert f"{info.name}\n" in output
        assert (info.problem or info.model) in output
