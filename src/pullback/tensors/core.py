"""The tensor's state. `functional.methods` gives it the methods that compute."""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from pullback.backends import Array, get_device
from pullback.dtypes import DType
from pullback.graph import Shape
from pullback.tensors import host
from pullback.tensors.advice import TensorAdvice

if TYPE_CHECKING:
    from pullback.autodiff.record import Edge
    from pullback.functional.methods import Methods as _Base  # For editors and mypy.
    from pullback.tensors.links import Link
else:
    _Base = TensorAdvice


class Tensor(_Base):
    """An array on a device, with the history that its gradient needs.

    Make one with `pb.tensor` or the like; `Tensor(data)` is `FloatTensor`.
    Most functions are also methods.
    """

    __slots__ = ("__weakref__", "_array", "_edge", "_grad", "_link")

    _array: Array
    _edge: Edge | None
    _grad: Tensor | None
    _link: Link | None

    def __init__(self, *given: Any) -> None:
        self._initialise(*given)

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

    def element_size(self) -> int:
        """The bytes in one element."""
        return self.dtype.itemsize

    def is_floating_point(self) -> bool:
        """Whether the dtype is one of the four float types."""
        return self.dtype.is_floating_point

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.numpy(), self.device, self.requires_grad)


def _restore(data: NDArray[Any], device: str, requires_grad: bool) -> Tensor:
    return wrap(host.upload(data, get_device(device))).requires_grad_(requires_grad)


_new = object.__new__


def wrap(array: Array, edge: Edge | None = None) -> Tensor:
    tensor = _new(Tensor)
    tensor._array = array
    tensor._edge = edge
    tensor._grad = tensor._link = None
    return tensor
