"""Inverses, compositions, points and ITK's transform files."""

import csv

import nibabel
import numpy as np
import PIL.Image
import pytest
from scipy import ndimage

import pullback as pb
from pullback.align import Field, load_field
from pullback.align.field import between, from_matrix
from pullback.align.io.formats import read_image
from pullback.align.io.transforms import read_matrix

FIXED = np.array([[0, -1.6, 1.8, 30], [1, 0, 0, -20], [0, 1.2, 2.4, 5], [0, 0, 0, 1]])
MOVING = np.array([[0, 2, 0, 1], [0, 0, -1.5, 4], [-2, 0, 0, 60], [0, 0, 0, 1]])


@pytest.fixture
def itk():
    return pytest.importorskip("SimpleITK")


def smooth(*shape, seed=0):
    """Noise with a variance of 1, in blobs, for each entry of the first axis."""
    values = np.random.default_rng(seed).normal(size=shape)
    values = ndimage.gaussian_filter(values, (0, *[4] * (len(shape) - 1)), mode="wrap")
    return (values / values.std()).astype(np.float32)


def bent(shape, seed=0, **geometry):
    """A turn of 20° about the middle, a stretch, and bends that nearly fold."""
    rank, linear = len(shape), np.eye(len(shape))
    linear[:2, :2] = [[1.03, -0.38], [0.34, 0.94]]
    centred = (np.indices(shape)[::-1].T - np.array(shape[::-1]) / 2) @ (linear - np.eye(rank)).T
    field = Field(centred.T + 1.3 * smooth(rank, *shape, seed=seed), shape, **geometry)
    assert 0 < np.abs(field.jacobian()).min() < 0.5 * np.abs(field.jacobian()).mean()
    return field


def scattered(shape):
    return np.random.default_rng(0).uniform(0, np.array(shape[::-1]) - 1, (300, len(shape)))


@pytest.mark.parametrize("shape", [(50, 60), (20, 24, 28)])
def test_the_inverse_undoes_the_field(device, shape, tmp_path):
    field, points = bent(shape), scattered(shape)
    inverse = field.inverse(device=device)
    pixels = np.indices(shape)[::-1].reshape(len(shape), -1).T
    there = pixels + inverse.displacement.reshape(len(shape), -1).T
    np.testing.assert_allclose(field.map_points(there), pixels, atol=2e-3)
    np.testing.assert_allclose(inverse.map_points(field.map_points(points)), points, atol=0.02)
    assert inverse.inverse() is field
    inverse.save(tmp_path / "inverse.npz")
    saved = load_field(tmp_path / "inverse.npz")
    np.testing.assert_array_equal(saved.map_points(points), inverse.map_points(points))
    assert np.abs(inverse.then(field, device=device).displacement).max() < 0.05


def test_points_follow_the_displacement_in_the_world():
    field, points = (
        bent((20, 24, 28), fixed_affine=FIXED, moving_affine=MOVING),
        scattered((20, 24, 28)),
    )
    moves = [ndimage.map_coordinates(part, points.T[::-1], order=1) for part in field.displacement]
    here = nibabel.affines.apply_affine(FIXED, points[:, ::-1])
    there = nibabel.affines.apply_affine(MOVING, (points + np.transpose(moves))[:, ::-1])
    np.testing.assert_allclose(field.map_points(here), there, atol=1e-3)
    np.testing.assert_allclose(field.inverse().map_points(there), here, atol=0.05)
    assert np.isnan(field.map_points([[np.nan, 0, 0]])).all()
    with pytest.raises(pb.PullbackError, match=r"shape \(n, 3\)"):
        field.map_points([1, 2, 3])


def test_a_composition_resamples_once(device):
    first, second = bent((50, 60)), bent((50, 60), seed=3)
    points, both = np.indices((50, 60))[::-1].reshape(2, -1).T, first.then(second, device=device)
    expected = first.map_points(second.map_points(points))
    np.testing.assert_allclose(both.map_points(points), expected, atol=1e-3)
    there, back = (Field(np.full((2, 50, 60), x), (50, 60)) for x in (0.5, -0.5))
    image = np.random.default_rng(0).random((50, 60))
    np.testing.assert_allclose(there.then(back).apply(image), image, atol=1e-6)
    with pytest.raises(pb.PullbackError, match="first field's fixed image"):
        first.then(Field(np.zeros((2, 9, 9)), (9, 9)))


def test_the_jacobian_is_numpys(device):
    field = bent((20, 24, 28), fixed_affine=FIXED, moving_affine=MOVING)
    slopes = np.array([np.gradient(part)[::-1] for part in field.displacement]).T + np.eye(3)
    expected = np.linalg.det(slopes).T * np.linalg.det(MOVING) / np.linalg.det(FIXED)
    np.testing.assert_allclose(field.jacobian(device=device), expected, atol=1e-4)


