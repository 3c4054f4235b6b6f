"""The recipe of `pullback.align`, in PyTorch. It shares our constants and our penalty."""

import itertools
from typing import NamedTuple

import torch
import torch.nn.functional as F

from pullback.align import objective, registration


class Variant(NamedTuple):
    """One way to write it. The benchmark takes the quickest."""

    channels_last: bool
    moments_stacked: bool
    slopes_convolved: bool

    @property
    def layout(self):
        return torch.channels_last if self.channels_last else torch.contiguous_format


VARIANTS = [Variant(*choices) for choices in itertools.product((True, False), repeat=3)]


def separable_filter(taps, channels, padding, layout):
    rows = (taps / taps.sum()).repeat(channels, 1, 1, 1)
    rows, columns = (w.contiguous(memory_format=layout) for w in (rows, rows.mT))

    def apply(x):
        x = F.conv2d(
            x.contiguous(memory_format=layout), rows, padding=(0, padding), groups=channels
        )
        return F.conv2d(x, columns, padding=(padding, 0), groups=channels)

    return apply


def variance(mean, mean_square):
    return mean_square * objective.ROUNDING_GUARD - mean.square() + objective.VARIANCE_FLOOR


def local_correlation(fixed, stacked, layout):
    taps = fixed.new_ones(objective.WINDOW)
    average, average_three = (separable_filter(taps, n, 0, layout) for n in (1, 3))
    fixed_mean = average(fixed)
    fixed_variance = variance(fixed_mean, average(fixed.square()))

    def similarity(warped):
        maps = [warped, warped.square(), warped * fixed]
        moments = average_three(torch.cat(maps, 1)).split(1, 1) if stacked else map(average, maps)
        mean, square, product = moments
        covariance = product - mean * fixed_mean
        return (covariance.square() / (variance(mean, square) * fixed_variance)).mean()

    return similarity


def slope_finder(device, variant):
    stencils = torch.tensor(objective.Slopes.STENCILS, dtype=torch.float32, device=device)
    if variant.slopes_convolved:
        stencils = stencils.contiguous(memory_format=variant.layout)
        return lambda field: F.conv2d(field, stencils, groups=2)

    def subtract(field):
        neighbours = torch.stack([field[:, :, :-1, 1:], field[:, :, 1:, :-1]], 2)
        return (neighbours - field[:, :, None, :-1, :-1]).flatten(1, 2)

    return subtract


def warper(moving):
    height, width = moving.shape[2:]
    axes = [torch.linspace(-1, 1, size, device=moving.device) for size in (width, height)]
    identity = torch.stack(torch.meshgrid(axes, indexing="xy"))[None]
    per_pixel = moving.new_tensor([2 / (width - 1), 2 / (height - 1)]).reshape(1, 2, 1, 1)

    def warp(field):
        grid = torch.addcmul(identity, field, per_pixel).permute(0, 2, 3, 1)
        return F.grid_sample(moving, grid, padding_mode="border", align_corners=True)

    return warp


def refine(fixed, moving, start, variant):
    layout, slopes = variant.layout, slope_finder(fixed.device, variant)
    radius = round(3 * registration.INCREMENT_SIGMA)
    offsets = torch.arange(-radius, radius + 1, device=fixed.device) / registration.INCREMENT_SIGMA
    smooth = separable_filter(torch.exp(-0.5 * offsets**2), 2, radius, layout)
    similarity, warp = local_correlation(fixed, variant.moments_stacked, layout), warper(moving)
    increment = torch.zeros_like(start, memory_format=layout, requires_grad=True)
    optimiser = torch.optim.Adam([increment], fused=True)
    for step in range(registration.STEPS_PER_LEVEL):
        field = start + smooth(increment)
        loss = objective.penalty(slopes(field)) - similarity(warp(field))
        optimiser.zero_grad()
        loss.backward()
        optimiser.param_groups[0]["lr"] = registration.step_size(step)
        optimiser.step()
    return (start + smooth(increment)).detach()


def optimise(fixed, moving, variant):
    sizes = registration.pyramid_sizes(*fixed.shape[2:])
    field = fixed.new_zeros(1, 2, *sizes[0])
    for size in sizes:
        stretch = field.new_tensor([size[1] / field.shape[3], size[0] / field.shape[2]])
        start = F.interpolate(field, size, mode="bilinear") * stretch.reshape(1, 2, 1, 1)
        pair = (F.interpolate(x, size, mode="bilinear", antialias=True) for x in (fixed, moving))
        field = refine(*pair, start, variant)
    return field
