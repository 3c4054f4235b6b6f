"""Softmax and the norms at sizes and layouts that reach each way through the row schedules."""

import numpy as np
import pytest
import torch

import pullback as pb
import table
from emulator import emulator
from foreign import compiling_device
from pullback.compiler.lowering import new_builder
from table import In, case, channels_last


def softmaxes(x, axis=-1, dtype=pb.float32):
    def function(m, x):
        return x.softmax(axis), x.log_softmax(axis)

    return case(f"softmax {x.shape} {axis}", function, x, dtypes=(dtype,), second_order=False)


def cross_entropies(x, dtype=pb.float32):
    """Some labels are ignored. A loss that the user has spelt out is found too."""
    shape, classes = (x.shape[0], *x.shape[2:]), x.shape[1]
    labels = In(shape, dtype=pb.int64, values=lambda rng, shape: rng.integers(0, classes, shape))

    def function(m, x, labels):
        spelt = x.log_softmax(1).gather(1, labels.unsqueeze(1))
        return m.cross_entropy(x, labels, ignore_index=1, reduction="none"), spelt

    name = f"cross entropy {x.shape} {x.order}"
    return case(name, function, x, labels, dtypes=(dtype,), second_order=False)


def affine(name, function, x, channels, dtype=pb.float32):
    weights = [In((channels,), dtype=pb.float32)] * 2
    return case(f"{name} {x.shape}", function, x, *weights, dtypes=(dtype,), second_order=False)


def layer_norm(m, x, weight, bias):
    return m.layer_norm(x, weight.shape, weight, bias)


def group_norm(m, x, weight, bias):
    return m.group_norm(x, 4, weight, bias)


def instance_norm(m, x, weight, bias):
    return m.instance_norm(x, weight=weight, bias=bias)


ROWS = [
    *(softmaxes(In((rows, width))) for rows, width in [(70, 1), (301, 3), (99, 10), (33, 197)]),
    softmaxes(In((5, 1024)), dtype=pb.bfloat16),
    softmaxes(In((3, 9001))),
    softmaxes(In((1, 140_000))),
    softmaxes(In((2, 21, 9, 11)), 1),
    softmaxes(In((1100, 37)), 0),
    softmaxes(channels_last(2, 21, 9, 12), 1),
    case(
        "softmax of views",
        lambda m, x: x[1:, ::2].softmax(1) + x[:1, :20].expand(8, 20).softmax(0),
        (9, 40),
    ),
    *(cross_entropies(In(shape)) for shape in [(301, 3), (33, 197), (2, 21, 9, 11), (1, 140_000)]),
    cross_entropies(In((5, 1024)), pb.bfloat16),
    cross_entropies(channels_last(2, 21, 9, 12)),
    *(affine("layer", layer_norm, In((37, width)), width) for width in (3, 24, 770)),
    affine("layer", layer_norm, In((2, 1300, 64)), 64, pb.float16),
    affine("layer", layer_norm, In((3, 9000)), 9000),
    affine("layer", layer_norm, In((1, 50)), 50),
    affine("group", group_norm, In((1, 12, 30)), 12),
    affine("group", group_norm, In((5, 24)), 24),
    affine("group", group_norm, In((3, 12, 7, 9)), 12),
    affine("group", group_norm, In((2, 8, 40, 52)), 8, pb.bfloat16),
    affine("group", group_norm, channels_last(2, 80, 5, 6), 80),
    affine("instance", instance_norm, In((3, 5, 20, 21)), 5),
    affine("instance", instance_norm, channels_last(2, 37, 9, 8), 37),
]
every_row = pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)


@every_row
def test_rows_match_pytorch(row, device):
    table.check(row, row.dtypes[0], device)


@every_row
def test_rows_match_pytorch_in_emulated_warps(row):
    table.check(row, row.dtypes[0], emulator(9))


@every_row
def test_rows_compile_for_cuda(row):
    pytest.importorskip("cuda.bindings")
    assert table.run(row, row.dtypes[0], compiling_device("sm_90"), higher=False).gradients


@every_row
def test_rows_give_the_same_bits_under_jit_and_on_any_threads(row, threads):
    threads(1)
    eager = table.run(row, row.dtypes[0], "cpu", higher=False)
    threads(5)
    assert table.bits(table.run(row, row.dtypes[0], "cpu", False, pb.jit)) == table.bits(eager)


