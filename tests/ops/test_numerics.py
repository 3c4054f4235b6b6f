"""Results that fit their dtype although a step of the plain formula would not.

Each element of each value and gradient is compared, relative to its own size, with PyTorch in
float64 on the same rounded inputs.
"""

import math
from typing import NamedTuple

import numpy as np
import pytest
import torch

import pullback as pb
import table
from emulator import emulator
from foreign import compiling_device

INF = math.inf
ERROR = {pb.float32: 2e-5, pb.float16: 2**-10, pb.bfloat16: 2**-7}
LEAST = {pb.float32: 1e-37, pb.float16: 2**-24, pb.bfloat16: 1e-37}
eagerly_and_compiled = pytest.mark.parametrize(
    "wrap", [lambda fn: fn, pb.jit], ids=["eager", "jit"]
)


class Hard(NamedTuple):
    name: str
    function: object
    inputs: list
    dtype: pb.dtype = pb.float32


def hard(name, function, *inputs, dtype=pb.float32):
    return Hard(f"{name}-{dtype}", function, [np.array(x, np.float64) for x in inputs], dtype)


def scaled(values, scales=(3e19, 1e30, 1.0, 3e-25)):
    """The values at each scale, one to a row."""
    return np.multiply.outer(scales, values)


def attend(**options):
    return lambda m, *inputs: m.scaled_dot_product_attention(*inputs, **options)


def normalised(name, *options, **keywords):
    return lambda m, x: getattr(m, name)(x, *options, **keywords)


SPREAD, LONG = [1.0, -0.5, 0.25, 2.0, -3.0], np.resize([1.0, -0.5, 0.25, 2.0, -3.0], 40_000)
TAILS = [-1e30, -80.0, -20.0, -12.5, -9.0, -5.25, -3.5, -1e-20, 1e-20, 5.25, 15.0, 90.0, 3e38]
HUGE = (3e19, 1e30)
HALVES = (pb.float16, pb.bfloat16)
VALUES = [[[1.0], [0.0]]]

