"""How a field samples images: interpolation, labels, holes and the fill."""

import nibabel
import numpy as np
import pytest
import tifffile
from scipy import ndimage
from skimage import data

import pullback as pb
from pullback.align import Field, resampling
from pullback.align.content import looks_like_labels
from pullback.align.images import from_array


def noise(*shape, low=0, high=1):
    return np.random.default_rng(0).uniform(low, high, shape)


def shifted(shape, *shift, **geometry):
    vectors = np.reshape(shift, (-1, *(1,) * len(shape))) * np.ones(shape, np.float32)
    return Field(vectors, shape, **geometry)


def wobbly(shape):
    """A field, the indices that it reads, and which of those are inside."""
    field = Field(noise(len(shape), *shape, low=-2, high=2), shape)
    indices = np.indices(shape) + field.displacement[::-1]
    return field, indices, ((indices.T >= -0.5) & (np.array(shape) - 0.5 > indices.T)).all(-1).T


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i8", "f2", "f4", "f8"])
def test_each_dtype_is_blended_as_scipy_does(device, dtype):
    field, indices, inside = wobbly((6, 9, 7))
    top = 100 if dtype[1] == "1" else 30000
    image = np.asfortranarray(noise(6, 9, 7, low=0 if "u" in dtype else -top, high=top), dtype)
    expected = np.where(inside, ndimage.map_coordinates(image * 1.0 if "f" not in dtype else
                        image.astype(float), indices, float, 1, "nearest"), 7)  # fmt: skip
    found = field.apply(image, fill=7, device=device)
    assert found.dtype == dtype
    np.testing.assert_allclose(found, expected, atol=0.53, rtol=1e-3 * (dtype == "f2"))


@pytest.mark.parametrize("shape", [(20, 17), (5, 9, 7)])
def test_cubic_is_scipys_spline(device, shape, monkeypatch):
    monkeypatch.setattr(resampling, "_MOST_POINTS", 200)
    (field, indices, inside), image = wobbly(shape), noise(*shape).astype(np.float32)
    expected = ndimage.map_coordinates(image, indices, float, 3, "mirror") * inside
    found = field.apply(image, interpolation="cubic", fill=0, device=device)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_cubic_overshoot_does_not_wrap():
    step = np.tile(np.uint8([0, 0, 0, 0, 255, 255, 255, 255]), (4, 1))
    found = shifted((4, 8), 0.4, 0).apply(step, interpolation="cubic")[0]
    assert (found[2], found[4]) == (0, 255)


@pytest.mark.parametrize("values", [np.uint8([0, 10, 200]), np.float32([0, -3, 1e9]),
                                    np.int64([0, 2**60, 2**60 + 1]),
                                    np.uint8([[0, 0, 0], [255, 0, 9], [0, 255, 9]])])  # fmt: skip
def test_neighbours_vote_for_labels(device, values):
    field, indices, inside = wobbly((6, 9, 7))
    codes = noise(6, 9, 7, high=3).astype(int)
    votes = [ndimage.map_coordinates(codes == n, indices, float, 1, "nearest") for n in range(3)]
    found = field.apply(values[codes], labels=True, device=device)
    np.testing.assert_array_equal(found, values[np.argmax(votes, 0) * inside], strict=True)


@pytest.mark.parametrize("interpolation", ["linear", "cubic"])
@pytest.mark.parametrize("shift", [0, 0.3])
def test_holes_neither_spread_nor_darken(device, shift, interpolation):
    image = np.pad(np.full((4, 4, 4), 5, np.float32), 3, constant_values=np.nan)
    image[0, 0, 0] = np.inf
    field = shifted(image.shape, shift, -shift, shift)
    np.testing.assert_allclose(
        field.apply(image, interpolation=interpolation, device=device), image, rtol=1e-6
    )


