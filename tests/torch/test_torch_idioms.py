"""Ordinary PyTorch code gives the same under `patch`, for each op that it reroutes."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import pullback as pb
import pullback.torch as pbt
from bridged import draw, on_each_device, with_gradients
from pullback.torch import routes

IMAGE, VOLUME = (2, 2, 6, 8), (2, 2, 3, 4, 5)
OPS = {
    "sample": (lambda *xs: F.grid_sample(*xs, align_corners=False), [IMAGE, (2, 3, 4, 2)]),
    "bilinear": (lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"), [IMAGE]),
    "nearest": (lambda x: F.interpolate(x, scale_factor=2.0), [IMAGE]),
    "pool": (lambda x: F.adaptive_avg_pool2d(x, (3, 5)), [IMAGE]),
    "unbatched pool": (lambda x: F.adaptive_avg_pool2d(x, (3, 5)), [IMAGE[1:]]),
    "reflect": (lambda x: F.pad(x, (1, 2, 0, 1), "reflect"), [IMAGE]),
    "circular": (lambda x: F.pad(x, (1, 2, 0, 1), "circular"), [IMAGE]),
    "depthwise": (lambda *xs: F.conv2d(*xs, 2, 2, groups=2), [IMAGE, (2, 1, 5, 5), (2,)]),
}
MORE_OPS = {
    "cubic sample": (
        lambda *xs: F.grid_sample(*xs, "bicubic", "reflection", True),
        [IMAGE, (2, 3, 4, 2)],
    ),
    "volume sample": (
        lambda *xs: F.grid_sample(*xs, "bilinear", "border", False),
        [VOLUME, (2, 2, 3, 2, 3)],
    ),
    "nearest sample": (
        lambda *xs: F.grid_sample(*xs, "nearest", align_corners=False),
        [IMAGE, (2, 3, 4, 2)],
    ),
    "antialias": (lambda x: F.interpolate(x, (4, 3), mode="bicubic", antialias=True), [IMAGE]),
    "trilinear": (lambda x: F.interpolate(x, 4, mode="trilinear", align_corners=True), [VOLUME]),
    "replicate": (lambda x: F.pad(x, (3, 1), "replicate"), [IMAGE[1:]]),
    "same": (lambda *xs: F.conv1d(*xs, padding="same", groups=2), [(2, 9), (2, 1, 5)]),
    "thin": (lambda *xs: F.conv3d(*xs, padding=1), [VOLUME, (3, 2, 3, 3, 3), (3,)]),
}
EVERY_OP = OPS | MORE_OPS


@pytest.fixture(autouse=True)
def takes_every_convolution(monkeypatch):
    """So that they can be small, and in float64."""
    monkeypatch.setattr(routes, "is_ahead", lambda *_: True)


def assert_unchanged(run):
    expected = run()
    with pbt.patch() as patch:
        assert_close(run(), expected)
    assert patch.taken


def subsets(inputs):
    for needs in itertools.product((False, True), repeat=len(inputs)):
        if any(needs):
            yield [at for at, need in enumerate(needs) if need]


def of_subset(function, inputs, chosen):
    """A curved function of the chosen inputs alone, and those inputs."""

    def loss(*given):
        moved = dict(zip(chosen, given, strict=True))
        return function(*(moved.get(at, x.detach()) for at, x in enumerate(inputs))).sin().sum()

    return loss, tuple(inputs[at] for at in chosen)


def grad(out, inputs, *upstream, **options):
    return torch.autograd.grad(out, inputs, *upstream, materialize_grads=True, **options)


def dot(first, second):
    return sum((a * b).sum() for a, b in zip(first, second, strict=True))


@on_each_device
@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
@pytest.mark.parametrize("name", EVERY_OP)
def test_two_orders_in_both_modes_for_each_subset_of_the_inputs(name, place):
    """PyTorch lacks some of these derivatives, so its gradients are differenced for the second."""
    function, shapes = EVERY_OP[name]
    inputs = draw(*shapes, place=place)
    if name == "thin" and inputs[0].is_cuda:
        pytest.skip("the patch leaves dense layers to cuDNN")
    for chosen in subsets(inputs):
        loss, xs = of_subset(function, inputs, chosen)
        vs = tuple(v.detach() for v in draw(*(x.shape for x in xs), place=place, seed=2))
        ahead, slopes, behind = (
            grad(loss(*(x + step * v for x, v in zip(xs, vs, strict=True))), xs)
            for step in (1e-7, 0, -1e-7)
        )
        curved = tuple((a - b) / 2e-7 for a, b in zip(ahead, behind, strict=True))
        with pbt.patch() as patch:
            first, second = derivatives(loss, xs, vs)
        assert (patch.taken.total() > 0, patch.declined.total()) == (True, 0)
        assert_close(first, [slopes, slopes, dot(slopes, vs), dot(slopes, vs)])
        assert_close(second, [*[curved] * 5, dot(curved, vs)], rtol=1e-5, atol=1e-5)


def derivatives(loss, xs, vs):
    """By the tape, by dual tensors and by `torch.func`, in each nesting."""
    every, func = tuple(range(len(xs))), torch.func
    slopes = grad(loss(*xs), xs, create_graph=True)
    with forward_ad.dual_level():
        out = loss(*map(forward_ad.make_dual, xs, vs))
        slope = forward_ad.unpack_dual(out).tangent
        moved = tuple(forward_ad.unpack_dual(g).tangent for g in grad(out, xs, create_graph=True))

    def along(*xs):
        return func.jvp(loss, xs, vs)[1]

    gradient = func.grad(loss, every)
    return [slopes, gradient(*xs), slope, along(*xs)], [
        grad(dot(slopes, vs), xs),
        tuple(torch.zeros_like(x) if g is None else g for g, x in zip(moved, xs, strict=True)),
        func.grad(lambda *xs: dot(gradient(*xs), vs), every)(*xs),
        func.jvp(gradient, xs, vs)[1],
        func.grad(along, every)(*xs),
        func.jvp(along, xs, vs)[1],
    ]


@on_each_device
def test_an_r1_penalty_on_augmented_images(place):
    image, theta, weight = draw(IMAGE, (2, 2, 3), (2, 1, 5, 5), place=place)

    def sample(x):
        grid = F.affine_grid(theta.detach(), IMAGE, align_corners=False)
        return F.grid_sample(x, grid, align_corners=False)

    def penalty(weight):
        x = sample(F.interpolate(F.pad(image, (2,) * 4, "reflect"), None, 2.0, "bilinear"))
        score = F.adaptive_avg_pool2d(F.conv2d(x, weight, padding=2, groups=2).tanh(), 2).sum()
        return grad(score, image, create_graph=True)[0].view(2, -1).square().sum()

    direction = weight.detach().cos()
    expected = (penalty(weight + 1e-6 * direction) - penalty(weight - 1e-6 * direction)) / 2e-6
    with pbt.patch() as patch:
        assert_close(dot(grad(penalty(weight), weight), [direction]), expected)
    assert (patch.taken.total(), patch.declined.total()) == (5, 0)


def in_place(f, xs):
    out = f(*xs).relu_()
    with torch.no_grad():
        other = f(*xs)
    other += out
    other[..., 1] *= 3
    return other, grad(other.square().sum(), xs), f(*xs).detach_()


def hooks(f, xs):
    out = f(*xs)
    out.register_hook(lambda g: g * 2)
    out.retain_grad()
    out.square().sum().backward()
    return out.grad, [x.grad for x in xs]


def checkpointing(f, xs):
    checkpoint(f, *xs, use_reentrant=True).square().sum().backward()
    again = checkpoint(lambda *xs: f(*xs).sin(), *xs, use_reentrant=False)
    return [x.grad for x in xs], grad(again.sum(), xs)


def saved_tensor_hooks(f, xs):
    with torch.autograd.graph.save_on_cpu():
        return with_gradients(f, *xs)


def inference(f, xs):
    with torch.inference_mode():
        made = [x.clone() for x in xs]
        inside = f(*xs)
    return inside, inside.is_inference(), f(*made).add_(1)


def anomaly_mode(f, xs):
    with torch.autograd.set_detect_anomaly(True):
        return with_gradients(f, *xs)


def unusual_gradients(f, xs):
    out = f(*xs)
    dense = out.detach()
    upstream = dense[:1].expand_as(out), dense.mT.contiguous().mT, dense._neg_view()
    batched = torch.autograd.grad(out, xs, torch.stack(upstream), True, is_grads_batched=True)
    return batched, [grad(out, xs, each, retain_graph=True) for each in upstream]


def gradient_strides(f, xs):
    out = f(*xs)
    channels_last = out.detach().movedim(-3, -1).contiguous().movedim(-1, -3)
    return [g.stride() for g in grad(out, xs, channels_last)]


def expanded_inputs(f, xs):
    return with_gradients(lambda *xs: f(*(x[:1].expand_as(x) for x in xs)), *xs)


def gradients_for_each_sample(f, xs):
    gradient = torch.func.grad(lambda *xs: f(*xs).sin().sum(), tuple(range(len(xs))))
    return torch.vmap(lambda x: gradient(x, *xs[1:]))(torch.stack([xs[0], -xs[0]]))


IDIOMS = [
    in_place, hooks, checkpointing, saved_tensor_hooks, inference, anomaly_mode, unusual_gradients,
    gradient_strides, expanded_inputs, gradients_for_each_sample,
]  # fmt: skip


@on_each_device
@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("idiom", IDIOMS)
def test_an_idiom(idiom, place):
    def run():
        return {name: idiom(f, draw(*shapes, place=place)) for name, (f, shapes) in OPS.items()}

    assert_unchanged(run)


@pytest.mark.parametrize("name", ["bilinear", "nearest"])
def test_what_saves_nothing_allows_a_second_backward_pass(name):
    def run():
        (x,) = draw(IMAGE)
        total = OPS[name][0](x).sum()
        return grad(total, x), grad(total, x)

    assert_unchanged(run)


def test_a_bias_may_change_before_the_backward_pass():
    def run():
        function, shapes = OPS["depthwise"]
        out = function(*(xs := draw(*shapes)))
        xs[2].detach().add_(1)
        return grad(out.square().sum(), xs)

    assert_unchanged(run)


@pytest.mark.parametrize("name", [name for name in OPS if "unbatched" not in name])
def test_empty_batches(name):
    function, shapes = OPS[name]
    batched = 2 if name == "sample" else 1
    xs = draw(*((0, *shape[1:]) for shape in shapes[:batched]), *shapes[batched:])
    expected = with_gradients(function, *xs)
    with pbt.patch():
        assert_close(with_gradients(function, *xs), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sample", "bilinear", "pool", "reflect", "depthwise"])
def test_each_subset_compiles_with_dynamic_shapes(name):
    function, shapes = OPS[name]
    options = {"backend": "aot_eager", "fullgraph": True, "dynamic": True}

    def run():
        results = []
        for chosen, size in itertools.product(subsets(shapes), ((6, 8), (9, 7))):
            if size == (6, 8):
                torch.compiler.reset()
                compiled = torch.compile(function, **options)
            loss, xs = of_subset(compiled, draw((*IMAGE[:2], *size), *shapes[1:]), chosen)
            results.append(grad(loss(*xs), xs))
        return results

    assert_unchanged(run)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sample", "bilinear", "pool", "reflect"])
def test_compiling_with_a_batch_that_depends_on_values(name):
    function, shapes = OPS[name]

    def model(*xs):
        kept = xs[0].flatten(1).sum(1) > -99
        return function(*(x[kept] for x in xs))

    inputs = draw(*shapes)
    expected = with_gradients(model, *inputs)
    with pbt.patch(), torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
        assert_close(with_gradients(compiled, *inputs), expected)


def flops(function, inputs, chosen):
    loss, xs = of_subset(function, inputs, chosen)
    with FlopCounterMode(display=False) as counter:
        out = loss(*xs)
        forward = counter.get_total_flops()
        grad(out, xs)
    assert forward > 0
    return forward, counter.get_total_flops()


@pytest.mark.parametrize("name", ["depthwise", "same", "thin"])
def test_flops_are_counted_as_pytorchs(name):
    function, shapes = EVERY_OP[name]
    inputs = draw(*shapes)
    assert_unchanged(lambda: [flops(function, inputs, chosen) for chosen in subsets(inputs)])


def test_flops_of_a_transposed_convolution():
    inputs = draw(IMAGE, (2, 3, 3, 2))
    for chosen in subsets(inputs):
        ours, theirs = (flops(m.conv_transpose2d, inputs, chosen) for m in (pbt, F))
        assert ours == theirs


class Noise(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, _):
        return pb.randint(2**62, ()).item()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:This DataLoader")
def test_data_loader_workers_draw_new_numbers_and_repeat_with_the_seed():
    def epochs():
        pb.manual_seed(0)
        loader = torch.utils.data.DataLoader(Noise(), None, num_workers=2)
        return [*loader, *loader]

    drawn = epochs()
    assert (len(set(drawn)), epochs()) == (8, drawn)


@on_each_device
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    ("mode", "rank"), [("bilinear", 2), ("nearest", 2), ("bicubic", 2), ("bilinear", 3)]
)
def test_points_with_no_position_give_finite_samples_and_gradients(mode, rank, padding, place):
    shapes = (IMAGE, (2, 3, 4, 2)) if rank == 2 else (VOLUME, (2, 2, 3, 2, 3))
    image, grid = draw(*shapes, place=place)
    spoilt, parked = grid.detach().clone(), grid.detach().clone()
    # The centre of the first pixel, or a place outside. PyTorch's CUDA kernels read the same.
    places = [(0, 0, torch.nan), (1, 1, torch.nan), (2, 0, torch.inf)][: 2 + (padding != "border")]
    for point, axis, value in places:
        spoilt.view(-1, rank)[point, axis] = value
        parked.view(-1, rank)[point, axis] = -9 if padding == "zeros" else -1

    def sample(*inputs):
        return F.grid_sample(*inputs, mode, padding, align_corners=True)

    *expected, dgrid = with_gradients(sample, image, parked.requires_grad_())
    with pbt.patch():
        found = with_gradients(sample, image, spoilt.requires_grad_())
    assert_close(list(found), [*expected, dgrid * spoilt.isfinite()])
    assert pbt.grid_sample(image, spoilt, mode, padding).isnan().any()
