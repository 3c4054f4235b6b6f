"""Deformable attention, the correlation lookup, planes and hash grids, beyond the table's rows."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import pullback as pb
import pullback.torch as pbt
import table
from cases.lookups import CASES, attending, correlating, hashing, on_planes, summing
from foreign import compiling_device
from pullback.backends import get_device

ONE_PIXEL = (0.41, 0.42)
ROWS = [
    attending("signals", [(9,), (4,)], 1, 5, 1, 3, (0, 2)),
    attending("many-chunks", [(19, 23), (5, 6), (2, 2)], 2, 130, 2, 32, 4),
    attending("one-pixel", [(19, 23), (5, 6)], 1, 1100, 2, 32, 4, ONE_PIXEL),
    attending("few-points", [(40, 50), (20, 25)], 2, 20, 2, 32, 2),
    attending("many-cells", [(512, 256)], 1, 300, 1, 1, 3),
    attending("many-channels", [(4, 5)], 1, 7, 1, 300, 19),
    attending("many-ragged", [(4, 5), (2, 2)], 1, 1100, 1, 75, 4),
    attending("half", [(6, 7)], 1, 40, 2, 32, 4, dtypes=(pb.float16,), positions=pb.float32),
    correlating("raft", (1, 32, 5, 6), (9, 17), levels=3),
    correlating("wide-window", (1, 2, 7), (1,), spot=(-30, 30), radius=14, levels=1),
    correlating("volumes", (1, 3, 2, 3, 2), (4, 5, 6), radius=1, levels=3),
    correlating("half", (1, 8, 3, 4), (6, 6), None, pb.float32, radius=0, levels=2,
                dtypes=(pb.bfloat16,)),
    on_planes("sum", [(2, 3, 4, 5)] * 2, (2, 9, 3), [(0, 1), (2, 0)], combine="sum"),
    on_planes("cat", [(2, 4, 5), (3, 2, 3, 4)], (9, 4), [(3, 1), (2, 0, 1)], combine="cat"),
    on_planes("sparse", [(8, 6, 7), (1, 8, 7, 5)], (20, 3), [(0, 2), (1, 2)]),
    hashing("image", 32, 3, (2, 7, 2), [1, 4, 23]),
    hashing("fine", 1024, 2, (300, 3), [3, 9, 10, 32, 2**17]),
    hashing("one-pixel", 256, 2, (2000, 3), [4, 12], ONE_PIXEL),
    hashing("half", 64, 8, (50, 1), [7, 200], dtypes=(pb.float16,), positions=pb.float32),
    hashing("most-levels", 16, 1, (9, 2), range(1, 33)),
    summing("pixels", (6, 5, 4), 9, 2, 7, normalized=False),
]  # fmt: skip
BY_FUNCTION = [row for row in CASES if row.name.endswith(("-images", "-volume"))]


def each(rows):
    return pytest.mark.parametrize("row", rows, ids=lambda row: row.name)


@each(ROWS)
def test_matches_the_definition(row, device):
    table.check(row, row.dtypes[0], device, higher=False)


def test_a_fine_level_loses_no_bits_of_a_position(device, is_software):
    if is_software:
        pytest.skip("a software adapter rounds the product in a fused multiply-add")
    table.check(hashing("finest", 1024, 2, (50, 3), [1_000_003]), pb.float32, device, higher=False)


@each(BY_FUNCTION)
def test_third_derivatives_in_float64(row, device):
    if pb.float64 not in get_device(device).dtypes:
        pytest.skip(f"{device} has no float64")

    def of_gradients(grad, function):
        def run(*inputs):
            out = function(*inputs)
            return sum(x.sin().sum() for x in grad(out.sin().sum(), inputs, create_graph=True))

        return run

    ours = of_gradients(pb.grad, lambda *inputs: row.function(pb, *inputs))
    theirs = of_gradients(torch.autograd.grad, row.reference)
    nested = replace(row, function=lambda _, *inputs: ours(*inputs), reference=theirs)
    table.check(nested, pb.float64, device, higher=True)


@each(BY_FUNCTION)
def test_float64_compiles_for_cuda(row):
    pytest.importorskip("cuda.bindings")
    assert table.run(row, pb.float64, compiling_device("sm_90"), higher=False).values


def test_kernels_with_64_bit_indices_compile_for_cuda():
    pytest.importorskip("cuda.bindings")

    def zeros(*shape):
        return pb.zeros(shape, device=compiling_device("sm_90"), requires_grad=True)

    inputs = zeros(64, 2**20, 8, 8), zeros(64, 2**20, 8, 1, 8, 2), zeros(64, 2**20, 8, 1, 8)
    out = pb.multi_scale_deformable_attention(inputs[0], [(1024, 1024)], *inputs[1:])
    assert len(pb.grad(out, inputs, out)) == 3
    inputs = zeros(2, 1024, 2), zeros(2**30, 3)
    out = pb.hash_grid(*inputs, [4, 64])
    assert len(pb.grad(out, inputs, out)) == 2


def _run_with(row, device, point, seed=1.0):
    """The result and the gradients, with one coordinate and one element of the seed replaced."""
    inputs = table.make_inputs(row, pb.float32, device)
    at = 2 if row.name.startswith("correlation") else 1
    points = inputs[at].detach().numpy().copy()
    points.flat[0] = points.flat[0] if point is None else point
    inputs[at] = pb.tensor(points, device=device, requires_grad=True)
    out = row.function(pb, *inputs)
    seeds = np.ones(out.shape, np.float32)
    seeds.flat[-1] = seed
    grads = pb.grad(out, inputs, pb.tensor(seeds, device=device))
    splatted = grads[1 if row.name.startswith("correlation") else 0]
    return [x.detach().numpy() for x in (out, splatted, grads[at])]


@each(BY_FUNCTION)
def test_infinity_is_far_outside_and_nan_spoils_only_its_own_query(row, device):
    far, infinite, lost = (_run_with(row, device, x) for x in (-1e4, -np.inf, np.nan))
    assert table.bits([infinite]) == table.bits([far])
    (out, splatted, dpoints), query = lost, np.isnan(lost[0])
    assert np.isnan([out.flat[0], dpoints.flat[0]]).all()
    assert query.mean() < 0.06
    np.testing.assert_array_equal(out[~query], far[0][~query])
    assert np.isfinite(splatted).all()


@each(BY_FUNCTION)
@pytest.mark.parametrize("seed", [np.nan, -np.inf])
def test_a_gradient_that_is_not_finite_reaches_only_its_own_rows(row, seed, device):
    inside = replace(row.inputs[-1 if row.name[0] in "ch" else 1], low=0.1, high=0.9)
    inputs = [inside if x.shape == inside.shape else x for x in row.inputs]
    row = replace(row, inputs=tuple(inputs))
    splatted, plain = (_run_with(row, device, None, x)[1] for x in (seed, 0.0))
    is_finite = np.isfinite(splatted)
    assert 0.75 < is_finite.mean() < 1
    table.assert_close(splatted[is_finite], plain[is_finite], 1e-6)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_a_hashed_gradient_is_accurate_at_any_scale_of_its_channel(scale, device):
    row = next(row for row in CASES if row.name.startswith("hash_grid"))
    rows, points = table.make_inputs(row, pb.float32, device)
    out, scales = row.function(pb, rows, points), pb.tensor([scale, 1.0], device=device)
    (plain,) = pb.grad(out, rows, out, retain_graph=True)
    (scaled,) = pb.grad(out, rows, out * scales.repeat(2))
    table.assert_close((scaled / scales).numpy(), plain.numpy(), 1e-6)


@each(
    [
        attending("no-queries", [(2, 3)], 1, 0, 2, 4, 2),
        attending("no-points", [(2, 3)], 1, 3, 2, 4, 0),
        attending("no-channels", [(2, 3)], 1, 3, 2, 0, 2),
        correlating("no-pixels", (1, 2, 0, 3), (4, 4), levels=2),
        hashing("no-points", 8, 2, (0, 3), [2, 5]),
        on_planes("no-points", [(2, 3, 4)], (0, 2), [(0, 1)]),
    ]
)
def test_an_empty_sum_is_zero(row, device):
    found = table.run(row, pb.float32, device, higher=False)
    assert not any(x.any() for x in found.values + found.gradients)


def test_a_gradient_from_very_many_points(device):
    """Enough for a GPU to sort them in its longest chunks."""
    row = attending("crowd", [(16, 32)], 1, 70_000, 1, 1, 16)
    inputs = table.make_inputs(row, pb.float32, device)
    out = row.function(pb, *inputs)
    ours = pb.grad(out, inputs[0], pb.ones_like(out))[0].numpy()
    value, grid, weights = (torch.tensor(x.detach().numpy()).double() for x in inputs)
    image = value.reshape(1, 1, 16, 32).requires_grad_()
    samples = torch.nn.functional.grid_sample(image, 2 * grid[:, :, 0, 0] - 1, align_corners=False)
    (theirs,) = torch.autograd.grad(samples, image, weights.reshape(samples.shape))
    table.assert_close(ours.ravel(), theirs.numpy().ravel(), table.TOLERANCE[pb.float32])


@each([row for row in CASES if not row.name.startswith("Table")])
def test_results_are_contiguous_in_pytorch(row):
    inputs = [torch.tensor(x.detach().numpy()) for x in table.make_inputs(row, pb.float32, "cpu")]
    assert row.function(pbt, *inputs).is_contiguous()


def test_a_product_of_planes_saves_no_samples_in_pytorch():
    planes, sizes = [torch.rand(8, 3, 3, requires_grad=True) for _ in range(3)], []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), lambda x: x):
        out = pbt.sample_planes(planes, torch.rand(50, 3), [(0, 1), (0, 2), (1, 2)])
    assert 0 < max(sizes) < out.numel()


def test_an_address_changes_no_bit(device):
    row = attending("shifted", [(5, 6)], 1, 90, 2, 32, 4)
    inputs = table.make_inputs(row, pb.float32, device)
    shifted = [pb.pad(x.flatten(), (1, 0))[1:].view(x.shape) for x in inputs]
    results = [table.with_gradients(row, *given) for given in (inputs, shifted)]
    assert len({tuple(table.bits([[x.detach() for x in xs] for xs in r])) for r in results}) == 1


def test_takes_any_strides(device):
    row = attending("strided", [(5, 6), (2, 3)], 2, 9, 2, 8, 2)
    reversed_inputs = [replace(x, order=tuple(range(len(x.shape)))[::-1]) for x in row.inputs]
    table.check(replace(row, inputs=tuple(reversed_inputs)), pb.float32, device, higher=False)


def _attend(value=(1, 10, 2, 4), shapes=((2, 3), (2, 2)), at=(1, 5, 2, 2, 3, 2), w=None, **options):
    tensors = pb.zeros(value), shapes, pb.zeros(at), pb.zeros(w or at[:-1])
    return pb.multi_scale_deformable_attention(*tensors, **options)


def _correlate(first=(1, 2, 3, 4), second=(1, 2, 8, 8), at=(1, 2, 3, 4), **options):
    return pb.correlation_lookup(*map(pb.zeros, (first, second, at)), **options)


def _planes(planes=((2, 3, 3), (2, 3)), at=(5, 3), axes=((0, 1), (2,)), **options):
    return pb.sample_planes([*map(pb.zeros, planes)], pb.zeros(at), axes, **options)


def _hash(rows=(2, 8, 2), at=(5, 3), resolutions=(2, 4), dtype=None):
    return pb.hash_grid(pb.zeros(rows), pb.zeros(at, dtype=dtype), resolutions)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: _attend(value=(1, 11, 2, 4)), r"value must be \(N, 10, heads, D\)"),
        (lambda: _attend(shapes=[(2, 3), (4,)]), "shapes must each be"),
        (lambda: _attend(shapes=[6, 4]), "shapes must be a list of tuples"),
        (lambda: _attend(at=(1, 5, 2, 3, 3, 2)), r"locations must be \(1, Q, 2, 2, points, 2\)"),
        (lambda: _attend(at=(1, 5, 2, 2)), "locations must be"),
        (lambda: _attend(w=(1, 5, 2, 6)), r"weights must be \(1, 5, 2, 2, 3\)"),
        (lambda: _attend(points=[1, 2]), r"locations must be \(1, Q, 2, 3, 2\)"),
        (lambda: _attend(points=[3]), "points must be a count for each level"),
        (lambda: _correlate(second=(1, 3, 8, 8)), r"second must be \(1, 2, \*spatial\)"),
        (lambda: _correlate(second=(1, 2, 7, 8)), "4 levels need"),
        (lambda: _correlate(at=(1, 3, 4, 2)), r"coordinates must be \(1, 2, 3, 4\)"),
        (lambda: _correlate(radius=-1), "radius >= 0"),
        (lambda: _planes(axes=[(0, 1)]), "axes for each"),
        (lambda: _planes(axes=[(0, 3), (2,)]), r"planes\[0\] needs 1 to 3 axes below 3"),
        (lambda: _planes(planes=[(2, 3, 3), (4, 2, 3)]), r"planes\[1\] must be"),
        (lambda: _planes(planes=[(2, 3, 3), (1, 3)]), "equal numbers of channels"),
        (lambda: _planes(combine="mean"), "combine must be one of"),
        (lambda: _hash(rows=(2, 12, 2)), "power of two"),
        (lambda: _hash(at=(5, 4)), "points must be"),
        (lambda: _hash(resolutions=[0, 4]), "resolutions must be from 1"),
        (lambda: _hash(resolutions=[4] * 33), "at most 32 levels"),
        (lambda: _hash(dtype=pb.float64), "table .*float32, points .*float64"),
    ],
)
def test_bad_arguments_are_named_with_their_rule(call, message):
    with pytest.raises(pb.PullbackError, match=message):
        call()
