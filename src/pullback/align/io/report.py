"""The picture that shows how an alignment went.

It is a few images and lines, which Pillow draws in less time than a plotting library takes to load.
"""

import functools
import math
import textwrap
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from pullback.align.geometry import Array, Orientation, inverse
from pullback.align.registration import Alignment, Pair
from pullback.align.resampling import sampled
from pullback.align.solver.filters import on_device
from pullback.align.solver.layers import Layer

_WIDTH, _MARGIN, _LINE = 1200, 20, 24
_ARROWS_ACROSS = 24
_MOST_PIXELS_SHOWN = 1000
_RAMP = (68, 1, 84), (59, 82, 139), (33, 145, 140), (94, 201, 98), (190, 223, 38)
"""From no displacement to the longest. It stops short of yellow, on which arrows would not show."""

Box = tuple[int, int, int, int]
"""Left, top, width and height."""


@dataclass(frozen=True)
class _View:
    """One plane of the fixed image. Each array has the plane's rows and columns last."""

    fixed: Array
    before: Array
    after: Array
    length: Array
    arrows: Array
    """The displacement to the right and downwards, in the world's units."""
    aspect: float
    """Its height over its width."""
    label: str


def draw_report(pair: Pair, result: Alignment, path: Path) -> None:
    """A PNG of the overlays before and after, the field and the loss."""
    views = _views(pair, result)
    rows, loss = _layout(views)
    lines = [line for text in result.warnings for line in textwrap.wrap(f"Warning: {text}", 150)]
    bottom = loss[1] + loss[3] + 3 * _LINE
    page = Image.new("RGB", (_WIDTH, bottom + len(lines) * _LINE), "white")
    names = (_shown(image.name) for image in (pair.moving, pair.fixed))
    _write(page, _WIDTH // 2, _MARGIN, " onto ".join(names), size=18)
    legend = "Fixed in magenta, moving in green; grey where they agree"
    _write(page, _WIDTH // 2, _MARGIN + _LINE, legend)
    pixel = float(pair.grids[0].spacing.min())
    longest = max(max(float(view.length.max()) for view in views), pixel)
    for view, (before, after, field) in zip(views, rows, strict=True):
        _paste(page, _overlay(view, view.before), before)
        _paste(page, _overlay(view, view.after), after)
        _draw_field(page, view, longest, field)
        _write(page, before[0] + 6, before[1] + _LINE // 2, view.label, "lm", colour="white")
    unit, per_length = ("micrometres", 1e3) if pixel < 0.1 else ("mm", 1.0)
    if result.field.fixed_affine is None:
        unit = "pixels"
    titles = (
        f"Before: similarity {result.similarity_before:.3f}",
        f"After: similarity {result.similarity_after:.3f}",
        f"Displacement in {unit}: {result.folded_share:.2%} folded",
    )
    for (left, top, width, _), title in zip(rows[0], titles, strict=True):
        _write(page, left + width // 2, top - _LINE // 2, title)
    _draw_scale(page, longest * per_length, rows[-1][2])
    _draw_losses(page, result.losses, loss)
    for number, line in enumerate(lines):
        _write(page, _MARGIN, bottom + number * _LINE, line, "lm", colour="firebrick")
    page.save(path, format="png", compress_level=1)


def _shown(name: str) -> str:
    """A file's name, without the bytes that are not text."""
    return " ".join(Path(name).name.encode(errors="replace").decode().splitlines())


def _layout(views: list[_View]) -> tuple[list[list[Box]], Box]:
    """Each view's three panels, and the panel for the loss."""
    columns = 2 if len(views) == 1 else 3
    step, top = (_WIDTH - _MARGIN) // columns, _MARGIN + 3 * _LINE
    room, rows = step - _MARGIN, []
    for view in views:
        width = max(round(room * min(1.2 / view.aspect, 1)), 8)
        height, boxes = max(round(width * view.aspect), 8), []
        for column, row in ((0, 0), (1, 0), (0, 1) if columns == 2 else (2, 0)):
            left = _MARGIN + column * step + (room - width) // 2
            boxes.append((left, top + row * (height + 2 * _LINE), width, height))
        rows.append(boxes)
        top += height + _MARGIN // 2
    if columns == 2:
        return rows, (_MARGIN + step + 50, rows[0][2][1], room - 50, max(rows[0][2][3], 200))
    return rows, (_MARGIN + 50, top + 3 * _LINE, _WIDTH - 2 * _MARGIN - 50, 140)


def _views(pair: Pair, result: Alignment) -> list[_View]:
    """The image, or a volume's three middle planes. A scan is shown with its y and z up."""
    (fixed, moving), is_anatomy = pair.layers, pair.fixed.header is not None
    grid, rank, stored = fixed.grid, fixed.grid.rank, [x.to_world for x in pair.grids]
    displacement = Orientation(pair.grids[0]).turn(result.displacement)
    stride = max(grid.shape) // _MOST_PIXELS_SHOWN + 1
    views = []
    for across in range(3) if rank == 3 else [None]:
        rows, columns = (axis for axis in range(rank) if axis != across)
        index, label = [slice(None, None, stride)] * rank, ""
        index[rows] = slice(None, None, -stride if is_anatomy else stride)
        if across is not None:
            index[across] = slice(middle := grid.shape[across] // 2, middle + 1)
            label = (("axial", "coronal", "sagittal") if is_anatomy else ("xy", "xz", "yz"))[across]
        ticks = (np.arange(size)[part] for size, part in zip(grid.shape, index, strict=True))
        plane = np.array(np.meshgrid(*ticks, indexing="ij"))
        points = np.tensordot(grid.affine, [*plane, np.ones(plane.shape[1:])], 1)
        positions = np.tensordot(inverse(stored[0]), points, 1)
        positions[:-1] += displacement[:, *index]
        moved = np.tensordot(stored[1], positions, 1)
        motion = (moved - points)[:-1]
        directions = (grid.affine[:-1, :-1] / grid.spacing)[:, [columns, rows]]
        arrays = (
            _seen(fixed, points),
            _seen(moving, points),
            _seen(moving, moved),
            np.linalg.norm(motion, axis=0),
            np.tensordot((directions * (1, -1 if is_anatomy else 1)).T, motion, 1),
        )
        flat = [array if across is None else array.squeeze(across - 3) for array in arrays]
        aspect = float(grid.extent[rows] / grid.extent[columns])
        views.append(_View(flat[0], flat[1], flat[2], flat[3], flat[4], aspect, label))
    return views


def _seen(layer: Layer, points: Array) -> Array:
    """The layer at homogeneous `points` of the world, with NaN where it is hidden."""
    positions = np.tensordot(layer.grid.from_world[:-1], points, 1)
    at = on_device(positions[None], layer.device)
    values = sampled(layer.values, at).numpy()[0, 0]
    valid = sampled(layer.valid, at, padding="zeros").numpy()[0, 0]
    return np.where(valid > 0.4, values, np.nan)


def _overlay(view: _View, other: Array) -> Array:
    """Where both show, the two are given the same brightness and contrast."""
    fixed, shared = view.fixed, np.isfinite(view.fixed + other)
    low, high = 0.0, 1.0
    if np.isfinite(fixed).any():
        low, high = np.percentile(fixed[np.isfinite(fixed)], [0.1, 99.9])
    if shared.any() and (spread := other[shared].std()) > 0.1 * fixed[shared].std():
        other = (other - other[shared].mean()) * fixed[shared].std() / spread + fixed[shared].mean()
    overlay = (np.stack([fixed, other, fixed], -1) - low) / max(high - low, 0.1)
    return np.asarray(255 * np.nan_to_num(overlay).clip(0, 1))


def _coloured(shares: Array) -> Array:
    stops = np.linspace(0, 1, len(_RAMP))
    return np.stack([np.interp(shares, stops, channel) for channel in np.transpose(_RAMP)], -1)


def _paste(page: Image.Image, pixels: Array, box: Box) -> None:
    picture = Image.fromarray(pixels.astype(np.uint8))
    page.paste(picture.resize(box[2:], Image.Resampling.BILINEAR), box[:2])


def _draw_field(page: Image.Image, view: _View, longest: float, box: Box) -> None:
    _paste(page, _coloured(view.length / longest), box)
    left, top, width, height = box
    panel, gap = page.crop((left, top, left + width, top + height)), max(box[2:]) / _ARROWS_ACROSS
    pen, (rows, columns) = ImageDraw.Draw(panel), view.length.shape
    for y in np.arange(min(gap, height) / 2, height, gap):
        for x in np.arange(min(gap, width) / 2, width, gap):
            # The longest arrow reaches the next one.
            arrow = complex(*view.arrows[:, int(y / height * rows), int(x / width * columns)])
            tail, arrow = complex(x, y), arrow * gap / longest
            ends = 0, arrow, arrow * (0.7 + 0.17j), arrow, arrow * (0.7 - 0.17j)
            pen.line([((tail + end).real, (tail + end).imag) for end in ends], "white")
    page.paste(panel, (left, top))


def _draw_scale(page: Image.Image, longest: float, field: Box) -> None:
    left, top, width = field[0], field[1] + field[3] + 8, max(field[2], 160)
    _paste(page, _coloured(np.linspace(0, 1, 256)[None]), (left, top, width, 10))
    for share, anchor in (0, "lm"), (0.5, "mm"), (1, "rm"):
        _write(page, left + round(share * width), top + _LINE, f"{share * longest:.3g}", anchor)


def _draw_losses(page: Image.Image, losses: Array, box: Box) -> None:
    left, top, width, height = box
    pen, low, high = ImageDraw.Draw(page), float(losses.min()), float(losses.max())
    pen.line([(left, top), (left, top + height), (left + width, top + height)], "black")
    xs = left + (np.arange(losses.size).reshape(losses.shape) + 0.5) * width / losses.size
    ys = top + (high - losses) * height / max(high - low, math.ulp(1.0))
    for level in np.stack([xs, ys], -1):
        pen.line(level.ravel().tolist() * (1 + (len(level) == 1)), "steelblue", 2)
    _write(page, left + width // 2, top - _LINE // 2, "Loss at each level, from coarse to fine")
    _write(page, left + width // 2, top + height + _LINE // 2, "steps")
    for value, y in (high, top), (low, top + height):
        _write(page, left - 6, y, f"{value:.3g}", "rm")


def _write(
    page: Image.Image,
    x: int,
    y: int,
    text: str,
    anchor: str = "mm",
    *,
    size: int = 15,
    colour: str = "black",
) -> None:
    ImageDraw.Draw(page).text((x, y), text, colour, _font(size), anchor)


_font = functools.cache(ImageFont.load_default)
