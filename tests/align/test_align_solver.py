"""What the solver must get right with no options: models, starts, contrasts, borders and noise."""

import json

import numpy as np
import pytest
from scipy import ndimage
from skimage import data, transform

import pullback as pb
from benchmarks.align_pairs import Known, moved, picture
from pullback.align import Field, align, images, load_field, registration
from pullback.align.solver import folds, layers, metrics, pyramid
from pullback.backends import get_device

pytestmark = pytest.mark.slow
SIDE = 96
"""Most pairs have this size, so they share their programs."""


@pytest.fixture(scope="module")
def scene():
    return picture("astronaut", SIDE)


def miss(result, truth, where=...):
    return np.linalg.norm(result.displacement.T - truth, axis=-1).T[where].mean()


@pytest.mark.parametrize(
    ("model", "motion"),
    [("translation", {"shift": (0.25, -0.2)}), ("rigid", {"shift": 0.1, "turn": 130})],
)
def test_a_simple_model_finds_its_motion_and_keeps_its_form(scene, model, motion):
    pair = moved(scene, **motion)
    result = align(pair.fixed, pair.moving, model=model)
    assert pair.error(result.displacement) <= 0.05
    assert result.warnings == ()
    pair = moved(scene, zoom=1.05, turn=2)
    linear = align(pair.fixed, pair.moving, model=model).matrix[:2, :2]
    np.testing.assert_allclose(linear @ linear.T, np.eye(2), atol=1e-12)
    assert (linear[0, 1] == 0) == (model == "translation")


def test_an_initial_transform_replaces_the_search(scene):
    mirror = np.array([[-1, 0, SIDE - 3], [0, 1, 1], [0, 0, 1]])
    first = align(scene, scene[:, ::-1], model="rigid", initial=mirror)
    np.testing.assert_allclose(first.matrix[:2], [[-1, 0, SIDE - 1], [0, 1, 0]], atol=0.02)
    for earlier in first, first.field:
        again = align(scene, scene[:, ::-1], initial=earlier)
        np.testing.assert_allclose(again.displacement, first.displacement, atol=0.1)
    stuck = align(scene, np.rot90(scene, 2), model="rigid", initial="identity")
    assert stuck.matrix[0, 0] > 0
    assert "initial" in stuck.warnings[0]


def test_the_command_reads_each_kind_of_initial_transform(scene, command, tmp_path):
    paths = tmp_path / "fixed.npy", tmp_path / "moving.npy"
    np.save(paths[0], scene)
    np.save(paths[1], scene[:, ::-1])
    mirror = np.array([[-1.0, 0, SIDE - 1], [0, 1, 0], [0, 0, 1]])
    np.savetxt(tmp_path / "matrix.txt", mirror)
    np.savetxt(tmp_path / "matrix.csv", mirror, delimiter=",")
    np.save(tmp_path / "matrix.npy", mirror)
    options = "--model", "affine", "--no-report", "--export", "itk-affine"
    starts = "matrix.txt", "matrix.csv", "matrix.npy", "0", "0/field.npz", "0/affine_itk.tfm"
    for number, name in enumerate(starts):
        out = tmp_path / str(number)
        assert not command("align", *paths, *options, "--out", out, "--initial", tmp_path / name)[0]
        summary = json.loads((out / "summary.json").read_text())
        np.testing.assert_allclose(summary["matrix"], mirror, atol=0.02)
    np.savetxt(tmp_path / "matrix.txt", np.eye(4))
    for name, message in ("matrix.txt", "must be 3×3"), ("absent.txt", "cannot read"):
        assert message in command("align", *paths, "--out", out, "--initial", tmp_path / name)[0]


def rippled(image, pixels, period):
    """Bent so far and so often that no matrix, and no coarse copy, leads to the answer."""
    here = np.indices(image.shape, np.float32)
    truth = pixels * np.sin(np.roll(here, 1, 0)[::-1] * (2 * np.pi / period))
    fixed = ndimage.map_coordinates(image, here + truth[::-1], mode="nearest")
    return Known(fixed, image, truth, ndimage.binary_erosion(np.ones(image.shape), iterations=8))


