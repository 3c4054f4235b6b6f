"""The picture that shows how an alignment went."""

import textwrap
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

import pullback as pb
from pullback.align.field import world_displacement
from pullback.align.geometry import Array, Orientation, inverse
from pullback.align.registration import Alignment, Pair
from pullback.align.solver.filters import sample
from pullback.align.solver.layers import Layer

_ARROWS_ACROSS = 24
_MOST_PIXELS_SHOWN = 1000


@dataclass(frozen=True)
class _View:
    """One plane of the fixed image. Each array has the plane's rows and columns last."""

    fixed: Array
    before: Array
    after: Array
    length: Array
    arrows: Array
    """The displacement along the plane's columns and rows, in the world's units."""
    extent: tuple[float, float, float, float]
    label: str


def draw_report(pair: Pair, result: Alignment, path: Path) -> None:
    """A PNG of the overlays before and after, the field and the loss."""
    views = _views(pair, result)
    figure, rows, loss = _layout(views)
    names = (_shown(image.name) for image in (pair.moving, pair.fixed))
    figure.suptitle(
        f"{' onto '.join(names)}\nFixed in magenta, moving in green; grey where they agree",
        parse_math=False,
    )
    if result.warnings:
        lines = (textwrap.fill(f"Warning: {text}", 140) for text in result.warnings)
        figure.supxlabel("\n".join(lines), color="firebrick", fontsize="medium")
    pixel = float(pair.grids[0].spacing.min())
    longest = max(max(float(view.length.max()) for view in views), pixel)
    for view, (before, after, field) in zip(views, rows, strict=True):
        _draw_overlay(before, view, view.before)
        _draw_overlay(after, view, view.after)
        shown = _draw_field(field, view, longest)
        before.set_ylabel(view.label)
    rows[0][0].set_title(f"Before: similarity {result.similarity_before:.3f}")
    rows[0][1].set_title(f"After: similarity {result.similarity_after:.3f}")
    unit, per_length = ("µm", 1e3) if pixel < 0.1 else ("mm", 1.0)
    if result.field.fixed_affine is None:
        unit = "pixels"
    rows[0][2].set_title(f"Displacement in {unit}: {result.folded_share:.2%} folded")
    scale = ScalarMappable(Normalize(0, shown.get_clim()[1] * per_length), shown.cmap)
    figure.colorbar(scale, field.inset_axes((0.1, -0.07, 0.8, 0.035)), orientation="horizontal")
    _draw_losses(loss, result)
    with warnings.catch_warnings(action="ignore"):  # The font may lack a letter of a name.
        figure.savefig(path, format="png", dpi=100, pil_kwargs={"compress_level": 3})


def _shown(name: str) -> str:
    """A file's name, without the bytes that are not text."""
    return Path(name).name.encode(errors="replace").decode()


def _layout(views: list[_View]) -> tuple[Figure, list[list[Axes]], Axes]:
    """The figure, each view's three panels, and the panel for the loss."""
    heights = [
        float(np.clip(abs(top - bottom) / right, 0.3, 1.2))
        for _, right, bottom, top in (view.extent for view in views)
    ]
    if len(views) == 1:
        figure = Figure(figsize=(12, 11.4 * max(heights[0], 0.45) + 1.5), layout="constrained")
        *panels, loss = figure.subplots(2, 2).flat
        return figure, [panels], loss
    figure = Figure(figsize=(12, 3.8 * sum(heights) + 4), layout="constrained")
    cells = figure.add_gridspec(4, 3, height_ratios=[*heights, 0.45])
    rows = [[figure.add_subplot(cells[row, column]) for column in range(3)] for row in range(3)]
    return figure, rows, figure.add_subplot(cells[3, :])


