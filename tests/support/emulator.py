"""A CUDA device in NumPy, so that tensor-core kernels are tested where there is no GPU.

Every thread of a launch takes each instruction at once, so races go unseen. But an access that is
out of bounds or misaligned fails, shared memory starts as NaN, and work in the background
(copies, and products by warpgroups) is done only when a kernel waits for it.
"""

import ctypes
import functools
import operator

import numpy as np

from pullback.backends import Code, Device, registry
from pullback.backends.array import Block
from pullback.backends.cache import Binary
from pullback.backends.cuda.compiler import cuda_target
from pullback.dtypes import float32, to_numpy, uint32
from pullback.lang.instructions import Opcode

_LANE_BY_LANE = {
    Opcode.ADD: np.add, Opcode.SUB: np.subtract, Opcode.MUL: np.multiply, Opcode.DIV: np.divide,
    Opcode.INDEX_DIV: np.floor_divide, Opcode.AND: operator.and_, Opcode.OR: operator.or_,
    Opcode.XOR: operator.xor, Opcode.SHIFT_LEFT: np.left_shift, Opcode.SHIFT_RIGHT: np.right_shift,
    Opcode.LESS: np.less, Opcode.LESS_EQUAL: np.less_equal, Opcode.EQUAL: np.equal,
    Opcode.NOT_EQUAL: np.not_equal, Opcode.SELECT: np.where, Opcode.NEG: np.negative,
    Opcode.NOT: np.invert, Opcode.MIN: np.minimum, Opcode.MAX: np.maximum,
    Opcode.CAST: np.asarray, Opcode.SPLAT: np.asarray, Opcode.FMA: lambda a, b, c: a * b + c,
    Opcode.ABS: np.abs, Opcode.SQRT: np.sqrt, Opcode.FLOOR: np.floor, Opcode.IS_NAN: np.isnan,
    Opcode.COUNT_BITS: lambda x: np.unpackbits(x[..., None].view(np.uint8), -1).sum(-1),
    Opcode.MUL_HIGH: lambda a, b: a.astype(np.uint64) * b >> np.uint64(32),
    Opcode.PACK: lambda *lanes: np.concatenate(np.broadcast_arrays(*lanes), -1),
}  # fmt: skip
_ATOMICS = {"add": np.add, "min": np.minimum, "max": np.maximum, "or": np.bitwise_or}
_ORDERING = {Opcode.BARRIER, Opcode.PUBLISH, Opcode.BEGIN_PRODUCTS}
_ROW, _PAIR = np.divmod(np.arange(32), 4)
_SUM_ROWS, _SUM_COLUMNS = _ROW[:, None] + [0, 0, 8, 8], 2 * _PAIR[:, None] + [0, 1, 0, 1]


def _numpy(dtype):
    return np.dtype(np.uint32 if dtype is uint32 else to_numpy(dtype))


def _factors(bits, dtype):
    """What tensor cores make of these bytes or words."""
    bits = np.ascontiguousarray(bits)
    if dtype is float32:
        bits = bits.view(np.uint32) & np.uint32(0xFFFFE000)
    return bits.view(_numpy(dtype)).astype(np.float32)


