"""The kernel language means the same on every back end."""

import itertools
import math
import operator

import ml_dtypes
import numpy as np
import pytest

from programs import evaluate, has_dtype, portable_webgpu, run_plan
from pullback import lang
from pullback.backends import get_device
from pullback.dtypes import float32, int32, int64, uint32
from pullback.kernels.common.mapping import launch_map
from pullback.planning.arguments import Scalar

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

F32 = np.finfo(np.float32)
SPECIALS = np.float32(
    [np.nan, *(sign * x for x in (0, 0.5, 1, 1.5, 2, 2.5, 3, 1e-30, 1e30, F32.max, np.inf)
               for sign in (1.0, -1.0))]
)  # fmt: skip
STORED = (np.bool_, np.uint8, np.float16, ml_dtypes.bfloat16, np.float32, np.int32, np.int64)


@pytest.fixture
def gpu(device):
    if not get_device(device).target.is_gpu:
        pytest.skip("only GPUs have workgroups")
    return device


def with_portable(device):
    return [device, portable_webgpu()] if device == "webgpu" else [device]


def pairs(values):
    return [grid.ravel() for grid in np.meshgrid(values, values)]


def integers(dtype):
    """Those round each power of two that a carry or a sign could go wrong at, and some others."""
    bits = np.iinfo(dtype).bits
    powers = [2**n for n in (0, 3, 16, 24, 31, 32, 33, 53, 63) if n < bits]
    edges = [(sign * x + step) % 2**bits for x in powers for sign in (1, -1) for step in (-1, 0, 1)]
    rng = np.random.default_rng(0)
    drawn = rng.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), 30) >> rng.integers(0, bits, 30)
    return np.concatenate([np.array(edges, np.uint64).astype(dtype), drawn.astype(dtype)])


def assert_same(actual, expected):
    """The same bits, but that any NaN is as good as another."""
    assert actual.dtype == expected.dtype
    if actual.dtype.kind not in "biu":
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        np.testing.assert_array_equal(*(np.signbit(x[~np.isnan(x)]) for x in (actual, expected)))
    np.testing.assert_array_equal(actual, expected)


def assert_ulps(device, actual, exact, most, *inputs):
    """Errors of at most `most` units in the last place. WebGPU may flush subnormals to zero."""
    rounded = exact.astype(np.float32)
    errors = np.abs(actual - exact) / np.spacing(np.minimum(np.abs(rounded), np.float32(3e38)))
    is_right = (errors <= most) | (actual == rounded) | (np.isnan(actual) & np.isnan(exact))
    if device == "webgpu":
        is_right |= (np.abs(exact) < F32.tiny) & (actual == 0)
    worst = np.argmax(np.where(is_right, -1, np.nan_to_num(errors, nan=np.inf)))
    assert is_right.all(), (
        f"{(~is_right).sum()} are wrong; {[x[worst] for x in inputs]} gives {actual[worst]!r}, "
        f"{errors[worst]:.1f} units from {exact[worst]!r}"
    )


# Integers and booleans.

SHARED_OPERATORS = {
    name: (getattr(operator, name),) * 2 for name in ("and_", "or_", "xor", "lt", "le", "eq", "ne")
} | {
    "min": (lang.minimum, np.minimum),
    "max": (lang.maximum, np.maximum),
    "not": (lambda a, _: ~a,) * 2,
    "select": (lambda a, b: lang.where(a != b, a, ~b), lambda a, b: np.where(a != b, a, ~b)),
}
INTEGER_OPERATORS = SHARED_OPERATORS | {
    **{name: (getattr(operator, name),) * 2 for name in ("add", "sub", "mul")},
    "neg": (lambda a, _: -a,) * 2,
    "left": (lambda a, b: a << (b & (8 * a.dtype.itemsize - 1)),) * 2,
    "right": (lambda a, b: a >> (b & (8 * a.dtype.itemsize - 1)),) * 2,
}


