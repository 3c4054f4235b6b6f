"""Cohorts and templates."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import PIL.Image
import pytest
from scipy import ndimage
from skimage import data

from pullback.align import load_field
from pullback.align.io.formats import read_image
from pullback.align.jobs import cohort

pytestmark = pytest.mark.slow

QUICK = "--model", "affine", "--no-report"
SHIFTS = {"a": (3, -2), "=b": (-1, 4), "007": (0, 2)}


def view(x, y):
    return data.camera()[100 - y : 164 - y, 200 - x : 280 - x]


def table(folder):
    with (folder / "cohort.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def subjects(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, shift in {"fixed": (0, 0), **SHIFTS}.items():
        PIL.Image.fromarray(view(*shift)).save(f"{name}.png")
    return ["fixed.png", *(f"{name}.png" for name in SHIFTS)]


def test_a_cohort_goes_on_past_a_bad_file_and_resumes(command, subjects, monkeypatch):
    Path("bad.png").write_text("not yet")
    arguments = "align", *subjects[:2], "bad.png", *subjects[2:], "--out", "out", *QUICK
    status, printed = command(*arguments)
    assert ("1 of 4 failed" in status, "bad.png (failed)" in printed.err) == (True, True)
    rows = table(out := Path("out"))
    assert [row["status"] for row in rows] == ["done", "failed", "done", "done"]
    assert (rows[2]["moving"], rows[3]["folder"]) == ("'=b.png", "./007")
    for name, shift in SHIFTS.items():
        np.testing.assert_allclose(
            load_field(out / name).displacement.mean((1, 2)), shift, atol=0.1
        )
    shutil.copy("a.png", "bad.png")
    (out / "007" / "summary.json").unlink()
    (out / "007" / ".partial-left").mkdir()
    aligned, real = [], cohort.align_file

    def counted(fixed, path, *others, **facts):
        aligned.append(path.name)
        return real(fixed, path, *others, **facts)

    monkeypatch.setattr(cohort, "align_file", counted)
    assert (command(*arguments)[0], aligned) == (0, ["bad.png", "007.png"])
    assert (table(out)[0], (out / "007" / ".partial-left").exists()) == (rows[0], False)
    shutil.copy("007.png", "a.png")
    assert "1 of 4 failed" in command(*arguments)[0]
    assert "--force" in table(out)[0]["message"]
    assert (command(*arguments, "--force")[0], aligned[2:]) == (0, ["a.png"])


def test_a_table_that_is_not_ours_is_left_alone(command, subjects):
    Path("cohort.csv").write_text("mine")
    assert "--force" in command("align", *subjects, "--out", ".", *QUICK)[0]
    assert Path("cohort.csv").read_text() == "mine"


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        (["x/a.nii.gz", "y/b.ome.tif"], ["a", "b"]),
        (["s/1/anat/t1.nii", "s/2/anat/t1.nii"], ["1_anat_t1", "2_anat_t1"]),
        (["a.png", "A.tif"], ["a.png", "A.tif"]),
    ],
)
def test_each_subject_has_a_folder_of_its_own(paths, names):
    assert cohort.folder_names([*map(Path, paths)]) == names


def test_mpi_gives_the_same_bits(command, subjects):
    pytest.importorskip("mpi4py")
    if not (mpiexec := shutil.which("mpiexec", path=Path(sys.executable).parent)):
        pytest.skip("there is no mpiexec beside Python")
    arguments = ["template", *subjects[1:], "--rounds", "1", *QUICK, "--out"]
    assert command(*arguments, "one")[0] == 0
    launch = [mpiexec, "-n", "3", sys.executable, "-m", "pullback"]
    printed = subprocess.run(
        [*launch, *arguments, "many"], check=True, capture_output=True, timeout=300
    )
    assert printed.stdout.count(b"3 done") == 1
    assert Path("one/template.png").read_bytes() == Path("many/template.png").read_bytes()
    for name in SHIFTS:
        np.testing.assert_array_equal(
            *(load_field(Path(x, name)).displacement for x in ("one", "many"))
        )


def blob(radii, shift, gain):
    """A textured ellipse, which its radii stretch."""
    points = ((np.indices((64, 80)).T - (31.5, 39.5) - shift) / radii).T
    texture = ndimage.map_coordinates(data.gravel()[::2, ::2] / 255, points * 12 + 100, order=3)
    return np.float32(
        gain * (0.4 + texture) / (1 + np.exp(np.minimum(20 * (np.hypot(*points) - 1), 50)))
    )


@pytest.mark.parametrize("order", [1, -1])
def test_a_template_has_the_mean_shape_whichever_is_first(command, order, tmp_path):
    shapes = [((17, 28), (2, -3), 50), ((20, 24), (-3, 0), 100), ((23, 20), (1, 3), 150)][::order]
    paths = [tmp_path / f"{number}.nii" for number in range(3)]
    for path, shape in zip(paths, shapes, strict=True):
        nibabel.Nifti1Image(blob(*shape), np.eye(4)).to_filename(path)
    arguments = "template", *paths, "--out", tmp_path / "out", "--rounds", 2, "--no-report"
    assert command(*arguments)[0] == 0
    found, expected = read_image(tmp_path / "out/template.nii.gz"), blob((20, 24), (0, 0), 100)
    assert np.abs(found.pixels - expected).mean() < 0.04 * expected.mean()
    fields = [load_field(tmp_path / "out" / path.stem).displacement for path in paths]
    assert np.abs(np.mean(fields, 0)[:, expected > 30]).mean() < 0.1
    written = (tmp_path / "out/template.nii.gz").stat().st_mtime_ns
    assert command(*arguments)[0] == 0
    assert (tmp_path / "out/template.nii.gz").stat().st_mtime_ns == written
    assert json.loads((tmp_path / "out/summary.json").read_text())["rounds"] == 2
    assert "--force" in command(*arguments, "--rounds", 3)[0]
