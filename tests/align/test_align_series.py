"""Series: against one image, and stabilised."""

import csv
import json
import tracemalloc

import nibabel
import numpy as np
import pytest
import tifffile
from scipy import ndimage
from skimage import data

from benchmarks.align_movies import about_middle, drift, filmed, misses
from benchmarks.align_pairs import brain
from pullback.align.jobs import stabilising

pytestmark = pytest.mark.slow

SHAPE = 96, 128


def motion(folder):
    with (folder / "motion.csv").open() as file:
        rows = list(csv.DictReader(file))
    return {name: [row[name] for row in rows] for name in rows[0]}


def movie(path, frames, axes="TYX", **metadata):
    tifffile.imwrite(path, np.asarray(frames), imagej=True, metadata={"axes": axes, **metadata})
    return path


def test_each_volume_of_a_run_is_aligned_to_the_one(command, tmp_path):
    volume, affine = brain(2)[0][::3, ::3, ::3], np.diag([-6, 6, 6, 1])
    shifts = np.array([(0, 0, 0), (2, 0, -1), (-1, 1, 0)])
    run = nibabel.Nifti1Image(np.stack([np.roll(volume, x, (0, 1, 2)) for x in shifts], -1), affine)
    run.header.set_xyzt_units("mm", "sec")
    run.header["pixdim"][4] = 2
    run.to_filename(path := tmp_path / "run.nii.gz")
    nibabel.Nifti1Image(volume, affine).to_filename(fixed := tmp_path / "one.nii")
    assert command("align", fixed, path, "--out", tmp_path, "--model", "affine")[0] == 0
    table, warped = motion(tmp_path), nibabel.load(tmp_path / "warped.nii.gz")
    found = np.float64([table[f"{axis}_mm"] for axis in "xyz"]).T
    np.testing.assert_allclose(found, shifts * (-6, 6, 6), atol=0.5)
    assert (table["time_s"], warped.header.get_zooms()[3]) == (["0", "2", "4"], 2)
    assert np.abs(warped.get_fdata() - volume[..., None]).mean() < 0.02 * volume.mean()
    assert command("apply", tmp_path, path)[0] == 0
    again = nibabel.load(tmp_path / "run_warped.nii.gz")
    np.testing.assert_allclose(again.dataobj, warped.dataobj, atol=0.01)
    assert "motion of 3 frames" in command("apply", tmp_path, fixed)[0]
    assert "is a series of 3 frames" in command("align", path, path, "--out", tmp_path / "b")[0]


def matrices(folder):
    return np.load(folder / "fields.npz")["matrices"]


def scene():
    return data.camera()[60:400, 100:440] * 16.0


def test_drift_is_found_to_a_twentieth_of_a_pixel(command, device, tmp_path, monkeypatch):
    """Frames bleach, the batches do not divide them, and the brighter channel does not move."""
    monkeypatch.setattr(stabilising, "MOST_BATCH_FRAMES", 4)
    truth = about_middle(drift(11, 2, 9, 3), SHAPE)
    frames = np.array([*filmed(scene(), SHAPE, truth)]) * np.linspace(1, 0.5, 11)[:, None, None]
    both = np.stack([np.broadcast_to(frames[0] * 9, frames.shape), frames], 1).clip(0)
    path = movie(tmp_path / "a.tif", np.uint16(both), "TCYX", finterval=0.5)
    options = "--channel", 1, "--device", device, "--no-report"
    status, printed = command("stabilise", path, "--out", tmp_path, *options)
    assert (status, "warning" in printed.err) == (0, False)
    assert misses(matrices(tmp_path), truth, SHAPE).max() < 0.05
    table, relative = motion(tmp_path), truth @ np.linalg.inv(truth[5])
    middle = np.array([63.5, 47.5, 1])
    shifts = np.float64([table["x_px"], table["y_px"]]).T
    np.testing.assert_allclose(shifts, (relative @ middle - middle)[:, :2], atol=0.05)
    turns = np.degrees(np.arcsin(relative[:, 1, 0]))
    np.testing.assert_allclose(np.float64(table["turn_deg"]), turns, atol=0.03)
    with tifffile.TiffFile(tmp_path / "stabilised.tif") as file:
        assert (file.series[0].axes, file.imagej_metadata["finterval"]) == ("TCYX", 0.5)
        still = file.asarray()
    assert (still.shape, still.dtype) == (both.shape, np.uint16)
    inner = still[:, 1, 25:-25, 25:-25].reshape(11, -1)
    assert np.corrcoef(inner).min() > 0.99


