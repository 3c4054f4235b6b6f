"""Fits the costs by which products on tensor cores choose their tiles.

    python tools/tune_tiles.py measure times.json   # On an idle GPU, with PyTorch's clock.
    python tools/tune_tiles.py fit times.json       # With SciPy. Prints `COSTS` for tiles.py.

The layers and matrices are drawn at random, so that no benchmark's shape is favoured.
"""

import json
import random
import statistics
import sys
from math import prod
from pathlib import Path
from unittest import mock

import numpy as np

import pullback as pb
from pullback.backends import get_device
from pullback.compiler.runner import op_program, runner
from pullback.kernels.convolution.halo import planners as halo_planners
from pullback.kernels.matmul.tensor_cores import tiles
from pullback.kernels.matmul.tensor_cores.tiles import COSTS, Choice, Cost, Problem
from pullback.ops.convolution import Conv
from pullback.ops.matmul import Matmul

DRAWS = 72
TILES = list(COSTS)
LAUNCH_MICROSECONDS = 5
"""What the clock reads for a kernel that does nothing."""


def normal(shape, dtype):
    """With its second axis fastest."""
    x = pb.randn(shape[0], *shape[2:], shape[1], dtype=dtype, device="cuda")
    return x.permute(0, len(shape) - 1, *range(1, len(shape) - 1))


def passes(seed):
    """The three products of a drawn layer, each as an op and its inputs."""
    draw = random.Random(seed)
    if seed % 3 == 0:
        rows, columns, depth = (8 * round(2 ** draw.uniform(4, 9.3)) for _ in range(3))
        shapes = (rows, depth), (depth, columns), (rows, columns)
        a, b, grad = (normal(shape, pb.float32 if seed % 2 else pb.bfloat16) for shape in shapes)
        return [(Matmul(), a, b), (Matmul(), grad, b.T), (Matmul(), a.T, grad)]
    dtype = pb.float32 if seed % 6 == 1 else pb.bfloat16
    channels = draw.choice([32, 64, 64, 96, 128, 128, 192, 256, 256, 384, 512, 768])
    outputs = max(int(channels * draw.choice([0.5, 1, 1, 1, 2])), 32)
    taps, stride = draw.choice([(1, 1), (3, 1), (3, 1), (3, 1), (3, 2)])
    side = draw.choice([7, 10, 14, 20, 28, 40, 56, 80])
    batch = max(round(2 ** draw.uniform(20.5, 24.7) / (max(channels, outputs) * side**2)), 1)
    op = Conv((stride, stride), ((taps // 2, taps // 2),) * 2, (1, 1))
    x = normal((batch, channels, side, side), dtype)
    weight = normal((outputs, channels, taps, taps), dtype)
    grad = normal(op.infer(x, weight).shape, dtype)
    return [
        (op, x, weight),
        (op.input_backward(x.shape, weight.shape), grad, weight),
        (op.weight_backward(weight.shape), x, grad),
    ]


@mock.patch.object(halo_planners, "families", mock.Mock(return_value=[]))
def runners(op, *inputs):
    """The problem, and then a function for each choice that it has. Halo kernels are kept out."""
    device, arrays = get_device("cuda"), [x._array for x in inputs]
    layouts = [array.layout for array in arrays]
    with mock.patch.object(tiles, "choose", wraps=tiles.choose) as choose:
        runner(op_program(device, op, layouts))
    target, product, room = choose.call_args.args
    found = {}
    for choice in tiles.choices(target, product, room):
        with mock.patch.object(tiles, "choose", return_value=choice):
            run = runner(op_program(device, op, layouts))
        found[choice] = lambda run=run: run(arrays)
    return Problem.of(target, product), found


def microseconds(work, flush):
    """From a cold cache, whose flush also keeps the GPU from waiting for the host."""
    import torch

    work()
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(3)]
    for start, end in events:
        flush.zero_()
        start.record()
        work()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events) * 1e3


def measure(path):
    import torch

    flush, records = torch.empty(256 << 20, dtype=torch.uint8, device="cuda"), []
    for seed in range(DRAWS):
        for problem, found in (runners(*product) for product in passes(seed)):
            times = [
                (TILES.index(choice.tile), *choice[1:], microseconds(work, flush))
                for choice, work in found.items()
            ]
            records.append((problem, times))
        path.write_text(json.dumps(records))


def fit(path):
    """Least squares on the logarithms. Each problem's mean error is mostly forgiven, since only
    the ranking within a problem matters."""
    from scipy.optimize import least_squares

    records = [
        (Problem(*problem), {Choice(TILES[n], *rest): time for n, *rest, time in times})
        for problem, times in json.loads(path.read_text())
    ]

    def table(numbers):
        return dict(zip(TILES, map(Cost._make, numbers.reshape(-1, 3).tolist()), strict=True))

    def errors(numbers):
        costs, found = table(numbers), []
        for problem, times in records:
            estimates = [problem.microseconds(x, costs[x.tile]) for x in times]
            measured = np.array(list(times.values()))
            logs = np.log((np.array(estimates) + LAUNCH_MICROSECONDS) / measured)
            weights = (measured.min() / measured) ** 2  # Hopeless choices matter little.
            found.append((logs - 0.8 * np.average(logs, weights=weights)) * weights)
        return np.concatenate(found)

    start = np.array(list(COSTS.values())).ravel()
    lowest = np.tile([0.0, 0.0, 1.0], len(TILES))
    costs = table(least_squares(errors, start + 1e-3, bounds=(lowest, np.inf), max_nfev=20).x)
    costs = {tile: x._replace(alone=min(x.alone, tile.resident)) for tile, x in costs.items()}
    for tile, cost in costs.items():
        print(f"    Tile{tuple(tile)}: Cost{tuple(round(number, 3) for number in cost)},")
    for name, used in (("present", COSTS), ("fitted", costs)):
        losses = [
            times[min(times, key=lambda x: problem.microseconds(x, used[x.tile]))]
            / min(times.values())
            for problem, times in records
        ]
        mean = prod(losses) ** (1 / len(losses))
        print(
            f"The {name} costs choose {mean:.3f}× the best time, and {max(losses):.2f}× at worst."
        )


if __name__ == "__main__":
    {"measure": measure, "fit": fit}[sys.argv[1]](Path(sys.argv[2]))
