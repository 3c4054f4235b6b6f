"""The picture that shows how an alignment went."""

import io

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from pullback.align.registration import Alignment, Image, standardised

_ARROWS_ACROSS = 28
_MOST_PIXELS_SHOWN = 1500


def draw_report(fixed: Image, moving: Image, result: Alignment, title: str) -> bytes:
    """A PNG of the overlays before and after, the field and the loss."""
    aspect = float(np.clip(fixed.shape[0] / fixed.shape[1], 0.45, 1.2))
    figure = Figure(figsize=(12, 11.4 * aspect + 1.3), layout="constrained")
    figure.suptitle(
        f"{title}\nFixed in magenta, moving in green; grey where they agree", parse_math=False
    )
    (before, after), (field, loss) = figure.subplots(2, 2)
    _draw_overlay(before, fixed, moving, f"Before: similarity {result.similarity_before:.3f}")
    _draw_overlay(after, fixed, result.warped, f"After: similarity {result.similarity_after:.3f}")
    figure.colorbar(
        _draw_field(field, result),
        ax=field,
        label="pixels",
        location="bottom",
        shrink=0.6,
        aspect=40,
    )
    _draw_losses(loss, result)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    return buffer.getvalue()


def _stride(image: Image) -> int:
    return int(max(image.shape[:2])) // _MOST_PIXELS_SHOWN + 1


def _draw_overlay(axes: Axes, fixed: Image, other: Image, title: str) -> None:
    stride = _stride(fixed)
    greys = [
        standardised(image[::stride, ::stride], "cpu")[0, 0].numpy() for image in (fixed, other)
    ]
    overlay = np.zeros((*np.maximum(greys[0].shape, greys[1].shape), 3), np.float32)
    for channel, grey in enumerate((greys[0], greys[1], greys[0])):
        overlay[: grey.shape[0], : grey.shape[1], channel] = np.clip(0.5 + grey / 4.5, 0, 1)
    axes.imshow(overlay)
    axes.set_title(title)
    axes.set_axis_off()


def _draw_field(axes: Axes, result: Alignment) -> AxesImage:
    stride = _stride(result.warped)
    x, y = result.displacement[:, ::stride, ::stride]
    length = np.hypot(x, y)
    shown = axes.imshow(length, cmap="viridis", vmin=0)
    gap = max(max(x.shape) // _ARROWS_ACROSS, 1)
    rows, columns = np.mgrid[gap // 2 : x.shape[0] : gap, gap // 2 : x.shape[1] : gap]
    scale = max(float(length.max()), 1e-3) / gap  # The longest arrow reaches the next one.
    arrows = x[rows, columns], y[rows, columns]
    axes.quiver(columns, rows, *arrows, color="white", angles="xy", scale_units="xy", scale=scale)
    axes.set_title(f"Displacement: {result.folded_share:.2%} of pixels folded")
    axes.set_axis_off()
    return shown


def _draw_losses(axes: Axes, result: Alignment) -> None:
    levels, steps = result.losses.shape
    axes.plot(np.arange(levels * steps).reshape(levels, steps).T, result.losses.T, color="C0")
    axes.set(title=f"Loss at {levels} levels, from coarse to fine", xlabel="step", ylabel="loss")
    axes.spines[["top", "right"]].set_visible(False)
