"""Running programs on PyTorch's memory, allocator and stream. This is the bridge's hot path."""

import functools
import operator
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from torch import DispatchKey, DispatchKeySet, Tensor

from pullback.autodiff import dispatch
from pullback.backends import Device, Layout, get_device
from pullback.backends.array import ALIGNMENT
from pullback.backends.cpu.device import CpuDevice
from pullback.backends.cpu.machine import Machine
from pullback.backends.flags import StickyFlag
from pullback.compiler.lowering import compile_graph
from pullback.compiler.program import Allocation, CompiledProgram
from pullback.graph import Op, Shape
from pullback.rounding import ceil_div
from pullback.tensors import host
from pullback.torch import private
from pullback.torch.derivatives import Recipe, Rules, record
from pullback.torch.replays import FEWEST_LAUNCHES, Replays
from pullback.torch.shapes import (
    DTYPES,
    TORCH_DTYPES,
    check_devices,
    empty_results,
    result_orders,
    type_of,
    wants_contiguous_gradient,
)

_CACHED_LAUNCHERS = 4096
_FEWEST_NATIVE = 4
"""A CPU runs this many launches sooner from its native loop than from Python."""


def _bits(*names: str) -> int:
    keys = (DispatchKeySet(getattr(DispatchKey, name)) for name in names)
    return int(functools.reduce(DispatchKeySet.__or__, keys).raw_repr())


# Any other key is a wrapper, a mode, a tracer or a lazy sign, which only the dispatcher can serve.
_UNUSUAL_TENSOR = ~_bits(
    "CPU", "CUDA", "ADInplaceOrView", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA"
)
_UNUSUAL_THREAD = ~_bits("BackendSelect", "ADInplaceOrView")
_TRANSFORMS = _bits("FuncTorchDynamicLayerFrontMode")

_address = Tensor.data_ptr

_captured: set["Launcher"] = set()
"""A CUDA graph holds its kernels by address, so these launchers must never be unloaded."""


class Description(NamedTuple):
    """All of a tensor that a launcher depends on."""

    device: torch.device
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    is_aligned: bool

    def layout(self, device: Device) -> Layout:
        return Layout.of(device, DTYPES[self.dtype], (*self.shape,), self.strides, self.is_aligned)


def describe(x: Tensor) -> Description:
    return Description(x.device, x.dtype, x.shape, x.stride(), not x.data_ptr() % ALIGNMENT)


class Stashed(NamedTuple):
    """Where a value lies among the allocations of a stash."""

    piece: int
    layout: Layout
    offset_bytes: int

    def description(self, device: torch.device) -> Description:
        x = self.layout
        return Description(device, TORCH_DTYPES[x.dtype], x.shape, x.strides, True)

    def view(self, pieces: Sequence[Tensor]) -> Tensor:
        x = self.layout
        data = pieces[self.piece].narrow(0, self.offset_bytes, prod(x.shape) * x.dtype.itemsize)
        return data.view(TORCH_DTYPES[x.dtype]).as_strided(x.shape, x.strides)


class _Memory(msgspec.Struct, gc=False):
    """As much of an `Array` as a launch reads. It is quicker to make."""

    address: int


@functools.cache
def _cpu() -> CpuDevice:
    """The bridge's own, so that its threads follow PyTorch's setting, as a data loader expects."""
    device = CpuDevice("cpu", Machine.host())
    device.pool.borrow_threads(torch._C.__file__)
    device.pool.resize(torch.get_num_threads())
    return device


def device_for(device: torch.device) -> Device:
    return _cpu() if device.type == "cpu" else get_device(str(device))


def _allocator(allocation: Allocation) -> Callable[[], Tensor]:
    layout, nbytes = allocation
    empty = private.empty_on_cuda if layout.device.target.is_gpu else private.empty_on_cpu
    dtype, count = TORCH_DTYPES[layout.dtype], ceil_div(nbytes, layout.dtype.itemsize)
    if count <= prod(layout.shape):
        return functools.partial(empty, layout.shape, layout.strides, dtype)
    # Before the result is written, its memory holds a temporary value that is a little larger.
    return lambda: empty((count,), (1,), dtype).as_strided_(layout.shape, layout.strides)


