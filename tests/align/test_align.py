"""Alignment from Python: accuracy, geometry, options and awkward data."""

import itertools

import numpy as np
import pytest
from scipy import ndimage
from skimage import transform

import pullback as pb
from benchmarks.align_pairs import brain, moved, moved_brain, picture
from pullback.align import align
from pullback.align.options import MOST_SMOOTHNESS
from pullback.align.solver import folds

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def small():
    return moved(picture("astronaut", 96), pixels=3, shift=(0.05, -0.03), turn=4)


@pytest.fixture(scope="module")
def template():
    pytest.importorskip("nilearn")
    return brain(2)


@pytest.fixture(scope="module")
def small_brain(template):
    """At 6 mm."""
    return transform.downscale_local_mean(template[0], 3)


def jacobians(displacement):
    """The determinants at each corner of each cell, with no code of ours."""
    rank = len(displacement)
    there = np.indices(displacement.shape[1:]) + displacement[::-1].astype(np.float64)
    ends, found = (slice(-1), slice(1, None)), []
    for corner in itertools.product(ends, repeat=rank):
        edges = [
            np.diff(there, axis=axis + 1)[:, *corner[:axis], :, *corner[axis + 1 :]]
            for axis in range(rank)
        ]
        found.append(np.linalg.det(np.array(edges).T))
    return np.array(found)


def test_a_smooth_warp_is_recovered_despite_a_change_of_brightness():
    pair = moved(picture("camera"), pixels=12)
    result = align(pair.fixed, pair.moving)
    assert np.hypot(*(result.displacement - pair.truth)).mean() <= 0.3
    assert result.warnings == ()


def test_the_mni152_template_is_recovered_with_no_folds(template):
    volume, affine = template
    pair = moved_brain(volume, pixels=12)
    result = align(pair.fixed, pair.moving, fixed_affine=affine, moving_affine=affine)
    assert pair.error(result.displacement) <= 0.14
    assert (result.folded_share, result.warnings) == (0, ())
    assert jacobians(result.displacement).min() > 0


@pytest.mark.parametrize(
    ("name", "motion"),
    [
        ("camera", {"shift": (0.2, -0.2)}),
        ("coins", {"turn": 30, "outside": "constant"}),
        ("gravel", {"zoom": 1.3}),
        ("coffee", {"zoom": 1 / 1.3, "turn": 160}),
        ("chelsea", {"shift": 0.2, "turn": -30, "zoom": 1.3, "pixels": 4, "outside": "mirror"}),
    ],
)
def test_large_motion_is_recovered(name, motion):
    pair = moved(picture(name, 128), **motion)
    result = align(pair.fixed, pair.moving)
    assert pair.error(result.displacement) <= 0.3
    assert result.warnings == ()


@pytest.mark.parametrize(
    "motion", [{"shift": (0.2, 0, -0.1), "turn": (20, -10, 20), "zoom": 1.3}, {"turn": (0, 180, 0)}]
)
def test_large_motion_of_a_volume_is_recovered(small_brain, motion):
    pair = moved_brain(small_brain, **motion)
    assert pair.error(align(pair.fixed, pair.moving, model="affine").displacement) <= 0.3


def test_the_affine_model_gives_its_matrix_and_nothing_else():
    pair = moved(picture("camera", 128), shift=0.1, turn=12, zoom=1.1)
    result = align(pair.fixed, pair.moving, model="affine")
    here = np.indices(pair.fixed.shape)[::-1]
    there = np.tensordot(result.matrix[:2], [*here, np.ones(pair.fixed.shape)], 1)
    np.testing.assert_allclose(result.displacement, there - here, atol=1e-4)
    assert pair.error(result.displacement) <= 0.05


def test_a_repeating_pattern_stays_near():
    tiles = np.tile(picture("gravel")[:24, :24], (5, 5))
    result = align(tiles, np.roll(tiles, 2, axis=1), model="affine")
    np.testing.assert_allclose(result.matrix, [[1, 0, 2], [0, 1, 0], [0, 0, 1]], atol=0.1)


