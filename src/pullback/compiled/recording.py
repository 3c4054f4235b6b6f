"""Writing ops down as nodes without running them."""

import functools
import itertools
import weakref
from collections.abc import Iterator
from typing import NoReturn

from pullback.autodiff import dispatch
from pullback.autodiff.mode import Stage, executed_by
from pullback.backends import Array, Device, Layout
from pullback.backends.array import dense_strides
from pullback.compiler.rewriting import Rewriter
from pullback.dtypes import DType
from pullback.errors import AutodiffError
from pullback.graph import Graph, Leaf, Node, Op, Shape, TensorId, TensorIr, Typed
from pullback.kernels.planning import find_planner
from pullback.ops.convolution import BiasBackward
from pullback.ops.rules import Composite


@functools.lru_cache(4096)  # A layout that dies runs a callback, which could swallow Ctrl-C.
def _row_major(device: Device, dtype: DType, shape: Shape) -> Layout:
    return Layout.of(device, dtype, shape, dense_strides(shape), True)


class Placeholder(Array):
    """Stands for a value of a graph. It has a type but no memory, and counts as row-major."""

    __slots__ = ("value",)

    def __init__(self, value: TensorIr, device: Device, owner: object) -> None:
        self.layout = _row_major(device, value.dtype, value.shape)
        self.value, self.owner = value, owner

    def __getattr__(self, name: str) -> NoReturn:
        if name not in ("address", "block"):
            raise AttributeError(name)
        raise AutodiffError(
            "jit: this tensor was made while a function was traced, and has no values. "
            "Return it from that function, or store it with .assign"
        )

    def view(self, layout: Layout, offset_bytes: int = 0) -> Array:
        assert (layout, offset_bytes) == (self.layout, 0), "only ops can rearrange a placeholder"
        return self


class Recorder(Stage):
    """Adds a node for each op, after its shape rule has passed."""

    def __init__(self, ids: Iterator[int] | None = None) -> None:
        self.nodes: list[Node] = []
        self.devices: dict[TensorId, Device] = {}
        self.placeholders: list[weakref.ref[Placeholder]] = []
        self._ids = ids or itertools.count()
        self._token = object()

    def run(self, op: Op, arrays: list[Array], device: Device) -> list[Array]:
        inputs = tuple(map(self.value, arrays))
        outputs = tuple(TensorIr(self.new_id(), *out) for out in op.output_types(*inputs))
        self.nodes.append(Node(op, inputs, outputs))
        return [self.placeholder(out, device) for out in outputs]

    def leaf(self, like: Typed, device: Device) -> Array:
        return self.run(Leaf(like.shape, like.dtype), [], device)[0]

    def new_id(self) -> TensorId:
        return TensorId(next(self._ids))

    def placeholder(self, value: TensorIr, device: Device) -> Placeholder:
        device.check_dtype(value.dtype)
        self.devices[value.id] = device
        array = Placeholder(value, device, self._token)
        self.placeholders.append(weakref.ref(array))
        return array

    def owns(self, array: Array) -> bool:
        return array.owner is self._token

    def value(self, array: Array) -> TensorIr:
        assert isinstance(array, Placeholder)
        assert self.owns(array), "every outside tensor has a stand-in"
        return array.value


def decompose(graph: Graph, device: Device) -> Graph:
    """Replaces each composite that has no kernel by its parts.

    Unlike the compiler's other passes it needs tensors, since definitions are written on them.
    """
    rewriter = Rewriter(graph)
    recorder = Recorder(rewriter.ids)
    pending = list(reversed(graph.nodes))
    aliases: dict[Node, list[TensorIr]] = {}
    while pending:
        node = pending.pop()
        if node in aliases:
            rewriter.replace(node, *map(rewriter.resolve, aliases.pop(node)))
        elif isinstance(node.op, Composite) and _is_better_in_parts(node.op):
            arrays: list[Array] = [recorder.placeholder(x, device) for x in node.inputs]
            with executed_by(recorder):
                aliases[node] = list(map(recorder.value, dispatch.run_decomposed(node.op, arrays)))
            pending += [node, *reversed(recorder.nodes)]
            recorder.nodes.clear()
        else:
            rewriter.keep(node)
    return rewriter.finish()


def _is_better_in_parts(op: Composite) -> bool:
    # A bias gradient has inputs that it does not read, and they would be kept alive.
    return find_planner(op) is None or isinstance(op, BiasBackward)
