"""Running kernels that a test writes, on NumPy arrays."""

import functools

import numpy as np

from pullback.backends import get_device, registry
from pullback.compiler.lowering import new_builder
from pullback.compiler.program import place
from pullback.compiler.runner import runner
from pullback.dtypes import from_numpy
from pullback.kernels.common.mapping import launch_map
from pullback.tensors.host import download, upload


def run_plan(device, plan, *data):
    """Runs what `plan(p, *operands)` launches on copies of `data`, and returns them afterwards."""
    p = new_builder(get_device(device))
    arrays = [upload(values, p.device) for values in data]
    plan(p, *(p.argument(array.layout) for array in arrays))
    runner(place(p, ()))(arrays)
    return [download(array) for array in arrays]


def evaluate(device, function, *inputs, dtype=None, lanes=4):
    """`function` of each element of the inputs, stored as `dtype` or as the first of them."""

    def body(k, at, out, *sources):
        at.store(out, function(*(at.load(x, aligned=True) for x in sources)), aligned=True)

    def plan(p, out, *sources):
        launch_map(p, body, out.shape, out, *sources, lanes=lanes)

    return run_plan(device, plan, np.zeros_like(inputs[0], dtype), *inputs)[0]


def has_dtype(device, dtype):
    return from_numpy(np.dtype(dtype)) in get_device(device).dtypes


@functools.cache
def portable_webgpu():
    """The name of a device that has only what WebGPU promises of every adapter."""
    get_device("webgpu")
    from pullback.backends.webgpu.device import WebGpuDevice

    registry._opened["portable"] = WebGpuDevice(0, "portable", portable=True)
    return "portable"


def check_bounds_if_able(name):
    """On WebGPU, only a software adapter's kernels have a buffer in which to report a fault."""
    if not name.startswith("webgpu") or get_device(name).model.endswith(" (software)"):
        registry.check_bounds(name)
