"""The ops on boxes and deformable convolution: properties, hostile values and errors."""

import math

import numpy as np
import pytest
import torch

import pullback as pb
from cases import regions as reference
from cases.regions import random_boxes
from foreign import compiling_device
from pullback import ir
from pullback.backends import get_device
from pullback.errors import AutodiffError, DTypeError, OptionError, ShapeError
from table import assert_close, bits

NAN, INF = math.nan, math.inf
both_poolings = pytest.mark.parametrize("function", [pb.roi_align, pb.roi_pool])


def floats(device, *arrays):
    return [pb.tensor(np.asarray(x, np.float32), device=device) for x in arrays]


def doubles(*tensors):
    return [torch.tensor(x.numpy()).double() for x in tensors]


def with_gradient(function, x, boxes, *options, seed=None):
    """The result, and the gradient for a seed of ones or one made by `seed(shape)`."""
    out = function(x.requires_grad_(), boxes, *options)
    dout = np.float32((seed or np.ones)(tuple(out.shape)))
    if isinstance(x, torch.Tensor):
        (dx,) = torch.autograd.grad(out, x, torch.tensor(dout).double())
    else:
        (dx,) = pb.grad(out, [x], pb.tensor(dout, device=x.device))
    return out.detach().numpy(), dx.numpy()


def noise(shape):
    return np.random.default_rng(0).normal(size=shape)


def check_pooling(function, expected, x, boxes, *options):
    ours = with_gradient(function, x, boxes, *options, seed=noise)
    theirs = with_gradient(expected, *doubles(x, boxes), *options, seed=noise)
    assert_close(ours[0], theirs[0], 1e-5)
    assert_close(ours[1], theirs[1], 2e-5, "gradient")


def random_problem(seed, device):
    rng = np.random.default_rng(seed)
    shape = (int(rng.integers(1, 4)), 3, *rng.choice([1, 2, 5, 16, 31], 2).tolist())
    scale = float(rng.choice([1, 0.5, 0.37]))
    boxes = random_boxes(rng, rng.integers(1, 70), shape, scale)
    x, boxes = floats(device, rng.normal(size=shape), boxes)
    size = tuple(rng.integers(1, 7, 2).tolist())
    return x, boxes, size, scale, int(rng.integers(-1, 4)), bool(seed % 2)


def test_pooling_follows_its_definition(device):
    for seed in range(12):
        problem = random_problem(seed, device)
        check_pooling(pb.roi_align, reference.roi_align, *problem)
        check_pooling(pb.roi_pool, reference.roi_pool, *problem[:4])


def test_pooling_matches_torchvision(device):
    ops = pytest.importorskip("torchvision").ops
    for seed in range(12):
        x, boxes, size, scale, *options = random_problem(seed, device)
        # torchvision cannot sample adaptively in a box that is inside out.
        boxes = pb.cat([boxes[:, :3], pb.maximum(boxes[:, 1:3], boxes[:, 3:])], 1)
        check_pooling(pb.roi_align, ops.roi_align, x, boxes, size, scale, *options)
        # torchvision rounds the edges of bins, which is exact only for powers of two.
        check_pooling(pb.roi_pool, ops.roi_pool, x, boxes, (4, 2), scale)


@both_poolings
def test_backward_is_the_adjoint_over_a_thousand_boxes(function, device, threads):
    shape = (2, 3, 20, 30)
    x, boxes = floats(device, noise(shape), random_boxes(np.random.default_rng(1), 1000, shape))
    runs = []
    for count in (1, 2, 5):
        threads(count)
        runs.append(with_gradient(function, x, boxes, (3, 2), seed=noise))
    assert bits(runs[:1]) == bits(runs[1:2]) == bits(runs[2:])
    out, dx = runs[0]
    terms = out * noise(out.shape)
    assert abs(terms.sum() - (dx * noise(shape)).sum()) < 1e-7 * abs(terms).sum()


def test_samples_on_whole_pixels_and_on_the_limits(device):
    """They fall on -1 and on the size, which count, and on the ends of each pixel's reach."""
    rows = [[0, -1, -1, 7, 7], [0, 7, 7, -1, -1], [0, -5, 3, 11, 7], [0, 5.5, -0.5, 5.5, -0.5]]
    x, boxes = floats(device, noise((1, 3, 6, 5)), rows)
    for ratio in (-1, 2):
        check_pooling(pb.roi_align, reference.roi_align, x, boxes, (4, 4), 1.0, ratio, True)
    check_pooling(pb.roi_pool, reference.roi_pool, x, boxes, (4, 4))


