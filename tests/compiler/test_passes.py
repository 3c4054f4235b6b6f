"""Each of the compiler's passes alone: what it does to a graph, and that the values stay."""

import numpy as np
import pytest

import pullback as pb
from foreign import compiling_device
from pullback.autodiff.decomposition import decompose
from pullback.backends import get_device
from pullback.compiler.lowering import compile_graph
from pullback.compiler.memory import Lifetime, plan_arena, plan_buffers, plan_stash
from pullback.compiler.passes.batching import batch_maps
from pullback.compiler.passes.constants import fold_constants
from pullback.compiler.passes.filters import find_filters
from pullback.compiler.passes.inlining import inline_elementwise
from pullback.compiler.passes.layout import choose_layouts
from pullback.compiler.passes.lifetimes import prune
from pullback.compiler.passes.merging import fuse_epilogues, merge_maps
from pullback.compiler.passes.pipeline import optimise
from pullback.compiler.passes.simplifying import fold_padding, merge_common, simplify
from pullback.compiler.runner import Executable
from pullback.graph import Graph
from pullback.planning.builder import PlanBuilder
from pullback.tensors import host

CPU = get_device("cpu")


def values(*shape, device="cpu", dtype=pb.float32):
    data = np.random.default_rng(shape).normal(size=shape)
    return pb.tensor(data, dtype=dtype, device=device)


def kinds(graph):
    """The nodes that do work."""
    free = ("Leaf", "Reshape", "Permute", "Expand", "Slice")
    return [node.op.name for node in graph.nodes if node.op.name not in free]


def check(change, fn, *inputs, exact=True):
    """Applies `change` to the trace of `fn`. Returns the new graph, and its kernels' names."""
    program, device = pb.trace(fn, *inputs), get_device(inputs[0].device)
    graph = change(program)
    graph.validate()
    executable = Executable(compile_graph(graph, device, [x._array.layout for x in inputs]))
    expected = program(*inputs)
    expected = expected if isinstance(expected, tuple) else (expected,)
    for found, x in zip(executable.run([x._array for x in inputs]), expected, strict=True):
        if exact:
            np.testing.assert_array_equal(host.download(found), x.numpy())
        else:
            np.testing.assert_allclose(host.download(found), x.numpy(), rtol=1e-4, atol=1e-4)
    return graph, [call.code.name for call in executable.program.calls]


def inlined(graph):
    return inline_elementwise(simplify(graph), get_device(graph.device).target)


def fused(graph):
    device = get_device(graph.device)
    return optimise(decompose(graph, device), device.target)


def test_composites_are_decomposed_unless_they_have_kernels():
    def fn(x, y):
        return pb.mse_loss(pb.silu(x), y), pb.batch_norm(x, None, None, training=True)

    graph, _ = check(lambda g: decompose(g, CPU), fn, values(3, 4), values(1, 4))
    assert not {"MseLoss", "Norm"} & set(kinds(graph))
    assert {"Swish", "Mean", "Moments", "Normalize"} <= set(kinds(graph))
    graph, _ = check(lambda g: decompose(g, CPU), lambda x: pb.layer_norm(x, (4,)), values(3, 4))
    assert "Norm" in kinds(graph)


def test_dead_code_goes():
    def first_output_only(graph):
        return prune(Graph(graph.nodes, graph.inputs, graph.outputs[:1], graph.constants))

    graph = first_output_only(pb.trace(lambda x: (x.sin(), x.cos() * values(3)), values(3)))
    assert (kinds(graph), dict(graph.constants)) == (["Sin"], {})


def test_ops_that_do_nothing_go():
    def fn(x):
        same = (x.detach().reshape(12, 1).sum(1).reshape(3, 4).permute(0, 1)[:] * 1.0).clone()
        return same.sin(), same.split(2, 1)[1]

    graph, _ = check(simplify, fn, values(3, 4))
    assert [node.op.name for node in graph.nodes] == ["Leaf", "Sin", "Slice"]


def test_common_subexpressions_are_computed_once_but_not_across_a_checkpoint():
    graph, _ = check(merge_common, lambda x: (x * 2.0).sin() + (x * 2.0).sin() * -0.0, values(3))
    assert kinds(graph) == ["Scale", "Sin", "Scale", "Add"]

    def fn(x):
        y = pb.checkpoint(lambda x: x.exp().exp(), x)
        return y, pb.grad(y.sum(), x)[0]

    assert kinds(check(merge_common, fn, values(3).requires_grad_())[0]).count("Exp") == 4


