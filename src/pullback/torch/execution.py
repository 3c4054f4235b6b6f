"""Running an op on PyTorch's memory, allocator and stream. This is the bridge's hot path."""

import functools
from collections.abc import Sequence
from itertools import starmap
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet

import pullback.kernels  # noqa: F401 - registers the planners.
from pullback.backends import Layout, get_device
from pullback.backends.array import ALIGNMENT, dense_strides
from pullback.backends.cpu.device import CpuDevice
from pullback.backends.cpu.machine import Machine
from pullback.graph import Op, Shape
from pullback.kernels.planning import PlanBuilder
from pullback.plans.placement import bind_all, place
from pullback.torch.derivatives import Rules
from pullback.torch.replays import FEWEST_LAUNCHES, Replays
from pullback.torch.shapes import TORCH_DTYPES, check_devices, result_orders, type_of

_CACHED_PLANS = 4096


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

_captured: set["Plan"] = set()
"""A CUDA graph holds its kernels by address, so these plans must never be unloaded."""


class _Description(NamedTuple):
    """All of a tensor that a plan depends on."""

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


class Plan:
    """One op on tensors of fixed descriptions."""

    def __init__(self, op: Any, *descriptions: Any) -> None:
        given = [*map(_Description._make, descriptions)]
        check_devices(op, [x.device for x in given])
        inputs = [
            torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device="meta") for x in given
        ]
        types = [type_of(op.name, x) for x in inputs]
        outputs = zip(op.output_types(*types), result_orders(op, inputs), strict=True)
        device = _cpu() if given[0].device.type == "cpu" else get_device(str(given[0].device))
        results = [
            Layout.of(device, dtype, shape, dense_strides(shape, order), True)
            for (shape, dtype), order in outputs
        ]
        p = PlanBuilder(device)
        operands = [
            p.argument(Layout.of(device, dtype, shape, x.strides, x.is_aligned))
            for (shape, dtype), x in zip(types, given, strict=True)
        ]
        buffers = dict(zip(op.present_outputs, map(p.argument, results), strict=True))
        planned = dict(zip(buffers, p.outputs(op, *operands), strict=True))
        commands, workspace = place(op.name, p, planned, buffers)
        self._launches = bind_all(device, commands)
        is_long = device.target.is_gpu and len(commands) >= FEWEST_LAUNCHES
        self._replays = Replays(device, commands) if is_long else None
        allocations = [(x.shape, x.strides, TORCH_DTYPES[x.dtype]) for x in results]
        self._allocations = allocations + [((workspace,), (1,), torch.uint8)] * (workspace > 0)
        self._count, self._index = len(results), device.index if device.target.is_gpu else None
        self.rules = Rules(op, types)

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


_plan = functools.lru_cache(_CACHED_PLANS)(Plan)


def plan_for(op: Op, inputs: Sequence[Tensor]) -> Plan:
    """The plan for tensors that have memory."""
    descriptions = [
        (x.device, x.dtype, x.shape, x.stride(), not x.data_ptr() % ALIGNMENT) for x in inputs
    ]
    return _plan(op, *descriptions)


def is_plain(inputs: Sequence[Tensor]) -> bool:
    """Whether the dispatcher would do nothing with these tensors but run autograd."""
    for x in inputs:
        if _keys_of(x).raw_repr() & _UNUSUAL_TENSOR:
            return False
    return not (
        _keys_of_thread().raw_repr() & _UNUSUAL_THREAD or torch._C._has_torch_function(inputs)
    )
