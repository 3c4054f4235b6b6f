"""Reductions, running sums and matrix products."""

import functools
import math
from collections.abc import Callable

import pullback as pb
from pullback.autodiff import dispatch
from pullback.dtypes import integer_range, widened
from pullback.functional.arguments import read_axes, read_axis
from pullback.graph import Shape
from pullback.onnx.readers.registry import Ints, reads
from pullback.ops.scans import CumulativeSum
from pullback.tensors.core import Tensor

_Reduce = Callable[[Tensor, Shape], Tensor]


def extremes(x: Tensor) -> tuple[float, float]:
    """The lowest and the highest value of its dtype."""
    return (-math.inf, math.inf) if x.is_floating_point() else integer_range(x.dtype)


def _extreme(is_max: bool, x: Tensor, axes: Shape) -> Tensor:
    if x.numel() == 0:
        return pb.full_like(x.sum(axes, True), extremes(x)[not is_max], dtype=x.dtype)
    return x.amax(axes, True) if is_max else x.amin(axes, True)


def _mean(x: Tensor, axes: Shape) -> Tensor:
    if x.is_floating_point():
        return x.mean(axes, True)
    return x.sum(axes, True).div(math.prod(x.shape[i] for i in axes), rounding_mode="trunc")


def _wide(x: Tensor) -> Tensor:
    return x.to(widened(x.dtype))


_REDUCTIONS: dict[str, _Reduce] = {
    "L1": lambda x, axes: x.abs().sum(axes, True),
    "L2": lambda x, axes: (x if x.is_floating_point() else x.float()).norm(2, axes, True),
    "LogSum": lambda x, axes: _wide(x).sum(axes, True).log(),
    "LogSumExp": lambda x, axes: x.logsumexp(axes, True),
    "Max": functools.partial(_extreme, True),
    "Mean": _mean,
    "Min": functools.partial(_extreme, False),
    "Prod": lambda x, axes: x.prod(axes, True),
    "Sum": lambda x, axes: x.sum(axes, True),
    "SumSquare": lambda x, axes: _wide(x).square().sum(axes, True),
}


def _reduce(
    reduce: _Reduce, x: Tensor, axes: Ints = None, *, keepdims: int, noop_with_empty_axes: int = 0
) -> Tensor:
    if not axes and noop_with_empty_axes:  # A square or a logarithm still applies.
        return reduce(x[None], (0,))[0].to(x.dtype)
    chosen = read_axes("Reduce", axes or None, x.ndim)
    out = reduce(x, chosen).to(x.dtype)
    return out if keepdims else out.squeeze(chosen)


def _locate(
    find: Callable[..., Tensor], x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0
) -> Tensor:
    if select_last_index:
        return x.shape[axis] - 1 - find(x.flip(axis), axis, bool(keepdims))
    return find(x, axis, bool(keepdims))


def _hardmax(x: Tensor, axis: int) -> Tensor:
    positions = pb.arange(x.size(axis), device=x.device)
    is_first: Tensor = x.argmax(axis)[..., None] == positions
    return is_first.movedim(-1, axis).to(x.dtype)


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    """ONNX wants the logarithm of a probability near 1 to be accurate relative to its own size."""
    logs = pb.log_softmax(_wide(x), axis)
    is_likely = logs > -0.5
    rest = logs.exp().masked_fill(is_likely, 0.0).sum(axis, True)
    return pb.where(is_likely, (-rest.clamp(max=0.5)).log1p(), logs).to(x.dtype)


def _along(
    function: Callable[[Tensor, int], Tensor], x: Tensor, *, axis: int, version: int
) -> Tensor:
    """Before opset 13 these ops took all the axes from `axis` on as one."""
    return function(x, axis) if version >= 13 else function(x.flatten(axis), -1).reshape(x.shape)


for _name, _reduction in _REDUCTIONS.items():
    reads(f"Reduce{_name}")(functools.partial(_reduce, _reduction))
reads("ArgMax")(functools.partial(_locate, pb.argmax))
reads("ArgMin")(functools.partial(_locate, pb.argmin))
reads("Softmax")(functools.partial(_along, pb.softmax))
reads("LogSoftmax")(functools.partial(_along, _log_softmax))
reads("Hardmax")(functools.partial(_along, _hardmax))


@reads("CumSum")
def running_sum(x: Tensor, axis: int, *, exclusive: int, reverse: int) -> Tensor:
    axis = read_axis("CumSum", axis, x.ndim)
    terms = x.movedim(axis, -1)
    if exclusive and x.numel():
        terms = pb.pad(terms, (-1, 1) if reverse else (1, -1))
    sums = dispatch.apply(CumulativeSum(x.ndim - 1, bool(reverse)), terms)
    return sums.movedim(-1, axis).to(x.dtype)


@reads("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    if a.is_floating_point():
        return a @ b
    products = a * b if b.ndim == 1 else a[..., None] * (b.unsqueeze(-3) if a.ndim > 1 else b)
    return products.sum(-1 if b.ndim == 1 else -2).to(a.dtype)


@reads("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,  # noqa: N803
    transB: int,  # noqa: N803
) -> Tensor:
    product = matmul(a.mT if transA and a.ndim > 1 else a, b.t() if transB else b)
    out = product if alpha == 1 else product * alpha
    if c is not None and beta != 0:
        out = out + (c if beta == 1 else c * beta)
    return out.to(product.dtype)


@reads("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return pb.einsum(equation, *operands).to(operands[0].dtype)