def test_a_few_boxes_read_many_planar_channels_in_place(device):
    x, boxes = floats(device, noise((1, 8, 30, 40)), [[0, 3.2, 20.1, 11.4, 33]])
    check_pooling(pb.roi_pool, reference.roi_pool, x, boxes, (2, 2))


def test_precision_does_not_fall_far_from_the_origin(device):
    x, boxes = floats(device, noise((1, 3, 2, 5000)), [[0, 4980.3, 0, 4991.1, 1]])
    check_pooling(pb.roi_align, reference.roi_align, x, boxes, (1, 7))


@both_poolings
def test_views_act_as_copies(function, device):
    rows = random_boxes(np.random.default_rng(2), 6, (2, 3, 9, 8))
    wide, columns = floats(device, noise((2, 6, 8, 9)), rows.T.copy())
    results = []
    for prepare in (lambda x: x, lambda x: x.contiguous()):
        x = prepare(wide[:, ::2].transpose(2, 3)).detach().requires_grad_()
        out = function(x, prepare(columns.t()), 2)
        results.append((out.numpy(), pb.grad(out.sum(), [x])[0].numpy()))
    assert bits(results[:1]) == bits(results[1:])
    assert_close(results[0][1], with_gradient(function, x, columns.t(), 2)[1], 0)


@both_poolings
def test_a_list_of_boxes_numbers_the_images(function, device):
    rows = np.array([[0, 1, 1, 4, 5], [0, 0, 2, 3, 3], [2, 2, 0, 6, 4]])
    x, whole, *parts = floats(device, noise((3, 3, 6, 7)), rows, *np.split(rows[:, 1:], [2, 2]))
    assert_close(function(x, parts, 2).numpy(), function(x, whole, 2).numpy(), 0)


@both_poolings
def test_boxes_are_constants(function, device):
    x, boxes = floats(device, noise((1, 3, 6, 7)), [[0, 1, 1, 4, 5]])
    out = function(x, boxes.requires_grad_(), 2)
    assert pb.grad(out.sum(), [boxes], allow_unused=True)[0] is None
    tangent = pb.jvp(lambda boxes: function(x, boxes, 2), (boxes,), (boxes,))[1]
    assert not tangent.numpy().any()


@pytest.mark.parametrize(("ratio", "value"), [(2, 3), (-1, 0)])
def test_a_box_of_no_area(ratio, value, device):
    x, boxes = floats(device, np.full((1, 3, 5, 5), 3), [[0, 2, 2, 2, 2]])
    out, dx = with_gradient(pb.roi_align, x, boxes, 2, 1.0, ratio, True)
    assert (out == value).all()
    assert dx.sum() == 4 * value


@both_poolings
def test_nothing_to_pool(function, device):
    x, none, one = floats(device, noise((1, 3, 5, 5)), np.zeros((0, 5)), [[0, 1, 1, 3, 3]])
    for boxes in (none, []):
        out, dx = with_gradient(function, x, boxes, (2, 4))
        assert out.shape == (0, 3, 2, 4)
        assert_close(dx, np.zeros(x.shape), 0)
    assert function(x[:, :0], one, 2).shape == (1, 0, 2, 2)
    with pytest.raises(IndexError, match="batch index"):
        function(x[:0], one, 2).numpy()


@both_poolings
def test_lost_boxes_give_nan_and_no_gradient(function, device):
    good, lost = [1, 0.5, 1, 4, 5], []
    for at in range(1, 5):
        lost += [[*good[:at], x, *good[at + 1 :]] for x in (NAN, INF, -INF, 1e30, -1e30, 2**25)]
    x, alone, among = floats(device, noise((2, 3, 6, 7)), [good], [*lost, good])
    out, dx = with_gradient(function, x, among, 2)
    assert np.isnan(out[:-1]).all()
    assert bits([(out[-1:], dx)]) == bits([with_gradient(function, x, alone, 2)])


@both_poolings
def test_a_box_with_no_image_raises(function, device):
    for index in (-1, 2, 0.5, -0.5, 2**32, 1e30, NAN, INF):
        x, boxes = floats(device, noise((2, 3, 6, 7)), [[index, 0.5, 1, 4, 5]])
        with pytest.raises(IndexError, match="batch index"):
            function(x, boxes, 2).numpy()


