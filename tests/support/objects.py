"""Reads which symbols an object file needs from elsewhere."""

import struct

ELF, MACH_O = b"\x7fELF", b"\xcf\xfa\xed\xfe"


def undefined_symbols(data):
    """By their names in C."""
    return {ELF: _of_elf, MACH_O: _of_mach_o}[data[:4]](data) - {""}


def _name(data, start):
    return data[start : data.index(0, start)].decode()


def _of_elf(data):
    (table,), (count,) = struct.unpack_from("<Q", data, 40), struct.unpack_from("<H", data, 60)
    sections = list(struct.iter_unpack("<4xI16xQQI20x", data[table : table + 64 * count]))
    _, start, size, names = next(section for section in sections if section[0] == 2)  # SHT_SYMTAB
    symbols = struct.iter_unpack("<I2xH16x", data[start : start + size])
    return {_name(data, sections[names][1] + name) for name, section in symbols if section == 0}


def _of_mach_o(data):
    at = 32
    while (command := struct.unpack_from("<5I", data, at))[0] != 2:  # LC_SYMTAB
        at += command[1]
    _, _, start, count, names = command
    symbols = struct.iter_unpack("<IB11x", data[start : start + 16 * count])
    return {_name(data, names + name)[1:] for name, kind in symbols if kind & 0xE == 0}
