"""The checked mode traps each kind of stray access. `pytest --checked` runs any test under it."""

import subprocess
import sys
from pathlib import Path

import pytest

from pullback.backends import get_device

PROGRAM = """
import sys
import numpy as np
from programs import run_plan
from pullback import lang
from pullback.backends.registry import check_bounds
from pullback.dtypes import float32
from pullback.planning.arguments import Scalar

def kernel(k, x, y, out, at):
    lanes = lang.iota(4)
    {access}

def plan(p, x, y, out):
    p.launch(kernel, 1, x.narrow(0, 2, 4), y, out, Scalar(at))

check_bounds({device!r})
for at in {inside}, {outside}:
    run_plan({device!r}, plan, *(np.zeros(size, np.float32) for size in (10, 5, 4)))
    print(at, flush=True)
"""

# `x` starts 2 elements into a tensor of 10, and `y` has 5.
ACCESSES = {
    "a load past the end": ("out.buffer.store(0, x.buffer.load(at, 4))", 4, 5),
    "a load before the start": ("out.buffer[0] = x.buffer[at]", -2, -3),
    "a masked store": ("x.buffer.store(at, 1.0, lanes < 2)", 6, 7),
    "a gather": ("out.buffer.store(0, x.buffer.gather(at, lanes * 2))", 1, 2),
    "a scatter": ("x.buffer.scatter(at, -lanes, 1.0, lanes != 3)", 0, -1),
    "a local array": ("a = k.local(float32, 64); a[at] = 1.0; out.buffer[0] = a[3]", 0, -1),
    "an address": ("out.buffer[0] = x.buffer.at(3).at(1)[at]", 3, 4),
    "a choice": ("out.buffer[0] = x.buffer.unless([(at > 0, y.buffer)])[at]", 4, 5),
}


@pytest.mark.parametrize("kind", ACCESSES)
def test_the_first_stray_element_traps(kind, device, is_software):
    access, inside, outside = ACCESSES[kind]
    target = get_device(device).target
    if (".at(" in access and target.is_gpu) or (".unless" in access and not target.has_addresses):
        pytest.skip("this target has no such access")
    if device == "webgpu" and not is_software:
        pytest.skip("on WebGPU, only a software adapter checks bounds")
    program = PROGRAM.format(access=access, device=device, inside=inside, outside=outside)
    options = {"capture_output": True, "text": True, "cwd": Path(__file__).parents[1] / "support"}
    run = subprocess.run([sys.executable, "-c", program], **options)
    assert run.stdout.split() == [str(inside)], run.stderr
    assert run.returncode < 0 if device == "cpu" else "DeviceError" in run.stderr
