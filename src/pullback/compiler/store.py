"""Compiled programs on disk. An entry is typed data, and names its kernels by their keys.

Its own key covers our source, so this format can change freely.
"""

from collections.abc import Callable

import msgspec

from pullback.backends import Binding, Call, Code, Device, Layout
from pullback.backends.cache import KERNELS, PROGRAMS, Binary
from pullback.compiler.program import Allocation, CompiledProgram, Constant, Result, Reuse
from pullback.compiler.source import is_source_unchanged
from pullback.dtypes import DType
from pullback.graph import Shape

_Layout = tuple[DType, Shape, Shape, bool]

is_open = True
"""Whoever patches a pass or a planner must close the store, since no key can tell of that."""


class _Entry(msgspec.Struct, array_like=True):
    """A `CompiledProgram`, less its device. A call gives the number of its code."""

    codes: list[tuple[str, str, int, bool, int]]
    calls: list[tuple[int, int, bytes, list[Binding]]]
    given_bytes: list[int]
    constants: list[tuple[_Layout, bytes]]
    allocations: list[tuple[_Layout, int]]
    results: list[tuple[int, _Layout | None, int]]
    scratch_bytes: int
    reuses: list[Reuse]


def fetch(key: str | None, device: Device, build: Callable[[], CompiledProgram]) -> CompiledProgram:
    """What `build` gives, from disk if the program and all its kernels are there and sound."""
    if key is None or not is_open:
        return build()
    if (program := _load(key, device)) is None:
        program = build()
        if is_source_unchanged():
            _save(key, program)
    return program


def _save(key: str, program: CompiledProgram) -> None:
    codes = dict.fromkeys(call.code for call in program.calls)
    numbers = {code: number for number, code in enumerate(codes)}
    for binary in (code.binary for code in codes):
        if KERNELS.read(binary.key) is None:  # It is a shader, or has long been only in memory.
            KERNELS.write(*binary)
    entry = _Entry(
        [(code.binary.key, *code[1:]) for code in codes],
        [(numbers[x.code], x.groups, x.parameters, list(x.bindings)) for x in program.calls],
        program.given_bytes,
        [(_plain(layout), data) for layout, data in program.constants],
        [(_plain(layout), nbytes) for layout, nbytes in program.allocations],
        [(at, _plain(x) if x else None, offset) for at, x, offset in program.results],
        program.scratch_bytes,
        program.reuses,
    )
    PROGRAMS.write(key, msgspec.msgpack.encode(entry))


def _plain(layout: Layout) -> _Layout:
    return layout.dtype, layout.shape, layout.strides, layout.aligned


def _load(key: str, device: Device) -> CompiledProgram | None:
    if (data := PROGRAMS.read(key)) is None:
        return None
    entry, codes = msgspec.msgpack.decode(data, type=_Entry), []
    for kernel_key, name, threads, can_fault, shared_bytes in entry.codes:
        if (binary := KERNELS.read(kernel_key)) is None:
            return None
        codes.append(Code(Binary(kernel_key, binary), name, threads, can_fault, shared_bytes))
    return CompiledProgram(
        device,
        [Call(codes[call[0]], *call[1:]) for call in entry.calls],
        entry.given_bytes,
        [Constant(Layout.of(device, *x), data) for x, data in entry.constants],
        [Allocation(Layout.of(device, *x), nbytes) for x, nbytes in entry.allocations],
        [Result(at, x and Layout.of(device, *x), offset) for at, x, offset in entry.results],
        entry.scratch_bytes,
        entry.reuses,
    )
