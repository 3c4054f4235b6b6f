"""The tensor's methods and operators. Most are functions; those defined here differ a little."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pullback.autodiff import leaves, reverse, views
from pullback.dtypes import DType, Number
from pullback.errors import DTypeError
from pullback.functional import (
    activations,
    arithmetic,
    assignment,
    conversion,
    creation,
    gathering,
    indexing,
    inplace,
    linear,
    logic,
    matrices,
    ordering,
    random,
    reading,
    reduction,
    scattering,
    shaping,
    typed,
    unary,
)
from pullback.functional.arguments import read_axis, with_numpy_names
from pullback.tensors.advice import TensorAdvice
from pullback.tensors.core import Tensor


def size(input: Tensor, dim: int | None = None) -> Any:
    """The shape, or the size of one axis."""
    return input.shape if dim is None else input.shape[read_axis("size", dim, input.ndim, 0)]


def stride(input: Tensor, dim: int | None = None) -> Any:
    """The distance in memory between neighbours, in elements, on each axis or on one."""
    strides = views.current(input)._array.layout.strides
    return strides if dim is None else strides[read_axis("stride", dim, input.ndim, 0)]


def _length(input: Tensor) -> Any:
    if not input.shape:
        raise DTypeError("a 0-d tensor has no length")
    return input.shape[0]


def _rows(input: Tensor) -> Iterator[Tensor]:
    _length(input)
    return indexing.rows(input)


def _contains(input: Tensor, element: Tensor | Number) -> Any:
    return logic.eq(input, element).any().item()


def _positive(input: Tensor) -> Tensor:
    return input


def _equals(input: Tensor, other: object) -> Any:
    return logic.eq(input, other) if _is_comparable(other) else NotImplemented


def _differs(input: Tensor, other: object) -> Any:
    return logic.ne(input, other) if _is_comparable(other) else NotImplemented


def where(input: Tensor, condition: Tensor, other: Tensor | Number) -> Tensor:
    """This tensor where `condition` holds, and `other` elsewhere."""
    return logic.where(condition, input, other)


def type_as(input: Tensor, other: Tensor) -> Tensor:
    """Converts to the dtype and the device of `other`."""
    return conversion.to(input, other)


def relu(input: Tensor) -> Tensor:
    """max(x, 0), with a gradient of 0 at 0."""
    return unary.relu(input)


def split(input: Tensor, split_size: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    """Pieces along an axis: of the given sizes, or of one size but perhaps a shorter last."""
    return indexing.split(input, split_size, dim)


def reshape(input: Tensor, shape: Any, *more: int) -> Tensor:
    """The same row-major elements in another shape, in which one size may be -1."""
    return shaping.reshape(input, (shape, *more) if more else shape)


def expand(input: Tensor, size: Any, *more: int) -> Tensor:
    """A broadcast view. A size of -1 stays as it is."""
    return shaping.broadcast_to(input, (size, *more) if more else size)


def permute(input: Tensor, dims: Any, *more: int) -> Tensor:
    """A view whose axis i is this tensor's axis `dims[i]`."""
    return shaping.permute(input, (dims, *more) if more else dims)


def flip(input: Tensor, dims: Any, *more: int) -> Tensor:
    """Reverses the elements along some axes."""
    return shaping.flip(input, (dims, *more) if more else dims)


def tile(input: Tensor, dims: Any, *more: int) -> Tensor:
    """Repeats the tensor a number of times along each of its last axes, or of new first ones."""
    return shaping.tile(input, (dims, *more) if more else dims)


def squeeze(input: Tensor, dim: Any = None, *more: int) -> Tensor:
    """Drops the axes of size 1, or those among `dim`."""
    return shaping.squeeze(input, (dim, *more) if more else dim)


def _is_comparable(other: object) -> bool:
    return isinstance(other, Tensor | int | float | np.generic | np.ndarray)


_in_place = inplace.of