def test_a_vast_box_costs_no_more_than_the_image(device):
    far = 2**20
    rows = [[0, -far, -far, far, far], [0, *np.array([-16, -16, 16, 16]) * far]]
    x, boxes = floats(device, np.ones((1, 3, 6, 7)), rows)
    out, dx = with_gradient(pb.roi_align, x, boxes[:1], 1)
    assert out[0, 0, 0, 0] * (2 * far) ** 2 == dx[0, 0].sum() * (2 * far) ** 2 == 7 * 8
    out, dx = with_gradient(pb.roi_align, x, boxes[1:], 7)
    assert 0 < out.sum() == pytest.approx(dx.sum(), rel=1e-5, abs=0)
    check_pooling(pb.roi_pool, reference.roi_pool, *floats(device, noise(x.shape)), boxes, (7, 300))


def test_a_gradient_that_is_not_finite_stays_with_its_pixels(device):
    x, boxes = floats(device, noise((1, 3, 9, 9)), [[0, 0, 0, 9, 9]])
    dout = np.ones((1, 3, 3, 3))
    dout[0, 1, 1, 1] = INF
    for function, pixels in ((pb.roi_align, 16), (pb.roi_pool, 1)):
        dx = with_gradient(function, x, boxes, 3, seed=lambda _: dout)[1]
        assert (~np.isfinite(dx)).sum() == np.isposinf(dx[0, 1, 3:7, 3:7]).sum() == pixels


def test_roi_pool_takes_the_first_maximum(device):
    image = np.array([[-INF, -INF, 2, 2], [NAN, 1, 1, NAN], [-0.0, 0, NAN, NAN]])[None, :, None]
    out, dx = with_gradient(pb.roi_pool, *floats(device, image, [[0, 0, 0, 3, 0]]), (1, 2))
    np.testing.assert_array_equal(out.reshape(3, 2), [[-INF, 2], [1, 1], [0, NAN]])
    np.testing.assert_array_equal(dx.reshape(3, 4), [[1, 0, 1, 0], [0, 1, 1, 0], [1, 0, 1, 0]])


def test_pooling_survives_a_graph_file(device, tmp_path):
    def step(x, boxes):
        out = pb.roi_align(x, boxes, 2, 0.5) * pb.roi_pool(x, boxes, 2)
        return pb.grad(out.sum(), [x])[0]

    x, boxes = floats(device, noise((1, 3, 6, 7)), [[0, 1, 1, 4, 5]])
    pb.trace(step, x.requires_grad_(), boxes).save(tmp_path / "graph")
    loaded = pb.load_graph(tmp_path / "graph", device=device)
    assert_close(loaded(x, boxes).numpy(), step(x, boxes).numpy(), 1e-6)


def detections(count, device, distinct_scores=False):
    """Whole corners, so that every dtype finds the same overlaps."""
    rng = np.random.default_rng(count)
    corners = rng.integers(0, 60, (count, 2))
    boxes = np.hstack([corners, corners + rng.integers(0, 20, (count, 2))])
    scores = rng.permutation(count) if distinct_scores else rng.integers(-20, 20, count)
    return floats(device, boxes, scores)


@pytest.mark.parametrize(
    ("count", "threshold"), [(0, 0.5), (1, 0.5), (5, 0), (256, -1), (257, 1), (1100, 0.25)]
)
def test_nms_follows_its_definition(count, threshold, device, threads):
    boxes, scores = detections(count, device)
    expected = reference.nms(*doubles(boxes, scores), threshold).numpy()
    for number in (1, 5):
        threads(number)
        assert_close(pb.nms(boxes, scores, threshold).numpy(), expected, 0)


def test_nms_matches_torchvision(device):
    ops = pytest.importorskip("torchvision").ops
    boxes, scores = detections(3000, device, distinct_scores=True)
    expected = ops.nms(*doubles(boxes, scores), 0.5).numpy()
    assert_close(pb.nms(boxes, scores, 0.5).numpy(), expected, 0)


@pytest.mark.parametrize("dtype", [pb.bfloat16, pb.float64])
def test_nms_takes_other_dtypes_and_views(dtype, device):
    if dtype not in get_device(device).dtypes:
        pytest.skip(f"{device} has no {dtype}")
    boxes, scores = detections(600, device)
    kept = pb.nms(boxes.t().to(dtype).contiguous().t()[::2], scores.to(dtype)[::2], 0.25)
    assert kept.tolist() == reference.nms(*doubles(boxes[::2], scores[::2]), 0.25).tolist()