class Launcher:
    """Runs a program in which each result has an allocation of its own, unless it is stashed.

    In place of those that are, a run gives the few allocations that hold them.
    """

    def __init__(self, program: CompiledProgram) -> None:
        device, calls = program.device, program.calls
        self._constants = [
            host.upload(np.frombuffer(data, np.uint8), device) for _, data in program.constants
        ]
        if self._constants:
            device.synchronize()  # Any stream may read them.
        self._allocators = [*map(_allocator, program.allocations)]
        arrays = dict.fromkeys(result.array for result in program.results)
        self._results = [array - len(self._constants) for array in arrays]
        views = [(at, layout, offset) for at, layout, offset in program.results if layout]
        self.stashed = [Stashed(at - views[0][0], x, offset) for at, x, offset in views]
        self._index = device.index if device.target.is_gpu else None
        flag, can_fault = device.flag, any(call.code.can_fault for call in calls)
        self._flag = flag if can_fault and isinstance(flag, StickyFlag) else None
        self._launches: list[Callable[[Any, Any], None]]
        if device.target.is_gpu or len(calls) < _FEWEST_NATIVE:
            launches = zip(map(device.launcher, calls), calls, strict=True)
            self._launches = [flag.given_to(x) if of.code.can_fault else x for x, of in launches]
        else:
            replay = device.record(calls)
            self._launches = [flag.given_to(replay) if can_fault else replay]
        is_long = device.target.is_gpu and len(calls) >= FEWEST_LAUNCHES
        flags = [self._flag.array()] if self._flag else []
        self._replays = Replays(device, calls, flags) if is_long else None
        self._fixed = [_Memory(array.address) for array in self._constants]

    def run(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The workspace is freed at once, since the allocator reuses memory in stream order."""
        index, stream, replays = self._index, None, self._replays
        if index is not None:
            if torch.cuda.current_device() != index:
                with torch.cuda.device(index):
                    return self.run(inputs)
            stream = private.current_stream(index)
            if stream and torch.cuda.is_current_stream_capturing():
                _captured.add(self)
                replays = None
            elif self._flag and self._flag.is_seen_set():
                self._flag.check()  # PyTorch's reads know nothing of it, so a later call raises.
        elif (pool := _cpu().pool).threads != (threads := torch.get_num_threads()):
            pool.resize(threads)
        tensors = (*inputs, *map(operator.call, self._allocators))
        addresses = (*map(_address, tensors),)
        if replays and (graph := replays.graphs.get(addresses)):
            graph(stream or 0)
        else:
            arrays = [*map(_Memory, addresses)]
            arrays[len(inputs) : len(inputs)] = self._fixed
            for launch in self._launches:
                launch(arrays, stream)
            if replays:
                replays.note_miss(addresses, arrays)
        return (*map(tensors.__getitem__, self._results),)


class OpLauncher(Launcher):
    """An op, or the whole of a recipe, on tensors of fixed descriptions."""

    rules: Rules
    """Those of its op, if it is for one."""
    wants_contiguous_gradient: bool

    def __init__(self, work: Any, *given: Description) -> None:
        inputs = [
            torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device="meta") for x in given
        ]
        if not isinstance(work, Recipe):
            types = [type_of(work.name, x) for x in inputs]
            work.output_types(*types)
            self.rules, op = Rules(work, types), work
            self.wants_contiguous_gradient = wants_contiguous_gradient(op, inputs[0])
            work = record(lambda *given: dispatch.apply_all(op, given), types)
        check_devices(work.steps[-1].op.name, [x.device for x in given])
        device = device_for(given[0].device)
        layouts = [x.layout(device) for x in given]
        super().__init__(compile_graph(work, device, layouts, orders=_orders(work, inputs)))


def _orders(recipe: Recipe, inputs: Sequence[Tensor]) -> list[Shape]:
    """Those of its outputs, as the operators would give them one by one."""
    models = dict(zip((leaf.id for leaf in recipe.inputs), inputs, strict=True))
    orders: dict[int, Shape | None] = {}
    for node in recipe.steps:
        given, keys = [models[x.id] for x in node.inputs], [out.id for out in node.outputs]
        models.update(zip(keys, empty_results(node.op, given), strict=True))
        orders.update(zip(keys, result_orders(node.op, given), strict=True))
    return [orders.get(out.id) or (*range(len(out.shape)),) for out in recipe.outputs]


_launcher = functools.lru_cache(_CACHED_LAUNCHERS)(OpLauncher)


def launcher_for(work: Op | Recipe, inputs: Sequence[Tensor]) -> OpLauncher:
    """The launcher for tensors that have memory."""
    return _launcher(work, *map(describe, inputs))


def is_plain(inputs: Sequence[Tensor]) -> bool:
    """Whether the dispatcher would do nothing with these tensors but run autograd."""
    for x in inputs:
        if private.keys_of(x).raw_repr() & _UNUSUAL_TENSOR:
            return False
    unusual = private.keys_of_thread().raw_repr() & _UNUSUAL_THREAD
    return not (unusual or torch.overrides.has_torch_function(inputs))


def is_transformed() -> bool:
    """Whether a transform of `torch.func` is under way."""
    return bool(private.keys_of_thread().raw_repr() & _TRANSFORMS)