def _rows(words, dtype):
    """Each warp's 16 rows of a first factor that its threads hold."""
    rows = words.reshape(-1, 8, 4, words.shape[1] // 2, 2).transpose(0, 4, 1, 3, 2)
    return _factors(rows.reshape(len(words) // 32, 16, -1), dtype)


class _Background:
    """Groups of deferred work, oldest first. The last is still open."""

    def __init__(self):
        self.groups = [[]]

    def wait(self, pending):
        while len(self.groups) > pending + 1:
            for work in self.groups.pop(0):
                work()


class _Workgroup:
    """Runs one workgroup. A value is an array of (threads or 1, lanes)."""

    def __init__(self, kernel, group, parameters, buffers):
        self.threads, self.active = kernel.threads, np.ones(kernel.threads, bool)
        self.copies, self.products = _Background(), _Background()
        self.memory = {x.id: data for x, (data, _) in zip(kernel.buffers, buffers, strict=True)}
        self.origins = {x.id: at for x, (_, at) in zip(kernel.buffers, buffers, strict=True)}
        starts, size = kernel.shared_layout()
        shared = np.full(size, 0xFF, np.uint8)
        for x in kernel.arrays:
            if x.space == "shared":
                self.memory[x.id] = shared[starts[x.id] :][: x.nbytes]
            else:
                self.memory[x.id] = np.full(self.threads * x.nbytes, 0xFF, np.uint8)
                self.origins[x.id] = np.arange(self.threads)[:, None] * x.nbytes
        self.values = {}
        for parameter in kernel.parameters:
            dtype = to_numpy(parameter.register.dtype)
            self.define(parameter.register, np.frombuffer(parameters, dtype, 1).reshape(()))
            parameters = parameters[dtype.itemsize :]
        for variable in kernel.variables:
            self.define(variable, 0)
        self.define(kernel.group, group)
        self.define(kernel.thread, np.arange(kernel.threads)[:, None])
        self.block(kernel.body)

    def define(self, register, value):
        self.values[register.id] = defined = np.empty(
            (self.threads, register.lanes), _numpy(register.dtype)
        )
        defined[...] = value

    def value(self, register):
        if register.constant is None:
            return self.values[register.id]
        return np.full((self.threads, register.lanes), register.constant, _numpy(register.dtype))

    def block(self, instructions, condition=True):
        outer, self.active = self.active, self.active & condition
        for x in instructions if self.active.any() else ():
            args = map(self.value, x.args)
            if x.opcode in _ORDERING:
                assert self.active.all(), "threads diverge"
            elif x.opcode in _LANE_BY_LANE:
                self.define(x.result, _LANE_BY_LANE[x.opcode](*args))
            elif (result := getattr(self, f"run_{x.opcode}")(x, *args)) is not None:
                self.define(x.result, result)
        self.active = outer

    def run_if(self, x, condition):
        self.block(x.blocks[0], condition[:, 0])
        self.block(x.blocks[1], ~condition[:, 0])

    def run_for(self, x, start, stop, step):
        while ((start < stop)[:, 0] & self.active).any():
            self.define(x.result, start)
            self.block(x.blocks[0], (start < stop)[:, 0])
            start = start + step

    def run_get(self, x):
        return self.values[x.detail.id]

    def run_set(self, x, value):
        self.values[x.detail.id][self.active] = value[self.active]

    def run_bitcast(self, x, value):
        return value.view(_numpy(x.result.dtype))

    def run_call(self, x, value):
        return getattr(np, x.detail)(value)

    def run_extract(self, x, value):
        return value[:, [x.detail]]

    def run_shuffle(self, x, a, b):
        return np.concatenate([a, b], 1)[:, x.detail]

    def run_subgroup_read(self, x, value, lane):
        return value[np.arange(self.threads) // 32 * 32 + lane[:, 0] % 32]

    # Memory.

    def places(self, access, index, nbytes, mask):
        """The bytes that an access of `nbytes` at each index touches, and which do so."""
        memory = self.memory[access.memory.id]
        mask = np.broadcast_to(self.active[:, None] & mask, index.shape)
        starts = index[mask].astype(np.int64) * access.memory.dtype.itemsize
        starts += np.broadcast_to(self.origins.get(access.memory.id, 0), index.shape)[mask]
        assert ((starts >= 0) & (starts + nbytes <= len(memory))).all(), "out of bounds"
        assert ((memory.ctypes.data + starts) % min(nbytes, 16) == 0).all(), "misaligned"
        return memory, starts[:, None] + np.arange(nbytes), mask

    def read(self, access, index, nbytes, mask=True):
        memory, places, mask = self.places(access, index, nbytes, mask)
        data = np.zeros((*index.shape, nbytes), np.uint8)
        data[mask] = memory[places]
        return data.reshape(self.threads, -1)

    def writer(self, access, index, data, mask=True):
        data = np.ascontiguousarray(data).view(np.uint8).reshape(*index.shape, -1)
        memory, places, mask = self.places(access, index, data.shape[-1], mask)
        return lambda: memory.__setitem__(places, data[mask])

    def check_run(self, access, index, lanes, mask):
        if access.aligned:
            whole = np.broadcast_to(mask, (self.threads, lanes)).all(1, keepdims=True)
            self.places(access, index, lanes * access.memory.dtype.itemsize, whole)

    def run_load(self, x, index, mask=True):
        self.check_run(x.detail, index, x.result.lanes, mask)
        return self.run_gather(x, index, np.arange(x.result.lanes), mask)

    def run_gather(self, x, base, offsets, mask=True):
        dtype = x.detail.memory.dtype
        return self.read(x.detail, base + offsets, dtype.itemsize, mask).view(_numpy(dtype))

    def run_store(self, x, index, value, mask=True):
        self.check_run(x.detail, index, value.shape[1], mask)
        self.run_scatter(x, index, np.arange(value.shape[1]), value, mask)

    def run_scatter(self, x, base, offsets, value, mask=True):
        self.writer(x.detail, base + offsets, value.astype(_numpy(x.detail.memory.dtype)), mask)()

    def run_atomic(self, x, index, value):
        """The threads take turns."""
        memory, places, mask = self.places(x.detail, index, 4, True)
        words, before = memory.view(value.dtype), np.zeros_like(value)
        update = _ATOMICS[x.detail.atomic]
        for thread, at in zip(np.flatnonzero(mask), places[:, 0] // 4, strict=True):
            before[thread], words[at] = words[at], update(words[at], value[thread, 0])
        return before

    def run_load_words(self, x, index, mask=True):
        return self.read(x.detail, index, 4 * x.result.lanes, mask).view(np.uint32)

    def run_store_words(self, x, index, words, mask=True):
        self.writer(x.detail, index, words, mask)()

    def run_copy_async(self, x, index, start, mask=True):
        shared, source, nbytes, _ = x.detail
        data = self.read(source, start, nbytes, mask)
        self.writer(shared, index, np.full_like(data, 0xFF))()
        self.copies.groups[-1].append(self.writer(shared, index, data))

    def run_commit_copies(self, x):
        self.copies.groups.append([])

    def run_wait_for_copies(self, x):
        self.copies.wait(x.detail)

    # Tensor cores.

    def run_to_words(self, x, value):
        if x.detail is float32:
            return (value.view(np.uint32) + np.uint32(0x1000)) & np.uint32(0xFFFFE000)
        return value.astype(_numpy(x.detail)).view(np.uint32)

    def run_from_words(self, x, words):
        return _factors(words, x.detail)

    def run_load_matrices(self, x, index):
        (access, transposed), count = x.detail, x.result.lanes
        is_read = np.arange(self.threads)[:, None] % 32 < 8 * count
        matrices = self.read(access, index, 16, is_read).view(np.uint16).reshape(-1, 4, 8, 8)
        pairs = (matrices.swapaxes(2, 3) if transposed else matrices).reshape(-1, 4, 32, 2)
        return pairs.swapaxes(1, 2).reshape(self.threads, 8).copy().view(np.uint32)[:, :count]

    def run_store_matrices(self, x, index, words):
        access, transposed = x.detail
        matrices = words.view(np.uint16).reshape(-1, 32, 4, 2).swapaxes(1, 2).reshape(-1, 4, 8, 8)
        self.writer(access, index, matrices.swapaxes(2, 3) if transposed else matrices)()

    def run_mma(self, x, a, b, sums):
        a = _rows(a, x.detail)
        b = b.reshape(len(a), 8, 4, -1).swapaxes(2, 3).reshape(len(a), 8, -1)
        product = a @ _factors(b, x.detail).swapaxes(1, 2)
        return sums + product[:, _SUM_ROWS, _SUM_COLUMNS].reshape(-1, 4)

    def matrix(self, access, panel, index, rows):
        """32 bytes of depth of a `warpgroup.Matrix`, for each warpgroup."""
        dtype, row = access.memory.dtype, np.arange(rows)[:, None]
        deep, index = np.arange(32 // dtype.itemsize), index.reshape(-1, 128)
        assert (index == index[:, :1]).all(), "a warpgroup has one matrix"
        line = 128 // dtype.itemsize
        offsets = row // 64 * panel + row % 64 + deep * line if panel else row * line + deep
        at = (index[:, :1, None] + offsets) * dtype.itemsize
        at ^= at // 128 % 8 * 16
        elements = self.memory[access.memory.id].view(_numpy(dtype))[at // dtype.itemsize]
        return _factors(elements, dtype)

    def run_group_product(self, x, a, b):
        (*left, right), sums, adds = x.detail

        def multiply():
            if left:
                first = self.matrix(*left[0], a, 64)
            else:
                first = _rows(a, right[0].memory.dtype).reshape(self.threads // 128, 64, -1)
            product = first @ self.matrix(*right, b, 2 * sums.lanes).swapaxes(1, 2)
            blocks = product.reshape(-1, 16, sums.lanes // 4, 8).swapaxes(1, 2)
            own = blocks[:, :, _SUM_ROWS, _SUM_COLUMNS].swapaxes(1, 2)
            self.define(sums, own.reshape(self.threads, -1) + (self.value(sums) if adds else 0))

        self.products.groups[-1].append(multiply)

    def run_commit_products(self, x):
        self.products.groups.append([])

    def run_wait_for_products(self, x):
        self.products.wait(x.detail[1])


class _Emulator(Device):
    compiler = "none"

    def reserve(self, nbytes):
        block = Block(0, nbytes)
        block.handle = np.full(nbytes, 0xFF, np.uint8)
        return block

    def release(self, block):
        pass

    def compile(self, kernel, bindings):
        return Code.of(kernel, Binary("", kernel))

    def launcher(self, call):
        code, groups, parameters, bindings = call
        kernel = code.binary.data

        def launch(arrays, stream):
            buffers = [(_bytes(arrays[slot]), offset) for slot, offset in bindings]
            with np.errstate(all="ignore"):
                for group in range(groups):
                    _Workgroup(kernel, group, parameters, buffers)

        return launch

    def write(self, array, data):
        _bytes(array)[: data.nbytes] = data

    def read(self, array, data):
        data[:] = _bytes(array)[: data.nbytes]


def _bytes(array):
    if isinstance(array, ctypes.c_int32):  # The flag.
        return np.frombuffer(array, np.uint8)
    return array.block.handle[array.address :]


@functools.cache
def emulator(major, multiprocessors=4):
    """The name of a device that acts as a small GPU of this compute capability."""
    name = f"emulated sm_{major}0 × {multiprocessors}"
    registry._opened[name] = _Emulator(name, name, cuda_target(major, 0, multiprocessors))
    return name