def test_nms_lets_only_kept_boxes_suppress(device):
    """Each box overlaps just its neighbours, so every choice depends on all before it."""
    boxes, scores = floats(device, [[x, 0, x + 2, 1] for x in range(601)], np.zeros(601))
    assert pb.nms(boxes[1:], scores[1:], 0.25).tolist() == list(range(0, 600, 2))
    first = pb.cat([boxes[:1] - 9, boxes[1:]])
    assert pb.nms(first, scores, 0.25).tolist() == [0, *range(1, 601, 2)]


def test_nms_of_values_that_are_not_finite(device):
    unit = [0, 0, 1, 1]
    rows = [
        unit,
        [NAN, 0, 1, 1],
        [-INF, -INF, INF, INF],
        unit,
        [0, 0, 1e30, 1e30],
        [0] * 4,
        [0] * 4,
    ]
    boxes, scores = floats(device, rows, [INF, NAN, -INF, NAN, -0.0, 0.0, 1])
    assert pb.nms(boxes, scores, 0.5).tolist() == [1, 3, 6, 4, 5, 2]


def test_nms_cannot_be_traced(device):
    with pytest.raises(AutodiffError, match="nms: cannot be traced"):
        pb.trace(lambda boxes, scores: pb.nms(boxes, scores, 0.5), *detections(5, device))


def test_nms_compiles_for_cuda():
    pytest.importorskip("cuda.bindings")
    assert pb.nms(*detections(300, compiling_device("sm_90")), 0.5).dtype is pb.int64


