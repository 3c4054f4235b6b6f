"""The kernel IR: typed registers, and instructions nested in structured control flow.

Registers hold bool, int32, uint32, int64, float32 or float64, in one or more lanes. The narrow
dtypes exist only in memory: a load widens them and a store rounds or wraps.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any, Literal

from pullback.dtypes import DType, Number


class Opcode(StrEnum):
    """Unless noted, an instruction works lane by lane on arguments of one type."""

    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()  # Integers: rounds towards zero. The divisor is not 0, nor -1 under the minimum.
    INDEX_DIV = auto()  # Integers that are not negative, by a positive divisor.
    MUL_HIGH = auto()  # The high word of a uint32 product.
    FMA = auto()  # The only fused multiply-add: back ends that can avoid fusing others do.
    MIN = auto()  # a if a < b else b, so b where either is NaN.
    MAX = auto()  # a if a > b else b.
    AND = auto()
    OR = auto()
    XOR = auto()
    SHIFT_LEFT = auto()
    SHIFT_RIGHT = auto()  # Logical for uint32, arithmetic for signed integers.
    LESS = auto()
    LESS_EQUAL = auto()
    EQUAL = auto()
    NOT_EQUAL = auto()  # True where either is NaN; the other comparisons are false there.
    SELECT = auto()  # (condition, a, b)
    NEG = auto()
    NOT = auto()
    ABS = auto()
    SQRT = auto()
    FLOOR = auto()
    CEIL = auto()
    TRUNC = auto()
    RINT = auto()
    IS_NAN = auto()
    COUNT_BITS = auto()  # Of a uint32.
    CALL = auto()  # The function of C's math.h that `detail` names.
    CAST = auto()  # Not to bool. A float out of the integer's range gives some integer.
    BITCAST = auto()

    PACK = auto()  # A vector from one scalar for each lane.
    SPLAT = auto()
    EXTRACT = auto()  # Lane `detail`.
    SHUFFLE = auto()  # The lanes `detail` of two vectors laid end to end.
    ANY = auto()  # Whether any lane is true.
    LANE_BITS = auto()  # A uint32 with a bit for each lane that is true, on a CPU.

    LOAD = auto()  # (index[, mask]): consecutive elements. Lanes that are masked off read 0.
    STORE = auto()  # (index, value[, mask])
    GATHER = auto()  # (base, offsets[, mask])
    SCATTER = auto()  # (base, offsets, value[, mask])
    ATOMIC = auto()  # (index, value) on integers; gives the old value. GPUs only.
    PREFETCH = auto()  # (index): a hint, for any index.
    ADDRESS = auto()  # (index): an `origin` for other accesses. CPUs only.
    CHOOSE = auto()  # (conditions): the `origin` of one of the memories `detail`; see `unless`.
    GET = auto()  # Reads the variable `detail`.
    SET = auto()

    IF = auto()  # (condition), with two blocks.
    FOR = auto()  # (start, stop, step > 0); the result counts; `detail` is how far to unroll.
    LOOP = auto()
    BREAK_IF = auto()  # Leaves the innermost FOR or LOOP.
    TRAP = auto()  # Fails the launch, or on a CPU the process. Only `lang.checking` uses it.
    BARRIER = auto()  # Orders a workgroup's accesses to shared memory.
    SUBGROUP_READ = auto()  # (value, lane), on targets that have a `subgroup_size`.

    # On targets with tensor cores; `lang.warp` describes them.
    TO_WORDS = auto()
    FROM_WORDS = auto()
    LOAD_WORDS = auto()  # (index[, mask])
    STORE_WORDS = auto()  # (index, words[, mask])
    COPY_ASYNC = auto()  # (index, start[, mask])
    COMMIT_COPIES = auto()
    WAIT_FOR_COPIES = auto()
    LOAD_MATRICES = auto()  # (index)
    MMA = auto()  # (a, b, sums)

    # On targets with warpgroups; `lang.warpgroup` describes them.
    PUBLISH = auto()
    BEGIN_PRODUCTS = auto()
    GROUP_PRODUCT = auto()  # (index or words of a, index of b)
    COMMIT_PRODUCTS = auto()
    WAIT_FOR_PRODUCTS = auto()
    STORE_MATRICES = auto()  # (index, words)


@dataclass(eq=False, slots=True)
class Register:
    """A value that is assigned once, or a constant."""

    id: int
    dtype: DType
    lanes: int = 1
    constant: Number | None = None


@dataclass(eq=False, slots=True)
class Memory:
    """A buffer given at launch, an array that a workgroup shares, or a thread's own array."""

    id: int
    space: Literal["global", "shared", "local"]
    dtype: DType
    size: int = 0  # In elements; unknown for global buffers.
    written: bool = False
    atomic: bool = False
    alignment: int = 16
    """Of an array, in bytes."""
    alias: Memory | None = None
    """The shared array whose bytes this one reuses."""

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


