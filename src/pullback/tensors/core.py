"""The tensor."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from pullback.autodiff import dispatch, reverse
from pullback.autodiff.mode import current, is_staging, mode
from pullback.autodiff.record import Edge, LeafOrigin
from pullback.backends import Array, get_device
from pullback.dtypes import DType, Number, bfloat16, float32
from pullback.errors import AutodiffError, DTypeError, ExchangeError, ShapeError
from pullback.functional import (
    activations,
    arithmetic,
    conversion,
    creation,
    gathering,
    indexing,
    linear,
    logic,
    reduction,
    shaping,
    unary,
)
from pullback.functional.arguments import read_axis
from pullback.graph import Shape
from pullback.tensors import dlpack, host
from pullback.tensors.advice import TensorAdvice


class Tensor(TensorAdvice):
    """An immutable array on a device, with the history that its gradient needs.

    Make one with `pb.tensor` or another constructor. Most functions are also methods.
    """

    __slots__ = ("__weakref__", "_array", "_edge", "_grad")

    _array: Array
    _edge: Edge | None
    _grad: Tensor | None

    def __init__(self, *_: object, **__: object) -> None:
        raise DTypeError("make a tensor with pb.tensor(data), pb.zeros(shape) or the like")

    @property
    def shape(self) -> Shape:
        """The size of each axis, as a tuple."""
        return self._array.layout.shape

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self._array.layout.dtype

    @property
    def device(self) -> str:
        """Such as "cpu", "cuda" or "cuda:1"."""
        return self._array.layout.device.name

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._array.layout.shape)

    def dim(self) -> int:
        """The number of axes."""
        return self.ndim

    def numel(self) -> int:
        """The number of elements."""
        return prod(self.shape)

    def size(self, dim: int | None = None) -> Any:
        """The shape, or the size of one axis."""
        return self.shape if dim is None else self.shape[read_axis("size", dim, self.ndim, 0)]

    def stride(self, dim: int | None = None) -> Any:
        """The distance in memory between neighbours, in elements, on each axis or on one."""
        strides = self._array.layout.strides
        return strides if dim is None else strides[read_axis("stride", dim, self.ndim, 0)]

    def element_size(self) -> int:
        """The bytes in one element."""
        return self.dtype.itemsize

    def is_floating_point(self) -> bool:
        """Whether the dtype is one of the four float types."""
        return self.dtype.is_floating_point

    # Gradients.

    @property
    def is_leaf(self) -> bool:
        """Whether it has no history on the tape."""
        return self._edge is None or isinstance(self._edge[0], LeafOrigin)

    @property
    def requires_grad(self) -> bool:
        """Whether gradients flow back to it."""
        return current(self)._edge is not None

    @requires_grad.setter
    def requires_grad(self, required: bool) -> None:
        self.requires_grad_(required)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Sets whether this leaf collects a gradient, and returns it."""
        leaf = current(self)
        if requires_grad and leaf._edge is None:
            if not self.dtype.is_floating_point:
                raise DTypeError(f"only float tensors can require a gradient; got {self.dtype}")
            leaf._edge = (LeafOrigin(leaf), 0)
        elif not requires_grad:
            if not self.is_leaf:
                raise AutodiffError("requires_grad can be cleared only on a leaf; use .detach()")
            leaf._edge = None
        return self

    @property
    def grad(self) -> Tensor | None:
        """What `backward` has added up for this leaf. Set it to None to start again."""
        return self._grad if mode.executor is None else mode.executor.grad_of(self)

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        if grad is not None:
            dispatch.check_type("grad: a gradient", grad, dispatch.type_of(self))
        current(self)._grad = None if grad is None else current(grad)

    def assign(self, value: Tensor) -> Self:
        """Rebinds this leaf to `value`, without its history. Earlier results keep the old value."""
        if not self.is_leaf:
            raise AutodiffError("assign: only a leaf can be rebound; this tensor has a history")
        dispatch.check_type("assign: the value", value, dispatch.type_of(self))
        current(self)._array = current(value)._array
        return self

    backward = reverse.backward

    # Reading values.

    def numpy(self, *, force: bool = False) -> NDArray[Any]:
        """A copy on the host, from any device and with any history, whatever `force` says."""
        self._check_readable()
        return host.download(self._array)

    def _check_readable(self) -> None:
        if is_staging():
            raise AutodiffError(
                "jit: item, numpy, bool and the like cannot read a tensor while tracing, since "
                "replays would keep today's value. Return the tensor and read it outside, or use "
                "pb.where in place of a branch"
            )
        for observer in mode.observers:
            observer.check_readable(self)

    def tolist(self) -> Any:
        """The elements as Python numbers, in nested lists."""
        values = self.numpy()
        return (values.astype(np.float32) if self.dtype is bfloat16 else values).tolist()

    def item(self) -> Any:
        """The one element, as a Python number."""
        if self.numel() != 1:
            raise ShapeError(f"only one element can become a number; got shape {self.shape}")
        value = self.numpy().item()
        return float(value) if self.dtype.is_floating_point else value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ExchangeError("a tensor becomes a NumPy array by copy; share with from_dlpack")
        return np.asarray(self.numpy(), dtype)

    __array_priority__ = 1000  # NumPy's operators then defer to ours.

    def __bool__(self) -> Any:
        return bool(self.item())

    def __float__(self) -> Any:
        return float(self.item())

    def __int__(self) -> Any:
        return int(self.item())

    def __index__(self) -> Any:
        if self.dtype.is_floating_point or self.shape:
            raise DTypeError(f"an index must be one integer; got {self.dtype} of {self.shape}")
        return operator.index(self.item())

    def __len__(self) -> Any:
        if not self.shape:
            raise DTypeError("a 0-d tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __contains__(self, element: Tensor | Number) -> Any:
        return logic.eq(self, element).any().item()

    def __repr__(self) -> str:
        return _describe(self)

    def __format__(self, spec: str) -> str:
        is_number = bool(spec) or not (self.shape or mode.observers or is_staging())
        return format(self.item(), spec) if is_number else repr(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.numpy(), self.device, self.requires_grad)

    def __dlpack_device__(self) -> Any:
        return dlpack.export_device(self._array)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: Any = None,
        dl_device: Any = None,
        copy: Any = None,
    ) -> Any:
        """Shares this tensor's memory, which the other side must not write."""
        self._check_readable()
        array, device = self._array, self._array.layout.device
        moves = dl_device is not None and tuple(dl_device) != (device.dlpack_type, device.index)
        if moves and (copy is False or dl_device[0] != dlpack.CPU):
            raise ExchangeError(f"a tensor on {self.device} cannot be shared on {dl_device}")
        # PyTorch aborts on negative strides, which only an imported array can have.
        if moves or copy or min(array.layout.strides, default=0) < 0:
            array = host.upload(host.download(array), get_device("cpu") if moves else device)
        return dlpack.export(array, stream, max_version)

    # Operators. Tensors hash by identity, as in PyTorch.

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
    __iadd__ = arithmetic.augmented(arithmetic.add)
    __isub__ = arithmetic.augmented(arithmetic.sub)
    __imul__ = arithmetic.augmented(arithmetic.mul)
    __itruediv__ = arithmetic.augmented(arithmetic.div)
    __ifloordiv__ = arithmetic.augmented(arithmetic.floor_divide)
    __imod__ = arithmetic.augmented(arithmetic.remainder)
    __ipow__ = arithmetic.augmented(arithmetic.pow)
    __neg__ = unary.neg
    __abs__ = unary.abs
    __lt__, __le__, __gt__, __ge__ = logic.lt, logic.le, logic.gt, logic.ge
    __and__ = __rand__ = logic.bitwise_and
    __or__ = __ror__ = logic.bitwise_or
    __xor__ = __rxor__ = logic.bitwise_xor
    __invert__ = logic.bitwise_not
    __getitem__ = indexing.getitem

    def __pos__(self) -> Self:
        return self

    def __eq__(self, other: object) -> Any:
        return logic.eq(self, other) if _is_comparable(other) else NotImplemented

    def __ne__(self, other: object) -> Any:
        return logic.ne(self, other) if _is_comparable(other) else NotImplemented

    def __setitem__(self, *_: object) -> NoReturn:
        raise DTypeError(
            "tensors are values and cannot be written to. In place of x[mask] = v use "
            "x = pb.where(mask, v, x), and in place of x[:, i] = v join the parts with pb.stack "
            "or pb.cat"
        )

    # Functions as methods. Some shadow built-in names, so they come last.

    def where(self, condition: Tensor, other: Tensor | Number) -> Tensor:
        """This tensor where `condition` holds, and `other` elsewhere."""
        return logic.where(condition, self, other)

    def type_as(self, other: Tensor) -> Tensor:
        """Converts to the dtype and the device of `other`."""
        return conversion.to(self, other)

    def relu(self) -> Tensor:
        """max(x, 0), with a gradient of 0 at 0."""
        return unary.relu(self)

    def split(self, split_size: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
        """Pieces along an axis: of the given sizes, or of one size but perhaps a shorter last."""
        return indexing.split(self, split_size, dim)

    # These also take their integers one by one.

    def reshape(self, shape: Any, *more: int) -> Tensor:
        """The same row-major elements in another shape, in which one size may be -1."""
        return shaping.reshape(self, (shape, *more) if more else shape)

    def view(self, size: Any, *more: int) -> Tensor:
        """`reshape`, which copies only where no view has that shape."""
        return shaping.reshape(self, (size, *more) if more else size)

    def expand(self, size: Any, *more: int) -> Tensor:
        """A broadcast view. A size of -1 stays as it is."""
        return shaping.broadcast_to(self, (size, *more) if more else size)

    def permute(self, dims: Any, *more: int) -> Tensor:
        """A view whose axis i is this tensor's axis `dims[i]`."""
        return shaping.permute(self, (dims, *more) if more else dims)

    def flip(self, dims: Any, *more: int) -> Tensor:
        """Reverses the elements along some axes."""
        return shaping.flip(self, (dims, *more) if more else dims)

    def squeeze(self, dim: Any = None, *more: int) -> Tensor:
        """Drops the axes of size 1, or those among `dim`."""
        return shaping.squeeze(self, (dim, *more) if more else dim)

    T = property(shaping.reverse_axes)
    mT = property(shaping.swap_last_axes)  # noqa: N815

    add, sub, mul, div = arithmetic.add, arithmetic.sub, arithmetic.mul, arithmetic.div
    pow, atan2, lerp = arithmetic.pow, arithmetic.atan2, arithmetic.lerp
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
    max, min, amax, amin = reduction.max, reduction.min, reduction.amax, reduction.amin
    argmax, argmin, any, all = reduction.argmax, reduction.argmin, reduction.any, reduction.all
    var, std, norm, logsumexp = reduction.var, reduction.std, reduction.norm, reduction.logsumexp

    flatten, unflatten, unsqueeze = shaping.flatten, shaping.unflatten, shaping.unsqueeze
    transpose, t, movedim, roll = shaping.transpose, shaping.t, shaping.movedim, shaping.roll
    broadcast_to, repeat = shaping.broadcast_to, shaping.repeat
    repeat_interleave = shaping.repeat_interleave
    expand_as, reshape_as, view_as = shaping.expand_as, shaping.reshape_as, shaping.reshape_as
    narrow, select, diff = indexing.narrow, indexing.select, indexing.diff
    chunk, unbind = indexing.chunk, indexing.unbind
    gather, index_select = gathering.gather, gathering.index_select
    scatter_add, index_add = gathering.scatter_add, gathering.index_add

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


def _is_comparable(other: object) -> bool:
    return isinstance(other, Tensor | int | float | np.generic | np.ndarray)


def _restore(data: NDArray[Any], device: str, requires_grad: bool) -> Tensor:
    return creation.tensor(data, device=device, requires_grad=requires_grad)


def _describe(x: Tensor) -> str:
    notes = []
    if x.numel() == 0 or x.numel() > np.get_printoptions()["threshold"]:
        notes.append(f"shape={x.shape}")
    if x.dtype not in (float32, DType.int64, DType.bool_):
        notes.append(f"dtype={x.dtype!r}")
    if x.device != "cpu":
        notes.append(f"device={x.device!r}")
    if x.requires_grad:
        notes.append("requires_grad=True")
    if is_staging():
        return f"tensor({', '.join(dict.fromkeys(['<traced>', f'shape={x.shape}', *notes]))})"
    values = host.download(x._array)  # Printing is allowed even under pb.trace.
    if x.dtype.is_floating_point:
        values = values.astype(np.float64)
    text = np.array2string(values, precision=4, separator=", ", prefix="tensor(")
    return f"tensor({', '.join([text, *notes])})"
