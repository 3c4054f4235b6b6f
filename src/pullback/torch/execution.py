"""Running an op on PyTorch's memory, allocator and stream. This is the bridge's hot path."""

import functools
from collections.abc import Sequence
from itertools import starmap
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet

from pullback.autodiff import dispatch
from pullback.backends import Device, Layout, get_device
from pullback.backends.array import ALIGNMENT
from pullback.backends.cpu.device import CpuDevice
from pullback.backends.cpu.machine import Machine
from pullback.backends.flags import StickyFlag
from pullback.compiler.lowering import new_builder, plan_graph
from pullback.compiler.program import Program
from pullback.compiler.runner import bind
from pullback.graph import Op, Shape
from pullback.planning.operand import Operand
from pullback.plans.landing import place_in_buffers
from pullback.torch.derivatives import Recipe, Rules, record
from pullback.torch.replays import FEWEST_LAUNCHES, Replays
from pullback.torch.shapes import check_devices, empty_results, type_of, wants_contiguous_gradient

_CACHED_LAUNCHERS = 4096


def _bits(*names: str) -> int:
    keys = (DispatchKeySet(getattr(DispatchKey, name)) for name in names)
    return int(functools.reduce(DispatchKeySet.__or__, keys).raw_repr())


# Any other key is a wrapper, a mode, a tracer or a lazy sign, which only the dispatcher can serve.
_UNUSUAL_TENSOR = ~_bits(
    "CPU", "CUDA", "ADInplaceOrView", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA"
)
_UNUSUAL_THREAD = ~_bits("BackendSelect", "ADInplaceOrView")

_address = torch._C.TensorBase.data_ptr
_keys_of = torch._C._dispatch_keys
_keys_of_thread = torch._C._dispatch_tls_local_include_set
# Inductor's allocators. They skip the dispatcher, and deterministic mode's fill of new memory.
_empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu
_empty_on_cuda = torch._C._dynamo.guards._empty_strided_cuda

_captured: set["Launcher"] = set()
"""A CUDA graph holds its kernels by address, so these launchers must never be unloaded."""


class _Description(NamedTuple):
    """All of a tensor that a launcher depends on."""

    device: torch.device
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    is_aligned: bool


class _Memory(msgspec.Struct, gc=False):
    """As much of an `Array` as a launch reads. It is quicker to make."""

    address: int


@functools.cache
def _cpu() -> CpuDevice:
    """The bridge's own, so that its threads follow PyTorch's setting, as a data loader expects."""
    device = CpuDevice("cpu", Machine.host())
    device.pool.resize(torch.get_num_threads())
    return device


def _lay_out(
    device: Device, recipe: Recipe, inputs: Sequence[Tensor], aligned: Sequence[bool]
) -> tuple[list[Tensor], Program]:
    """From meta tensors, a recipe's outputs as meta tensors, and its program."""
    p, where = new_builder(device), recipe.steps[-1].op.name

    def argument(x: Tensor, is_aligned: bool = True) -> Operand:
        shape, dtype = type_of(where, x)
        return p.argument(Layout.of(device, dtype, shape, x.stride(), is_aligned))

    keys = [leaf.id for leaf in recipe.inputs]
    leaves = dict(zip(keys, map(argument, inputs, aligned), strict=True))
    models = dict(zip(keys, inputs, strict=True))
    for node in recipe.steps:
        made = empty_results(node.op, [models[x.id] for x in node.inputs])
        models.update(zip((out.id for out in node.outputs), made, strict=True))
    outputs = [models[out.id] for out in recipe.outputs]
    buffers = {str(at): argument(x) for at, x in enumerate(outputs)}
    results = dict(zip(buffers, plan_graph(p, recipe, leaves), strict=True))
    return outputs, place_in_buffers(where, p, results, buffers)


class Launcher:
    """An op, or the whole of a recipe, on tensors of fixed descriptions."""

    rules: Rules
    """Those of its op, if it is for one."""
    wants_contiguous_gradient: bool

    def __init__(self, work: Any, *descriptions: Any) -> None:
        given = [*map(_Description._make, descriptions)]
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
        device = _cpu() if given[0].device.type == "cpu" else get_device(str(given[0].device))
        results, program = _lay_out(device, work, inputs, [x.is_aligned for x in given])
        commands, workspace = program.commands, program.scratch_bytes
        self._launches = bind(program)
        is_long = device.target.is_gpu and len(commands) >= FEWEST_LAUNCHES
        flag = device.flag
        self._flag = flag if program.can_fault and isinstance(flag, StickyFlag) else None
        flags = [self._flag.array()] if self._flag else []
        self._replays = Replays(device, commands, flags) if is_long else None
        self._allocations = [(tuple(x.shape), x.stride(), x.dtype) for x in results]
        self._allocations += [((workspace,), (1,), torch.uint8)] * (workspace > 0)
        self._count, self._index = len(results), device.index if device.target.is_gpu else None

    def run(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The workspace is freed at once, since the allocator reuses memory in stream order."""
        index, empty, stream, replays = self._index, _empty_on_cpu, 0, self._replays
        if index is not None:
            if torch._C._cuda_getDevice() != index:
                with torch.cuda.device(index):
                    return self.run(inputs)
            empty, stream = _empty_on_cuda, torch._C._cuda_getCurrentRawStream(index)
            if stream and torch._C._cuda_isCurrentStreamCapturing():
                _captured.add(self)
                replays = None
            elif self._flag and self._flag.is_seen_set():
                self._flag.check()  # PyTorch's reads know nothing of it, so a later call raises.
        elif (pool := _cpu().pool).threads != (threads := torch.get_num_threads()):
            pool.resize(threads)
        made = (*starmap(empty, self._allocations),)
        addresses = (*map(_address, (*inputs, *made)),)
        if replays and (graph := replays.graphs.get(addresses)):
            graph(stream)
            return made[: self._count]
        arrays: Any = [*map(_Memory, addresses)]
        for launch in self._launches:
            launch(arrays, stream)
        if replays:
            replays.note_miss(addresses, arrays)
        return made[: self._count]


_launcher = functools.lru_cache(_CACHED_LAUNCHERS)(Launcher)


def launcher_for(work: Op | Recipe, inputs: Sequence[Tensor]) -> Launcher:
    """The launcher for tensors that have memory."""
    descriptions = [
        (x.device, x.dtype, x.shape, x.stride(), not x.data_ptr() % ALIGNMENT) for x in inputs
    ]
    return _launcher(work, *descriptions)


def is_plain(inputs: Sequence[Tensor]) -> bool:
    """Whether the dispatcher would do nothing with these tensors but run autograd."""
    for x in inputs:
        if _keys_of(x).raw_repr() & _UNUSUAL_TENSOR:
            return False
    return not (
        _keys_of_thread().raw_repr() & _UNUSUAL_THREAD or torch._C._has_torch_function(inputs)
    )