AtomicKind = Literal["add", "min", "max", "or", "exchange"]


@dataclass(frozen=True, slots=True)
class Access:
    """The `detail` of an instruction that touches memory."""

    memory: Memory
    aligned: bool = False
    """The address is a multiple of the access's size in bytes, or of 16 if that is smaller."""
    atomic: AtomicKind = "add"
    origin: Register | None = None
    """The address from which indices count, if not the start of the memory."""


@dataclass(eq=False, slots=True)
class Instruction:
    opcode: Opcode
    result: Register | None
    args: tuple[Register, ...]
    detail: Any = None
    blocks: tuple[list[Instruction], ...] = ()


@dataclass(frozen=True, slots=True)
class Parameter:
    """A scalar given at launch; `read` computes it from the launch's list of numbers."""

    register: Register
    read: Callable[[Sequence[Number]], Number]


@dataclass(frozen=True)
class Target:
    """What a kernel may assume about the device model that it is built for."""

    backend: str
    arch: str
    """Names the instruction set, such as "avx2" or "sm_90"."""
    is_gpu: bool
    vector_bytes: int
    """The width of a CPU's vector registers, or of a GPU thread's widest access."""
    vector_registers: int = 0
    multiprocessors: int = 1
    """How many GPU multiprocessors to fill. Never a CPU's core count: bits must not follow it."""
    max_threads: int = 1
    shared_bytes: int = 0
    subgroup_size: int = 0
    has_float64: bool = True
    has_wide_indices: bool = True
    has_addresses: bool = True
    """Whether a kernel can choose among buffers, and many tensors can share one allocation."""
    max_buffers: int = 256
    has_fast_math_library: bool = False
    """Whether its own float32 exp, log and the like are both accurate and quick."""
    has_fast_mul_high: bool = False
    is_checked: bool = False
    """Whether kernels test the bounds of every access; see `lang.checking`."""
    has_tensor_cores: bool = False
    """Whether it has the instructions of `lang.warp`."""
    has_warpgroups: bool = False
    """Whether it has those of `lang.warpgroup` too."""
    large_shared_bytes: int = 0
    """What a workgroup may have beyond `shared_bytes`, in all, if few others run beside it."""

    def lanes(self, dtype: DType) -> int:
        """How many values of `dtype` fill a vector."""
        return self.vector_bytes // dtype.itemsize

    def register_lanes(self, dtype: DType) -> int:
        """As `lanes`, once loaded: narrow types then take 32 bits."""
        return self.vector_bytes // max(dtype.itemsize, 4)


@dataclass(eq=False)
class Kernel:
    """A program that runs once for each group: a CPU task, or a GPU workgroup of `threads`."""

    name: str
    group: Register
    thread: Register
    threads: int = 1
    buffers: list[Memory] = field(default_factory=list)
    parameters: list[Parameter] = field(default_factory=list)
    """Widest first, so that they pack with no padding."""
    arrays: list[Memory] = field(default_factory=list)
    variables: list[Register] = field(default_factory=list)
    body: list[Instruction] = field(default_factory=list)
    resident: int = 0
    """How many workgroups must fit the registers of a multiprocessor, if that matters."""
    can_fault: bool = False
    """Whether its last buffer is the device's flag; see `Builder.require`."""
    updates: tuple[tuple[int, int], ...] = ()
    """Pairs of buffers that may be one: a thread reads an element of the first before it writes
    that of the second, and writes all of that in the end."""

    def shared_layout(self) -> tuple[dict[int, int], int]:
        """The first byte of each shared array, by its id, and the bytes that they take in all."""
        starts: dict[int, int] = {}
        end = 0
        for array in self.arrays:
            if array.alias is not None:
                starts[array.id] = starts[array.alias.id]
            elif array.space == "shared":
                starts[array.id] = end + -end % array.alignment
                end = starts[array.id] + array.nbytes
        return starts, end