def _views(pair: Pair, result: Alignment) -> list[_View]:
    """The image, or a volume's three middle planes. A NIfTI file is shown with its y and z up."""
    fixed, moving = pair.layers
    grid, rank, is_anatomy = fixed.grid, fixed.grid.rank, pair.fixed.header is not None
    vectors = Orientation(pair.grids[0]).turn(world_displacement(result.field))
    stride = max(grid.shape) // _MOST_PIXELS_SHOWN + 1
    views = []
    for across in range(3) if rank == 3 else [None]:
        index = [slice(None, None, stride)] * rank
        label = ""
        if across is not None:
            index[across] = slice(middle := grid.shape[across] // 2, middle + 1)
            label = (("axial", "coronal", "sagittal") if is_anatomy else ("xy", "xz", "yz"))[across]
        ticks = (np.arange(size)[part] for size, part in zip(grid.shape, index, strict=True))
        plane = np.array(np.meshgrid(*ticks, indexing="ij"))
        points = np.tensordot(grid.affine, [*plane, np.ones(plane.shape[1:])], 1)
        motion = vectors[(slice(None), *index)]
        moved = np.concatenate([points[:-1] + motion, points[-1:]])
        rows, columns = (axis for axis in range(rank) if axis != across)
        directions = (grid.affine[:-1, :-1] / grid.spacing)[:, [columns, rows]]
        height, width = grid.extent[[rows, columns]]
        arrays = (
            _seen(fixed, points),
            _seen(moving, points),
            _seen(moving, moved),
            np.linalg.norm(motion, axis=0),
            np.tensordot(directions.T, motion, 1),
        )
        flat = [array if across is None else array.squeeze(across - 3) for array in arrays]
        extent = (0, width, 0, height) if is_anatomy else (0, width, height, 0)
        views.append(_View(flat[0], flat[1], flat[2], flat[3], flat[4], extent, label))
    return views


def _seen(layer: Layer, points: Array) -> Array:
    """The layer at homogeneous `points` of the world, with NaN where it is hidden."""
    positions = np.tensordot(inverse(layer.grid.to_world)[:-1], points, 1)
    at = pb.tensor(np.ascontiguousarray(positions[None], np.float32), device=layer.values.device)
    values = sample(layer.values, at, "border")[0, 0].numpy()
    valid = sample(layer.valid, at, "zeros")[0, 0].numpy()
    return np.where(valid > 0.4, values, np.nan)


def _show(axes: Axes, view: _View, pixels: Array, longest: float | None = None) -> AxesImage:
    origin: Literal["lower", "upper"] = "lower" if view.extent[2] == 0 else "upper"
    axes.set(xticks=[], yticks=[], frame_on=False)
    return axes.imshow(pixels, extent=view.extent, origin=origin, vmin=0, vmax=longest)


def _draw_overlay(axes: Axes, view: _View, other: Array) -> None:
    """Where both show, the two are given the same brightness and contrast."""
    fixed, shared = np.nan_to_num(view.fixed, nan=-np.inf), np.isfinite(view.fixed + other)
    low, high = 0.0, 1.0
    if np.isfinite(fixed).any():
        low, high = np.nanpercentile(view.fixed, [0.1, 99.9])
    if shared.any() and (spread := other[shared].std()) > 0.1 * fixed[shared].std():
        other = (other - other[shared].mean()) * fixed[shared].std() / spread + fixed[shared].mean()
    overlay = (np.stack([view.fixed, other, view.fixed], -1) - low) / max(high - low, 0.1)
    _show(axes, view, (255 * np.nan_to_num(overlay).clip(0, 1)).astype(np.uint8))


def _draw_field(axes: Axes, view: _View, longest: float) -> AxesImage:
    shown = _show(axes, view, view.length, 1.15 * longest)  # Arrows would not show on yellow.
    sides = np.array([max(view.extent[2:]), view.extent[1]])
    gap = sides.max() / _ARROWS_ACROSS
    y, x = (np.arange(min(gap, side) / 2, side, gap) for side in sides)
    rows, columns = (
        (along / side * size).astype(int)
        for along, side, size in zip((y, x), sides, view.length.shape, strict=True)
    )
    arrows = view.arrows[:, rows[:, None], columns]
    scale = longest / gap  # The longest arrow reaches the next one.
    axes.quiver(x, y, *arrows, color="white", angles="xy", scale_units="xy", scale=scale)
    return shown


def _draw_losses(axes: Axes, result: Alignment) -> None:
    levels, steps = result.losses.shape
    axes.plot(np.arange(levels * steps).reshape(levels, steps).T, result.losses.T, color="C0")
    axes.set(title="Loss at each level, from coarse to fine", xlabel="step", ylabel="loss")
    axes.spines[["top", "right"]].set_visible(False)