def test_an_initial_field_is_kept_and_refined(command, tmp_path):
    pair = rippled(picture("gravel")[:SIDE, :SIDE], 6, 40)
    assert pair.error(align(pair.fixed, pair.moving).displacement) > 2
    rough = Field(pair.truth * 0.9 + 0.5, pair.moving.shape)
    result = align(pair.fixed, pair.moving, initial=rough)
    assert pair.error(result.displacement) <= 0.3 < 0.7 < pair.error(rough.displacement)
    paths = tmp_path / "fixed.npy", tmp_path / "moving.npy"
    for path, image in zip(paths, pair, strict=False):
        np.save(path, image)
    rough.save(tmp_path / "field.npz")
    options = "--no-report", "--export", "itk"
    for name, start in ("a", "field.npz"), ("b", "a"), ("c", "a/field_itk.nii"):
        out = tmp_path / name
        assert not command("align", *paths, *options, "--out", out, "--initial", tmp_path / start)[
            0
        ]
        assert pair.error(load_field(out).displacement) <= 0.3
    assert np.shape(json.loads((out / "summary.json").read_text())["initial"]) == (3, 3)
    for wrong, message in (pair.truth[:, 1:], "does not lie on"), (pair.truth * np.nan, "NaN"):
        with pytest.raises(pb.PullbackError, match=message):
            align(pair.fixed, pair.moving, initial=Field(wrong, pair.moving.shape))


def test_an_initial_field_may_lie_on_another_grid_of_the_world():
    """Both volumes are then stored another way round, and the fixed one is cropped."""
    volume = ndimage.gaussian_filter(np.random.default_rng(0).random((26, 24, 24)), 1.5)
    pair, affine = rippled(volume, 3, 24), np.diag([2.0, 3, 2.5, 1])
    earlier = Field(pair.truth, volume.shape, fixed_affine=affine, moving_affine=affine)
    turn = np.array([[0, 0, -1, 23], [0, 1, 0, 0], [1, 0, 0, 0], [0, 0, 0, 1]])
    fixed, moving = pair.fixed[23::-1].T, pair.moving[23::-1].T
    places = {"fixed_affine": affine @ turn, "moving_affine": affine @ turn}
    result = align(fixed, moving, initial=earlier, smoothness=1e6, **places)
    points = np.random.default_rng(0).uniform(6, 18, (20, 3)) * (2, 3, 2.5)
    np.testing.assert_allclose(
        result.field.map_points(points), earlier.map_points(points), atol=0.1
    )


@pytest.mark.parametrize("metric", ["auto", "squares", "information", "self-similarity"])
def test_an_image_stays_still_on_itself(scene, metric):
    assert np.abs(align(scene, scene, metric=metric).displacement).max() <= 2e-3


def test_a_volume_stays_still_on_itself():
    volume = ndimage.gaussian_filter(np.random.default_rng(0).random((24, 24, 24)), 1.5)
    assert np.abs(align(volume, volume).displacement).max() <= 2e-3