def scan(path, shape, affine, seed=0, **forms):
    stored = nibabel.Nifti1Image(smooth(1, *shape, seed=seed)[0], affine)
    if "qform" in forms:
        stored.set_qform(forms["qform"], 1)
    if "codes" in forms:
        stored = nibabel.Nifti1Image(stored.dataobj, None)
        stored.header.set_zooms((1, 2, 3))
    stored.to_filename(path)
    return path


def resampled_by_itk(itk, source, target, transform):
    if transform.suffix in (".tfm", ".mat"):
        motion = itk.ReadTransform(transform)
    else:
        motion = itk.DisplacementFieldTransform(itk.ReadImage(transform, itk.sitkVectorFloat64))
    result = itk.Resample(itk.ReadImage(source), itk.ReadImage(target), motion)
    return itk.GetArrayFromImage(result)


CORONAL = np.array([[1, 0, 0, 3], [0, 0, 4, 5], [0, 1.5, 0, 7], [0, 0, 0, 1]])
SCANS = {
    "oblique": ((20, 24, 28), FIXED, MOVING, {}),
    "forms that disagree": ((20, 24, 28), FIXED, MOVING, {"qform": MOVING + np.eye(4, k=3) * 14}),
    "no forms": ((20, 24, 28), FIXED, MOVING, {"codes": 0}),
    "a slice in j": ((50, 1, 60), FIXED, FIXED, {}),
    "a coronal slice in k": ((50, 60, 1), CORONAL, CORONAL, {}),
    "two axes": ((50, 60), np.diag([-1, 2, 1, 1]), np.eye(4), {}),
}


@pytest.mark.parametrize("name", ["field.nii.gz", "field.mha", "matrix.tfm", "matrix.mat"])
@pytest.mark.parametrize("kind", [*SCANS, "pictures"])
def test_itk_transforms_go_both_ways_in_simpleitk_and_back(command, itk, kind, name, tmp_path):
    if kind == "pictures":
        paths = tmp_path / "f.png", tmp_path / "m.png"
        for path, pixels in zip(paths, smooth(2, 50, 60), strict=True):
            PIL.Image.fromarray(np.uint8(pixels * 20 + 128)).save(path)
    else:
        shape, fixed, moving, forms = SCANS[kind]
        paths = (scan(tmp_path / "f.nii", shape, fixed, **forms),
                 scan(tmp_path / "m.nii", shape, moving, 1, **forms))  # fmt: skip
    images = [read_image(path) for path in paths]
    if name.startswith("field"):
        field = between(*images, bent(images[0].shape).displacement)
    else:
        matrix = np.eye(images[0].rank + 1)
        matrix[0, 1], matrix[1, -1] = 0.13, 1.71
        field = from_matrix(*images, matrix)
    field.save(tmp_path / "field.npz")
    out, ours, back = tmp_path / name, *(path.with_stem(f"{path.stem}2") for path in paths)
    for (target, source), options in (paths, ()), (paths[::-1], ("--inverse",)):
        assert command("convert", tmp_path, "--out", out, "--force", *options)[0] == 0
        applied = "--fill", 0, "--force", "--out"
        assert command("apply", tmp_path, source, *options, *applied, ours)[0] == 0
        assert command("apply", out, source, "--like", target, *applied, back)[0] == 0
        expected = itk.GetArrayFromImage(itk.ReadImage(ours)).astype(float)
        assert (expected != 0).mean() > 0.5
        for found in (
            resampled_by_itk(itk, source, target, out),
            itk.GetArrayFromImage(itk.ReadImage(back)),
        ):
            assert (np.abs(found - expected) > (1 if kind == "pictures" else 1e-3)).mean() < 1e-3


@pytest.mark.parametrize("name", ["motion.tfm", "motion.mat", "motion.h5"])
def test_an_itk_matrix_is_read_into_ras(command, itk, name, tmp_path):
    motion = itk.Euler3DTransform((3, -4, 5), 0.1, -0.2, 0.3, (7, 8, -9))
    itk.WriteTransform(motion, path := tmp_path / name)
    found = read_matrix(path, is_anatomical=True) @ (10, 20, 30, 1)
    np.testing.assert_allclose(found[:3] * (-1, -1, 1), motion.TransformPoint((-10, -20, 30)))
    (points := tmp_path / "a.csv").write_text("x,y,z\n-100,120,-90\n")
    assert command("apply", path, points, "--inverse", "--coordinates", "lps")[0] == 0
    found = np.loadtxt(tmp_path / "a_warped.csv", delimiter=",", skiprows=1)
    np.testing.assert_allclose(found, motion.TransformPoint((-100, 120, -90)), atol=1e-3)


