"""WGSL for the instructions that work lane by lane.

A shader compiler may assume that floats are finite, and fold `x * 0` or turn a comparison round.
So comparisons test bits for NaN, and zeros and non-finite constants are made from `zero`, a word
that is given at launch. It may also regroup sums, which ruins the steps that are meant to be exact;
so `zero` hides where the terms of a difference come from, and multiples of a constant. Plain sums
and products, the work of hot loops, are left as they are.
"""

import math
import struct

from pullback.backends.scalarize import INFIX
from pullback.dtypes import DType, Number, bool_, float32, int32, int64, uint32
from pullback.lang.instructions import Instruction, Opcode

TYPES = {bool_: "bool", int32: "i32", uint32: "u32", int64: "vec2<u32>", float32: "f32"}


def _hidden(value: str, operator: str = "|") -> str:
    return f"bitcast<f32>(bitcast<u32>({value}) {operator} zero)"


_COMMON = {
    **{opcode: f"{{0}} {symbol} {{1}}" for opcode, symbol in INFIX.items()},
    Opcode.SELECT: "select({2}, {1}, {0})",
    Opcode.NOT: "~{0}",
    Opcode.NEG: "-{0}",
    Opcode.ABS: "abs({0})",
    Opcode.MIN: "min({0}, {1})",
    Opcode.MAX: "max({0}, {1})",
    Opcode.SHIFT_LEFT: "{0} << (u32({1}) & 31u)",
    Opcode.SHIFT_RIGHT: "{0} >> (u32({1}) & 31u)",
}
_TEMPLATES: dict[DType, dict[Opcode, str]] = {
    bool_: {
        Opcode.NOT: "!{0}",
        Opcode.XOR: "{0} != {1}",
        Opcode.LESS: "!{0} & {1}",
        Opcode.LESS_EQUAL: "!{0} | {1}",
        Opcode.MIN: "{0} & {1}",
        Opcode.MAX: "{0} | {1}",
    },
    int32: {Opcode.INDEX_DIV: "i32(u32({0}) / u32({1}))"},
    uint32: {
        Opcode.INDEX_DIV: "{0} / {1}",
        Opcode.NEG: "0u - {0}",
        Opcode.MUL_HIGH: "mul_high({0}, {1})",
        Opcode.COUNT_BITS: "countOneBits({0})",
    },
    int64: {
        Opcode.ADD: "long_add({0}, {1})",
        Opcode.SUB: "long_sub({0}, {1})",
        Opcode.MUL: "long_mul({0}, {1})",
        Opcode.DIV: "long_div({0}, {1})",
        Opcode.INDEX_DIV: "long_unsigned_div({0}, {1})",
        Opcode.NEG: "long_neg({0})",
        Opcode.ABS: "long_abs({0})",
        Opcode.MIN: "select({1}, {0}, long_less({0}, {1}))",
        Opcode.MAX: "select({1}, {0}, long_less({1}, {0}))",
        Opcode.SHIFT_LEFT: "long_shift_left({0}, {1}.x)",
        Opcode.SHIFT_RIGHT: "long_shift_right({0}, {1}.x)",
        Opcode.LESS: "long_less({0}, {1})",
        Opcode.LESS_EQUAL: "!long_less({1}, {0})",
        Opcode.EQUAL: "all({0} == {1})",
        Opcode.NOT_EQUAL: "any({0} != {1})",
    },
    float32: {
        Opcode.SUB: f"{_hidden('{0}')} - {_hidden('{1}', '^')}",  # Unalike, so x - x is not 0.
        Opcode.DIV: f"{_hidden('{0}')} / {{1}}",
        Opcode.FMA: "fma({0}, {1}, {2})",
        Opcode.NEG: "bitcast<f32>(bitcast<u32>({0}) ^ 0x80000000u)",
        Opcode.SQRT: "sqrt({0})",
        Opcode.FLOOR: "floor({0})",
        Opcode.CEIL: "ceil({0})",
        Opcode.TRUNC: "trunc({0})",
        Opcode.RINT: "round({0})",
        Opcode.IS_NAN: "!({ordered})",
        Opcode.LESS: "({0} < {1}) & {ordered}",
        Opcode.LESS_EQUAL: "({0} <= {1}) & {ordered}",
        Opcode.EQUAL: "({0} == {1}) & {ordered}",
        Opcode.NOT_EQUAL: "!(({0} == {1}) & {ordered})",
        Opcode.MIN: "select({1}, {0}, ({0} < {1}) & {ordered})",
        Opcode.MAX: "select({1}, {0}, ({0} > {1}) & {ordered})",
    },
}
_CASTS = {
    (bool_, int64): "vec2(u32({}), 0u)",
    (uint32, int64): "vec2({}, 0u)",
    (int32, int64): "long_from_int({})",
    (float32, int64): "long_from_float({})",
    (int64, int32): "i32({}.x)",
    (int64, uint32): "{}.x",
    (int64, float32): "long_to_float({})",
}


def literal(number: Number, dtype: DType) -> str:
    if dtype is bool_:
        return "true" if number else "false"
    if dtype is int64:
        return f"vec2({int(number) % 2**32}u, {(int(number) >> 32) % 2**32}u)"
    if dtype is uint32:
        return f"{number}u"
    if dtype is int32:
        return f"{number}i" if number >= 0 else f"i32({number})"
    if math.isfinite(number) and abs(number) >= 2.0**-126:
        return f"({float(number)!r}f)"
    return f"bitcast<f32>(zero | 0x{struct.pack('>f', number).hex()}u)"


def cast(value: str, source: DType, result: DType) -> str:
    return _CASTS.get((source, result), f"{TYPES[result]}({{}})").format(value)


def spell(instruction: Instruction, *args: str) -> str:
    assert instruction.result is not None
    opcode, source = instruction.opcode, instruction.args[-1].dtype
    result = instruction.result.dtype
    if opcode is Opcode.CAST:
        return cast(args[0], source, result)
    if opcode is Opcode.BITCAST:
        return f"bitcast<{TYPES[result]}>({args[0]})"
    template = _TEMPLATES[source].get(opcode) or _COMMON[opcode]
    if opcode is Opcode.FMA and instruction.args[1].constant is not None:
        template = _hidden(template)
    tests = [
        f"((bitcast<u32>({arg}) & 0x7fffffffu) <= 0x7f800000u)"
        for arg, register in zip(args, instruction.args, strict=True)
        if register.constant is None or math.isnan(register.constant)
    ]
    return template.format(*args, ordered=" & ".join(tests) or "true")
