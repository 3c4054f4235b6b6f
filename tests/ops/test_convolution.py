"""Convolution and matmul beyond the table: drawn options, each schedule, the tape and plans."""

import itertools
import random
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import pullback as pb
import table
from cases.convolution import EVERYTHING, conv
from foreign import compiling_device
from pullback.backends import get_device
from table import In, assert_close, case, channels_last


def normal(*shape, device="cpu", requires_grad=False):
    values = np.random.default_rng(shape).standard_normal(shape)
    return pb.tensor(values, dtype=pb.float32, device=device, requires_grad=requires_grad)


def exact(x):
    return torch.tensor(x.detach().numpy(), dtype=torch.float64, requires_grad=True)


def drawn_layer(seed, channels=None):
    """A layer with every option drawn at once."""
    draw = random.Random(seed)
    rank, transposed = draw.choice([1, 2, 2, 3]), seed % 2 == 1
    groups, inputs, outputs = draw.choice([(1, 8, 20), (2, 5, 9), (3, 2, 1), (5, 1, 1), (1, 8, 3)])
    groups, inputs, outputs = channels or (groups, inputs, outputs)

    def per_axis(*choices):
        return [draw.choice(choices) for _ in range(rank)]

    kernel, stride, dilation = per_axis(1, 2, 3, 4), per_axis(1, 1, 2, 3), per_axis(1, 1, 2)
    options = {"stride": stride, "padding": per_axis(0, 1, 2), "dilation": dilation}
    if transposed:
        options["output_padding"] = [draw.randrange(step) for step in stride]
    sizes = [
        taps * gap + draw.randint(4, 27 // rank) for taps, gap in zip(kernel, dilation, strict=True)
    ]
    layout = draw.choice([lambda *shape: In(shape), channels_last])
    x = (channels_last if channels else layout)(draw.randint(1, 3), groups * inputs, *sizes)
    weight = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    function = conv(f"conv{'_transpose' * transposed}{rank}d", groups=groups, **options)
    bias = [(groups * outputs,)] * draw.randint(0, 1)
    return case(f"drawn-{seed}", function, x, (*weight, *kernel), *bias)


@pytest.mark.parametrize("seed", range(16))
def test_drawn_options_match_pytorch(seed, device, is_software):
    if seed >= 3 and is_software:
        pytest.skip("a software adapter compiles too slowly for more draws")
    table.check(drawn_layer(seed), pb.float32, device)


@pytest.mark.parametrize(
    ("inputs", "outputs", "taps", "stride"),
    [(54, 1, 1, 2), (3, 5, 1, 1), (13, 4, 3, 2), (28, 7, 3, 1), (12, 5, 3, 1), (12, 2, 3, 1)],
)
def test_layers_with_few_outputs_match_pytorch(inputs, outputs, taps, stride):
    """On a CPU they lie on both sides of the choice between products and the direct kernel."""
    function = conv("conv2d", stride=stride, padding=taps // 2)
    x, weight = channels_last(2, inputs, 19, 37), (outputs, inputs, taps, taps)
    row = table.with_channels_last_gradient(case("thin", function, x, weight, (outputs,)))
    table.check(row, pb.float32, "cpu")


@pytest.mark.parametrize("layout", [pb.contiguous_format, pb.channels_last])
@pytest.mark.parametrize(
    ("inputs", "outputs", "groups", "taps"), [(1023, 1, 1, 3), (1028, 3, 1, 3), (515, 2, 2, 5)]
)
def test_long_sums_into_few_outputs_stay_accurate(inputs, outputs, groups, taps, layout, device):
    """One chain of so many additions would be off by 1.5e-6."""
    rng = np.random.default_rng(0)
    x = pb.tensor(rng.random((1, groups * inputs, 9, 21), np.float32), device=device)
    weight = rng.random((groups * outputs, inputs, taps, taps), np.float32)
    weight = pb.tensor(weight, device=device)
    found = pb.conv2d(x.contiguous(memory_format=layout), weight, groups=groups)
    expected = F.conv2d(exact(x), exact(weight), groups=groups)
    assert (exact(found) - expected).norm() < 3e-7 * expected.norm()


@pytest.mark.parametrize("seed", range(8))
def test_narrow_groups_match_pytorch(seed, threads):
    dtype = {6: pb.bfloat16, 7: pb.float16}.get(seed, pb.float32)
    size = min(2 << seed // 2 % 3, get_device("cpu").target.lanes(pb.float32) // 2)
    row = table.with_channels_last_gradient(drawn_layer(seed, (9 + seed % 3, size, size)))
    table.check(row, dtype, "cpu")
    runs = []
    with pb.profile(quiet=True) as profile:
        for count in (1, 3):
            threads(count)
            runs.append(table.bits(table.run(row, dtype, "cpu", higher=False)))
    assert "contract" not in str(profile)
    assert runs[0] == runs[1]


@pytest.mark.parametrize("is_broadcast", [False, True])
def test_narrow_groups_keep_an_infinite_value_to_its_own_group(is_broadcast):
    values = np.ones((1, 6, 6, 16), np.float32)
    values[0, 2, 2, 5] = np.inf
    x = pb.tensor(values).permute(0, 3, 1, 2)
    dout = x[..., :1, :1].expand(x.shape) if is_broadcast else pb.ones(values.shape).movedim(3, 1)
    w = pb.ones(16, 2, 3, 3)
    y, grads = (
        pb.conv2d(x, w, padding=1, groups=8),
        pb.conv2d_backward(x, w, None, dout, padding=1, groups=8),
    )
    assert np.isinf(y.numpy()).sum((0, 2, 3)).tolist() == [0] * 4 + [9, 9] + [0] * 10
    assert np.argwhere(np.isinf(grads.weights_grad.numpy()).all((2, 3))).tolist() == [
        [4, 1],
        [5, 1],
    ]
    assert grads.weights_grad[0, 0].tolist() == [[25, 30, 25], [30, 36, 30], [25, 30, 25]]


def fixed(*shape):
    return In(shape, constant=True)


def schedule(name, function, *inputs):
    return case(name, function, *inputs, second_order=False)


def matmul(m, a, b):
    return a @ b


# Each reaches a schedule, or a branch of one, that the table's small rows do not.
SCHEDULES = [
    schedule("planar-interior", conv("conv2d", padding=2), (1, 1, 40, 70), (1, 1, 5, 5)),
    schedule("planar-stride", conv("conv2d", stride=2), (1, 1, 41, 90), fixed(2, 1, 2, 2)),
    schedule("planar-long", conv("conv1d", padding=4), (1, 1, 40_000), (1, 1, 9)),
    schedule("many-taps", conv("conv2d", padding=8), fixed(1, 1, 30, 20), (1, 1, 17, 2)),
    schedule(
        "ragged-groups",
        conv("conv1d", padding=8, groups=19),
        *(channels_last(2, 19, 50, constant=True), (19, 1, 17), (19,)),
    ),
    schedule("stem", conv("conv2d", stride=2), channels_last(2, 3, 24, 44), (16, 3, 2, 4)),
    schedule("one-by-one", conv("conv2d"), (2, 32, 12, 12), (20, 32, 1, 1), (20,)),
    schedule("slabs", conv("conv2d", padding=6, dilation=6), (3, 32, 20, 20), (8, 32, 3, 3)),
    schedule(
        "huge-padding",
        conv("conv2d", padding=300, dilation=300),
        *(fixed(1, 8, 5, 5), fixed(8, 8, 3, 3)),
    ),
    schedule("split-depth", matmul, fixed(20, 5000), fixed(5000, 24)),
    schedule(
        "packed-operands",
        matmul,
        *(In(s, order=(1, 0), constant=True) for s in [(520, 9), (9, 530)]),
    ),
    schedule("large-product", matmul, fixed(1500, 12), fixed(12, 1500)),
    schedule(
        "large-layer", conv("conv1d"), channels_last(1, 4, 36_000, constant=True), fixed(64, 4, 2)
    ),
    schedule("large-image", conv("conv2d"), fixed(1, 1, 1500, 1500), fixed(1, 1, 3, 1)),
]
every_schedule = pytest.mark.parametrize("row", SCHEDULES, ids=lambda row: row.name)


@every_schedule
def test_schedule_matches_pytorch(row, device):
    table.check(row, pb.float32, device)


@every_schedule
def test_schedule_gives_the_same_bits_on_any_thread_count(row, threads):
    runs = []
    for count in (1, 3):
        threads(count)
        runs.append(table.bits(table.run(row, pb.float32, "cpu", higher=False)))
    assert runs[0] == runs[1]


@pytest.mark.parametrize("arch", ["sm_90", "avx512", "neon"])
@every_schedule
def test_schedule_compiles(row, arch):
    if arch == "sm_90":
        pytest.importorskip("cuda.bindings")
    assert table.run(row, pb.float32, compiling_device(arch), higher=False).values


def test_a_stride_that_leaves_inputs_unused(device):
    x, w = (pb.arange(1.0, n + 1.0, device=device).reshape(1, 1, n) for n in (13, 5))
    assert pb.conv1d(x, w, stride=5).tolist() == [[[55, 130]]]
    grads = pb.conv1d_backward(x, w, None, pb.ones(1, 1, 2, device=device), stride=5)
    assert grads.x_grad.tolist() == [[[1, 2, 3, 4, 5, 1, 2, 3, 4, 5, 0, 0, 0]]]
    assert grads.weights_grad.tolist() == [[[7, 9, 11, 13, 15]]]
    assert grads.bias_grad is None


def test_an_infinite_input_spoils_only_the_taps_that_meet_it(device):
    values = np.ones((1, 1, 7, 7), np.float32)
    values[..., -1, -1] = np.inf
    x, w = pb.tensor(values, device=device), pb.ones(1, 1, 5, 5, device=device)
    grads = pb.conv2d_backward(x, w, None, pb.ones(1, 1, 3, 3, device=device))
    assert grads.weights_grad.flatten().tolist() == [9] * 24 + [np.inf]


@pytest.mark.parametrize(
    ("name", "weight", "groups"),
    [
        ("conv2d", (6, 2, 3, 2), 2),
        ("conv2d", (4, 1, 3, 2), 4),
        ("conv_transpose2d", (4, 3, 3, 2), 2),
    ],
)
def test_gradients_of_the_weight_gradient(name, weight, groups, device):
    def derivatives(m, grad, x, w):
        y = getattr(m, name)(x, w, groups=groups, **EVERYTHING)
        dx, dw = grad((y * y).sum(), [x, w], create_graph=True)
        return dx, dw, *grad((dw * dw).sum(), [x, w])

    x, w = (normal(*shape, device=device, requires_grad=True) for shape in [(2, 4, 8, 7), weight])
    expected = derivatives(F, torch.autograd.grad, exact(x), exact(w))
    for ours, theirs in zip(derivatives(pb, pb.grad, x, w), expected, strict=True):
        assert_close(ours.detach().numpy(), theirs.detach().numpy(), 1e-5)


def test_negative_strides_act_as_a_packed_copy():
    x, w = normal(2, 8, 9, 9).numpy(), normal(8, 8, 3, 3).numpy()
    for channels in (1, 8):
        views = [x[::-1, ::-1, ::-1, ::-1], w[:channels, ::-1, :, ::-1]]
        expected = F.conv2d(*(torch.tensor(view.astype(np.float64)) for view in views), padding=1)
        assert_close(
            pb.conv2d(*map(pb.from_dlpack, views), padding=1).numpy(), expected.numpy(), 1e-5
        )


@pytest.mark.parametrize("function", [pb.conv2d, pb.conv_transpose2d])
def test_results_keep_the_layout(function):
    x, w = normal(2, 8, 7, 9), normal(8, 8, 3, 3)
    assert function(x, w, padding=1).stride() == x.stride()
    x = normal(2, 7, 9, 8).permute(0, 3, 1, 2)
    assert function(x, w, padding=1).stride() == x.stride()


def backward_nodes(function, wanted, **options):
    """The convolution ops on the tape when the `wanted` of x, weight and bias need gradients."""
    shapes = [(1, 2, 5, 5), (2, 2, 3, 3), (2,)]

    def step(*inputs):
        leaves = [inputs[number].requires_grad_() for number in wanted]
        y = function(*inputs, **options)
        return y, *pb.grad(y.sum(), leaves)

    nodes = pb.trace(step, *(normal(*shape) for shape in shapes)).nodes
    return [node for node in nodes if node.op.name.startswith("Conv")]


@pytest.mark.parametrize("wanted", [(0,), (1,), (2,), (0, 1, 2)])
def test_only_needed_gradients_are_computed(wanted):
    for function, forward, gradients in [
        (pb.conv2d, "Conv", ["ConvTranspose", "ConvWeightBackward", "ConvBiasBackward"]),
        (
            pb.conv_transpose2d,
            "ConvTranspose",
            ["Conv", "ConvWeightBackward", "ConvTransposeBiasBackward"],
        ),
    ]:
        names = [node.op.name for node in backward_nodes(function, wanted)]
        assert names == [forward, *(gradients[number] for number in wanted)]


def test_nodes_name_their_tensors_and_inherit_precision():
    forward, *others, bias = backward_nodes(pb.conv_transpose2d, (0, 1, 2), precision="highest")
    assert (bias.x, bias.bias) == (forward.x, forward.bias)
    assert (bias.output_grad.shape, bias.out.shape) == (forward.out.shape, (2,))
    assert [node.op.precision for node in others] == ["highest", "highest"]


def test_a_bias_gradient_does_not_keep_the_input_alive():
    x = normal(1, 2, 5, 5)
    memory = weakref.ref(x._array)
    y = pb.conv2d(x, normal(2, 2, 3, 3), normal(2, requires_grad=True))
    del x
    assert y.requires_grad
    assert memory() is None


def test_a_saved_graph_keeps_every_option(tmp_path):
    def step(x, w, b):
        y = pb.conv2d(x, w, b, groups=2, precision="highest", **EVERYTHING)
        return tuple(pb.conv2d_backward(x, w, b, y, groups=2, **EVERYTHING))

    inputs = normal(2, 4, 8, 7), normal(6, 2, 3, 2), normal(6)
    program = pb.trace(step, *inputs)
    program.save(tmp_path / "graph")
    loaded = pb.load_graph(tmp_path / "graph")
    assert loaded.nodes == program.nodes
    assert table.bits([loaded(*inputs)]) == table.bits([step(*inputs)])


@pytest.mark.parametrize("transposed", [False, True])
def test_plans_write_what_the_functions_return(transposed, device):
    kind, name = ("ConvTranspose", "conv_transpose2d") if transposed else ("Conv", "conv2d")
    weight = (4, 3, 3, 2) if transposed else (6, 2, 3, 2)
    x, w, b = (normal(*shape, device=device) for shape in [(2, 4, 8, 7), weight, (6,)])
    given = {"x": x, "weight": w, "bias": b, "groups": 2, **EVERYTHING}
    y = getattr(pb, name)(x, w, b, groups=2, **EVERYTHING)
    args = getattr(pb.plans, f"{kind}Args")(out=pb.zeros_like(y), **given)
    pb.plans.select(args).run(args)
    assert table.bits([[args.out]]) == table.bits([[y]])

    expected = getattr(pb, f"{name}_backward")(x, w, b, y, groups=2, **EVERYTHING)._asdict()
    backward_args = getattr(pb.plans, f"{kind}BackwardArgs")
    for names in [list(expected), ["weights_grad"]]:
        outputs = {name: pb.ones_like(expected[name]) for name in names}
        args = backward_args(output_grad=y, **outputs, **given)
        pb.plans.select(args).run(args)
        assert table.bits([outputs.values()]) == table.bits([map(expected.get, names)])


@pytest.mark.parametrize(
    ("x", "weight", "options"),
    [
        ((4, 16, 20, 20), (16, 16, 3, 3), {"padding": 1}),
        ((3, 32, 20, 20), (8, 32, 3, 3), {"padding": 6, "dilation": 6}),
        ((8, 64, 4, 4), (64, 64, 3, 3), {"padding": 1}),
        ((2, 3, 64, 64), (16, 3, 7, 7), {"padding": 3, "stride": 2}),
        ((1, 8, 20, 20), (8, 1, 17, 17), {"padding": 8, "groups": 8}),
    ],
)
def test_workspace_is_smaller_than_the_tensors(x, weight, options):
    x, w = pb.zeros(x), pb.zeros(weight)
    y = pb.conv2d(x, w, **options)
    given = {"x": x, "weight": w, **options}
    for args in [
        pb.plans.ConvArgs(out=y, **given),
        pb.plans.ConvBackwardArgs(output_grad=y, x_grad=pb.zeros_like(x), **given),
        pb.plans.ConvBackwardArgs(output_grad=y, weights_grad=pb.zeros_like(w), **given),
    ]:
        assert pb.plans.select(args).workspace_size < 4 * (x.numel() + w.numel() + y.numel())


def test_other_sizes_need_no_new_direct_kernels(device, monkeypatch):
    owner, kernels = get_device(device), set()
    bind = owner.bind
    monkeypatch.setattr(owner, "bind", lambda command: kernels.add(command.kernel) or bind(command))
    w = normal(2, 1, 1, 13, device=device)
    for batch, height, width in itertools.product([1, 3], [14, 61], [19, 83]):
        pb.conv2d(normal(batch, 2, height, width, device=device), w, padding=(0, 6), groups=2)
    assert len(kernels) == 1


X, W = (2, 4, 6, 6), (6, 4, 3, 3)
z = pb.zeros


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: pb.conv2d(z(2, 3, 6, 6), z(W)),
            ValueError,
            r"must have 4 channels.*\(2, 3, 6, 6\)",
        ),
        (lambda: pb.conv1d(z(X), z(W)), ValueError, "conv1d: the input must have 3 axes"),
        (lambda: pb.conv2d(z(X), z(W), z(5)), ValueError, r"bias must have shape \(6,\)"),
        (lambda: pb.conv2d(z(X), z(W), groups=4), ValueError, "groups must divide"),
        (lambda: pb.conv2d(z(X), z(W), groups=0), ValueError, "groups must be at least 1"),
        (lambda: pb.conv2d(z(X), z(W), stride=0), ValueError, "stride must be from 1"),
        (lambda: pb.conv2d(z(X), z(W), stride=(1.5, 1)), TypeError, "stride must be integers"),
        (lambda: pb.conv2d(z(X), z(W), stride=[1, 1, 1]), ValueError, "one integer or 2"),
        (lambda: pb.conv2d(z(X), z(W), padding=-1), ValueError, "must not be negative"),
        (lambda: pb.conv2d(z(X), z(W), padding=2**40), ValueError, "padding must be at most"),
        (lambda: pb.conv2d(z(X), z(W), padding="full"), ValueError, "'same', 'valid'"),
        (lambda: pb.conv2d(z(X), z(W), None, 2, "same"), ValueError, "needs a stride of 1"),
        (lambda: pb.conv2d(z(X), z(W), dilation=3), ValueError, "kernel must fit"),
        (lambda: pb.conv2d(z(X), z(W), precision="low"), ValueError, "precision must be one of"),
        (lambda: pb.conv2d(z(X), z(6, 4, 0, 3)), ValueError, "not empty"),
        (lambda: pb.conv2d(z(X), z(W, dtype=pb.float64)), TypeError, "float32 and .*float64"),
        (lambda: pb.conv2d(np.zeros(X), z(W)), TypeError, "expects a pullback tensor"),
        (lambda: pb.conv_transpose2d(z(X), z(W)), ValueError, "must have 6 channels"),
        (lambda: pb.conv_transpose2d(z(W), z(4, 1, 1, 1), None, 1, 2), ValueError, "some output"),
        (lambda: pb.conv_transpose2d(z(X), z(W), output_padding=1), ValueError, "output_padding"),
        (lambda: pb.conv2d_backward(z(X), z(W), None, z(X)), ValueError, r"shape \(2, 6, 4, 4\)"),
        (lambda: z(2, 3) @ z(4, 5), ValueError, r"matmul.*\(2, 3\) and \(4, 5\)"),
        (lambda: z(2, 3, 4) @ z(3, 4, 5), ValueError, "equal or 1"),
        (lambda: z(()) @ z(3), ValueError, "matmul"),
        (lambda: z(3, dtype=pb.int32) @ z(3, dtype=pb.int32), TypeError, "one float dtype"),
        (lambda: pb.linear(z(2, 3), z(4, 5)), ValueError, "linear: the weight"),
    ],
)
def test_errors_name_their_cause(call, error, message):
    with pytest.raises(error, match=message) as raised:
        call()
    assert isinstance(raised.value, pb.PullbackError)


@pytest.mark.parametrize(("dilation", "stride", "groups"), [(12, 1, 1), (36, 2, 2), (5, 3, 1)])
def test_the_weight_gradient_of_a_layer_whose_padding_dwarfs_its_image(
    dilation, stride, groups, device
):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(2, 48, 6, 14, generator=generator)
    weight = torch.randn(32, 48 // groups, 3, 3, generator=generator, requires_grad=True)
    options = None, stride, (dilation, dilation + 1), dilation, groups
    out = torch.conv2d(x, weight, *options)
    (expected,) = torch.autograd.grad(out.square().sum(), weight)
    own = pb.tensor(weight.detach().numpy(), device=device, requires_grad=True)
    out = pb.conv2d(pb.tensor(x.numpy(), device=device), own, *options, precision="highest")
    (found,) = pb.grad(out.square().sum(), own)
    torch.testing.assert_close(torch.tensor(found.numpy()), expected, rtol=1e-4, atol=1e-2)
