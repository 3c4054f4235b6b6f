"""Series: against one image, and stabilised."""

import csv

import nibabel
import numpy as np
import pytest
import tifffile

from benchmarks.align_pairs import brain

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