def test_frames_that_lie_far_apart_in_one_batch_all_settle(command, tmp_path, monkeypatch):
    """A GPU's batches are long, so most frames start many pixels from where they belong."""
    monkeypatch.setitem(stabilising.BATCH_PIXELS, "cpu", stabilising.BATCH_PIXELS["cuda"])
    shape, picture = (256, 256), data.camera().reshape(256, 2, 256, 2).mean((1, 3))
    truth = about_middle(np.random.default_rng(0).permutation(drift(60, 2, 10, 1.5)), shape)
    frames = np.float32([*filmed(np.pad(picture, 32, "reflect"), shape, truth)])
    path = movie(tmp_path / "a.tif", frames)
    assert command("stabilise", path, "--out", tmp_path, "--no-report", "--reference", 0)[0] == 0
    assert misses(matrices(tmp_path), truth, shape).max() < 0.05


def spots(shape, count, sigma, random):
    places = np.zeros(shape)
    places[tuple(random.integers(shape, size=(count, len(shape))).T)] = sigma ** len(shape)
    return ndimage.gaussian_filter(places, sigma)


@pytest.mark.parametrize(
    ("shape", "count", "sigma"), [(SHAPE, 20, 1.5), (SHAPE, 900, 9), ((30, 36, 32), 600, 1.2)]
)
def test_small_shifts_of_sparse_or_soft_scenes_have_no_bias(command, tmp_path, shape, count, sigma):
    truth = about_middle(drift(8, len(shape), 1, 0.1), shape)
    beads = spots(np.add(shape, 16), count, sigma, np.random.default_rng(0))
    frames = np.float32([*filmed(beads, shape, truth)])
    path = movie(tmp_path / "a.tif", frames, "TZYX" if len(shape) == 3 else "TYX")
    assert command("stabilise", path, "--out", tmp_path, "--no-report")[0] == 0
    assert misses(matrices(tmp_path), truth, shape).max() < 0.05


def test_a_dim_soft_movie_is_not_aligned_by_its_noise(command, tmp_path):
    shape, random = (200, 264), np.random.default_rng(0)
    truth, cells = about_middle(drift(40, 2, 6, 0), shape), spots((230, 300), 150, 4, random)
    frames = random.poisson(np.array([*filmed(cells * 12 + 1, shape, truth)]))
    path = movie(tmp_path / "a.tif", np.uint16(frames))
    assert command("stabilise", path, "--out", tmp_path, "--no-report")[0] == 0
    assert misses(matrices(tmp_path), truth, shape).max() < 0.6


def test_jumps_blank_frames_and_strangers_do_not_derail_it(command, tmp_path):
    truth = about_middle(drift(12, 2, 3, 0), SHAPE)
    truth[7:, :2, 2] += 38, -25
    frames = np.float32([*filmed(scene(), SHAPE, truth)])
    frames[0], frames[9] = 0, np.random.default_rng(0).random(SHAPE)
    tifffile.imwrite(path := tmp_path / "plain.tif", frames)
    status, printed = command("stabilise", path, "--out", tmp_path)
    assert (status, "2 of 12 frames are in doubt" in printed.err) == (0, True)
    warnings = motion(tmp_path)["warning"]
    assert ("blank" in warnings[0], "does not match" in warnings[9]) == (True, True)
    found, good = matrices(tmp_path), [not text for text in warnings]
    assert misses(found[good], truth[good], SHAPE).max() < 0.05
    np.testing.assert_array_equal(found[9], found[8])
    assert set(json.loads((tmp_path / "summary.json").read_text())["files"]) == {
        file.name for file in tmp_path.iterdir() if file != path
    }