def test_small_constants_are_folded_and_large_ones_are_not():
    def fn(x):
        taps = (pb.arange(4.0).square() * values(4)).exp()
        return x * (taps / taps.sum()) + (pb.ones(()) * 3.0).sqrt(), pb.ones(200, 200).sin()

    graph, _ = check(fold_constants, fn, values(3, 4))
    assert kinds(graph) == ["Mul", "Full", "Add", "Full", "Sin"]
    assert len(graph.constants) == 1


@pytest.mark.parametrize(
    ("amounts", "options", "pads"),
    [((1, 2, 0, 3), {}, 0), ((2, 1), {}, 0), ((1, -1), {}, 2), ((1, 1), {"value": 2.0}, 1),
     ((1, 1), {"mode": "reflect"}, 1), ((0, 0, 0, 0, 0, 0, 1, 0), {}, 2)],
)  # fmt: skip
def test_padding_with_zeros_is_folded_into_all_three_passes(amounts, options, pads):
    def fn(x, w):
        padded = pb.pad(x, (*amounts, 0, 0) if options else amounts, **options)
        y = pb.conv2d(padded, w, stride=2, padding=1)
        return y, *pb.grad(y.square().sum(), [x, w])

    inputs = values(2, 3, 6, 7).requires_grad_(), values(4, 3, 3, 3).requires_grad_()
    assert kinds(check(fold_padding, fn, *inputs, exact=False)[0]).count("Pad") == pads


def test_a_chain_of_convolutions_is_made_channels_last_with_one_copy():
    def fn(x, a, b):
        return pb.conv2d(pb.conv2d(x, a, padding=1).relu(), b).relu()

    inputs = values(2, 8, 12, 12), values(16, 8, 3, 3), values(8, 16, 1, 1)
    graph, _ = check(choose_layouts, fn, *inputs, exact=False)
    assert kinds(graph) == ["Arrange", "Conv", "Relu", "Arrange", "Conv", "Relu"]
    assert pb.jit(fn)(*inputs).is_contiguous(pb.channels_last)
    blur = values(8, 1, 3, 3)
    graph, _ = check(
        choose_layouts, lambda x: pb.conv2d(pb.conv2d(x, blur, groups=8), blur, groups=8), inputs[0]
    )
    assert "Arrange" not in kinds(graph)


def launched(fn, *inputs):
    step = pb.jit(fn)
    step(*inputs)
    with pb.profile(quiet=True) as profile:
        step(*inputs)
    return [kernel.name for kernel in profile.kernels]


def test_a_recurrent_layer_on_tensor_cores_repacks_only_its_weight_and_only_once():
    pytest.importorskip("cuda.bindings")
    device = compiling_device("sm_90")

    def fn(state, x, weight):
        for _ in range(3):
            state = pb.conv2d(pb.cat([state, x], 1).contiguous(), weight, padding=1).tanh()
        return state

    state = pb.zeros(4, 40, 60, 128, device=device).movedim(3, 1)
    names = launched(fn, state, state[:, :64] * 2, pb.zeros(128, 192, 3, 3, device=device))
    assert (names.count("pack"), names.count("transpose")) == (1, 0)


def test_a_product_of_broadcast_factors_lies_as_the_larger_does():
    mask, flow = values(3, 5, 6, 8).movedim(3, 1), values(2, 3, 1, 5, 6)
    product = pb.jit(lambda: mask * flow)()
    assert product._array.layout.strides[2] == 1
    assert pb.equal(product, mask * flow)


@pytest.mark.parametrize("dtype", [pb.float32, pb.bfloat16, pb.float16], ids=str)
def test_a_chain_is_one_kernel_with_the_bits_of_its_ops(device, dtype):
    def fn(x, y):
        z = pb.where((x * 3.1 + y).T[1:] > 0.2, x.T[1:].square(), y[0][1:, None] * 7.0)
        return z * 1.7 + (z * 90.0).to(pb.int32).to(pb.uint8).to(dtype)

    inputs = (values(*shape, device=device, dtype=dtype) for shape in ((5, 9), (1, 9)))
    # WebGPU's compiler may fuse a multiplication with an addition.
    _, kernels = check(inlined, fn, *inputs, exact=device != "webgpu" or dtype is not pb.float32)
    assert len(kernels) == 1


