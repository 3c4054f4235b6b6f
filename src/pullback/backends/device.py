"""What every back end provides."""

import ctypes
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pullback.backends.allocator import Allocator
from pullback.backends.array import Array, Block, Layout, dense_strides
from pullback.backends.cache import Binary
from pullback.backends.finalising import Step
from pullback.backends.flags import Flag
from pullback.dtypes import TENSOR_DTYPES, DType, Number, float32, float64, int32, int64, uint32
from pullback.errors import DTypeError
from pullback.graph import Shape
from pullback.lang import Kernel, Target

Bytes = NDArray[np.uint8]

Launch = Callable[[Sequence[Array], int], None]
"""Runs a bound kernel on a plan's arrays, on a stream. Stream 0 is the device's own."""


class Binding(NamedTuple):
    """Where one buffer of a kernel starts: in which of the plan's arrays, and how far in."""

    slot: int
    offset_bytes: int


class Command(NamedTuple):
    """One launch of a kernel."""

    kernel: Kernel
    groups: int
    numbers: Sequence[Number]
    bindings: Sequence[Binding]


class Code(NamedTuple):
    """A compiled kernel, with all that its device must know to launch it."""

    binary: Binary
    name: str
    threads: int
    can_fault: bool
    shared_bytes: int = 0
    """What a launch must ask for."""

    @staticmethod
    def of(kernel: Kernel, binary: Binary, shared_bytes: int = 0) -> "Code":
        return Code(binary, kernel.name, kernel.threads, kernel.can_fault, shared_bytes)


class Call(NamedTuple):
    """A `Command` once it is compiled. It is plain data."""

    code: Code
    groups: int
    parameters: bytes
    bindings: Sequence[Binding]


Replay = Callable[[Sequence[Array], Iterator[object] | None], None]
"""Runs a recorded sequence on these arrays, and then any iterator, for its effects.

It may write over its inputs, so no Python, where Ctrl-C could land, runs between the two."""
Timing = Callable[[], float]
"""Waits for some work, and gives the seconds that it took."""


class Device(ABC):
    """One CPU or GPU. Work is done in the order in which it is given, perhaps later."""

    dlpack_type: int | None = None
    """DLPack's code for this kind of memory, if other libraries can address it."""

    def __init__(
        self,
        name: str,
        model: str,
        target: Target,
        dtypes: Sequence[DType] = TENSOR_DTYPES,
        index: int = 0,
    ) -> None:
        self.name = name
        self.model = model
        self.target = target
        self.dtypes = tuple(dtypes)
        self.index = index
        self.memory = Allocator(name, self.reserve, self.release)
        self.flag = Flag()

    @abstractmethod
    def reserve(self, nbytes: int) -> Block | None:
        """Fresh memory, aligned to at least 64 bytes; None if there is not enough."""

    @abstractmethod
    def release(self, block: Block) -> None:
        """Gives memory back to the system, once the work that uses it is done."""

    def free_bytes(self) -> int | None:
        """What `reserve` could still give, if the system says."""
        return None

    def waiting_steps(self) -> Sequence[Step]:
        """How a `Finaliser` waits for the work that may use another library's memory."""
        return ()

    @property
    @abstractmethod
    def compiler(self) -> str:
        """Names all that `compile` depends on, besides the kernel and our own source."""

    @abstractmethod
    def compile(self, kernel: Kernel, bindings: Sequence[Binding]) -> Code:
        """The code for a launch in which different slots lie in different allocations."""

    def prepare(self, kernel: Kernel) -> None:  # noqa: B027 - it is only a head start.
        """Compiles and loads `kernel` ahead of its use. Several threads may do so at once."""

    @abstractmethod
    def launcher(self, call: Call) -> Launch:
        """Loads the code if need be, and does once all of a launch that does not change."""

    def pack(self, command: Command) -> Call:
        kernel, groups, numbers, bindings = command
        code = self.compile(kernel, bindings)
        return Call(code, groups, pack_parameters(kernel, numbers), bindings)

    def bind(self, command: Command) -> Launch:
        """The launcher of a command, whose arrays may be views of one allocation."""
        return self.launcher(self.pack(command))

    def record(self, calls: Sequence[Call]) -> Replay:
        """Binds a sequence of launches, to run with as little work for the host as can be."""
        launches = list(map(self.launcher, calls))

        def replay(arrays: Sequence[Array], then: Iterator[object] | None) -> None:
            for launch in launches:
                launch(arrays, 0)
            list(then or ())

        return replay

    def timed(self, work: Callable[[], object]) -> Timing:
        """Gives `work` to the device, and measures it."""
        self.synchronize()
        start = time.perf_counter()
        work()
        self.synchronize()
        seconds = time.perf_counter() - start
        return lambda: seconds

    @abstractmethod
    def write(self, array: Array, data: Bytes) -> None:
        """Copies bytes to the memory that starts at `array`. The caller may then change `data`."""

    @abstractmethod
    def read(self, array: Array, data: Bytes) -> None:
        """Fills `data` from the memory that starts at `array`, after the work given so far.

        It raises if that work has set the flag.
        """

    def synchronize(self) -> None:  # noqa: B027 - a device that works at once has no queue.
        """Waits for all the work given so far. It leaves the flag as it is."""

    def order_streams(self, first: int, then: int) -> None:  # noqa: B027 - only CUDA has streams.
        """Makes later work on the stream `then` wait for the work now on `first`."""

    def check_dtype(self, dtype: DType) -> None:
        if dtype not in self.dtypes:
            supported = ", ".join(map(str, self.dtypes))
            raise DTypeError(f"{self.name} has no {dtype}; it has {supported}")

    def empty(self, shape: Shape, dtype: DType) -> Array:
        """A row-major array whose elements are yet to be written."""
        self.check_dtype(dtype)
        layout = Layout.of(self, dtype, shape, dense_strides(shape), True)
        return self.memory.source(layout, prod(shape) * dtype.itemsize)()

    def __repr__(self) -> str:
        return self.name


# As for constants, integers wrap and floats round, to infinity if need be.
_PACKERS: dict[DType, Callable[[Any], Any]] = {
    int32: ctypes.c_int32,
    uint32: ctypes.c_uint32,
    int64: ctypes.c_int64,
    float32: ctypes.c_float,
    float64: ctypes.c_double,
}


def pack_parameters(kernel: Kernel, numbers: Sequence[Number]) -> bytes:
    """The values of a kernel's scalar parameters, in order and with no padding."""
    return b"".join([_PACKERS[p.register.dtype](p.read(numbers)) for p in kernel.parameters])
