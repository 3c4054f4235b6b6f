"""A sequence of launches as one CUDA graph."""

import collections
import ctypes
import itertools
import struct
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from pullback.backends.array import Array
from pullback.backends.cuda.driver import check, cu, direct, extra_options, step
from pullback.backends.device import Call
from pullback.backends.finalising import Finaliser


class Function(Protocol):
    handle: ctypes.c_void_p


class _NodeParameters(ctypes.Structure):
    """The driver's CUDA_KERNEL_NODE_PARAMS_v2."""

    _fields_ = (
        ("function", ctypes.c_void_p),
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("arguments", ctypes.c_void_p),
        ("extra", ctypes.c_void_p),
        ("kernel", ctypes.c_void_p),
        ("context", ctypes.c_void_p),
    )


class _Node:
    """One kernel of the graph, with the host memory from which the driver reads its arguments."""

    def __init__(self, call: Call, function: Function) -> None:
        self.call, self.function = call, function
        self.handle = ctypes.c_void_p()
        scalars = call.parameters
        pointers = 8 * len(call.bindings)
        self._buffer = ctypes.create_string_buffer(
            struct.pack("<q", pointers + len(scalars)) + bytes(pointers) + scalars
        )
        self._pack = struct.Struct(f"<{len(call.bindings)}Q").pack_into
        self._extra = extra_options(self._buffer)
        shape = (call.groups, 1, 1), (call.code.threads, 1, 1)
        extra = ctypes.addressof(self._extra)
        self._parameters = ctypes.byref(
            _NodeParameters(function.handle, *shape, call.code.shared_bytes, None, extra)
        )

    def parameters(self, addresses: Sequence[int]) -> object:
        self._pack(self._buffer, 8, *[addresses[slot] + at for slot, at in self.call.bindings])
        return self._parameters


class CudaGraph:
    """A graph holds addresses, so a replay first updates the kernels whose arrays have moved.

    That leaves launches which are already queued as they were. The kernels form one chain:
    letting independent ones overlap made whole training steps 1% slower on an H100.
    """

    def __init__(
        self,
        current: Callable[[], AbstractContextManager[None]],
        calls: Sequence[Call],
        functions: Sequence[Function],
    ) -> None:
        self._current = current
        self._nodes = list(map(_Node, calls, functions))
        self._users: dict[int, set[_Node]] = collections.defaultdict(set)
        for node in self._nodes:
            for slot, _ in node.call.bindings:
                self._users[slot].add(node)
        self._executable: ctypes.c_void_p | None = None
        self._addresses: list[int] = []
        self._lock = threading.Lock()
        self._finalisers: list[Finaliser] = []

    def __call__(self, arrays: Sequence[Array], then: Iterator[object] | None) -> None:
        addresses = [array.address for array in arrays]
        with self._current(), self._lock:
            if self._executable is None:
                self._executable = self._instantiate(addresses)
            elif addresses != self._addresses:
                self._update(addresses)
            self._addresses = addresses
            # One built-in call launches, and then runs through `then` if that has succeeded.
            launch = itertools.starmap(direct("cuGraphLaunch"), [(self._executable, None)])
            launched, status = itertools.tee(launch)
            nothing: list[Iterable[object]] = [()]
            list(itertools.chain.from_iterable(map({0: then or ()}.get, launched, nothing)))
            check((*status,))

    def fixed_to(self, arrays: Sequence[Array]) -> Callable[[int], None]:
        """In place of calling it: a launch on any stream, for arrays that never move."""
        with self._current():
            executable = self._instantiate([array.address for array in arrays])
        run = direct("cuGraphLaunch")

        def launch(stream: int) -> None:
            if run(executable, ctypes.c_void_p(stream)):
                with self._current():
                    check((run(executable, ctypes.c_void_p(stream)),))

        return launch

    def _instantiate(self, addresses: Sequence[int]) -> ctypes.c_void_p:
        graph = check(cu.cuGraphCreate(0))
        handle, add = ctypes.c_void_p(int(graph)), direct("cuGraphAddKernelNode")
        after: tuple[object, object] = None, ctypes.c_size_t(0)
        for node in self._nodes:
            check((add(ctypes.byref(node.handle), handle, *after, node.parameters(addresses)),))
            after = ctypes.byref(node.handle), ctypes.c_size_t(1)
        executable = check(cu.cuGraphInstantiate(graph, 0))
        # The driver waits with this until the graph's launches are done.
        destroy = step("cuGraphExecDestroy", executable), step("cuGraphDestroy", graph)
        self._finalisers.append(Finaliser(destroy, held=self._nodes))  # Its kernels outlive it.
        return ctypes.c_void_p(int(executable))

    def _update(self, addresses: Sequence[int]) -> None:
        before, self._addresses = self._addresses, []  # If this is interrupted, all are stale.
        moved = [slot for slot in self._users if not before or before[slot] != addresses[slot]]
        update = direct("cuGraphExecKernelNodeSetParams")
        for node in set[_Node]().union(*(self._users[slot] for slot in moved)):
            if status := update(self._executable, node.handle, node.parameters(addresses)):
                check((status,))