@pytest.mark.parametrize("shape", [(5000, 3), (5000, 10), (600, 768), (256, 32_000)])
def test_a_row_that_fits_takes_one_launch_each_way(shape, device):
    x, weight, mean = (pb.zeros(s, device=device) for s in (shape, shape[1:], (shape[0], 1)))
    for op, *inputs in [
        (pb.ir.Softmax((1,)), x),
        (pb.ir.SoftmaxGradient((1,), log=True), x, x),
        (pb.ir.Norm((1,), 1e-5), x, weight, weight),
        (pb.ir.NormGradient((1,), (0,), affine=False), x, x, mean, mean, weight),
    ]:
        p = new_builder(x._array.layout.device)
        p.outputs(op, *(p.argument(y._array.layout) for y in inputs))
        assert len(p.launches) == 1


@pytest.mark.parametrize("dtype", [pb.float32, pb.bfloat16])
@pytest.mark.parametrize("shape", [(300, 1000), (4, 21, 30, 40)])
def test_cross_entropy_meets_the_logits_in_one_launch_each_way(shape, dtype, device):
    x = pb.zeros(shape, dtype=dtype, device=device, requires_grad=True)
    labels = pb.zeros(shape[0], *shape[2:], dtype=pb.int64, device=device)

    def step():
        return pb.grad(loss := pb.cross_entropy(x, labels), x), loss.detach()

    for run in step, pb.jit(step):
        with pb.profile(quiet=True) as profile:
            run()
        large = [k.name for k in profile.kernels if k.nbytes >= x.numel() * dtype.itemsize]
        assert large == ["cross_entropy", "cross_entropy_gradient"]


@pytest.mark.parametrize("width", [7, 140_000])
def test_a_safe_softmax_gives_a_masked_row_no_shares(width, device):
    x = pb.tensor([[-np.inf], [0.0], [np.nan]], device=device).expand(3, width).contiguous()
    shares = pb.autodiff.dispatch.apply(pb.ir.Softmax((1,), safe=True), x).numpy()
    np.testing.assert_allclose(shares, np.full((width, 3), [0, 1 / width, np.nan]).T, rtol=1e-6)


def along(name):
    return lambda m, x, axis: getattr(x, name)(axis)


def with_weights(function, axis_of_weights):
    """The weights are a strided view of the input, so that their gradients count too."""

    def normalise(m, x, axis):
        weights = x.movedim(axis_of_weights, 0)[:, 0, 0]
        return function(m, x, weights, weights * weights)

    return normalise


FUNCTIONS = [
    *map(along, ("softmax", "log_softmax", "cumsum", "cumprod", "prod", "std")),
    with_weights(layer_norm, -1),
    with_weights(instance_norm, 1),
    with_weights(lambda m, x, *affine: m.group_norm(x, 2 - x.shape[1] % 2, *affine), 1),
    with_weights(lambda m, x, *affine: m.batch_norm(x, None, None, *affine, training=True), 1),
]


def random_row(seed):
    """Any function along any axis of a view with any layout. The seed's layout differs again."""
    rng = np.random.default_rng(seed)
    sizes = rng.choice([1, 2, 3, 4, 8, 17, 40]), rng.choice([1, 4, 6, 33]), rng.choice([5, 16, 130])
    function, axis, step = (
        FUNCTIONS[seed % len(FUNCTIONS)],
        int(rng.integers(3)),
        int(rng.integers(1, 3)),
    )
    axis = axis if sizes[axis] > 1 else 2
    shape = (int(sizes[0]), int(sizes[1]), int(sizes[2]) * step)
    x = In(shape, 0.5, 1.5, order=tuple(map(int, rng.permutation(3))))
    return case(f"{seed}", lambda m, x: function(m, x[..., ::step], axis).transpose(0, -1), x)


@pytest.mark.parametrize("seed", range(20))
def test_random_rows_and_scans_match_pytorch_eagerly_and_compiled(seed, device):
    for wrap in (lambda fn: fn, pb.jit):
        table.check(random_row(seed), pb.float32, device, higher=False, wrap=wrap)


@pytest.mark.parametrize(
    ("shape", "axis"), [((700, 3, 9), 1), ((90, 100, 2), 1), ((3000, 3, 2), 1), ((900, 21), 1)]
)
def test_short_axes_give_what_pytorch_does(shape, axis):
    """A CPU copies some of these to planes."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=shape).astype(np.float32)
    classes = rng.integers(0, shape[axis], (shape[0], *shape[2:]))
    found = []
    for m, functions in ((pb, pb), (torch, torch.nn.functional)):
        own = m.tensor(x, requires_grad=True)
        loss = functions.cross_entropy(own, m.tensor(classes), reduction="sum")
        loss = loss + own.softmax(axis).square().sum()
        found.append([y.detach().numpy() for y in (loss, *m.autograd.grad(loss, own))])
    for ours, theirs in zip(*found, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)