def evaluate_all(device, functions, *inputs):
    """Each function's results as the dtype of the inputs, from one kernel."""

    def body(k, at, out, *sources):
        values = [at.load(x) for x in sources]
        for row, function in enumerate(functions):
            out.store((row, *at.coordinates), function(*values), at.mask)

    def plan(p, out, *sources):
        launch_map(p, body, sources[0].shape, out, *sources, lanes=2)

    out = np.zeros((len(functions), inputs[0].size), inputs[0].dtype)
    return run_plan(device, plan, out, *inputs)[0]


def check_operators(device, operators, a, b):
    results = evaluate_all(device, [ours for ours, _ in operators.values()], a, b)
    for actual, (name, (_, reference)) in zip(results, operators.items(), strict=True):
        try:
            assert_same(actual, np.asarray(reference(a, b)).astype(a.dtype))
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from None


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integers_wrap(device, dtype):
    check_operators(device, INTEGER_OPERATORS, *pairs(integers(dtype)))


def test_booleans(device):
    logical = {
        name: SHARED_OPERATORS[name] for name in ("and_", "or_", "xor", "eq", "ne", "not", "select")
    }
    check_operators(device, logical, *pairs([False, True]))


def test_unsigned_integers(device):
    operators = INTEGER_OPERATORS | {
        "divide": (lambda a, b: a // (b | 1),) * 2,
        "mul_high": (lang.mul_high, lambda a, b: (a.astype(np.uint64) * b) >> np.uint64(32)),
        "count_bits": (lambda a, _: lang.count_bits(a), lambda a, _: np.bitwise_count(a)),
    }

    def unsigned(ours, reference):
        return (
            lambda a, b: ours(a.bitcast(uint32), b.bitcast(uint32)),
            lambda a, b: reference(a.view(np.uint32), b.view(np.uint32)),
        )

    viewed = {name: unsigned(*functions) for name, functions in operators.items()}
    check_operators(device, viewed, *pairs(integers(np.int32)))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integer_division(device, dtype):
    a, b = pairs(integers(dtype))
    low = np.iinfo(dtype).min
    defined = (b != 0) & ~((a == low) & (b == -1))
    quotient = {"div": (operator.truediv, lambda a, b: (a - np.fmod(a, b)) // b)}
    check_operators(device, quotient, a[defined], b[defined])
    indices = {"floordiv": (operator.floordiv,) * 2, "mod": (operator.mod,) * 2}
    check_operators(device, indices, a[(a >= 0) & (b > 0)], b[(a >= 0) & (b > 0)])
    check_operators(device, {"abs": (lambda a, _: abs(a),) * 2}, a[a != low], b[a != low])


def test_division_by_a_number_given_at_launch(device):
    def body(k, at, x, divisor):
        at.store(x, at.load(x) // divisor)

    x = integers(np.int32) & 0x7FFFFFFF
    for divisor in (1, 2, 3, 7, 641, 2**16 + 1, 2**30 + 1, 2**31 - 1):

        def plan(p, x, divisor=divisor):
            launch_map(p, body, x.shape, x, Scalar(divisor, int32), lanes=1)

        assert_same(run_plan(device, plan, x)[0], x // divisor)


@pytest.mark.parametrize("source", [np.bool_, np.int32, np.int64, np.float32])
@pytest.mark.parametrize("result", [np.bool_, np.uint8, np.int32, np.int64, np.float32])
def test_casts(device, source, result):
    ties = [(2**24 + odd << 20) + step for odd in (1, 3) for step in (-1, 0, 1)]
    x = np.concatenate([integers(np.int64), ties]).astype(source)
    if source is np.float32 and np.dtype(result).kind in "iu":
        x = np.concatenate([x, x / 7, np.float32([0.99, -0.99, 1e-30])])
        x = x[(x >= np.iinfo(result).min) & (x.astype(np.float64) < np.iinfo(result).max)]
    assert_same(evaluate(device, lambda x: x, x, dtype=result), x.astype(result))


# Floats.


def of_first(function):
    return lambda a, _: function(a)


FLOAT_OPERATORS = {
    **{name: SHARED_OPERATORS[name] for name in ("lt", "le", "eq", "ne")},
    **{name: INTEGER_OPERATORS[name] for name in ("add", "sub", "mul", "neg")},
    "not less": (lambda a, b: ~(a < b),) * 2,
    "not at most": (lambda a, b: ~(a <= b),) * 2,
    "not itself": (lambda a, _: a != a,) * 2,
    "under infinity": (lambda a, _: a < math.inf,) * 2,
    "at least NaN": (lambda a, _: a >= math.nan,) * 2,
    "times zero": (lambda a, _: a * 0.0,) * 2,
    "plus zero": (lambda a, _: a + 0.0,) * 2,
    "less itself": (lambda a, _: a - a,) * 2,
    "over itself": (lambda a, _: a / a,) * 2,
    "lost in a sum": (lambda a, b: (a + b) - a,) * 2,
    "plus infinity": (lambda a, _: a + math.inf,) * 2,
    "masked": (
        lambda a, b: (b > 1.0).to(a.dtype) * a,
        lambda a, b: np.where(b > 1, 1, 0) * a,
    ),
    "min": (lang.minimum, lambda a, b: np.where(a < b, a, b)),
    "max": (lang.maximum, lambda a, b: np.where(a > b, a, b)),
    "clamp": (lambda a, _: lang.clamp(a, -1.0, 2.0), lambda a, _: np.clip(a, -1, 2)),
    "abs": (lambda a, _: abs(a),) * 2,
    **{
        name: (of_first(getattr(lang, name)), of_first(getattr(np, name)))
        for name in ("floor", "ceil", "trunc", "rint", "isnan", "isinf", "isfinite")
    },
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_floats_follow_ieee_at_special_values(device, dtype):
    if not has_dtype(device, dtype):
        pytest.skip(f"{device} has no float64")
    check_operators(device, FLOAT_OPERATORS, *pairs(SPECIALS.astype(dtype)))


def test_constants_may_overflow(device):
    def huge(dtype, number):
        return lambda x, _: x + (lang.constant(number, dtype) * number).to(float32)

    operators = {
        "float": (huge(float32, 1e30), lambda x, _: x + np.inf),
        "integer": (huge(int32, 2**16 + 1), lambda x, _: x + (2**17 + 1)),
        "over zero": (lambda x, _: x + lang.constant(1.0, float32) / 0.0, lambda x, _: x + np.inf),
        "least": (lambda x, _: x.to(int32) + -(2**31), lambda x, _: x - 2**31),
    }
    check_operators(device, operators, *pairs(np.float32([1, 2])))


def test_quotients_and_roots_of_whole_numbers_are_exact(device):
    a, b = pairs(np.arange(1, 400, dtype=np.float32))
    assert_same(evaluate(device, operator.truediv, a * b, b), a)
    assert_same(evaluate(device, lang.sqrt, a * a), a)


def spread(seed, low=1e-37, high=3e38, count=20000):
    """Numbers of either sign, as many in each octave."""
    rng = np.random.default_rng(seed)
    sizes = np.exp(rng.uniform(math.log(low), math.log(high), count))
    return (sizes * rng.choice([-1, 1], count)).astype(np.float32)


def platform(name):
    return lambda *args: lang.call(name, *args)


# The most units in the last place that each may be off by.
UNARY = {
    "sqrt": (lang.sqrt, np.sqrt, 2),
    "exp": (lang.exp, np.exp, 2.5),
    "exp_of_negative": (lambda x: lang.exp_of_negative(-abs(x)), lambda x: np.exp(-abs(x)), 2.5),
    "exp2": (lang.exp2, np.exp2, 2.5),
    "expm1": (lang.expm1, np.expm1, 3),
    "log": (lang.log, np.log, 3),
    "log1p": (lang.log1p, np.log1p, 4),
    "tanh": (lang.tanh, np.tanh, 4),
    "sin": (lang.sin, np.sin, 4),
    "cos": (lang.cos, np.cos, 4),
    "erf": (lang.erf, np.vectorize(math.erf), 5),
    "erfc": (lang.erfc, np.vectorize(math.erfc), 8),
    "asin": (lang.asin, np.arcsin, 4),
    "acos": (lang.acos, np.arccos, 4),
    "atan": (lang.atan, np.arctan, 4),
    "sinh": (lang.sinh, np.sinh, 4),
    "cosh": (lang.cosh, np.cosh, 4),
}
BINARY = {
    "div": (operator.truediv, np.divide, 1),
    "fma": (lambda a, b: lang.fma(abs(a), abs(b), 1.0), lambda a, b: abs(a * b) + 1, 1),
    "fmod": (lang.fmod, np.fmod, 0),
    "atan2": (lang.atan2, np.arctan2, 4),
    "pow": (platform("pow"), np.power, 5),
}


@pytest.mark.parametrize("name", UNARY)
def test_accuracy_of_functions_of_one_value(device, name):
    function, reference, most = UNARY[name]
    near_one = 1 + spread(1, 1e-7, 0.5)
    zeros_of_sine = np.arange(-6000, 6000) * (np.pi / 2)
    parts = [SPECIALS, spread(0), spread(2, 0.01, 110), near_one, -near_one, zeros_of_sine]
    x = np.concatenate([*parts, np.linspace(88, 90, 200)]).astype(np.float32)
    assert_ulps(device, evaluate(device, function, x), reference(x.astype(np.float64)), most, x)


@pytest.mark.parametrize("name", BINARY)
def test_accuracy_of_functions_of_two_values(device, name):
    function, reference, most = BINARY[name]
    parts = [
        pairs(SPECIALS),
        pairs(np.arange(-40, 40)),
        (spread(0), spread(1)),
        (spread(2), spread(3, 1e-3, 2)),
        (spread(4, 0.1, 10), spread(5, 0.1, 200)),
        (1 + spread(6, 1e-7, 0.1), spread(7, 1, 1e9)),
    ]
    a, b = (np.concatenate(side).astype(np.float32) for side in zip(*parts, strict=True))
    exact = reference(a.astype(np.float64), b.astype(np.float64))
    assert_ulps(device, evaluate(device, function, a, b), exact, most, a, b)
    if (device, name) == ("webgpu", "div"):  # As hardware divides, though here perhaps unfused.
        assert_ulps(device, evaluate(portable_webgpu(), function, a, b), exact, 2.5, a, b)


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("lanes", [1, 8])
def test_every_half_value_widens_and_every_boundary_rounds_to_even(device, half, lanes):
    every = np.arange(2**16, dtype=np.uint16).view(half)
    wide = every.astype(np.float32)
    assert_same(evaluate(device, lambda x: x, every, dtype=np.float32, lanes=lanes), wide)
    steps = np.unique(wide[np.isfinite(wide)]).astype(np.float64)
    beyond = 2 * steps[-1] - steps[-2]
    steps = np.concatenate([[-beyond], steps, [beyond]])
    ties = ((steps[1:] + steps[:-1]) / 2).astype(np.float32)
    odd_nans = np.uint32([0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF]).view(np.float32)
    beside = [np.nextafter(ties, np.float32(way)) for way in (-np.inf, np.inf)]
    x = np.concatenate([wide, ties, *beside, SPECIALS, odd_nans])
    assert_same(evaluate(device, lambda x: x, x, dtype=half, lanes=lanes), x.astype(half))


# Vectors, memory and control flow.


def test_vectors(device):
    def kernel(k, x, out):
        a, b = x.load((0,), 4), x.load((4,), 4)
        out.store((0, 0), lang.shuffle(a, b, (7, 0, 5, 2)))
        out.store((1, 0), lang.pack([b[1], 9, a[3], lang.fold_lanes(a)]))
        out.store((2, 0), a[1].splat(4) + (lang.iota(4) + 1) + lang.iota(4) * 2**30 * 4)
        tests = [f(a > limit) for f in (lang.any_lane, lang.all_lanes) for limit in (0, 4)]
        out.store((3, 0), lang.pack(tests))

    x, out = np.arange(1, 9, dtype=np.int32), np.zeros((4, 4), np.int32)
    _, out = run_plan(device, lambda p, *args: p.launch(kernel, 1, *args), x, out)
    assert out.tolist() == [[8, 1, 6, 3], [6, 9, 4, 10], [3, 4, 5, 6], [1, 0, 1, 0]]


def sample(dtype, count):
    values = np.random.default_rng(1).integers(0, 2 if dtype is np.bool_ else 200, count)
    return (values * (2**33 + 1) if dtype is np.int64 else values).astype(dtype)


@pytest.mark.parametrize("dtype", STORED)
def test_accesses_of_every_width_touch_only_their_own_elements(device, dtype):
    def kernel(k, x, out):
        source, target, yes = x.buffer, out.buffer, k.group == 0
        source.prefetch(10**6)
        for start, lanes in ((0, 16), (16, 8), (24, 4), (30, 2), (33, 1)):
            target.store(start, source.load(start + 16, lanes, aligned=True), aligned=True)
        target.store(35, source.load(1, 4))
        target.store(40, source.load(4, 4, yes, aligned=True), yes, aligned=True)
        target.store(44, source.load(4, 4, aligned=True), ~yes, aligned=True)
        target.store(48, source.load(10**6, 4, ~yes, aligned=True), aligned=True)
        lane = lang.iota(4)
        target.store(52, source.load(8, 4, lane < 2, aligned=True), lane < 3, aligned=True)
        target.scatter(63, lane * -2, source.gather(9, lane.to(int64) * -3, lane != 1), lane != 2)

    def plan(p, x, out):
        p.launch(kernel, 1, x.narrow(0, 16, 64), out.narrow(0, 16, 64))

    whole_x, before = sample(dtype, 80), np.ones(96, dtype)
    x, after = whole_x[16:], before.copy()
    out = after[16:]
    out[:28], out[30:32], out[33], out[35:39] = x[16:44], x[46:48], x[49], x[1:5]
    out[40:44], out[48:52], out[52:54], out[54] = x[4:8], 0, x[8:10], 0
    out[63], out[61], out[57] = x[9], 0, x[0]
    for name in with_portable(device):
        assert_same(run_plan(name, plan, whole_x, before)[1], after)


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.float16])
def test_distant_threads_may_write_neighbouring_narrow_elements(device, dtype):
    def body(k, at, x, out):
        at.store(out, at.load(x))

    def plan(p, x, out):
        views = [view.permute((1, 0)) for view in (x, out)]
        launch_map(p, body, views[0].shape, *views, lanes=1)

    x = sample(dtype, 3 * 50001).reshape(-1, 3)
    assert_same(run_plan(device, plan, x, np.ones_like(x))[1], x)


@pytest.mark.parametrize("dtype", STORED)
def test_local_arrays_round_as_buffers_do(device, dtype):
    def body(k, at, x, out):
        local = k.local(out.dtype, 4)
        for i in k.range(4):
            local[i] = at.load(x) + i.to(int32)
        at.store(
            out,
            local[at.coordinates[0] % 4].to(float32)
            == local.load(0, 4, aligned=True)[2].to(float32),
        )

    def plan(p, x, out):
        launch_map(p, body, x.shape, x, out, lanes=1)

    x = np.arange(-8, 9000, 7, dtype=np.int32)
    expected = (x + np.arange(x.size) % 4).astype(dtype) == (x + 2).astype(dtype)
    assert_same(run_plan(device, plan, x, np.zeros(x.size, dtype))[1], expected.astype(dtype))


def test_branches_and_loops(device):
    def body(k, at, x, out):
        number, steps = k.variable(at.load(x)), k.variable(0, int64)
        with k.loop():
            k.break_if(number.value == 1)
            with k.when((number.value & 1) == 0):
                number.value >>= 1
            with k.otherwise():
                number.value = 3 * number.value + 1
            steps.value += 1
        for i in k.range(lang.constant(2**32 - 4, int64), 2**32 + 20, 3, unroll=2):
            k.break_if(i > 2**32 + at.load(x).to(int64))
            steps.value += 1000
        at.store(out, steps.value)

    def plan(p, x, out):
        launch_map(p, body, x.shape, x, out, lanes=1)

    _, out = run_plan(device, plan, np.int32([1, 2, 6, 27]), np.zeros(4, np.int64))
    assert out.tolist() == [2000, 3001, 4008, 8111]


def test_unrolled_loops(device):
    def body(k, at, x, out):
        total = k.variable(0, int32)
        for bounds in [(1, at.load(x), 2), (3,), (8,), (2, 13), (5, 5)]:
            for i in k.range(*bounds, unroll=4):
                total.value = total.value * 3 + i.to(int32)
        at.store(out, total.value)

    def plan(p, x, out):
        launch_map(p, body, x.shape, x, out, lanes=1)

    def expected(stop):
        steps = [*range(1, stop, 2), *range(3), *range(8), *range(2, 13)]
        return sum(step * 3**place for place, step in enumerate(reversed(steps))) % 2**32

    x = np.arange(-2, 20, dtype=np.int32)
    for name in with_portable(device):
        out = run_plan(name, plan, x, x)[1]
        assert out.view(np.uint32).tolist() == [expected(stop) for stop in x.tolist()]


def test_parameters_of_every_type(device):
    def kernel(k, whole, real, *numbers):
        for i, number in enumerate(numbers):
            (real if number.dtype is float32 else whole).store((i,), number)

    numbers = [(-7, int32), (-math.inf, float32), (2**32 - 1, uint32), (-(2**40) - 1, int64)]

    def plan(p, *outputs):
        p.launch(kernel, 1, *outputs, *itertools.starmap(Scalar, numbers))

    whole, real = run_plan(device, plan, np.zeros(4, np.int64), np.zeros(4, np.float32))
    assert (whole.tolist(), real[1]) == ([-7, 0, 2**32 - 1, -(2**40) - 1], -math.inf)


# Workgroups.


@pytest.mark.parametrize("dtype", STORED)
@pytest.mark.parametrize("is_full", [False, True])
def test_threads_exchange_through_shared_memory(gpu, dtype, is_full):
    """Each writes single elements, and reads vectors that four others wrote."""

    def kernel(k, x, out):
        shared = k.shared(x.dtype, (16 << 10) // x.dtype.itemsize if is_full else 1024)
        for i in k.range(4):
            shared[1023 - i * 256 - k.thread] = x.load((k.group, i * 256 + k.thread))
        k.barrier()
        out.store((k.group, k.thread * 4), shared.load(k.thread * 4, 4, aligned=True), aligned=True)

    x = sample(dtype, 5 * 1024).reshape(5, -1)
    for name in with_portable(gpu):
        _, out = run_plan(name, lambda p, *args: p.launch(kernel, 5, *args, threads=256), x, x)
        assert_same(out, x[:, ::-1])


def test_atomics(gpu):
    def kernel(k, x, totals, tickets, swapped):
        value, own = x.load((k.group, k.thread)), k.shared(uint32, 1)
        own.store(0, 0, k.thread == 0)
        k.barrier()
        own.atomic("max", 0, value)
        for place, kind in enumerate(("add", "min", "max", "or")):
            totals.buffer.atomic(kind, place, value)
        tickets.store((k.group, k.thread), totals.buffer.atomic("add", 4, 1))
        swapped.store((k.group, k.thread), totals.buffer.atomic("exchange", 5, value))
        k.barrier()
        totals.store((6 + k.group,), own[0], k.thread == 0)

    def plan(p, *args):
        p.launch(kernel, 3, *args, threads=64)

    x = np.random.default_rng(2).integers(-(2**20), 2**20, (3, 64), np.int32) * 6
    _, totals, tickets, swapped = run_plan(gpu, plan, x, np.zeros(9, np.int32), x, x)
    assert totals[:5].tolist() == [x.sum(), x.min(), x.max(), np.bitwise_or.reduce(x, None), x.size]
    assert sorted(tickets.flat) == list(range(x.size))
    assert sorted([*swapped.flat, totals[5]]) == sorted([*x.flat, 0])
    assert_same(totals[6:].view(np.uint32), x.view(np.uint32).max(axis=1))


def test_subgroup_read(gpu):
    def kernel(k, x):
        x.store((k.thread,), k.subgroup_read(x.load((k.thread,)), k.thread ^ 1))

    if not get_device(gpu).target.subgroup_size:
        pytest.skip(f"{gpu} has no subgroups")
    x = np.arange(64, dtype=np.int32)
    assert_same(run_plan(gpu, lambda p, x: p.launch(kernel, 1, x, threads=64), x)[0], x ^ 1)
