"""The table of ops: what a row is, and how it is compared with PyTorch in float64."""

import functools
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

import pullback as pb
from pullback.dtypes import to_numpy

FLOATS = (pb.float32, pb.float64, pb.float16, pb.bfloat16)
INTEGERS = (pb.int32, pb.int64, pb.uint8)

# The largest error allowed, as a share of the reference's largest magnitude. For the half types
# it is two units in the last place; each order of differentiation may double it.
TOLERANCE = {pb.float64: 1e-12, pb.float32: 1e-5, pb.float16: 2**-9, pb.bfloat16: 2**-6}


@dataclass(frozen=True)
class In:
    """One input: uniform in a range, or drawn by `values(rng, shape)`."""

    shape: tuple
    low: float = -2.0
    high: float = 2.0
    dtype: pb.dtype | None = None
    """In place of the dtype under test."""
    order: tuple | None = None
    """The axes in memory, from slowest to fastest."""
    values: Callable | None = None
    constant: bool = False


def channels_last(*shape, **options):
    return In(shape, order=(0, *range(2, len(shape)), 1), **options)


@dataclass(frozen=True)
class Case:
    """`function(m, *inputs)` runs with `m` as pullback, and as PyTorch unless it has a reference.

    Each dtype has its values and gradients checked. The first also has second order and jvp.
    """

    name: str
    function: Callable
    inputs: tuple
    dtypes: tuple = (pb.float32,)
    reference: Callable | None = None
    """`reference(*inputs)` on PyTorch tensors."""
    second_order: bool = True


def case(name, function, *inputs, **options):
    """A row. An input may be just a shape."""
    return Case(name, function, tuple(x if isinstance(x, In) else In(x) for x in inputs), **options)


def with_channels_last_gradient(row):
    """The row with its result's channels moved last, which is then how its seed lies in memory."""
    return replace(row, function=lambda m, *inputs: row.function(m, *inputs).movedim(1, -1))


class _Torch:
    def __getattr__(self, name):
        return getattr(F if hasattr(F, name) else torch, name)


TORCH = _Torch()
"""Has the functions of `torch` and of its `nn.functional`, as pullback does."""


class Results(NamedTuple):
    """Lists of NumPy arrays. None is a derivative that autodiff found to be zero."""

    values: list
    gradients: list
    second_order: list
    tangents: list


def _draw(rng, spec, dtype):
    dtype = spec.dtype or dtype
    if spec.values is not None:
        values = spec.values(rng, spec.shape)
    elif dtype is pb.bool:
        values = rng.random(spec.shape) < 0.5
    elif dtype.is_floating_point:
        values = rng.uniform(spec.low, spec.high, spec.shape)
    else:
        values = rng.integers(0 if dtype is pb.uint8 else -9, 10, spec.shape)
    return np.asarray(values).astype(to_numpy(dtype))


def _is_float(array):
    return array.dtype.kind not in "biu"


def _rng(row, purpose):
    return np.random.default_rng(zlib.crc32(f"{row.name} {purpose}".encode()))


def _directions(row, purpose, shapes):
    """Random numbers that every float dtype holds exactly."""
    rng = _rng(row, purpose)
    return [np.asarray(rng.integers(-128, 129, shape) / 128) for shape in shapes]