HARD = [
    hard("std", lambda m, x: x.std(1), scaled([1.0, -1.0, 0.0])),
    hard("std-long", lambda m, x: x.std(1), scaled(LONG)),
    hard("std-columns", lambda m, x: x.std(0), scaled(SPREAD).T.copy()),
    hard("var", lambda m, x: x.var(1), scaled([3.0, -3.0, *[0.1] * 30], (1e19, 1e-15))),
    hard("var-far-from-zero", lambda m, x: [x.var(), x.std()], np.add(2**24, [0, 2, 2, 8])),
    *(
        hard(f"norm-{p}", lambda m, x, p=p: x.norm(p, 1), scaled(SPREAD, (*HUGE, 100, 3e-25)))
        for p in (2, 3, 0.5, -2)
    ),
    hard("norm-20", lambda m, x: [x.norm(20, 1), x.norm(-20, 1)], [[200, 100], [2e-4, 1e-4]]),
    hard("norm-long", lambda m, x: x.norm(2, 1), scaled(LONG)),
    hard("norm-of-zeros", lambda m, x: [x.norm(p) for p in (2, 3)] + [x.std()], [0.0, 0.0]),
    hard("normalize", lambda m, x: m.normalize(x, eps=1e-30), scaled(SPREAD)),
    hard(
        "cosine",
        lambda m, a, b: m.cosine_similarity(a, b),
        scaled(SPREAD, HUGE),
        [[2e25, 0, 1e25, 0, 0]],
    ),
    hard("mean", lambda m, x: x.mean(), [3e38, 2e38, 3e38]),
    hard("layer_norm", normalised("layer_norm", (5,)), scaled(SPREAD, HUGE)),
    hard("layer_norm-no-eps", normalised("layer_norm", (5,), eps=0.0), scaled(SPREAD)),
    hard("group_norm", normalised("group_norm", 1), scaled([SPREAD], HUGE)),
    hard("instance_norm", normalised("instance_norm"), scaled([LONG], HUGE)),
    hard(
        "batch_norm",
        normalised("batch_norm", None, None, training=True),
        scaled(SPREAD, HUGE).T.copy(),
    ),
    hard("prod", lambda m, x: x.prod(), [1e25, 1e-25, 1e25, 1e-25, 1e25, 1e-25]),
    hard("prod-after-zero", lambda m, x: x.prod(), [0, 0, *[1e30] * 9]),
    hard("cumprod", lambda m, x: x.cumprod(0)[-1], [1e-30, 1e-9, 1e30, 1e9, 1e-8][::-1]),
    hard("cumprod-after-zero", lambda m, x: x.cumprod(0)[2:], [0, 0, *[1e30] * 20]),
    hard("cumsum", lambda m, x: x.cumsum(0), [-3e38, 0, 2e38, 2e38, 1e38]),
    hard("logsumexp", lambda m, x: x.logsumexp(1), [[3e38, 1], [-INF, -3e38], [-200, -201]]),
    hard("softmax", lambda m, x: x.softmax(1), [[3e38, -3e38, 0], [-INF, 1, 2], [0, -70, -1]]),
    hard("log_softmax", lambda m, x: x.log_softmax(1), [[-INF, 1, 2], [0, -1e30, -1]]),
    hard("lerp", lambda m, a, b: m.lerp(a, b, 0.25), [3e38, 1], [-3e38, 2]),
    hard("lerp", lambda m, a, b: m.lerp(a, b, 0.3), [6e4, 301], [-6e4, -700], dtype=pb.float16),
    hard("atan2", lambda m, a, b: m.atan2(a, b), [3e20, 3e-25, 0], [1e20, -1e-25, 1]),
    hard("power-0", lambda m, x: x**0, [math.nan, 0, INF]),
    hard("asin", lambda m, x: [x.asin(), x.acos()], [0.9999, -0.99993]),
    *(hard(name, normalised(name), TAILS) for name in ("softplus", "logsigmoid", "mish", "elu")),
    hard("erfc", normalised("erfc"), [-3, 0.1, 4, 9]),
    hard(
        "attention", attend(scale=1.0), [[[200.0]]], [[[400.0], [200.0]]], VALUES, dtype=pb.float16
    ),
    hard(
        "attention",
        attend(scale=1.0),
        [[[1.0, 1.0]]],
        [[[254.0, 3.0], [256.0, 0.0]]],
        VALUES,
        dtype=pb.bfloat16,
    ),
    hard(
        "attention-lowest-mask",
        attend(),
        [[[5.0]]],
        [[[-5.0], [-5.25]]],
        VALUES,
        [[-65504.0] * 2],
        dtype=pb.float16,
    ),
    hard(
        "attention-all-masked",
        attend(),
        [[[1.0], [2.0]]],
        [[[3.0], [2.0]]],
        VALUES,
        [[-INF, -INF], [0, 1]],
    ),
    hard(
        "linear",
        lambda m, *xs: m.linear(*xs),
        [[300.0]],
        [[300.0], [1.0]],
        [-6e4, 1],
        dtype=pb.float16,
    ),
    hard(
        "linear",
        lambda m, *xs: m.linear(*xs),
        [[256.0, 1.0]],
        [[1.0, 1.0]],
        [-256.0],
        dtype=pb.bfloat16,
    ),
    hard(
        "linear-one-bias",
        lambda m, *xs: m.linear(*xs),
        [[256.0, 1.0]],
        [[1.0, 1.0], [1.0, 2.0]],
        [-256.0],
        dtype=pb.bfloat16,
    ),
    *(
        hard(name, function, [300.0, -290.0, 7.0, 0.01, 120.0, -3.0], dtype=dtype)
        for dtype in HALVES
        for name, function in {
            "std": lambda m, x: x.std(),
            "norm": lambda m, x: x.norm(),
            "logsumexp": lambda m, x: x.logsumexp(0),
            "cumsum": lambda m, x: x.cumsum(0),
            "glu": lambda m, x: m.glu(x),
            "layer_norm": normalised("layer_norm", (6,)),
        }.items()
    ),
]


def with_gradients(m, grad, function, inputs, like):
    """The seeds are uneven, so that the gradient of a softmax or a norm does not vanish."""
    outputs = table.as_list(function(m, *inputs))
    found = list(outputs)
    for y in outputs:
        seed = np.resize([1.0, 0.25, -0.5, 2.0, 0.75, -1.0, 1.5], tuple(y.shape))
        found += grad(y, inputs, like(seed), retain_graph=True)
    return [y.detach() for y in found]


@eagerly_and_compiled
@pytest.mark.parametrize("row", HARD, ids=lambda row: row.name)
def test_hard_inputs_match_float64(row, wrap, device):
    def like(values):
        return pb.tensor(values, dtype=row.dtype, device=device)

    ours = [like(x).requires_grad_() for x in row.inputs]
    exact = [torch.tensor(x.numpy().astype(np.float64), requires_grad=True) for x in ours]
    found = wrap(lambda *xs: with_gradients(pb, pb.grad, row.function, xs, like))(*ours)
    wanted = with_gradients(table.TORCH, torch.autograd.grad, row.function, exact, torch.tensor)
    for number, (actual, expected) in enumerate(zip(found, wanted, strict=True)):
        assert actual.dtype is row.dtype
        np.testing.assert_allclose(
            actual.float().numpy(),
            expected,
            ERROR[row.dtype],
            LEAST[row.dtype],
            err_msg=f"{number}",
        )


