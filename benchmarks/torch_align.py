"""The recipe of `pullback.align`, in PyTorch, for 2-D images and the default options.

The dense step takes nearly all the time, so it is written here in each way that might be quickest.
The search, the affine stage and the pyramid are our own code, run on PyTorch's functions.
"""

import contextlib
import functools
import itertools
import types
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F

from pullback.align.geometry import transform
from pullback.align.images import example_pair
from pullback.align.options import Options
from pullback.align.solver import (
    affine,
    dense,
    descent,
    filters,
    layers,
    objective,
    pyramid,
    search,
)


class Variant(NamedTuple):
    """One way to write it. The benchmark takes the quickest."""

    channels_last: bool
    moments_stacked: bool
    slopes_convolved: bool
    blurs_convolved: bool = True

    @property
    def layout(self):
        return torch.channels_last if self.channels_last else torch.contiguous_format


VARIANTS = [Variant(*choices) for choices in itertools.product((True, False), repeat=3)]
VARIANTS += [Variant(False, stacked, False, blurs_convolved=False) for stacked in (True, False)]


def separable_filter(ours, copies, variant):
    """One of our filters, for `copies` times its channels."""
    layout = variant.layout
    passes = [
        (w.repeat(copies, 1, 1, 1).contiguous(memory_format=layout), p) for w, p in ours.passes
    ]

    def convolve(x):
        x = x.contiguous(memory_format=layout)
        for weights, padding in passes:
            x = F.conv2d(x, weights, padding=padding, groups=len(weights))
        return x

    def add_shifted(x):
        for (weights, (rows, columns)), axis in zip(passes, (3, 2), strict=True):
            padded = F.pad(x, (columns, columns, rows, rows)) if rows or columns else x
            taps = weights.transpose(0, 1).split(1, axis)
            size = padded.shape[axis] - len(taps) + 1
            x = padded.narrow(axis, 0, size) * taps[0]
            for shift, tap in enumerate(taps[1:], 1):
                x = torch.addcmul(x, padded.narrow(axis, shift, size), tap)
        return x

    return convolve if variant.blurs_convolved else add_shifted


def local_correlation(ours, variant):
    average, average_three = (separable_filter(ours.average, n, variant) for n in (1, 3))

    def similarity(warped):
        maps = [warped, warped.square(), warped * ours.fixed]
        if variant.moments_stacked:
            mean, square, product = average_three(torch.cat(maps, 1)).split(1, 1)
        else:
            mean, square, product = map(average, maps)
        variance = square * objective.ROUNDING_GUARD - mean.square() + objective.VARIANCE_FLOOR
        return ((product - mean * ours.mean).square() * ours.gain / variance).mean()

    return similarity


def slope_finder(ours, variant):
    if variant.slopes_convolved:
        stencils = ours.stencils.contiguous(memory_format=variant.layout)
        return lambda field: F.conv2d(field, stencils, groups=2)
    ratios = -ours.stencils[None, :, :, 0, :1]

    def subtract(field):
        neighbours = torch.stack([field[:, :, :-1, 1:], field[:, :, 1:, :-1]], 2)
        return (neighbours - field[:, :, None, :-1, :-1]).flatten(1, 2) * ratios

    return subtract


def warper(fixed, moving, motion):
    """Scaling to PyTorch's coordinates is folded into the matrix, so it costs nothing."""
    to_unit = transform(np.diag(2 / (np.array(moving.grid.shape[::-1]) - 1)), -1)
    matrix = to_unit @ fixed.grid.onto(moving.grid, motion)
    place = dense.Placement(fixed.grid.shape, matrix, fixed.values.device)
    along_x, along_y = place.linear.transpose(0, 1).split(1)

    def warp(field):
        x, y = field.split(1, 1)
        grid = torch.addcmul(torch.addcmul(place.base, x, along_x), y, along_y)
        return F.grid_sample(
            moving.values, grid.permute(0, 2, 3, 1), padding_mode="border", align_corners=True
        )

    return warp


class Level(dense.Level):
    """Our level, with every part of its step replaced. Build it under `on_pytorch`."""

    def __init__(self, fixed, moving, motion, start, options, variant):
        super().__init__(fixed, moving, motion, start, options)
        self.increment = torch.zeros_like(start, memory_format=variant.layout, requires_grad=True)
        self.smooth = separable_filter(self.smooth, 1, variant)
        self.slopes = slope_finder(self.slopes, variant)
        self.similarity = local_correlation(self.similarity, variant)
        self.warp = warper(fixed, moving, motion)

    def loss(self):
        field = self.field()
        penalty = objective.penalty(self.slopes(field), self.options.smoothness)
        return penalty - self.similarity(self.warp(field))


def _grid_sample(image, grid, padding_mode, normalized):
    per_pixel = _per_pixel(image.shape[2:], image.device)
    batch = image.expand(len(grid), -1, -1, -1)
    return F.grid_sample(batch, grid * per_pixel - 1, padding_mode=padding_mode, align_corners=True)


@functools.cache
def _per_pixel(shape, device):
    return torch.tensor([2 / (size - 1) for size in shape[::-1]], device=device)


def _tensor(data, dtype=None, device=None):
    return torch.tensor(np.ascontiguousarray(data), dtype=dtype, device=device)


_SAME = (
    "Tensor",
    "cat",
    "enable_grad",
    "float32",
    "lerp",
    "ones_like",
    "matmul",
    "no_grad",
    "stack",
    "zeros_like",
)
_PYTORCH = types.SimpleNamespace(
    **{name: getattr(torch, name) for name in _SAME},
    conv2d=F.conv2d,
    pad=F.pad,
    interpolate=F.interpolate,
    grid_sample=_grid_sample,
    tensor=_tensor,
    jit=lambda step: step,
    optim=types.SimpleNamespace(Adam=functools.partial(torch.optim.Adam, fused=True)),
)


@contextlib.contextmanager
def on_pytorch(variant):
    """Within this, the modules of `pullback.align` compute with PyTorch."""
    to_host = functools.partialmethod(torch.Tensor.numpy, force=True)
    with contextlib.ExitStack() as patches:
        for module in (affine, dense, descent, filters, layers, objective, pyramid, search):
            patches.enter_context(mock.patch.object(module, "pb", _PYTORCH))
        level = functools.partial(Level, variant=variant)
        patches.enter_context(mock.patch.object(dense, "Level", level))
        patches.enter_context(mock.patch.object(torch.Tensor, "numpy", to_host))
        yield


def for_pytorch(layer):
    device = "cpu" if layer.values.device == "cpu" else "cuda"
    tensors = (_tensor(x.numpy(), device=device) for x in (layer.values, layer.valid))
    return layers.Layer(*tensors, layer.grid)


def example_layers(device):
    """The motorcycle pair as alignment takes it: ours, and PyTorch's."""
    ours = [layers.prepare(image, image.grid(), None, device) for image in example_pair()]
    return ours, [for_pytorch(layer) for layer in ours]


def displacement(fixed, moving, variant=None):
    """Both stages, on our layers, or with a `variant` on PyTorch's."""
    with contextlib.nullcontext() if variant is None else on_pytorch(variant):
        solution = pyramid.solve(fixed, moving, Options())
        matrix = fixed.grid.onto(moving.grid, solution.motion)
        place = dense.Placement(fixed.grid.shape, matrix, fixed.values.device)
        return place(solution.field)[0].numpy() - np.indices(fixed.grid.shape, np.float32)[::-1]