def test_a_costly_value_with_several_readers_is_stored_and_a_cheap_one_is_not():
    def readers_of(fn):
        return lambda x: (lambda y: (y.sum(0), y.amax(1)))(fn(x))

    assert (
        kinds(check(inlined, readers_of(lambda x: x * 2.0), values(9, 9))[0])
        == ["WithPrologue"] * 2
    )
    graph, _ = check(inlined, readers_of(lambda x: x.sin().erf()), values(9, 9))
    assert kinds(graph) == ["Map", "Sum", "Max"]


def test_the_gradient_of_differences_is_one_kernel(device):
    def fn(x):
        return pb.grad(sum(x.diff(dim=axis).square().sum() for axis in (1, 2)), x)

    _, kernels = check(fused, fn, values(2, 7, 12, device=device).requires_grad_(), exact=False)
    assert len(kernels) == (2 if device == "webgpu" else 1)  # It has only eight buffers.


def test_a_reduction_computes_its_input_as_it_reads(device):
    def fn(x, y):
        return ((x - y[:, None]) * x.flip(0)).abs().sum()

    _, kernels = check(
        inlined, fn, values(33, 50, device=device), values(33, device=device), exact=False
    )
    assert kernels[0] == "copy"
    assert kernels[1].startswith("sub_mul_abs_")
    assert not any("abs" in name for name in kernels[2:])


def test_maps_that_share_inputs_become_one_kernel():
    def fn(x, y):
        shared = (x * y).sin()
        return shared + x, shared.sum(), shared * y, x - y

    graph, _ = check(lambda g: merge_maps(inlined(g), CPU.target), fn, values(5, 6), values(5, 6))
    assert kinds(graph) == ["Map", "Sum"]


def test_maps_stay_apart_if_a_kernel_between_them_needs_the_first():
    def fn(x):
        y = x.sin()
        return y - y.mean(), y.T + y

    graph, _ = check(lambda g: merge_maps(inlined(g), CPU.target), fn, values(6, 6))
    assert kinds(graph)[:2] == ["Map", "Mean"]


def test_a_sum_over_flattened_axes_is_taken_before_the_reshape():
    graph, _ = check(inlined, lambda x: x.sin().flatten(1).mean(1), values(3, 4, 5), exact=False)
    assert kinds(graph) == ["WithPrologue"]


def test_padding_and_filters_along_different_axes_become_one_filter():
    def fn(x, w):
        rows = pb.conv2d(pb.pad(x, (2, 2, 1, 1), "reflect"), w)
        return pb.avg_pool2d(rows * 0.5, (3, 1), 1)[..., 1:, :]

    inputs = values(2, 1, 9, 12), values(1, 1, 1, 5)
    graph = find_filters(pb.trace(fn, *inputs), CPU.target)
    assert kinds(graph) == ["Filter"]
    assert (graph.nodes[-1].op.taps, graph.nodes[-1].op.before) == ((1, 3, 5), (0, 0, 2))
    assert len(check(fused, fn, *inputs, exact=False)[1]) == 1


def test_a_filter_is_not_chained_along_its_own_axis_or_if_others_read_it():
    def planes(x):
        return pb.avg_pool3d(x, (1, 3, 3), 1, (0, 1, 1))

    def shared(x):
        return pb.avg_pool3d(y := planes(x), (3, 1, 1), 1, (1, 0, 0)) + y

    x = values(1, 2, 5, 9, 12)
    assert kinds(check(fused, lambda x: planes(planes(x)), x, exact=False)[0]) == ["Stencil"] * 2
    assert kinds(check(fused, shared, x, exact=False)[0]) == ["Stencil", "AvgPool", "Map"]


