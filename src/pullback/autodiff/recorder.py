"""Writing ops down as the nodes of a graph."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NoReturn

from pullback.autodiff import dispatch
from pullback.autodiff.mapped import Mapped
from pullback.autodiff.mode import Stage
from pullback.autodiff.weak import WeakMap
from pullback.backends import Array, Device, Layout
from pullback.backends.array import Block, dense_strides
from pullback.dtypes import DType
from pullback.errors import AutodiffError
from pullback.graph import Leaf, Node, Op, Shape, TensorId, TensorIr, Typed
from pullback.tensors.core import Tensor


class Recorder:
    """The nodes so far, and the value among them that each living array holds."""

    def __init__(self, ids: Iterator[int] | None = None) -> None:
        self.nodes: list[Node] = []
        self.devices: dict[TensorId, Device] = {}
        self.values: WeakMap[Array, TensorIr] = WeakMap()
        self._ids = ids or itertools.count()

    def new_value(self, like: Typed, device: Device) -> TensorIr:
        value = TensorIr(TensorId(next(self._ids)), like.shape, like.dtype)
        self.devices[value.id] = device
        return value

    def add(
        self, op: Op, inputs: Iterable[TensorIr], types: Iterable[Typed], device: Device
    ) -> tuple[TensorIr, ...]:
        """Adds a node whose outputs have these types, and returns them."""
        self.nodes.append(
            Node(op, tuple(inputs), tuple([self.new_value(x, device) for x in types]))
        )
        return self.nodes[-1].outputs

    def note(
        self, op: Op, inputs: Iterable[TensorIr], arrays: Sequence[Array]
    ) -> tuple[TensorIr, ...]:
        """`add` for an op that has run, and given `arrays`."""
        outputs = self.add(op, inputs, [x.layout for x in arrays], arrays[0].layout.device)
        for array, value in zip(arrays, outputs, strict=True):
            self.values[array] = value
        return outputs

    def owns(self, array: Array) -> bool:
        """Whether it needs no leaf. That of a `vmap` stands for a tensor that has one."""
        return self.values.get(array) is not None or type(array) is Mapped

    def value(self, array: Array) -> TensorIr:
        value = self.values.get(array)
        assert value is not None, "every array from outside has been made a leaf"
        return value


@functools.lru_cache(4096)
def _row_major(device: Device, dtype: DType, shape: Shape) -> Layout:
    return Layout.of(device, dtype, shape, dense_strides(shape), True)


_NO_MEMORY = Block(0, 0)


class Placeholder(Array):
    """Stands for a value of a graph. It has a type but no memory."""

    __slots__ = ()

    def __init__(self, layout: Layout) -> None:
        self.layout, self.block, self.owner = layout, _NO_MEMORY, None

    def __getattr__(self, name: str) -> NoReturn:
        if name != "address":
            raise AttributeError(name)
        raise AutodiffError(
            "jit: this tensor was made while a function was traced, and has no values. "
            "Return it from that function, or store it with .copy_"
        )

    def view(self, layout: Layout, offset_bytes: int = 0) -> Array:
        assert (layout, offset_bytes) == (self.layout, 0), "only ops can rearrange a placeholder"
        return self


class StagingRecorder(Recorder, Stage):
    """Runs nothing. Once an op's shape rule has passed, it gives placeholders."""

    def run(self, op: Op, arrays: list[Array], device: Device) -> list[Array]:
        inputs = tuple(map(self.value, arrays))
        outputs = self.add(op, inputs, self.output_types(op, inputs), device)
        return [self.placeholder(out, device) for out in outputs]

    def leaf(self, like: Typed, device: Device) -> Array:
        return self.run(Leaf(like.shape, like.dtype), [], device)[0]

    def placeholder(self, value: TensorIr, device: Device) -> Placeholder:
        array = Placeholder(self.layout(value, device))
        self.values[array] = value
        return array

    def output_types(self, op: Op, inputs: Sequence[TensorIr]) -> Sequence[Typed]:
        return op.output_types(*inputs)

    def layout(self, value: TensorIr, device: Device) -> Layout:
        """A placeholder counts as row-major."""
        device.check_dtype(value.dtype)
        return _row_major(device, value.dtype, value.shape)


def run_node(node: Node, inputs: Sequence[Tensor], device: Device) -> dict[TensorId, Tensor]:
    """Applies a recorded op again, and gives each of its outputs."""
    results = dispatch.apply_all(node.op, inputs) if inputs else [dispatch.create(node.op, device)]
    return {out.id: x for out, x in zip(node.outputs, results, strict=True)}