def test_shot_noise_and_a_round_view_do_not_hold_it(command, tmp_path):
    truth, view = about_middle(drift(20, 2, 5, 0), SHAPE), np.indices(SHAPE).T - (47.5, 63.5)
    frames = np.array([*filmed(data.gravel() / 8, SHAPE, truth)]).clip(0) + 30
    frames = np.random.default_rng(0).poisson(frames) * (np.hypot(*view.T) < 58)
    np.save(path := tmp_path / "a.npy", np.uint8(frames))
    options = "--model", "translation", "--no-report"
    assert command("stabilise", path, "--out", tmp_path, *options)[0] == 0
    assert misses(matrices(tmp_path), truth, SHAPE).max() < 0.3
    assert command("apply", tmp_path, path)[0] == 0
    again, still = (np.load(tmp_path / name) for name in ("a_warped.npy", "stabilised.npy"))
    np.testing.assert_allclose(again, still, atol=1)


def test_an_fmri_run_is_corrected_in_the_world(command, tmp_path):
    volume = np.pad(ndimage.gaussian_filter(brain(2)[0], 1)[::2, ::2, ::2], 4)
    truth = about_middle(drift(5, 3, 1, 2), volume.shape)
    frames = np.stack([*filmed(volume, volume.shape, truth)], -1)
    nibabel.Nifti1Image(frames, np.diag([-4, 4, 4, 1])).to_filename(path := tmp_path / "run.nii")
    assert command("stabilise", path, "--out", tmp_path, "--reference", 0, "--no-report")[0] == 0
    assert misses(matrices(tmp_path), truth, volume.shape).max() < 0.05
    middle = np.append((np.array(volume.shape[::-1]) - 1) / 2, 1)
    moves = (truth @ np.linalg.inv(truth[0]) @ middle - middle)[:, 2::-1] * (-4, 4, 4)
    found = np.float64([motion(tmp_path)[f"{axis}_mm"] for axis in "xyz"]).T
    np.testing.assert_allclose(found, moves, atol=0.1)
    assert nibabel.load(tmp_path / "stabilised.nii.gz").shape == frames.shape


def test_frames_that_bend_are_corrected_densely(command, device, is_software, tmp_path):
    if is_software:
        pytest.skip("dense frames are slow to compile on a software adapter")
    grid, gains = np.indices(SHAPE), np.array([0, 2, -2, 1, -1])
    bend = np.sin(grid[::-1] / 20)
    frames = [ndimage.map_coordinates(data.gravel() * 1.0, grid + 50 + x * bend + x) for x in gains]
    path = movie(tmp_path / "a.tif", np.float32(frames))
    options = "--model", "fold-free", "--reference", 0, "--device", device, "--no-report"
    assert command("stabilise", path, "--out", tmp_path, *options)[0] == 0
    still = tifffile.imread(tmp_path / "stabilised.tif")
    assert np.corrcoef(still[:, 8:-8, 8:-8].reshape(5, -1))[0].min() > 0.985
    assert command("apply", tmp_path, path, "--device", device)[0] == 0
    again = tifffile.imread(tmp_path / "a_warped.tif")
    np.testing.assert_allclose(again[:, 8:-8, 8:-8], still[:, 8:-8, 8:-8], atol=0.01)


def test_memory_does_not_grow_with_the_frames(command, tmp_path, monkeypatch):
    monkeypatch.setattr(stabilising, "MOST_BATCH_FRAMES", 4)
    frames, peaks = np.float32([*filmed(scene(), SHAPE, drift(4, 2, 2, 0))]), []
    for repeats in 4, 4, 40:
        path = movie(tmp_path / "a.tif", np.tile(frames, (repeats, 1, 1)))
        tracemalloc.start()
        assert command("stabilise", path, "--out", tmp_path, "--force", "--no-report")[0] == 0
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 36 * frames.nbytes / 4


def test_a_stack_with_no_time_names_the_option(command, tmp_path):
    path = movie(tmp_path / "a.tif", np.float32([scene()] * 3), "ZYX")
    assert "--axes" in command("stabilise", path, "--out", tmp_path)[0]
    late = command("stabilise", path, "--out", tmp_path, "--axes", "TYX", "--reference", 3)
    assert "last frame is 2" in late[0]
