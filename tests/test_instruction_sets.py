"""The CPU's tiles for vectors narrower than the host's, which the other tests never run."""

import functools

import pytest

import pullback as pb
import table
from cases import convolution, matmul, sampling
from pullback.backends import get_device, registry
from pullback.backends.cpu.device import CpuDevice
from pullback.backends.cpu.machine import Machine

# The four lanes of the second are also NEON's.
MODELS = {"avx2": ("haswell", "+avx2,+fma,+f16c"), "sse2": ("x86-64", "")}
NAMES = "conv-separable", "conv-dense", "conv-depthwise", "matmul", "-volume", "-channels-last"
ROWS = [
    row for row in (*convolution.CASES, *matmul.CASES, *sampling.CASES) if row.name.endswith(NAMES)
]


@functools.cache
def narrower_cpu(arch):
    host = get_device("cpu").machine
    machine = Machine(host.triple, *MODELS[arch])
    if not host.is_x86 or host.target.vector_bytes <= machine.target.vector_bytes:
        pytest.skip(f"the host's vectors are no wider than {arch}'s")
    assert machine.target.arch == arch
    registry._opened[arch] = CpuDevice(arch, machine)
    return arch


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
@pytest.mark.parametrize("arch", MODELS)
def test_narrower_vectors_give_the_right_values(arch, row):
    table.check(row, pb.float32, narrower_cpu(arch))