@pytest.mark.parametrize("dtype", [pb.float32, pb.float16], ids=str)
@pytest.mark.parametrize("axis", range(4))
def test_a_map_or_a_stencil_writes_straight_into_a_cat(device, axis, dtype):
    def waves(x):
        return pb.cat([x.sin(), x.cos()], axis), x * 3.0

    def moments(x):
        return pb.cat([pb.avg_pool2d(y, 3, 1) for y in (x * 0.5, x.abs())], axis)

    x = values(2, 3, 5, 7, device=device, dtype=dtype)
    assert len(check(fused, waves, x)[1]) == 1
    found, expected = pb.jit(moments)(x), moments(x)
    np.testing.assert_allclose(
        found.numpy(), expected.numpy(), rtol=4 * np.finfo(expected.numpy().dtype).eps, atol=1e-6
    )
    assert len(launched(moments, x)) == 1


@pytest.mark.parametrize("layout", [pb.contiguous_format, pb.channels_last])
@pytest.mark.parametrize("channels", [1, 32, 37])
def test_parts_that_are_made_apart_are_not_copied_into_a_cat(device, layout, channels):
    def nested(x, y):
        inner = pb.cat([x.sin(), y.cumsum(0).cos()], 1)
        return pb.cat([x.cumsum(1).tanh(), inner], 1)

    def stacked(x, y):
        return pb.stack([x[:, 0].sin(), y.cumsum(1)[:, 1] * 2.0], -1)

    def layers(x, y):
        weight = y[:, :, :3, :3].repeat(20, 1, 1, 1).detach()
        skipped = pb.conv2d(y, weight, padding=1, precision="highest").relu()
        return pb.cat([skipped, skipped.cumsum(3), x], 1) + 1.0

    x, y = (values(2, n, 6, 7, device=device).contiguous(layout) for n in (channels, 40))
    for fn in nested, stacked, layers:
        np.testing.assert_array_equal(pb.jit(fn)(x, y).numpy(), fn(x, y).numpy())
    if channels > 1:
        assert not {"copy", "transpose"} & {*launched(nested, x, y), *launched(stacked, x, y)}


def test_equal_constants_become_one():
    def fn(x):
        return x * pb.tensor([1.0, 2.0]) + pb.tensor([1.0, 2.0]) + pb.tensor([1.0, 3.0])

    assert len(check(merge_common, fn, values(2))[0].constants) == 2


def test_a_stencil_stores_no_more_than_its_filters_give():
    def fn(x):
        a, b = (pb.avg_pool2d(y, 3, 1) for y in (x, x * x))
        loss = ((a * b).sin().exp() / (a + b).cos().exp().erf()).mean().log()
        return loss, *pb.grad(loss, x)

    graph, _ = check(fused, fn, values(1, 1, 9, 12).requires_grad_(), exact=False)
    first = next(node for node in graph.nodes if node.op.name == "Stencil")
    assert [x.shape for x in first.outputs] == [(1, 1, 7, 10)] * 2 + [()]


HOSTS = {
    "convolution": (
        lambda x, w: pb.conv2d(x, w, padding=1, precision="highest"),
        (2, 8, 9, 9),
        (16, 8, 3, 3),
    ),
    "depthwise": (lambda x, w: pb.conv2d(x, w, groups=3), (2, 3, 9, 40), (3, 1, 3, 3)),
    "transposed": (lambda x, w: pb.conv_transpose2d(x, w, stride=3), (1, 2, 5, 5), (2, 3, 2, 2)),
    "matmul": (pb.matmul, (2, 20, 24), (24, 40)),
    "warp": (pb.warp, (2, 3, 9, 9), (2, 2, 9, 9)),
}


@pytest.mark.parametrize("keeps", [False, True], ids=["alone", "with the op's own result"])
@pytest.mark.parametrize("host_name", HOSTS)
def test_a_short_map_runs_in_the_kernel_that_makes_its_input(device, host_name, keeps):
    op, *shapes = HOSTS[host_name]
    inputs = [values(*shape, device=device) for shape in shapes]
    shape = op(*inputs).shape
    inputs += [
        values(*shape, device=device),
        values(shape[1], *[1] * (len(shape) - 2), device=device),
    ]

    def fn(x, w, skip, scale):
        y = op(x, w)
        return (y * scale + skip).relu(), y if keeps else skip

    graph, kernels = check(lambda g: fuse_epilogues(inlined(g)), fn, *inputs, exact=False)
    assert kinds(graph) == ["WithEpilogue"]
    assert any(name.endswith("_mul_add_relu") for name in kernels)


