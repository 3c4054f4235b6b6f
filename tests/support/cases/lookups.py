import functools
import itertools
import math
import operator

import torch
import torch.nn.functional as F

import pullback as pb
from cases.sampling import sample
from pullback.autodiff import dispatch
from table import In, case


def _at(image, points, **options):
    """Samples (N, C, count) of an image of any rank, at points (N, count, rank)."""
    grid = points[:, *[None] * (points.shape[-1] - 1)]
    return sample(image, grid, **options).flatten(2)


def attention(value, shapes, locations, weights, points=None):
    """Each definition here is in PyTorch, and differentiable to any order."""
    if points is None:
        points = [locations.shape[4]] * len(shapes)
        locations, weights = locations.flatten(3, 4), weights.flatten(3, 4)
    (batch, _, heads, depth), queries = value.shape, locations.shape[1]
    images = value.permute(0, 2, 3, 1).flatten(0, 1).split([math.prod(s) for s in shapes], 2)
    grids = (2 * locations - 1).transpose(1, 2).flatten(0, 1).split(list(points), 2)
    samples = [
        _at(image.unflatten(2, shape), grid.flatten(1, 2)).unflatten(2, grid.shape[1:3])
        for image, shape, grid in zip(images, shapes, grids, strict=True)
    ]
    out = (torch.cat(samples, 3) * weights.transpose(1, 2).flatten(0, 1)[:, None]).sum(3)
    return out.reshape(batch, heads * depth, queries).transpose(1, 2)


def correlation(first, second, coordinates, radius=4, levels=4):
    rank, (batch, channels, *spatial) = first.ndim - 2, first.shape
    volume = first.flatten(2).mT @ second.flatten(2) / math.sqrt(channels)
    volume = volume.reshape(-1, 1, *second.shape[2:])
    window = torch.tensor([*itertools.product(range(-radius, radius + 1), repeat=rank)])
    centres, parts = coordinates.flatten(2).mT.reshape(-1, 1, rank), []
    for level in range(levels):
        volume = getattr(F, f"avg_pool{rank}d")(volume, 2) if level else volume
        parts.append(_at(volume, centres / 2**level + window, normalized=False))
    return torch.cat(parts, 2).reshape(batch, *spatial, -1).movedim(-1, 1)


def planes(images, points, axes, combine="product", **options):
    samples = []
    for image, pick in zip(images, axes, strict=True):
        image = image[None] if image.ndim == len(pick) + 1 else image
        found = _at(image, points[..., pick].reshape(len(image), -1, len(pick)), **options)
        samples.append(found.mT.reshape(*points.shape[:-1], -1))
    if combine == "cat":
        return torch.cat(samples, -1)
    return functools.reduce(operator.add if combine == "sum" else operator.mul, samples)


def hashed(table, points, resolutions):
    rank, rows, features = points.shape[-1], table.shape[1], []
    inside = torch.where((points > 0) & (points < 1), points, points.detach().clamp(0, 1))
    for entries, cells in zip(table, resolutions, strict=True):
        first = (inside.detach() * cells).nan_to_num().floor().clamp(max=cells - 1)
        fraction, total = inside * cells - first, 0
        for corner in map(torch.tensor, itertools.product((0, 1), repeat=rank)):
            at = first.long() + corner
            if (cells + 1) ** rank <= rows:
                row = (at * (cells + 1) ** torch.arange(rank)).sum(-1)
            else:
                mixed = at * torch.tensor([1, 2654435761, 805459861][:rank])
                row = functools.reduce(operator.xor, mixed.unbind(-1)) % rows
            shares = torch.where(corner == 1, fraction, 1 - fraction).unbind(-1)
            total = total + entries[row] * math.prod(shares)[..., None]
        features.append(total)
    return torch.cat(features, -1)


def _options(options):
    return {key: options.pop(key) for key in ("dtypes", "second_order") if key in options}


def attending(name, shapes, batch, queries, heads, depth, points, spot=(-0.2, 1.2), **options):
    counts = {} if isinstance(points, int) else {"points": points}
    each = (batch, queries, heads, *((sum(points),) if counts else (len(shapes), points)))
    return case(
        f"multi_scale_deformable_attention-{name}",
        lambda m, x, at, w: m.multi_scale_deformable_attention(x, shapes, at, w, **counts),
        (batch, sum(map(math.prod, shapes)), heads, depth),
        In((*each, len(shapes[0])), *spot, dtype=options.pop("positions", None)),
        each,
        reference=lambda x, at, w: attention(x, shapes, at, w, **counts),
        **options,
    )


def correlating(name, first, second, spot=None, positions=None, **options):
    row, spatial = _options(options), first[2:]
    return case(
        f"correlation_lookup-{name}",
        lambda m, *inputs: m.correlation_lookup(*inputs, **options),
        first,
        (*first[:2], *second),
        In((first[0], len(spatial), *spatial), *(spot or (-3, max(second) + 2)), dtype=positions),
        reference=functools.partial(correlation, **options),
        **row,
    )


def on_planes(name, images, points, axes, **options):
    row = _options(options)
    return case(
        f"sample_planes-{name}",
        lambda m, at, *images: m.sample_planes(images, at, axes, **options),
        In(points, -1.2, 1.2),
        *images,
        reference=lambda at, *images: planes(images, at, axes, **options),
        **row,
    )


def hashing(name, rows, features, points, resolutions, spot=(-0.1, 1.1), **options):
    return case(
        f"hash_grid-{name}",
        lambda m, table, at: m.hash_grid(table, at, resolutions),
        (len(resolutions), rows, features),
        In(points, *spot, dtype=options.pop("positions", None)),
        reference=lambda table, at: hashed(table, at, resolutions),
        **options,
    )


def summing(name, image, queries, points, reach, **options):
    """The op itself, on one image of (*spatial, C), with `grid_sample`'s options."""
    *spatial, channels = image
    coordinates = "normalized" if options.get("normalized", True) else "pixels"
    padding, aligned = options.get("padding_mode", "zeros"), options.get("align_corners", False)
    op = pb.ir.TableSample((tuple(spatial),), (points,), coordinates, padding, aligned)

    def reference(table, weights, grid):
        image = table[:, :, 0].mT.unflatten(2, spatial)
        samples = _at(image, grid.flatten(1, 3), **options).mT.unflatten(1, (queries, 1, points))
        return (samples * weights[..., None]).sum(3)

    return case(
        f"TableSample-{name}",
        lambda _, *inputs: dispatch.apply(op, *inputs),
        (1, math.prod(spatial), 1, channels),
        (1, queries, 1, points),
        In((1, queries, 1, points, len(spatial)), -reach, reach),
        reference=reference,
        second_order=False,
    )


CASES = [
    summing("border", (3, 4, 2), 5, 3, 1.3, padding_mode="border", align_corners=True),
    attending("images", [(5, 7), (3, 4)], 2, 9, 2, 8, 2, dtypes=(pb.float32, pb.bfloat16)),
    attending("volumes", [(3, 4, 5), (2, 1, 3)], 1, 11, 3, 5, (3, 1), second_order=False),
    correlating("images", (2, 8, 3, 5), (7, 9), radius=1, levels=2),
    on_planes("product", [(4, 5, 6), (1, 4, 7)], (3, 7, 3), [(0, 2), (1,)], second_order=False),
    hashing("volume", 64, 2, (19, 3), [2, 11]),
]