@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize("kind", ["crop", "half"])
def test_sizes_may_differ(kind, swapped):
    whole = picture("astronaut", 160)
    if kind == "crop":
        part, matrix = whole[70:140, 15:105], [[1, 0, 15], [0, 1, 70], [0, 0, 1]]
    else:
        part, matrix = (
            transform.downscale_local_mean(whole, 2),
            [[2, 0, 0.5], [0, 2, 0.5], [0, 0, 1]],
        )
    fixed, moving = (whole, part) if swapped else (part, whole)
    matrix = np.linalg.inv(matrix) if swapped else np.array(matrix)
    result = align(fixed, moving)
    here = np.indices(fixed.shape)[::-1]
    there = np.tensordot(matrix[:2], [*here, np.ones(fixed.shape)], 1)
    inside = ((there.T >= 0) & (np.array(moving.shape[::-1]) - 1 >= there.T)).all(-1).T
    assert np.hypot(*(here + result.displacement - there))[inside].mean() <= 0.2
    assert (result.warped.shape, result.warnings) == (fixed.shape, ())


def test_volumes_meet_in_the_world_whatever_their_spacing(template):
    volume, affine = template
    grids = {}
    for name, steps in {"fixed": (3, 3, 3), "moving": (2, 2, 5)}.items():
        scale = np.diag([*steps, 1.0])
        scale[:3, 3] = (np.array(steps) - 1) / 2
        grids[name] = transform.downscale_local_mean(volume, steps), affine @ scale
    motion = np.eye(4)
    motion[:2, :2], motion[:3, 3] = [[0.96, -0.28], [0.28, 0.96]], (300, -12, 8)
    (fixed, fixed_affine), (moving, moving_affine) = grids.values()
    result = align(fixed, moving, fixed_affine=fixed_affine, moving_affine=motion @ moving_affine)
    here = np.array([*np.indices(fixed.shape), np.ones(fixed.shape)])
    there = np.tensordot(np.linalg.solve(moving_affine, fixed_affine)[:3], here, 1)
    errors = (here[:3] + result.displacement[::-1] - there).T * (4, 4, 10)
    assert np.linalg.norm(errors, axis=-1).T[fixed > 50].mean() <= 2.0  # mm, with slices of 10.


@pytest.mark.parametrize("count", [2, 3])
def test_a_thin_stack_is_aligned(count):
    slices = [picture("gravel")[40 * z : 40 * z + 70, :90] for z in range(count)]
    stack = np.array(slices)
    result = align(stack[:, 3:67, 5:85], stack[:, 5:69, 1:81], steps=15)
    np.testing.assert_allclose(np.median(result.displacement, (1, 2, 3)), [4, -2, 0], atol=0.1)


@pytest.mark.parametrize(
    ("metric", "tones"),
    [
        ("correlation", np.negative),
        ("squares", lambda x: 3 * x + 100),
        ("information", lambda x: np.cos(x / 30)),
    ],
)
def test_each_metric_sees_through_its_change_of_tones(small, metric, tones):
    assert small.error(align(tones(small.fixed), small.moving, metric=metric).displacement) <= 0.4


def test_the_fold_free_model_does_not_fold_where_the_dense_one_does():
    fixed = picture("gravel")[:96, :96]
    moving = fixed.copy()
    moving[30:66, 30:66] = fixed[30:66, 22:58]  # It slides over its neighbours.
    loose, tight = (align(fixed, moving, model=m, smoothness=0.05) for m in ("dense", "fold-free"))
    assert loose.folded_share == pytest.approx(
        (jacobians(loose.displacement).min(0) <= 0).mean(), 0.05
    )
    assert "folded" in loose.warnings[0]
    assert (tight.folded_share, tight.warnings) == (0, ())
    assert jacobians(tight.displacement).min() > 0
    assert np.median(tight.displacement[0, 35:60, 30:55]) == pytest.approx(8, abs=0.2)