@pytest.mark.parametrize(("background", "body"), [(-1000, 40), (100, 3000), (240, 90)])
def test_the_fill_is_the_background(background, body):
    """A CT's air, a camera's offset and a slide's glass, with the body across one edge."""
    image = background + noise(40, 40, low=-5, high=5)
    image[10:, 8:32] = body
    found = shifted((40, 40), 5, 0).apply(image.astype(np.int16))
    np.testing.assert_allclose(found[:, -5:], background, atol=3)


def test_the_fill_of_a_cropped_and_padded_ct_is_air():
    image = noise(40, 40, low=-100, high=100)
    image[10:30, 10:20] = noise(20, 10, low=-1010, high=-990)
    image[:6, :6] = -2048
    np.testing.assert_allclose(shifted((40, 40), 5, 0).apply(image)[:, -5:], -1000, atol=5)


def test_a_fill_that_does_not_fit_is_refused():
    for fill in -1, 0.5, np.nan, "red":
        with pytest.raises(pb.PullbackError, match="fill must fit the uint8"):
            shifted((4, 4), 1, 0).apply(np.eye(4, dtype=np.uint8), fill=fill)


def test_a_fill_outside_the_scaled_range_is_written_as_it_is(command, tmp_path):
    stored = nibabel.Nifti1Image(noise(6, 7, 8, high=255).astype(np.uint8), np.eye(4))
    stored.header.set_slope_inter(0.5, 300)
    stored.to_filename(path := tmp_path / "a.nii")
    shifted((6, 7, 8), 2, 0, 0).save(tmp_path / "field.npz")
    for fill, dtype in (0, np.float32), (310.5, np.uint8):
        assert command("apply", tmp_path, path, "--fill", fill, "--force")[0] == 0
        found = nibabel.load(tmp_path / "a_warped.nii.gz")
        expected = np.dstack([nibabel.load(path).get_fdata()[..., 2:], np.full((6, 7, 2), fill)])
        np.testing.assert_array_equal(found.get_fdata(), expected)
        assert found.get_data_dtype() == dtype


def test_labels_are_told_from_pictures(command, tmp_path):
    for name in "camera", "moon", "cell", "coins", "clock", "text":
        assert not looks_like_labels(from_array(getattr(data, name)(), name))
    assert not looks_like_labels(from_array(np.random.default_rng(0).poisson(0.3, (99, 99)), "dim"))
    regions = ndimage.label(ndimage.gaussian_filter(noise(200, 200), 3) > 0.52)[0]
    assert regions.max() > 20
    assert looks_like_labels(from_array(regions.astype(np.float32), "regions"))
    np.save(path := tmp_path / "mask.npy", np.uint8(regions > 0) * 10)
    shifted((200, 200), 0.4, 0.3).save(tmp_path / "field.npz")
    for options, count in ((), 2), (("--interpolation", "linear"), 11):
        printed = command("apply", tmp_path, path, "--force", *options)[1]
        assert len(np.unique(np.load(tmp_path / "mask_warped.npy"))) == count
        assert ("looks like labels" in printed.err) == (count == 2)


@pytest.mark.parametrize("is_calibrated", [True, False])
def test_a_field_from_thumbnails_warps_the_original(command, is_calibrated, tmp_path):
    original, affine = (
        noise(32, 48).astype(np.float32),
        np.array([[0, 4e-3, 0], [4e-3, 0, 0], [0, 0, 1]]),
    )
    microns = {"imagej": True, "resolution": (1, 1), "metadata": {"unit": "um"}}
    tifffile.imwrite(path := tmp_path / "a.tif", original, **microns if is_calibrated else {})
    geometry = {"fixed_affine": affine, "moving_affine": affine} if is_calibrated else {}
    stretch = np.stack([np.indices((8, 12))[1] + 0.5, np.ones((8, 12))])
    Field(stretch, (8, 12), **geometry).save(tmp_path / "field.npz")
    assert command("apply", tmp_path, path, "--like", path)[0] == 0
    found = tifffile.imread(tmp_path / "a_warped.tif")
    assert found.shape == original.shape
    np.testing.assert_allclose(
        found[:-4, :24], (original[4:, ::2] + original[4:, 1::2]) / 2, atol=1e-4
    )
