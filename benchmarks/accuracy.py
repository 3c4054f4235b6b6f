"""Each library's error against PyTorch in float64: `python -m benchmarks.accuracy --device cpu`.

The cases are rows of `rows.py` at their smaller size, and the reference has the same rounded
inputs. An error is the norm of the difference over the norm of the reference.
"""

import argparse

import torch

import pullback as pb
from benchmarks import kernels
from benchmarks.rows import ROWS
from benchmarks.running import report

COLUMNS = ("Case", "Result, PyTorch", "Result, ours", "Gradient, PyTorch", "Gradient, ours")
# Each case's dtype, and the input whose gradient is the longest sum.
CASES = [
    ("sample image", torch.float32, 0),
    ("sample image", torch.bfloat16, 0),
    ("sample image, collapsed grid", torch.float32, 0),
    ("sample image, collapsed grid", torch.float16, 0),
    ("warp a field by itself", torch.float32, 0),
    ("interpolate ×2 bicubic", torch.bfloat16, 0),
    ("conv 3×3 wide", torch.float32, 1),
    ("conv depthwise 7×7", torch.float32, 1),
    ("matmul 2048³, float32", torch.float32, 1),
]


def errors(name, dtype, number, device):
    row = next(row for row in ROWS if row.name == name)
    torch.manual_seed(0)
    inputs = [x.to(device, dtype) for x in row.inputs(False)]
    dout = torch.randn_like(row.function(kernels.PyTorch(), *inputs))

    def results(m, convert):
        out, *gradients = kernels.step(m, row, list(map(convert, inputs)))(convert(dout))
        return [kernels.to_pytorch(x).double() for x in (out, gradients[number])]

    exact = results(kernels.PyTorch(), lambda x: x.detach().double())
    theirs = results(kernels.PyTorch(), torch.Tensor.detach)
    ours = results(pb, lambda x: kernels.to_pullback(x, device))
    cells = (
        f"{(x - reference).norm() / reference.norm():.1e}"
        for reference, *pair in zip(exact, theirs, ours, strict=True)
        for x in pair
    )
    return f"{name.removesuffix(', float32')}, {str(dtype).removeprefix('torch.')}", *cells


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    device = parser.parse_args().device
    torch.backends.cudnn.allow_tf32 = False  # Our side follows this, too.
    # PyTorch 2.13 crashes when its CPU samples a large half-precision image.
    cases = [case for case in CASES if device == "cuda" or case[1] == torch.float32]
    report(f"errors {device}", "Errors", COLUMNS, (errors(*case, device) for case in cases))


if __name__ == "__main__":
    main()