@pytest.mark.parametrize("shape", [(24, 30), (10, 12, 14)])
def test_any_field_can_be_unfolded(shape):
    noise = 5 * np.random.default_rng(0).standard_normal((1, len(shape), *shape), np.float32)
    field = folds.unfolded(pb.tensor(noise).split(1, 1), np.ones(len(shape)))
    assert jacobians(pb.cat(field, 1)[0].numpy()).min() > 0


def test_smoothness_and_steps_take_effect(small):
    calls = []
    stiff = align(
        small.fixed, small.moving, smoothness=30, steps=7, progress=lambda *c: calls.append(c)
    )
    loose = align(small.fixed, small.moving, smoothness=0.1, steps=7)
    assert jacobians(stiff.displacement).std() < 0.5 * jacobians(loose.displacement).std()
    assert stiff.losses.shape[1] == 7 < len(calls) <= stiff.losses.size
    assert calls[-1][0] == calls[-1][1]
    assert all(a[0] < b[0] for a, b in itertools.pairwise(calls))


def test_the_callers_modes_change_nothing(small):
    expected = align(small.fixed, small.moving, steps=2).displacement
    with pb.autocast("cpu"), pb.no_grad():
        found = align(small.fixed, small.moving, steps=2).displacement
    np.testing.assert_array_equal(found, expected)


def test_unrelated_images_get_a_warning():
    assert "poor" in align(picture("camera", 128), picture("coins", 128)).warnings[0]


def test_a_speck_of_an_image_gets_a_warning(small):
    result = align(small.fixed, small.moving[40:48, 40:48], model="affine", steps=1)
    assert "too few" in result.warnings[-1]


def test_a_small_mask_is_enough():
    pair, kept = moved(picture("astronaut", 200), turn=25, shift=0.1), np.zeros((200, 200), bool)
    kept[30:75, 70:115] = True
    result = align(pair.fixed, pair.moving, fixed_mask=kept, model="affine")
    assert pair._replace(scored=kept).error(result.displacement) <= 0.1


@pytest.mark.parametrize("side", ["fixed", "moving"])
def test_masks_nan_and_alpha_hide_pixels_alike(small, side):
    image, kept = getattr(small, side), np.ones(small.fixed.shape, bool)
    kept[20:50, 30:70] = False
    spoilt = np.where(kept, image, picture("gravel")[:96, :96])
    ways = [
        {side: image, f"{side}_mask": kept},
        {side: np.where(kept, image, np.nan)},
        {side: np.dstack([spoilt, kept])},
        {side: np.ma.masked_array(spoilt, ~kept)},
    ]
    pair = {"fixed": small.fixed, "moving": small.moving}
    fields = [align(**(pair | way), steps=15).displacement for way in ways]
    assert len({field.tobytes() for field in fields}) == 1
    assert small.error(fields[0]) <= 0.5


def test_scattered_nan_and_hot_pixels_do_no_harm(small):
    draw = np.random.default_rng(0).random(small.fixed.shape)
    pair = small.fixed.copy(), small.moving.copy()
    for image in pair:  # At the same pixels, as on one sensor.
        image[draw < 0.3], image[draw > 0.99], image[50, 50] = np.nan, 6e4, -np.inf
        image[10, 10:14] = 1e30
    assert small.error(align(*pair).displacement) <= 0.3


@pytest.mark.parametrize(("gain", "offset"), [(1e-200, 0), (1e200, 0), (1, 1e9)])
def test_units_do_not_matter(small, gain, offset):
    fixed, moving = (x.astype(np.float64) * gain + offset for x in (small.fixed, small.moving))
    result = align(fixed, moving, steps=15)
    assert small.error(result.displacement) <= 0.3
    assert np.abs((result.warped - offset) / gain * 0.7 + 20 - small.fixed)[small.scored].mean() < 4