class Methods(TensorAdvice):
    """To a type checker this is the base of `Tensor`. At run time `attach` copies its members."""

    # Tensors hash by identity, as in PyTorch.
    __hash__ = object.__hash__
    __add__ = __radd__ = arithmetic.add
    __mul__ = __rmul__ = arithmetic.mul
    __sub__ = arithmetic.sub
    __truediv__ = arithmetic.div
    __floordiv__ = arithmetic.floor_divide
    __mod__ = arithmetic.remainder
    __pow__ = arithmetic.pow
    __matmul__ = linear.matmul
    __rsub__ = arithmetic.reflected(arithmetic.sub)
    __rtruediv__ = arithmetic.reflected(arithmetic.div)
    __rfloordiv__ = arithmetic.reflected(arithmetic.floor_divide)
    __rmod__ = arithmetic.reflected(arithmetic.remainder)
    __rpow__ = arithmetic.reflected(arithmetic.pow)
    __rmatmul__ = arithmetic.reflected(linear.matmul)
    __neg__ = unary.neg
    __abs__ = unary.abs
    __lt__, __le__, __gt__, __ge__ = logic.lt, logic.le, logic.gt, logic.ge
    __and__ = __rand__ = logic.bitwise_and
    __or__ = __ror__ = logic.bitwise_or
    __xor__ = __rxor__ = logic.bitwise_xor
    __invert__ = logic.bitwise_not
    __getitem__ = indexing.getitem

    _initialise = typed.initialise
    __len__ = _length
    __iter__ = _rows
    __contains__ = _contains
    __pos__ = _positive
    __eq__ = _equals
    __ne__ = _differs
    __setitem__ = assignment.setitem

    __array__, __array_priority__ = reading.as_array, 1000  # NumPy's operators then defer to ours.
    __bool__, __float__ = reading.as_bool, reading.as_float
    __int__, __index__ = reading.as_int, reading.as_index
    __repr__, __format__ = reading.describe, reading.formatted
    __dlpack__, __dlpack_device__ = reading.as_dlpack, reading.dlpack_device
    numpy, tolist, item = reading.numpy, reading.tolist, reading.item

    is_leaf = property(leaves.is_leaf)
    requires_grad = property(leaves.needs_grad, leaves.set_needs_grad)
    grad = property(leaves.get_grad, leaves.set_grad)
    requires_grad_, assign, backward = leaves.requires_grad_, leaves.assign, reverse.backward

    size, stride, where, type_as, relu, split = size, stride, where, type_as, relu, split
    reshape, view, expand, permute, flip, squeeze = (
        reshape,
        shaping.view,
        expand,
        permute,
        flip,
        squeeze,
    )
    T = property(shaping.reverse_axes)
    mT = property(shaping.swap_last_axes)  # noqa: N815

    add, sub, mul, div = arithmetic.add, arithmetic.sub, arithmetic.mul, arithmetic.div
    pow, atan2, lerp = arithmetic.pow, arithmetic.atan2, arithmetic.lerp
    addcmul, addcdiv = arithmetic.addcmul, arithmetic.addcdiv
    floor_divide, remainder = arithmetic.floor_divide, arithmetic.remainder
    maximum, minimum = arithmetic.maximum, arithmetic.minimum
    clamp, clip = arithmetic.clamp, arithmetic.clamp
    clamp_min, clamp_max = arithmetic.clamp_min, arithmetic.clamp_max
    matmul, mm, bmm = linear.matmul, linear.mm, linear.bmm
    dot, outer = linear.dot, linear.outer

    neg, abs, sign, square = unary.neg, unary.abs, unary.sign, unary.square
    sqrt, rsqrt, reciprocal = unary.sqrt, unary.rsqrt, unary.reciprocal
    exp, expm1, exp2 = unary.exp, unary.expm1, unary.exp2
    log, log1p, log2, log10 = unary.log, unary.log1p, unary.log2, unary.log10
    sin, cos, tan = unary.sin, unary.cos, unary.tan
    asin, acos, atan = unary.asin, unary.acos, unary.atan
    sinh, cosh, tanh, erf = unary.sinh, unary.cosh, unary.tanh, unary.erf
    erfc = unary.erfc
    floor, ceil, round, trunc = unary.floor, unary.ceil, unary.round, unary.trunc
    sigmoid, softmax, log_softmax = unary.sigmoid, activations.softmax, activations.log_softmax

    eq, ne, lt, le, gt, ge = logic.eq, logic.ne, logic.lt, logic.le, logic.gt, logic.ge
    isclose, allclose, equal = logic.isclose, logic.allclose, logic.equal
    isnan, isinf, isfinite = logic.isnan, logic.isinf, logic.isfinite
    logical_and, logical_or = logic.logical_and, logic.logical_or
    logical_xor, logical_not = logic.logical_xor, logic.logical_not
    bitwise_and, bitwise_or = logic.bitwise_and, logic.bitwise_or
    bitwise_xor, bitwise_not = logic.bitwise_xor, logic.bitwise_not
    tril, triu = logic.tril, logic.triu
    masked_fill, nan_to_num = logic.masked_fill, logic.nan_to_num

    sum, mean, prod, cumsum = reduction.sum, reduction.mean, reduction.prod, reduction.cumsum
    cumprod, nansum, nanmean = reduction.cumprod, reduction.nansum, reduction.nanmean
    sort, argsort, topk = ordering.sort, ordering.argsort, ordering.topk
    median, quantile = ordering.median, ordering.quantile
    cross, det, inverse = matrices.cross, matrices.det, matrices.inverse
    matrix_exp, multinomial = matrices.matrix_exp, random.multinomial
    max, min, amax, amin = reduction.max, reduction.min, reduction.amax, reduction.amin
    argmax, argmin, any, all = reduction.argmax, reduction.argmin, reduction.any, reduction.all
    var, std, norm, logsumexp = reduction.var, reduction.std, reduction.norm, reduction.logsumexp

    flatten, unflatten, unsqueeze = shaping.flatten, shaping.unflatten, shaping.unsqueeze
    transpose, t, movedim, roll = shaping.transpose, shaping.t, shaping.movedim, shaping.roll
    broadcast_to, repeat = shaping.broadcast_to, shaping.repeat
    repeat_interleave, rot90, tile = shaping.repeat_interleave, shaping.rot90, tile
    expand_as, reshape_as, view_as = shaping.expand_as, shaping.reshape_as, shaping.view_as
    narrow, select, diff = indexing.narrow, indexing.select, indexing.diff
    chunk, unbind = indexing.chunk, indexing.unbind
    gather, index_select = gathering.gather, gathering.index_select
    scatter_add, index_add = gathering.scatter_add, gathering.index_add
    scatter, scatter_reduce = scattering.scatter, scattering.scatter_reduce
    index_put, nonzero, masked_select = (
        scattering.index_put,
        indexing.nonzero,
        indexing.masked_select,
    )

    add_, sub_, mul_, div_ = _in_place(add), _in_place(sub), _in_place(mul), _in_place(div)
    pow_, floor_divide_, remainder_ = _in_place(pow), _in_place(floor_divide), _in_place(remainder)
    atan2_, lerp_, addcmul_ = _in_place(atan2), _in_place(lerp), _in_place(addcmul)
    addcdiv_, clamp_, clip_ = _in_place(addcdiv), _in_place(clamp), _in_place(clip)
    clamp_min_, clamp_max_, neg_ = _in_place(clamp_min), _in_place(clamp_max), _in_place(neg)
    abs_, sign_, square_ = _in_place(abs), _in_place(sign), _in_place(square)
    sqrt_, rsqrt_, reciprocal_ = _in_place(sqrt), _in_place(rsqrt), _in_place(reciprocal)
    exp_, expm1_, exp2_, log_ = _in_place(exp), _in_place(expm1), _in_place(exp2), _in_place(log)
    log1p_, log2_, log10_ = _in_place(log1p), _in_place(log2), _in_place(log10)
    sin_, cos_, tan_, asin_ = _in_place(sin), _in_place(cos), _in_place(tan), _in_place(asin)
    acos_, atan_, sinh_, cosh_ = _in_place(acos), _in_place(atan), _in_place(sinh), _in_place(cosh)
    tanh_, erf_, floor_, ceil_ = _in_place(tanh), _in_place(erf), _in_place(floor), _in_place(ceil)
    round_, trunc_, sigmoid_ = _in_place(round), _in_place(trunc), _in_place(sigmoid)
    relu_, eq_, ne_, lt_ = _in_place(relu), _in_place(eq), _in_place(ne), _in_place(lt)
    le_, gt_, ge_ = _in_place(le), _in_place(gt), _in_place(ge)
    logical_and_, logical_or_ = _in_place(logical_and), _in_place(logical_or)
    logical_xor_, logical_not_ = _in_place(logical_xor), _in_place(logical_not)
    bitwise_and_, bitwise_or_ = _in_place(bitwise_and), _in_place(bitwise_or)
    bitwise_xor_, bitwise_not_ = _in_place(bitwise_xor), _in_place(bitwise_not)
    tril_, triu_, masked_fill_ = _in_place(tril), _in_place(triu), _in_place(masked_fill)
    nan_to_num_, cumsum_ = _in_place(nan_to_num), _in_place(cumsum)
    cumprod_, erfc_ = _in_place(cumprod), _in_place(erfc)
    scatter_add_, index_add_ = _in_place(scatter_add), _in_place(index_add)
    scatter_, scatter_reduce_ = _in_place(scatter), _in_place(scatter_reduce)
    index_put_ = _in_place(index_put)
    __iadd__, __isub__, __imul__, __itruediv__, __ipow__ = add_, sub_, mul_, div_, pow_
    __ifloordiv__, __imod__ = floor_divide_, remainder_
    __iand__, __ior__, __ixor__ = bitwise_and_, bitwise_or_, bitwise_xor_
    copy_, fill_, zero_, detach_ = inplace.copy_, inplace.fill_, inplace.zero_, inplace.detach_
    normal_, uniform_, bernoulli_ = inplace.normal_, inplace.uniform_, inplace.bernoulli_
    data = property(views.data_of, inplace.set_data)

    new_zeros, new_ones, new_full = creation.new_zeros, creation.new_ones, creation.new_full
    new_tensor = creation.new_tensor
    to, detach, clone = conversion.to, conversion.detach, conversion.clone
    contiguous, is_contiguous = conversion.contiguous, conversion.is_contiguous
    cpu, cuda = conversion.shortcut("cpu", "cpu"), conversion.cuda
    half = conversion.shortcut("half", DType.float16)
    bfloat16 = conversion.shortcut("bfloat16", DType.bfloat16)
    float = conversion.shortcut("float", DType.float32)
    double = conversion.shortcut("double", DType.float64)
    byte = conversion.shortcut("byte", DType.uint8)
    int = conversion.shortcut("int", DType.int32)
    long = conversion.shortcut("long", DType.int64)
    bool = conversion.shortcut("bool", DType.bool_)
    type = typed.type


def attach() -> None:
    for name, member in vars(Methods).items():
        if name not in ("__module__", "__doc__", "__dict__", "__weakref__"):
            setattr(Tensor, name, with_numpy_names(member))