@eagerly_and_compiled
def test_gelu_keeps_its_tail(wrap, device):
    """PyTorch's own float64 cancels here, so the reference is the formula."""
    x = pb.tensor(TAILS, device=device, requires_grad=True)
    exact = x.numpy().astype(np.float64)
    gate = np.vectorize(math.erfc)(-exact / math.sqrt(2)) / 2
    slope = gate + exact * np.exp(-(exact**2) / 2) / math.sqrt(2 * math.pi)
    out, (grad,) = wrap(lambda x: (y := pb.gelu(x), pb.grad(y, x, pb.ones_like(y))))(x)
    np.testing.assert_allclose(out.numpy(), exact * gate, 2e-5, 1e-37)
    np.testing.assert_allclose(grad.numpy(), slope, 2e-5, 1e-37)


@pytest.mark.parametrize("function", [pb.gelu, lambda x: pb.gelu(x, "tanh"), pb.mish, pb.hardswish])
def test_gates_have_their_limits(function, device):
    x = pb.tensor([-INF, -1e25, 2.0**90, INF], device=device, requires_grad=True)
    out = function(x)
    assert out.tolist() == [0, 0, 2.0**90, INF]
    assert pb.grad(out, x, pb.ones_like(x))[0].tolist() == [0, 0, 1, 1]
    assert function(x.new_full((1,), math.nan)).isnan().item()


def test_logsumexp_gives_masked_elements_no_gradient(device):
    x = pb.tensor([[-INF, -INF], [-INF, 2.0], [INF, 100.0]], device=device, requires_grad=True)
    out = x.logsumexp(1)
    assert out.tolist() == [-INF, 2, INF]
    grad = pb.grad(out, x, pb.ones_like(out))[0]
    assert (grad[:2].tolist(), grad[2, 1].item()) == ([[0, 0], [0, 1]], 0)


def test_the_cpu_rounds_powers_as_float64_would():
    rng = np.random.default_rng(0)
    special = [0.0, 1.0, 2.0, 3.0, 0.5, 10.0, 1e-45, 1e-30, 2.0**24 + 2, 3e38, math.inf, math.nan]
    bases = [*special, *np.exp(rng.normal(0, 9, 99)), *(1 + rng.normal(0, 1e-5, 20))]
    exponents = [*special, *range(4, 40), *rng.normal(0, 3, 99), 1e6]
    a, b = (np.float32([*x, *np.negative(x)]) for x in (bases, exponents))
    with np.errstate(all="ignore"):
        expected = np.power(a[:, None].astype(float), b).astype(np.float32)
    found = pb.pow(pb.tensor(a)[:, None], pb.tensor(b)).numpy()
    numbers = ~np.isnan(expected)
    assert (np.isnan(found) != numbers).all()
    # Where float64 lies almost half-way between two results, either will do.
    distances = abs(found.view(np.int32).astype(int) - expected.view(np.int32))[numbers]
    assert distances.max() <= 1
    assert distances.mean() < 1e-3


def test_atan2_is_level_at_infinity(device):
    x = pb.tensor([INF, 2.0], device=device, requires_grad=True)
    assert pb.grad(pb.atan2(x[0], x[1]), x)[0].tolist() == [0, 0]


def test_a_masked_key_may_hold_anything(device):
    query, value = pb.ones(2, 1, device=device), pb.tensor([[3.0], [5.0]], device=device)
    key = pb.tensor([[1.0], [INF]], device=device)
    mask = pb.tensor([[True, False], [False, False]], device=device)
    assert pb.scaled_dot_product_attention(query, key, value, mask).tolist() == [[3], [0]]


@pytest.mark.parametrize("scale", [1e200, 1e-200])
def test_float64_has_the_same_range(scale):
    x = pb.tensor([3 * scale, -4 * scale], dtype=pb.float64)
    assert x.norm().item() == pytest.approx(5 * scale, rel=1e-15, abs=0)
    assert x.std(correction=0).item() == pytest.approx(3.5 * scale, rel=1e-15, abs=0)
    assert pb.layer_norm(x, (2,), eps=0.0).tolist() == pytest.approx([1, -1], rel=1e-15)
    factors = pb.tensor([scale, scale, 1 / scale, 1 / scale], dtype=pb.float64)
    assert factors.prod().item() == pytest.approx(1, rel=1e-15)