def random_layer(seed, device):
    """The input, offset, weight, bias and mask, and the stride, padding and dilation."""
    rng = np.random.default_rng(seed)
    groups, parts, *kernel = rng.integers(1, 4, 4).tolist()
    options = [tuple(rng.integers(least, 3, 2).tolist()) for least in (1, 0, 1)]
    x, weight = (2, 6, 7, 8), (2 * groups, 6 // groups, *kernel)
    size = torch.conv2d(torch.ones(x), torch.ones(weight), None, *options, groups).shape[2:]
    taps = parts * math.prod(kernel)
    arrays = [rng.normal(size=shape) for shape in (x, weight, weight[:1], (2, taps, *size))]
    offset = rng.integers(-256, 256, (2, 2 * taps, *size)) / 64 + 1 / 128
    return floats(device, arrays[0], offset, *arrays[1:]), options


def check_deformable(expected, tensors, options):
    results = []
    for function, grad, inputs in (
        (pb.deform_conv2d, pb.grad, tensors),
        (expected, torch.autograd.grad, doubles(*tensors)),
    ):
        *first, mask = (x.requires_grad_() for x in inputs)
        out = function(*first, *options, mask)
        results.append([x.detach().numpy() for x in (out, *grad((out * out).sum(), inputs))])
    for ours, theirs in zip(*results, strict=True):
        assert_close(ours, theirs, 2e-5)


def test_deform_conv2d_follows_its_definition():
    for seed in range(4):
        check_deformable(reference.deform_conv2d, *random_layer(seed, "cpu"))


def test_deform_conv2d_matches_torchvision(device):
    ops = pytest.importorskip("torchvision").ops
    for seed in range(4):
        check_deformable(ops.deform_conv2d, *random_layer(seed, device))


@pytest.mark.parametrize("dtype", [pb.bfloat16, pb.float32])
def test_half_precision_taps_are_placed_in_float32(dtype, device):
    x = pb.tensor(np.arange(1000).reshape(1, 1, 1, -1) % 2, dtype=pb.bfloat16, device=device)
    offset = pb.tensor(np.repeat([0, 0.25], 1000).reshape(1, 2, 1, -1), dtype=dtype, device=device)
    out = pb.deform_conv2d(x, offset, x.new_ones(1, 1, 1, 1))
    assert out.flatten().tolist() == [0.25, 0.75] * 500


def test_offsets_that_are_not_finite_and_an_empty_batch(device):
    moves = [[[[0] * 5], [[NAN, INF, -INF, 1e30, 0]]]]
    x, offset, weight = floats(device, np.ones((1, 1, 1, 5)), moves, [[[[2]]]])
    out = pb.deform_conv2d(x, offset, weight)
    np.testing.assert_array_equal(out.numpy().ravel(), [NAN, 0, 0, 0, 2])
    assert pb.deform_conv2d(x[:0], offset[:0], weight).shape == (0, 1, 1, 5)


X, BOXES, WEIGHT, OFFSET = map(pb.zeros, [(1, 4, 5, 5), (2, 5), (2, 4, 3, 3), (1, 18, 3, 3)])
ERRORS = [
    (ShapeError, r"boxes must be \(K, 5\)", lambda: pb.roi_align(X, BOXES[:, 1:], 2)),
    (ShapeError, r"must be \(N, C, H, W\)", lambda: pb.roi_pool(X[0], BOXES, 2)),
    (ShapeError, "sides from 1", lambda: pb.roi_pool(X[:, :, :0], BOXES, 2)),
    (ShapeError, r"\(L, 4\) for each image", lambda: pb.roi_align(X, [BOXES], 2)),
    (ShapeError, "at most one tensor", lambda: pb.roi_pool(X, [BOXES[:, 1:]] * 2, 2)),
    (DTypeError, "float16 boxes", lambda: pb.roi_align(X, BOXES.to(pb.float16), 2)),
    (DTypeError, "input's dtype", lambda: pb.roi_align(X, [BOXES[:, 1:].to(pb.int32)], 2)),
    (DTypeError, "a float input", lambda: pb.roi_pool(X.to(pb.int32), BOXES.to(pb.int32), 2)),
    (DTypeError, "pullback tensor", lambda: pb.roi_align(X, [[0, 0, 1, 1]], 2)),
    (OptionError, "output_size", lambda: pb.roi_align(X, BOXES, 0)),
    (OptionError, "output_size", lambda: pb.roi_pool(X, BOXES, (1, 2, 3))),
    (OptionError, "spatial_scale", lambda: pb.roi_pool(X, BOXES, 2, NAN)),
    (OptionError, "sampling_ratio", lambda: pb.roi_align(X, BOXES, 2, 1.0, 10**30)),
    (OptionError, "aligned", lambda: pb.roi_align(X, BOXES, 2, aligned="yes")),
    (ShapeError, "like the input", lambda: ir.RoiPool((2, 2), 1.0).infer(X, BOXES, WEIGHT)),
    (ShapeError, "like the bins", lambda: ir.RoiPoolBackward((2, 2), 1.0).infer(X, BOXES, X)),
    (ShapeError, r"\(K, 4\)", lambda: pb.nms(BOXES, BOXES[:, 0], 0.5)),
    (ShapeError, r"scores \(K,\)", lambda: pb.nms(BOXES[:, 1:], BOXES[0], 0.5)),
    (DTypeError, "floats", lambda: pb.nms(BOXES[:, 1:].to(pb.int64), BOXES[:, 0], 0.5)),
    (OptionError, "iou_threshold", lambda: pb.nms(BOXES[:, 1:], BOXES[:, 0], NAN)),
    (ShapeError, r"\(1, 18 \* G, 5, 5\)", lambda: pb.deform_conv2d(X, OFFSET, WEIGHT, padding=1)),
    (ShapeError, "G divides", lambda: pb.deform_conv2d(X, OFFSET.repeat(1, 3, 1, 1), WEIGHT)),
    (ShapeError, "groups that divide", lambda: pb.deform_conv2d(X, OFFSET, WEIGHT[:, :3])),
    (ShapeError, "must fit", lambda: pb.deform_conv2d(X, OFFSET, WEIGHT, dilation=3)),
    (ShapeError, "mask must be", lambda: pb.deform_conv2d(X, OFFSET, WEIGHT, mask=OFFSET)),
    (ShapeError, "bias must be", lambda: pb.deform_conv2d(X, OFFSET, WEIGHT, BOXES[0])),
    (OptionError, "stride", lambda: pb.deform_conv2d(X, OFFSET, WEIGHT, stride=0)),
    (DTypeError, "one float dtype", lambda: pb.deform_conv2d(X, OFFSET, WEIGHT.to(pb.float16))),
]


@pytest.mark.parametrize(("kind", "message", "call"), ERRORS)
def test_errors_say_what_is_wrong(kind, message, call):
    with pytest.raises(kind, match=message):
        call()