def test_a_matrix_then_a_spline_act_as_itks_composite(command, itk, tmp_path):
    fixed = scan(tmp_path / "f.nii", (20, 24, 28), FIXED)
    moving = scan(tmp_path / "m.nii", (40, 44, 48), FIXED - np.eye(4, k=3) * 9, 1)
    matrix = itk.Euler3DTransform((3, -4, 5), 0.1, -0.2, 0.1, (2, -9, 9))
    spline = itk.BSplineTransformInitializer(itk.ReadImage(fixed), (2, 2, 2))
    spline.SetParameters(np.random.default_rng(0).normal(0, 2, 375).tolist())
    itk.WriteTransform(matrix, first := tmp_path / "a.mat")
    itk.WriteTransform(spline, second := tmp_path / "b.tfm")
    assert command("apply", first, moving, "--then", second, "--like", fixed, "--fill", 0)[0] == 0
    both = itk.CompositeTransform([matrix, spline])
    expected = itk.GetArrayFromImage(
        itk.Resample(itk.ReadImage(moving), itk.ReadImage(fixed), both)
    )
    assert (expected != 0).mean() > 0.5
    np.testing.assert_allclose(
        read_image(tmp_path / "m_warped.nii.gz").pixels.T, expected, atol=1e-3
    )


def test_the_tools_chain_and_refuse(command, itk, tmp_path):
    first, second = bent((50, 60)), bent((50, 60), seed=3)
    first.save(a := tmp_path / "a.npz")
    second.save(b := tmp_path / "b.npz")
    assert command("convert", a, "--then", b, "--out", tmp_path / "c.npz")[0] == 0
    both = first.then(second)
    np.testing.assert_array_equal(load_field(tmp_path / "c.npz").displacement, both.displacement)
    assert command("jacobian", a, "--log", "--out", tmp_path / "j.tif")[0] == 0
    np.testing.assert_array_equal(read_image(tmp_path / "j.tif").pixels, np.log(first.jacobian()))
    assert "from a matrix" in command("convert", a, "--out", tmp_path / "a.tfm")[0]
    assert "is an input" in command("convert", a, "--inverse", "--out", a, "--force")[0]
    scan(path := tmp_path / "scan.nii", (9, 9, 9), FIXED)
    assert "not a field" in command("apply", path, path)[0]


@pytest.fixture
def moved_points(command, tmp_path):
    """Runs a file through a field whose moving image is shifted by (2.5, -1)."""
    Field(np.float32([2.5, -1])[:, None, None] * np.ones((50, 60)), (50, 60)).save(
        tmp_path / "field.npz"
    )

    def run(data, *options):
        (tmp_path / "a.csv").write_bytes(data)
        status, _ = command("apply", tmp_path, tmp_path / "a.csv", "--force", *options)
        return status or (tmp_path / "a_warped.csv").read_bytes().replace(b"\r\n", b"\n")

    return run


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (b" ,X,Y\n1,10,20\n", b" ,X,Y\n1,7.5,21\n"),
        (b'\xef\xbb\xbfy,name,x\r\n20,"a, b",10\r\n\r\n', b'y,name,x\n21,"a, b",7.5\n\n'),
        (
            b"Landmarks\nx;y;note\n10,25;20;caf\xe9\n;;\n",
            b"Landmarks\nx;y;note\n7,75;21;caf\xe9\n;;\n",
        ),
        (b"x (px)\ty (px)\n1e1\t 20\n", b"x (px)\ty (px)\n7.5\t21\n"),
        (b"index,axis-0,axis-1\n0,20,10\n", b"index,axis-0,axis-1\n0,21,7.5\n"),
        (b"10 20\n11 20\n", b"7.5 21\n8.5 21\n"),
        (b"x,y,a,b\n10,20,=1+1,-3\n", b"x,y,a,b\n7.5,21,'=1+1,-3\n"),
    ],
)
def test_points_move_as_their_image_does(moved_points, given, expected):
    assert moved_points(given) == expected


def test_points_go_back_with_the_inverse(moved_points):
    rows = csv.reader(moved_points(b"x,y\n10,20\n", "--inverse").decode().splitlines())
    assert list(rows) == [["x", "y"], ["12.5", "19"]]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (b"a,b\n1,2\n", "headings with x, y"),
        (b"1,10,20\n", "headings with x, y"),
        (b"x,y\n10,20\n11,\n", "line 3 has ''"),
        (b"x;y\n1.5;1,234\n", "line 2 has '1,234'"),
        (b"x,y\n10,5,20,5\n", "more cells"),
        (b"name,x,y\na,10,20\nb,11,5\nTotal,21,25\n", "line 4 is a summary"),
        (b"x,y,x\n1,2,3\n", "two columns"),
        (b"x,y\n", "no points"),
        (b"x,y\n-400,900\n", "--coordinates"),
        ("x,y\n1,2\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_points_that_are_unclear_are_refused(moved_points, given, cause):
    assert cause in moved_points(given)
