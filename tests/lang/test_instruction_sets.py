"""The CPU's tiles for every instruction set, whichever the host has."""

import functools

import pytest

import pullback as pb
import table
from cases import convolution, lookups, matmul, ordering, sampling
from cases.convolution import conv
from foreign import MACHINES
from pullback.backends import get_device, registry
from pullback.backends.cpu.device import CpuDevice
from pullback.backends.cpu.machine import Machine
from table import case, channels_last

MODELS = MACHINES | {"avx2": Machine("x86_64-unknown-linux-gnu", "haswell", "+avx2,+fma,+f16c")}


def layer(name, x, weight, **options):
    return case(name, conv("conv2d", **options), x, weight, second_order=False)


NARROW_GROUPS = [
    layer("groups-of-2", channels_last(2, 18, 5, 19), (18, 2, 3, 3), padding=1, groups=9),
    layer("groups-of-4", channels_last(1, 20, 9, 21), (20, 4, 2, 5), stride=2, groups=5),
]
NAMES = "conv-separable", "conv-depthwise", "matmul", "-volume", "-channels-last"
ROWS = [
    *(r for r in (*convolution.CASES, *matmul.CASES, *sampling.CASES) if r.name.endswith(NAMES)),
    *(r for r in lookups.CASES if r.name.endswith("-volumes")),
    *(
        r
        for r in (*ordering.CASES, *matmul.CASES)
        if r.name in ("argsort-merged", "matmul-tiny-blocks")
    ),
    layer("wide", channels_last(2, 32, 7, 5), (70, 32, 3, 3), padding=1),
    layer("paired-rows", channels_last(3, 16, 11, 6), (8, 16, 3, 3), padding=1),
    layer("groups", channels_last(2, 16, 24, 26), (16, 8, 3, 3), groups=2),
    *map(table.with_channels_last_gradient, NARROW_GROUPS),
]


@functools.cache
def cpu_with_tiles_of(arch):
    """It runs that instruction set's own build if it can, and else its tiles in the host's code."""
    host, model = get_device("cpu").machine, MODELS[arch]
    is_older = host.is_x86 and model.is_x86 and model.target.vector_bytes < host.target.vector_bytes
    name = f"{arch}-tiles"
    device = CpuDevice(name, Machine(host.triple, model.cpu, model.features) if is_older else host)
    device.target = model.target
    registry._opened[name] = device
    return name


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
@pytest.mark.parametrize("arch", MODELS)
def test_tiles_give_the_right_values(arch, row):
    table.check(row, pb.float32, cpu_with_tiles_of(arch))