@pytest.mark.parametrize(
    ("square", "shift"),
    [(8, (2, 0)), (8, (2, 2)), (5, (0, -2)), (12, (3, 1)), (4, (2, 0)), (4, (1, -2)), (3, (2, 0))],
)
def test_a_checkerboard_keeps_black_on_black(square, shift):
    y, x = np.indices((192, 192))
    fixed, moving = (((x - dx) // square + (y - dy) // square) % 2 for dx, dy in ((0, 0), shift))
    assert miss(align(fixed, moving), shift) <= 0.1


@pytest.mark.parametrize("model", ["translation", "affine", "fold-free"])
def test_noise_does_not_draw_a_soft_scene_to_half_pixels(model):
    rng = np.random.default_rng(0)
    soft = ndimage.gaussian_filter(rng.random((128, 128)), 8)
    soft = 100 + 30 * (soft - soft.min()) / np.ptp(soft)
    result = align(*(soft + rng.normal(0, 1.4, soft.shape) for _ in range(2)), model=model)
    assert miss(result, 0) <= 0.4
    assert result.warnings == ()


@pytest.mark.parametrize("model", ["translation", "affine", "fold-free"])
@pytest.mark.parametrize(("outside", "noise"), [(0, 1), (-32768, 0)])
def test_a_field_of_view_that_stays_put_is_masked(model, outside, noise):
    retina, rng = picture("retina", 320), np.random.default_rng(0)
    radius = np.hypot(*np.indices((192, 192)) - 95.5)
    fixed, moving = (
        np.where(radius < 92, retina[64:256, left : left + 192], outside)
        + rng.normal(0, noise / 2, radius.shape)
        for left in (70, 55)
    )
    assert miss(align(fixed, moving, model=model), (15, 0), radius < 70) <= 0.3


def test_padding_is_masked_even_where_the_images_do_not_share_it(scene):
    y, x = np.indices(scene.shape)
    padded = np.where(np.hypot(x - 48, y - 48) < 44, scene, -32768)
    layer = registration.Pair(*(images.from_array(x, "x") for x in (padded, scene)), device="cpu")
    np.testing.assert_array_equal(layer.layers[0].valid[0, 0].numpy() > 0, padded >= 0)


def test_two_channels_end_no_worse_than_their_matrix():
    red, _, blue = transform.resize(data.astronaut(), (192, 192)).T * 255
    pair = moved(red, turn=5, shift=0.03)._replace(moving=blue)
    rough, fine = (align(pair.fixed, pair.moving, model=x) for x in ("affine", "fold-free"))
    assert pair.error(fine.displacement) <= pair.error(rough.displacement) + 0.1
    assert fine.smoothness > 1
    assert fine.warnings == ()


@pytest.mark.parametrize(("tones", "smoothness"), [(np.positive, 1), (np.negative, 4), (np.abs, 4)])
def test_one_contrast_keeps_the_loosest_field_that_helps(scene, tones, smoothness, monkeypatch):
    """As for a small brain in a wide view, whose first levels a stiffer field fits a bit better."""
    match = pyramid.Pyramid.match

    def scored(*arguments):
        found, trial = match(*arguments), np.array([0.47, 0.5, 0.48, 0.45, 0.44])
        return found._replace(agreement=trial * found.possible) if found.signed.size == 5 else found

    monkeypatch.setattr(pyramid.Pyramid, "match", scored)
    assert align(scene, tones(scene - scene.mean())).smoothness == smoothness


@pytest.mark.parametrize("metric", ["information", "self-similarity"])
def test_the_metrics_for_two_contrasts_find_a_field_on_each_device(scene, metric, device):
    pair = moved(scene, pixels=3)
    tones = np.abs(pair.fixed - pair.fixed.mean())
    result = align(tones, pair.moving, metric=metric, smoothness=4, device=device)
    assert pair.error(result.displacement) <= 0.5


def test_tones_that_no_window_can_follow_are_matched_by_information():
    pair, shares = moved(picture("chelsea", 192)[:, :192], pixels=5, turn=6, noise=2), []
    tones = np.cos(pair.fixed / 7)
    result = align(tones, pair.moving, progress=lambda done, total: shares.append(done / total))
    assert (result.metric, result.contrast, max(shares)) == ("information", "mixed", 1)
    other = align(tones, pair.moving, metric="correlation")
    assert pair.error(result.displacement) <= 0.4 < pair.error(other.displacement)
    assert result.losses.shape == other.losses.shape


@pytest.mark.parametrize("shape", [(14, 15), (13, 12, 14)])
def test_the_slope_of_self_similarity_is_that_of_its_loss(shape):
    """But for the edges, and the image's mean contrast, which it holds still."""
    rng = np.random.default_rng(0)
    fixed, warped = (pb.tensor(rng.random((1, 1, *shape))) for _ in range(2))
    weight, tones = pb.tensor(rng.random(fixed.shape)), metrics.Tones(pb.zeros(()), pb.zeros(()))
    found = metrics.self_similarity(fixed, warped.requires_grad_(), weight, tones)
    found.loss.sum().backward()
    inner = (0, 0, *(slice(5, -5),) * len(shape))
    expected = warped.grad.numpy()[inner] * fixed.numel()
    np.testing.assert_allclose(
        found.slope.detach().numpy()[inner], expected, atol=0.02 * np.ptp(expected)
    )


def test_self_similarity_sees_through_any_change_of_tones(scene):
    pair = moved(scene, pixels=3, turn=4)
    result = align(np.cos(pair.fixed / 30), pair.moving, metric="self-similarity")
    assert pair.error(result.displacement) <= 0.5
    assert (result.metric, result.contrast) == ("self-similarity", "mixed")


@pytest.mark.parametrize("shape", [(24, 30), (10, 12, 14), (2, 9, 9)])
def test_no_kind_of_difference_finds_a_fold(shape):
    noise = 3 * np.random.default_rng(1).standard_normal((1, len(shape), *shape), np.float32)
    field = pb.cat(folds.unfolded(pb.tensor(noise).split(1, 1), np.ones(len(shape))), 1)[0].numpy()
    central = np.array([np.gradient(x) for x in np.indices(shape) + field[::-1]])
    assert np.linalg.det(central.T).min() > 0


def test_a_wide_fold_is_mended_where_it_is():
    """A block slides 12 pixels over its neighbours."""
    field = np.zeros((1, 2, 96, 128), np.float32)
    field[0, 0, 30:66, 40:80] = 12
    mended = pb.cat(folds.unfolded(pb.tensor(field).split(1, 1), np.ones(2)), 1).numpy()
    assert np.diff(mended[0, 0], axis=1).min() > -1
    assert np.abs(mended - field)[..., :55].max() < 0.01


def test_a_warning_names_what_to_try(scene):
    pair = moved(scene, turn=12, zoom=1.2)
    assert "--model affine" in align(pair.fixed, pair.moving, model="translation").warnings[0]
    assert "mirrored" in align(scene, scene[::-1]).warnings[0]


def test_shot_noise_hides_no_large_motion_and_brings_no_warning():
    pair, rng = (
        moved(picture("cell", 192)[:192, :192], turn=8, shift=0.05),
        np.random.default_rng(0),
    )
    result = align(*(rng.poisson(x * 100 / x.max()) for x in pair[:2]), model="rigid")
    assert pair.error(result.displacement) <= 1
    assert result.warnings == ()


def test_a_new_size_traces_only_its_finest_level(monkeypatch):
    gravel, shapes, jit = picture("gravel"), [], pb.jit
    align(gravel[:150, :160], gravel[2:152, :160])

    def spied(function):
        jitted = jit(function)
        return lambda *given: shapes.append(function.__name__) or jitted(*given)

    monkeypatch.setattr(pb, "jit", spied)
    align(gravel[:141, :153], gravel[2:147, :150], steps=1)
    assert 0 < len(set(shapes)) <= 10
    assert shapes.count("_step") == 1


def test_a_pair_that_cannot_fit_is_refused_at_once(monkeypatch):
    monkeypatch.setattr(pb, "available_memory", lambda device: 2 * 10**9)
    volume = np.broadcast_to(np.uint8(0), (400, 400, 400))
    with pytest.raises(pb.PullbackError, match=r"needs about 10\.\d GB on cpu, which has 2.0 GB"):
        align(volume, volume)


@pytest.mark.parametrize("metric", ["auto", "self-similarity"])
def test_a_large_volume_takes_no_more_memory_than_was_reckoned(monkeypatch, metric):
    memory, held = get_device("cpu").memory, []
    monkeypatch.setattr(layers, "MANY_PIXELS", 0)
    monkeypatch.setattr("pullback.backends.allocator._SHARED_SCRATCH", 1 << 20)
    volume = ndimage.gaussian_filter(np.random.default_rng(0).random((80, 80, 80), np.float32), 2)
    pb.empty_cache()
    before = memory.reserved_bytes
    align(
        volume,
        np.roll(volume, 1, 0),
        metric=metric,
        steps=6,
        initial="identity",
        progress=lambda *_: held.append(memory.reserved_bytes - before),
    )
    assert held[-1] <= volume.size * registration.SOLVING_BYTES[3]