def test_a_bright_flat_spot_on_black_does_not_upset_the_similarity():
    fixed = np.zeros((200, 200), np.float32)
    fixed[90:101, 90:101] = 1
    result = align(fixed, np.roll(fixed, 2, axis=1))
    assert 0 < result.similarity_before < result.similarity_after <= 1
    assert result.losses.min() >= -1
    assert np.hypot(*(result.displacement[:, 90:101, 90:101].T - (2, 0)).T).mean() <= 0.3


def test_sparse_beads_are_not_taken_for_hot_pixels():
    beads = np.zeros((160, 160))
    beads[*np.random.default_rng(1).integers(10, 150, (2, 12))] = 1e4
    fixed, moving = (ndimage.gaussian_filter(x, 1.0) for x in (beads, np.roll(beads, 9, 0)))
    assert np.hypot(*(align(fixed, moving).displacement[:, beads > 0].T - (0, 9)).T).max() <= 0.3


def test_each_device_finds_the_field_with_the_same_bits_twice(device, is_software, threads):
    side = 64 if is_software else 256
    pair, fields = moved(picture("gravel")[:side, :side], pixels=4), []
    for count in (1, 3):
        threads(count)
        fields.append(align(pair.fixed, pair.moving, device=device).displacement)
    assert fields[0].tobytes() == fields[1].tobytes()
    assert np.hypot(*(fields[0] - pair.truth)).mean() <= 0.3


def test_each_device_has_every_option_for_volumes(device, is_software, small_brain, threads):
    if is_software:
        pytest.skip("the search for a volume's motion is slow on a software adapter")
    pair, fields = moved_brain(small_brain, pixels=2, turn=5), []
    options = {"model": "fold-free", "metric": "information", "fixed_mask": pair.fixed > 10}
    for count in (1, 3):
        threads(count)
        fields.append(
            align(pair.fixed, pair.moving, steps=10, device=device, **options).displacement
        )
    assert fields[0].tobytes() == fields[1].tobytes()
    assert pair.error(fields[0]) <= 0.6


def test_the_most_smoothness_gives_a_finite_field(small):
    result = align(small.fixed, small.moving, smoothness=MOST_SMOOTHNESS, steps=3)
    assert np.isfinite(result.displacement).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "elastic"}, "model must be one of"),
        ({"metric": "mi"}, "metric must be one of"),
        ({"smoothness": float("nan")}, "smoothness must be"),
        ({"smoothness": 1e30}, "smoothness must be"),
        ({"progress": True}, "progress must be"),
        ({"moving": "moving.png"}, "must be an array; got the path 'moving.png'"),
        ({"moving": [[1, 2], [3]]}, "the moving image cannot be made an array"),
        ({"fixed_affine": [[1, 2], [3]]}, "the affine of the fixed image cannot be made"),
        ({"steps": 0}, "steps must be"),
        ({"steps": 2.5}, "steps must be"),
        ({"moving": np.ones((9, 9, 9))}, "both must be 2-D, or both 3-D"),
        ({"moving": np.ones(9)}, r"the moving image must be \(H, W\)"),
        ({"moving": np.ones((0, 9))}, "no pixels"),
        ({"moving": np.eye(9) * 1j}, "real numbers"),
        ({"moving": np.dstack([np.eye(9), np.zeros((9, 9))])}, "wholly transparent"),
        ({"fixed_mask": np.ones((9, 9))}, "must have the shape of the fixed image"),
        ({"fixed_mask": np.zeros((96, 96))}, "nothing to align"),
        ({"fixed_affine": np.eye(4)}, "must be 3×3"),
        ({"fixed_affine": np.diag([1, 0, 1])}, "invertible"),
    ],
)
def test_bad_arguments_are_explained(small, changes, message):
    with pytest.raises(pb.PullbackError, match=message):
        align(**{"fixed": small.fixed, "moving": small.moving} | changes)
