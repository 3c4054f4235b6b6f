"""Fields: applying them, and the files that every later release must open.

`fixtures/align` holds what `pullback align` wrote in the first release, but for the reports. Never
write those files again; add a folder for a new version. Each pair samples one synthetic pattern,
which is moved by `SHIFTS` in the moving image's world.
"""

import json
from pathlib import Path

import nibabel
import numpy as np
import PIL.Image
import pytest
from scipy import ndimage

import pullback as pb
from pullback.align import Field, load_field
from pullback.align.field import sides_of
from pullback.cli.commands import app

STORED = Path(__file__).parents[1] / "fixtures" / "align"
SHIFTS = {"picture": (1.5, -1.0), "volume": (2.0, -1.5, 1.0)}
SUFFIXES = {"picture": ".png", "volume": ".nii.gz"}
STILL = np.zeros((2, 9, 9), np.float32)


def run(*arguments):
    app([*map(str, arguments)], standalone_mode=False)


def sampled(image, indices):
    """Linearly, and 0 from half a pixel past the outer centres, with no code of ours."""
    inside = ((indices.T >= -0.5) & (np.array(image.shape) - 0.5 > indices.T)).all(-1).T
    return ndimage.map_coordinates(image, indices, float, 1, "nearest") * inside


def test_the_stored_picture_field_still_applies(tmp_path):
    folder = STORED / "picture"
    run("apply", folder, folder / "moving.png", "--out", tmp_path / "warped.png", "--fill", 0)
    moving, stored, warped = (
        np.asarray(PIL.Image.open(path))
        for path in (folder / "moving.png", folder / "warped.png", tmp_path / "warped.png")
    )
    displacement = np.load(folder / "displacement.npy")
    np.testing.assert_allclose(np.median(displacement, (1, 2)), SHIFTS["picture"], atol=0.2)
    expected = sampled(moving, np.indices(stored.shape) + displacement[::-1])
    for found in warped, stored, load_field(folder).apply(moving, fill=0):
        np.testing.assert_allclose(found, expected, atol=0.51)


def test_the_stored_volume_field_still_applies(tmp_path):
    """The reference goes through the world, by the ITK field and nibabel's affines."""
    folder = STORED / "volume"
    fixed, moving, stored, itk = (
        nibabel.load(folder / name)
        for name in ("fixed.nii.gz", "moving.nii.gz", "warped.nii.gz", "field_itk.nii")
    )
    vectors = itk.get_fdata()[..., 0, :] * (-1, -1, 1)
    np.testing.assert_allclose(np.median(vectors, (0, 1, 2)), SHIFTS["volume"], atol=0.3)
    here = nibabel.affines.apply_affine(fixed.affine, np.moveaxis(np.indices(fixed.shape), 0, -1))
    there = nibabel.affines.apply_affine(np.linalg.inv(moving.affine), here + vectors)
    expected = sampled(moving.get_fdata(), np.moveaxis(there, -1, 0))
    nibabel.as_closest_canonical(moving).to_filename(turned := tmp_path / "turned.nii")
    for source in folder / "moving.nii.gz", turned:
        run(
            "apply",
            folder / "field.npz",
            source,
            "--out",
            tmp_path / "warped.nii",
            "--force",
            "--fill",
            0,
        )
        for found in stored, nibabel.load(tmp_path / "warped.nii"):
            np.testing.assert_allclose(found.get_fdata(), expected, atol=0.51)
            np.testing.assert_array_equal(found.affine, fixed.affine)
            assert found.header["sform_code"] == fixed.header["sform_code"] == 4


@pytest.mark.parametrize("kind", SHIFTS)
def test_new_results_have_all_that_the_stored_ones_have(kind, tmp_path):
    folders = STORED / kind, tmp_path
    inputs = (folders[0] / f"{name}{SUFFIXES[kind]}" for name in ("fixed", "moving"))
    run("align", *inputs, "--out", tmp_path)
    old, new = (json.loads((folder / "summary.json").read_text()) for folder in folders)
    assert {key: type(new[key]) for key in old} == {key: type(old[key]) for key in old}
    for key in "format", "version", "world_unit", "warped", "files":
        assert new[key] == old[key]
    middle = [*sides_of(load_field(folders[0]))[0].grid().centre, 1]
    np.testing.assert_allclose(*(np.dot(x["matrix"], middle) for x in (new, old)), atol=0.3)
    np.testing.assert_allclose(*(np.array(x["matrix"])[:, :-1] for x in (new, old)), atol=0.1)
    old, new = (dict(np.load(folder / "field.npz")) for folder in folders)
    np.testing.assert_allclose(new["displacement"], old["displacement"], atol=0.5)
    for key in old.keys() - {"displacement", "pullback_version", "conventions"}:
        np.testing.assert_array_equal(new[key], old[key], strict=True)