def test_a_grid_made_from_a_displacement_is_never_stored(device):
    def fn(image, identity, displacement):
        grid = identity + displacement.permute(0, 2, 3, 1) * 0.1
        y = pb.grid_sample(image, grid)
        return y, *pb.grad(y.sum(), [image, displacement])

    shapes = (2, 3, 9, 9), (1, 10, 37, 2), (2, 2, 10, 37)
    inputs = [values(*shape, device=device).requires_grad_() for shape in shapes]
    graph, kernels = check(fused, fn, *inputs, exact=False)
    assert kinds(graph)[0] == "WithPrologue"
    assert "mul_add" not in kernels


@pytest.mark.parametrize("channels", [1, 8])
def test_the_gradient_of_a_grid_computes_its_dout_as_it_reads(device, channels):
    def fn(image, target, identity, displacement):
        grid = identity + displacement.permute(0, 2, 3, 1) * 0.1
        loss = (pb.grid_sample(image, grid) - target).abs().mean()
        return loss, *pb.grad(loss, displacement)

    shapes = (2, channels, 9, 9), (2, channels, 10, 37), (1, 10, 37, 2), (2, 2, 10, 37)
    inputs = [values(*shape, device=device) for shape in shapes]
    graph, _ = check(fused, fn, *inputs[:3], inputs[3].requires_grad_(), exact=False)
    (backward,) = (node for node in graph.nodes if "GridSampleBackward" in repr(node.op))
    assert "of Map(dAbs)" in repr(backward.op)
    assert any(repr(node.op).endswith("of Map(Mul Add) then Map(Sub)") for node in graph.nodes)


def optimiser_step(device, count):
    params = [values(3 + 37 * at % 4001, 1 + at % 3, device=device) for at in range(count)]
    params += [values(70_000, device=device), values(9, 5, device=device).T.detach()]
    for x in params:
        x.requires_grad_().grad = values(*x.shape, device=device)
    return params, pb.optim.AdamW(params, 0.1)


def test_all_parameters_are_updated_in_a_few_launches(device):
    (expected, eager), (found, compiled) = (optimiser_step(device, 40) for _ in range(2))
    step = pb.jit(compiled.step)
    for _ in range(2):
        eager.step()
        with pb.profile(quiet=True) as profile:
            step()
    eager.step()
    step()
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a.numpy(), b.numpy(), rtol=1e-6, atol=1e-6)
    # The count of steps, two batches, and the parameter that lies unlike its gradient.
    assert len(profile.kernels) == (43 if device == "webgpu" else 4)


def test_batches_compile_for_cuda():
    pytest.importorskip("cuda.bindings")
    with pb.profile(quiet=True) as profile:
        pb.jit(optimiser_step(compiling_device("sm_90"), 8)[1].step)()
    assert "batch_adamupdate" in [kernel.name for kernel in profile.kernels]


@pytest.mark.parametrize("half", [pb.bfloat16, pb.float16], ids=str)
def test_a_batch_of_casts_writes_each_result_to_its_own_buffer(half, device):
    weights = [values(size, device=device) for size in (100, 3000, 7)]
    casts = pb.jit(lambda: [x.to(half) for x in weights])()
    for cast, x in zip(casts, weights, strict=True):
        assert pb.equal(cast, x.to(half))


def test_only_maps_at_the_ends_of_a_graph_are_batched():
    def fn(a, b):
        hidden = a.sin() @ b.sin()
        return (hidden.exp() @ b.T).cos(), (a @ b).exp().sum(0).cos()

    graph, _ = check(lambda g: batch_maps(inlined(g)), fn, values(3, 4), values(4, 5), exact=False)
    assert [kinds(graph)[at] for at in (0, -1)] == ["Maps", "Maps"]
    assert kinds(graph).count("Maps") == 2


@pytest.mark.parametrize("plan", [plan_arena, plan_buffers])
def test_values_that_meet_never_share_memory_and_others_do(plan):
    rng = np.random.default_rng(0)
    firsts = np.sort(rng.integers(0, 200, 300))
    values = [
        Lifetime(int(rng.integers(1, 200_000)), int(first), int(first + rng.geometric(0.1)))
        for first in firsts
    ]
    planned = plan(values)
    for j, (b, (slot, start)) in enumerate(zip(values, planned.places, strict=True)):
        assert start % 256 == 0
        assert start + b.nbytes <= planned.sizes[slot]
        for a, (other, begin) in zip(values[:j], planned.places, strict=False):
            if other == slot and begin < start + b.nbytes and start < begin + a.nbytes:
                assert a.last < b.first
    live = max(sum(x.nbytes for x in values if x.first <= at <= x.last) for at in range(200))
    assert sum(planned.sizes) < (1.3 if plan is plan_arena else 2) * live


