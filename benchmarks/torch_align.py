"""The recipe of `pullback.align`, in PyTorch. It takes its constants from ours."""

import torch
import torch.nn.functional as F

from pullback.align import objective, registration

# How the three local moments are filtered: in one call or in three, and in which layout.
VARIANTS = {
    "stacked, channels last": (True, torch.channels_last),
    "stacked, channels first": (True, torch.contiguous_format),
    "apart, channels last": (False, torch.channels_last),
}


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


def penalty(field):
    steps = objective.differences(field)
    lengths = [(step.square() + objective.CHARBONNIER_SCALE**2).sqrt().mean() for step in steps]
    squeeze = (objective.FOLD_MARGIN - objective.area_ratio(*steps)).relu().mean()
    return objective.ROUGHNESS_WEIGHT * (lengths[0] + lengths[1]) + objective.FOLD_WEIGHT * squeeze


def warper(moving):
    height, width = moving.shape[2:]
    axes = [torch.linspace(-1, 1, size, device=moving.device) for size in (width, height)]
    identity = torch.stack(torch.meshgrid(axes, indexing="xy"))[None]
    per_pixel = moving.new_tensor([2 / (width - 1), 2 / (height - 1)]).reshape(1, 2, 1, 1)

    def warp(field):
        grid = torch.addcmul(identity, field, per_pixel).permute(0, 2, 3, 1)
        return F.grid_sample(moving, grid, padding_mode="border", align_corners=True)

    return warp


def refine(fixed, moving, start, stacked, layout):
    radius = round(3 * registration.INCREMENT_SIGMA)
    offsets = torch.arange(-radius, radius + 1, device=fixed.device) / registration.INCREMENT_SIGMA
    smooth = separable_filter(torch.exp(-0.5 * offsets**2), 2, radius, layout)
    similarity, warp = local_correlation(fixed, stacked, layout), warper(moving)
    increment = torch.zeros_like(start, memory_format=layout, requires_grad=True)
    optimiser = torch.optim.Adam([increment], fused=True)
    for step in range(registration.STEPS_PER_LEVEL):
        field = start + smooth(increment)
        loss = penalty(field) - similarity(warp(field))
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
        field = refine(*pair, start, *VARIANTS[variant])
    return field
