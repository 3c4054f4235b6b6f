"""Writes docs/ops.md from the code: `python tools/write_ops_page.py`. A test keeps it current."""

import collections
import re
import sys
from pathlib import Path

import pullback as pb
from pullback.backends.cpu.machine import Machine
from pullback.backends.cuda.compiler import cuda_target
from pullback.backends.webgpu.device import TARGET
from pullback.compiler.lowering import has_planner
from pullback.dtypes import TENSOR_DTYPES, float64
from pullback.ops import OPS
from pullback.ops.rules import Composite, Differentiable

PAGE = Path(__file__).parent.parent / "docs" / "ops.md"
TARGETS = {
    "`cpu`, AVX-512": Machine("x86_64", "", "+avx2,+avx512vl").target,
    "`cpu`, AVX2": Machine("x86_64", "", "+avx2").target,
    "`cpu`, ARM64": Machine("aarch64", "", "").target,
    "`cuda`, sm_90": cuda_target(9, 0, 1),
    "`cuda`, sm_80": cuda_target(8, 0, 1),
    "`cuda`, sm_75": cuda_target(7, 5, 1),
    "`webgpu`": TARGET,
}


def table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def listed(names):
    return ", ".join(f"`{name}`" for name in names)


def device_rows():
    for name, target in TARGETS.items():
        lacking = [] if target.has_float64 else [float64]
        cores = "`wgmma`" if target.has_warpgroups else "`mma`" if target.has_tensor_cores else ""
        dtypes = ", ".join(str(dtype) for dtype in TENSOR_DTYPES if dtype not in lacking)
        indices = "64-bit" if target.has_wide_indices else "32-bit"
        yield name, dtypes, indices, f"{target.vector_bytes} bytes", cores


def function_rows():
    families = collections.defaultdict(list)
    for name in pb.__all__:
        function = getattr(pb, name)
        if callable(function) and name.islower() and ".functional." in function.__module__:
            families[function.__module__].append(name)
    for module, names in sorted(families.items()):
        yield re.split(r"\.\s|\.$|:", sys.modules[module].__doc__)[0], listed(names)


def op_rows():
    for name, kind in sorted(OPS.items(), key=lambda item: (item[1].__module__, item[0])):
        if name == "Leaf":
            continue
        in_parts = issubclass(kind, Composite) and not has_planner(kind)
        yield (
            kind.__module__.rpartition(".")[2],
            f"`{name}`",
            listed(kind.__struct_fields__),
            "Any order" if issubclass(kind, Differentiable) else "",
            "Its parts" if in_parts else "Its own",
        )


def page():
    return f"""# Functions, ops and devices

`tools/write_ops_page.py` writes this page from the code. Every function and op runs on every
device, in each of the device's dtypes that the op takes.

## Devices

{table(["Device", "Dtypes", "Indices", "Vectors", "Tensor cores"], device_rows())}

## Functions

They live in `pb`, and most that take a tensor first are also its methods.

{table(["Family", "Functions"], function_rows())}

## Ops

These are the classes of `pullback.ir`, which stand in [graphs](graph-format.md). Derivatives
are in both modes.

{table(["Family", "Op", "Options", "Derivatives", "Kernels"], op_rows())}
"""


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