def test_a_long_chain_is_cut_into_kernels_of_bounded_size():
    def fn(x):
        for _ in range(700):
            x = x.T.T * 0.999 + 0.001
        return x

    graph, kernels = check(fused, fn, values(4, 4))
    assert max(len(n.op.formula.steps) for n in graph.nodes if n.op.name == "Map") <= 48
    assert len(kernels) < 400


def test_a_stored_value_is_not_loaded_by_a_kernel_that_has_its_inputs():
    def fn(x, w):
        y = (x * 2.0).relu()
        return pb.where(y > 1.0, y @ w, x)

    graph, _ = check(inlined, fn, values(6, 6), values(6, 6))
    first, product, last = (node for node in graph.nodes if node.op.name != "Leaf")
    assert first.outputs[0] in product.inputs
    assert first.outputs[0] not in last.inputs


def test_a_result_lends_its_memory_until_it_is_written(device):
    size = 1 << 20
    early, late, large = Lifetime(size, 0, 4), Lifetime(size, 3, 5), Lifetime(size + 9000, 0, 1)
    planned = plan_arena([early, late, large], [Lifetime(size, 5, 6), Lifetime(size, 2, 6)])
    assert planned.places == [(0, 0), (2, 0), (2, 0)]

    def fn(x):
        y = (x.flip(0) * x).flip(1).sin().flip(0)
        return y + y.mean(), (y * y.amax()).flip(1)

    check(fused, fn, values(520, 520, device=device), exact=False)


def test_a_repeated_op_is_planned_once_and_a_similar_one_again(device, monkeypatch):
    def fn(x, y):
        x, y = x.cumsum(0), y.cumsum(0)
        both = (x - y).amax(0), (x - x).amax(0), (x[1:] + x[:-1]).cumsum(0), x.T.cumsum(0)
        return *both, 1 / (x * 0.0), 1 / (y * -0.0), y[1:].amax(0), x[:-1].amax(0)

    inputs = values(6, 6, device=device), values(6, 6, device=device) + 1
    check(fused, fn, *inputs)
    planned, outputs = [], PlanBuilder.outputs
    monkeypatch.setattr(
        PlanBuilder, "outputs", lambda p, op, *xs: planned.append(op) or outputs(p, op, *xs)
    )
    counts = []
    for repeats in (2, 7):
        graph = pb.trace(lambda x, n=repeats: [x := x @ x for _ in range(n)][-1], inputs[0])
        planned.clear()
        program = compile_graph(graph, get_device(device), [inputs[0]._array.layout])
        assert len(program.calls) >= repeats
        counts.append(len(planned))
    assert counts[0] == counts[1]


@pytest.mark.parametrize("name", ["sum", "mean", "amax", "amin", "prod", "norm", "var", "std"])
def test_a_reduction_of_single_elements_is_what_it_is_eagerly(name):
    def reduce(x):
        return getattr(x, name)(dim=1, **({"correction": 0} if name in ("var", "std") else {}))

    x = pb.tensor([[-2.0], [3.0]])
    expected = {"norm": [2, 3], "var": [0, 0], "std": [0, 0]}.get(name, [-2, 3])
    assert pb.jit(reduce)(x).tolist() == reduce(x).tolist() == expected


def test_a_stash_lends_only_the_memory_of_values_that_have_died():
    size = 40 << 20
    stashed = [Lifetime(size, 0, last) for last in (9, 7, 5, 3)]
    values = [Lifetime(size, 2, 4), Lifetime(size, 4, 6), Lifetime(2 * size, 6, 8)]
    pieces, planned = plan_stash([size] * 4), plan_arena(values, (), stashed)
    assert [place.slot for place in pieces.places] == [0, 0, 1, 1]
    assert planned.sizes[:2] == pieces.sizes
    assert planned.places[2] == pieces.places[2]
    assert {planned.places[0].slot, planned.places[1].slot} == {2}