def test_a_field_warps_other_images_and_labels():
    shift = np.broadcast_to(np.float32([1.25, -1])[:, None, None], (2, 3, 4))
    field, ramp = Field(shift, (3, 4)), np.arange(12).reshape(3, 4)
    expected = [[0, 0, 0, 0], [1.25, 2.25, 3, 0], [5.25, 6.25, 7, 0]]
    np.testing.assert_array_equal(field.apply(ramp * 1.0, fill=0), expected)
    np.testing.assert_array_equal(
        field.apply(np.dstack([ramp * 4] * 6), fill=0)[..., 5], np.multiply(expected, 4)
    )
    labels = field.apply(ramp + 2**60, labels=True)
    np.testing.assert_array_equal(labels[1:, :3] - 2**60, [[1, 2, 3], [5, 6, 7]])
    with pytest.raises(pb.PullbackError, match=r"warps those of shape \(3, 4\)"):
        field.apply(ramp.T)


def test_version_1_of_the_field_file_opens(tmp_path):
    """These entries are what every later release must go on reading."""
    entries = {
        "format": "pullback field",
        "version": 1,
        "displacement": np.float32([[[1, 1]], [[0, 0]]]),
        "moving_shape": [1, 3],
        "fixed_affine": np.eye(3),
        "moving_affine": np.diag([1.0, 2, 1]),
    }
    np.savez(tmp_path / "old.npz", **entries)
    field = load_field(tmp_path / "old.npz")
    np.testing.assert_array_equal(field.apply([[5, 6, 7]]), [[6, 7]])
    np.testing.assert_array_equal(field.apply([[0, 1, 2, 3, 4]], affine=np.eye(3)), [[2, 4]])
    field.save(tmp_path / "new")
    with np.load(tmp_path / "new") as saved:
        np.testing.assert_equal({name: saved[name] for name in entries}, entries)
    np.savez(tmp_path / "later.npz", **entries | {"version": 2})
    with pytest.raises(pb.PullbackError, match=r"later\.npz: its format is version 2"):
        load_field(tmp_path / "later.npz")


def test_the_greatest_integers_do_not_wrap():
    for dtype in np.uint8, np.int32, np.int64, np.uint64:
        top = np.iinfo(dtype).max
        warped = Field(STILL, (9, 9)).apply(np.full((9, 9), top, dtype))
        assert top - top // 2**52 <= warped.min()


def test_an_affine_is_refused_by_a_field_with_no_world():
    with pytest.raises(pb.PullbackError, match="has no world"):
        Field(STILL, [9, 9]).apply(np.eye(9), affine=np.eye(3))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 0}, "version 0"),
        ({"displacement": STILL.T}, r"of shape \(2, \*fixed shape\)"),
        ({"displacement": STILL * 1j}, "real numbers"),
        ({"displacement": STILL[:, :0]}, r"shape \(2, 0, 9\)"),
        ({"moving_shape": [9, -1]}, "moving_shape must be"),
        ({"moving_shape": [9, 9, 9]}, "with 3 spatial axes"),
        ({"moving_affine": np.eye(3)}, "both fixed_affine and moving_affine"),
        ({"fixed_affine": np.eye(4), "moving_affine": np.eye(3)}, "must be 3×3"),
    ],
)
def test_a_field_that_makes_no_sense_is_refused(changes, message, tmp_path):
    entries = {"displacement": STILL, "moving_shape": [9, 9], "version": 1} | changes
    np.savez(tmp_path / "field.npz", format="pullback field", **entries)
    with pytest.raises(pb.PullbackError, match=rf"field\.npz: .*{message}"):
        load_field(tmp_path)


def test_bad_paths_are_explained(tmp_path):
    for use in load_field, Field(STILL, (9, 9)).save:
        with pytest.raises(OSError, match="No such file") as caught:
            use(tmp_path / "absent" / "field.npz")
        assert isinstance(caught.value, pb.PullbackError)
        with pytest.raises(pb.PullbackError, match="must be text or a Path"):
            use(None)