def as_list(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def _derivatives(row, grad, like, inputs, outputs, higher):
    """Gradients, and their gradients for the inputs and then the seeds, in either library."""

    def directions(purpose, tensors):
        drawn = _directions(row, purpose, [tuple(x.shape) for x in tensors])
        return [like(values, x) for values, x in zip(drawn, tensors, strict=True)]

    leaves = [x for x in inputs if x.requires_grad]
    roots = [y for y in outputs if y.requires_grad]
    if not roots:
        return [], [], directions("tangents", leaves)
    seeds = [seed.requires_grad_(higher) for seed in directions("seeds", roots)]
    first = grad(roots, leaves, seeds, create_graph=higher, allow_unused=True)
    tangents = directions("tangents", leaves)
    pairs = [
        (g, t) for g, t in zip(first, tangents, strict=True) if g is not None and g.requires_grad
    ]
    second = [None] * len(leaves + seeds) if higher else []
    if pairs:
        second = grad(
            [g for g, _ in pairs], leaves + seeds, [t for _, t in pairs], allow_unused=True
        )
    return first, second, tangents


def _arrays(tensors):
    return [None if x is None else x.detach().clone().numpy() for x in tensors]


def _inputs(row, dtype):
    rng = _rng(row, "inputs")
    return [(spec, _draw(rng, spec, dtype)) for spec in row.inputs]


def reference(row, *inputs):
    return row.reference(*inputs) if row.reference else row.function(TORCH, *inputs)


def run_reference(row, dtype, higher):
    inputs = [
        torch.tensor(x.astype(np.float64), requires_grad=not spec.constant)
        if _is_float(x)
        else torch.tensor(x)
        for spec, x in _inputs(row, dtype)
    ]
    outputs = as_list(reference(row, *inputs))
    first, second, tangents = _derivatives(
        row, torch.autograd.grad, lambda values, _: torch.tensor(values), inputs, outputs, higher
    )
    # The gradient for the seeds, along the tangents, is the jvp; so PyTorch needs no forward mode.
    return Results(*map(_arrays, (outputs, first, second, second[len(tangents) :])))


def _tensor(spec, values, device):
    order = spec.order or tuple(range(values.ndim))
    x = pb.tensor(values.transpose(order), device=device).permute(np.argsort(order).tolist())
    return x.requires_grad_(_is_float(values) and not spec.constant)


def make_inputs(row, dtype, device):
    return [_tensor(spec, values, device) for spec, values in _inputs(row, dtype)]


def with_gradients(row, *inputs):
    outputs = as_list(row.function(pb, *inputs))
    roots = [y for y in outputs if y.requires_grad]
    leaves = [x for x in inputs if x.requires_grad]
    return outputs, pb.grad(roots, leaves, roots, allow_unused=True) if roots else ()


def bits(groups):
    """The bytes of each array or tensor in a sequence of sequences."""
    return [None if x is None else np.asarray(x).tobytes() for group in groups for x in group]


def run(row, dtype, device, higher, wrap=lambda fn: fn):
    """With `pb.jit` for `wrap`, the op and all its derivatives are compiled as one graph."""
    everything = wrap(functools.partial(_everything, row, device, higher))
    return Results(*map(_arrays, everything(make_inputs(row, dtype, device))))


def _everything(row, device, higher, inputs):
    outputs = as_list(row.function(pb, *inputs))
    first, second, tangents = _derivatives(
        row,
        pb.grad,
        lambda values, x: pb.tensor(values, dtype=x.dtype, device=device),
        inputs,
        outputs,
        higher,
    )
    leaves = [x for x in inputs if x.requires_grad]
    for g, x in zip(first, leaves, strict=False):
        assert g is None or (g.shape, g.dtype) == (x.shape, x.dtype)

    def function(*primals):
        moving = iter(primals)
        return as_list(row.function(pb, *(next(moving) if x.requires_grad else x for x in inputs)))

    moved = pb.jvp(function, leaves, tangents)[1] if second else []
    moved = [t for t, y in zip(moved, outputs, strict=False) if y.requires_grad]
    return [[x if x is None else x.detach() for x in xs] for xs in (outputs, first, second, moved)]


def assert_close(actual, expected, tolerance, what="values"):
    """Equal shapes and non-finite values, and errors within `tolerance` of the largest value."""
    assert actual.shape == expected.shape, what
    assert _is_float(actual) == _is_float(expected), f"{what}: {actual.dtype} for {expected.dtype}"
    if not _is_float(expected):
        np.testing.assert_array_equal(actual, expected, err_msg=what, strict=True)
        return
    expected = expected.astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0.0)
    np.testing.assert_allclose(
        actual.astype(np.float64), expected, rtol=0, atol=tolerance * scale, err_msg=what
    )


def check(row, dtype, device, higher=None, wrap=lambda fn: fn):
    """Compares one row with its reference."""
    higher = row.second_order and dtype is row.dtypes[0] if higher is None else higher
    ours, theirs = run(row, dtype, device, higher, wrap), run_reference(row, dtype, higher)
    for what, growth in zip(Results._fields, (1, 2, 4, 2), strict=True):
        pairs = zip(getattr(ours, what), getattr(theirs, what), strict=True)
        for number, (actual, expected) in enumerate(pairs):
            if actual is None and expected is None:
                continue
            actual = np.zeros(expected.shape) if actual is None else actual
            expected = np.zeros(actual.shape) if expected is None else expected
            tolerance = growth * TOLERANCE.get(dtype, TOLERANCE[pb.float32])
            assert_close(actual, expected, tolerance, f"{what} {number}")
