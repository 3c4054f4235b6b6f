"""Times each pass of dense layers beside cuDNN's: `python -m benchmarks.layers`. Needs CUDA.

Everything is bfloat16 and channels-last. The layers are those of ResNet-18 at batch 128, after its
stem, and some of awkward sizes.
"""

import argparse
import re

import torch

import pullback as pb
from benchmarks import kernels, timing
from benchmarks.rows import Row, convolution
from benchmarks.running import report

COLUMNS = ("Layer", "Forward", "Input gradient", "Weight gradient", "Ratio")


def layer(batch, channels, outputs, side, taps, stride=1):
    name = f"{taps}×{taps}{f'/{stride}' * (stride > 1)}, {channels}→{outputs}, {batch}×{side}²"
    shape = (None, batch), (channels, outputs), (side, side), taps
    return convolution(name, *shape, (None, None), stride=stride)


def linear(rows, features, outputs):
    def inputs(on_gpu):
        return torch.randn(rows, features), torch.randn(outputs, features) / features**0.5

    name = f"linear {features}→{outputs}, {rows} rows"
    return Row(name, lambda m, x, weight: m.linear(x, weight), inputs, (None, None))


STAGES = ((128, 28), (256, 14), (512, 7))
LAYERS = [
    *(layer(128, width, width, side, 3) for width, side in ((64, 56), *STAGES)),
    *(
        layer(128, width // 2, width, 2 * side, taps, 2)
        for taps in (3, 1)
        for width, side in STAGES
    ),
    linear(128, 512, 1000),
    layer(60, 72, 72, 55, 3),
    layer(61, 200, 264, 27, 3),
    layer(64, 65, 67, 56, 3),
    linear(4104, 4120, 4088),
]


def passes(m, row, inputs, dout):
    """The forward pass, and the gradient of each input alone."""

    def gradient(number):
        leaves = [x.detach().requires_grad_(i == number) for i, x in enumerate(inputs)]
        out = row.function(m, *leaves)
        return lambda: m.grad(out, [leaves[number]], dout, retain_graph=True)

    return [lambda: [row.function(m, *inputs)], gradient(0), gradient(1)]


def measure(row):
    def drawn(x):
        return kernels.laid_out(x.to(torch.bfloat16), "last")

    with torch.device("cuda"):
        inputs = [drawn(x) for x in row.inputs(True)]
    dout = drawn(torch.randn_like(row.function(kernels.PyTorch(), *inputs)))
    theirs = passes(kernels.PyTorch(), row, inputs, dout)
    ours = passes(pb, row, [pb.from_dlpack(x) for x in inputs], pb.from_dlpack(dout))
    pairs = []
    for reference, work in zip(theirs, ours, strict=True):
        kernels.check(row, work(), reference())
        pairs.append(timing.interleaved(timing.cuda_clock, {"torch": reference, "ours": work}))
    cells = [" / ".join(map(kernels.microseconds, pair.values())) for pair in pairs]
    ratio = sum(pair["torch"] for pair in pairs) / sum(pair["ours"] for pair in pairs)
    return row.name, *cells, f"{ratio:.2f}×"


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.layers", description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the layers' names")
    only = parser.parse_args().only
    torch.backends.cudnn.benchmark = True
    rows = (row for row in LAYERS if re.search(only, row.name))
    report("layers cuda", "PyTorch / ours, in µs", COLUMNS, map(measure, rows))


if __name__ == "__main__":
    main()