@pytest.mark.parametrize(("order", "scale"), [(2, 1e25), (2, 1e-25), (20, 100.0)])
def test_clipping_finds_any_norm_that_fits(order, scale, device):
    parameters = [pb.zeros(1, device=device, requires_grad=True) for _ in range(2)]
    for parameter, value in zip(parameters, (3, 4), strict=True):
        parameter.grad = pb.tensor([value * scale], device=device)
    length = (3**order + 4**order) ** (1 / order)
    norm = pb.nn.utils.clip_grad_norm_(parameters, 1.0, order)
    assert norm.item() == pytest.approx(length * scale, rel=1e-6, abs=0)
    assert parameters[0].grad.item() == pytest.approx(3 * min(scale, 1 / length), rel=1e-6, abs=0)


def test_adam_survives_gradients_whose_squares_overflow(device):
    ours, theirs = pb.ones(2, device=device, requires_grad=True), torch.ones(2, requires_grad=True)
    for m, parameter in ((pb, ours), (torch, theirs)):
        optimiser = m.optim.Adam([parameter], 0.1)
        for _ in range(3):
            parameter.grad = m.tensor([3e19, 1e30], device=parameter.device)
            optimiser.step()
    np.testing.assert_allclose(ours.numpy(), theirs.detach(), rtol=1e-5)


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_90"])
def test_half_attention_and_linear_compile_for_tensor_cores(arch):
    pytest.importorskip("cuda.bindings")
    x = pb.zeros(
        4, 8, 1024, 64, dtype=pb.bfloat16, device=compiling_device(arch), requires_grad=True
    )
    out = pb.linear(pb.scaled_dot_product_attention(x, x, x), x[0, 0], x[0, 0, :, 0])
    assert pb.grad(out, x, out)[0].dtype is pb.bfloat16


@pytest.mark.parametrize("major", [8, 9])
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (attend(), [(2, 40, 32), (2, 27, 32), (2, 27, 24)]),
        (lambda m, *xs: m.linear(*xs), [(2, 35, 40), (72, 40), (72,)]),
        (lambda m, *xs: m.linear(*xs), [(17, 2048), (19, 2048), (19,)]),
    ],
    ids=["attention", "linear", "deep-linear"],
)
def test_half_attention_and_linear_on_emulated_tensor_cores(function, shapes, major):
    table.check(table.case("half", function, *shapes), pb.bfloat16, emulator(major), higher=False)


@pytest.mark.parametrize(
    ("function", "values", "direction", "gradient", "tangent"),
    [
        (pb.elu, [np.inf, -np.inf], [1, 1], [1, 0], [1, 0]),
        (pb.prod, [np.inf, -2, 3], [1, 0, 0], [-6, np.inf, -np.inf], -6),
        (pb.var, [np.inf, 0, 2], [0, 1, 0], [np.nan, -np.inf, -np.inf], np.nan),
        (lambda x: x.cumprod(0), [np.inf, 2, 3], [0, 0, 1], [9, np.inf, np.inf], [0, 0, np.inf]),
    ],
)
def test_derivatives_beside_an_infinity(function, values, direction, gradient, tangent, device):
    x, direction = (pb.tensor(v, dtype=pb.float32, device=device) for v in (values, direction))
    found = pb.func.grad(lambda y: function(y).sum())(x), pb.jvp(function, (x,), (direction,))[1]
    np.testing.assert_array_equal(found[0].numpy(), gradient)
    np.testing.assert_array_equal(found[1].numpy(), tangent)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integers_of_every_size_divide_exactly(dtype, device):
    rng, info = np.random.default_rng(0), np.iinfo(dtype)
    edges = np.array([info.min, info.min + 1, -3, -1, 1, 2, 7, info.max - 1, info.max], dtype)
    drawn = rng.integers(info.min, info.max, (2, 20_000), dtype) >> rng.integers(
        0, info.bits, (2, 20_000), dtype
    )
    a, b = np.concatenate([drawn, np.reshape(np.meshgrid(edges, edges), (2, -1))], 1)
    b[b == 0] = 1
    with np.errstate(over="ignore"):
        for x in (a, a // b * b, a // b * b - 1):
            ours = pb.tensor(x, device=device), pb.tensor(b, device=device)
            np.testing.assert_array_equal(pb.floor_divide(*ours).numpy(), x // b)
            np.testing.assert_array_equal(pb.remainder(*ours).numpy(), x % b)
