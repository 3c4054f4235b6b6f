"""Finding the displacement, from coarse to fine."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

import pullback as pb
from pullback.align import objective
from pullback.align.errors import InputError

COARSEST_SIDE = 12
STEPS_PER_LEVEL = 30
STEP_PIXELS = 0.5
INCREMENT_SIGMA = 2.0
SMALLEST_SIDE = 8
_LUMA = (0.2126, 0.7152, 0.0722)

Image = NDArray[Any]
Size = tuple[int, int]
Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class Alignment:
    """The result of `align`."""

    displacement: NDArray[np.float32]
    """(2, H, W) in pixels, x first: warped[p] = moving[p + displacement[p]]."""
    warped: Image
    """The moving image on the fixed one's pixels, with its own dtype and channels."""
    similarity_before: float
    """The mean squared local correlation, from 0 to 1."""
    similarity_after: float
    folded_share: float
    """The share of pixels at which the displacement turns the image over."""
    losses: NDArray[np.float32]
    """(levels, steps), the coarsest level first."""


def align(
    fixed: ArrayLike, moving: ArrayLike, *, device: str = "cpu", progress: Progress | None = None
) -> Alignment:
    """Finds the smooth displacement that brings `moving` onto `fixed`.

    Each image is (H, W), or (H, W, C) with 1 to 4 channels of which a second or fourth is alpha.
    `progress(done, total)` is called after each step, with the steps weighed by their pixels.
    """
    fixed, moving = check_image(fixed, "the fixed image"), check_image(moving, "the moving image")
    height, width = fixed.shape[:2]
    canvas = max(height, moving.shape[0]), max(width, moving.shape[1])
    target, source = (_extended(standardised(image, device), canvas) for image in (fixed, moving))
    with pb.enable_grad():
        field, losses = optimise(target, source, progress)
    window = np.s_[:, :, :height, :width]
    similarity = objective.LocalCorrelation(target[window])
    folded = objective.area_ratio(objective.Slopes(device)(field[window])) <= 0.0
    return Alignment(
        displacement=field[window][0].numpy(),
        warped=np.ascontiguousarray(_warp_image(moving, field)[:height, :width]),
        similarity_before=similarity(source[window]).item(),
        similarity_after=similarity(pb.warp(source, field, padding_mode="border")[window]).item(),
        folded_share=folded.sum().item() / folded.numel(),
        losses=losses.numpy(),
    )


def check_image(data: ArrayLike, name: str) -> Image:
    """`data` as an array, if it is an image that can be aligned."""
    image = np.asarray(data)
    if image.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold real numbers; got {image.dtype}")
    if image.ndim != 2 and not (image.ndim == 3 and 1 <= image.shape[2] <= 4):
        raise InputError(f"{name} must be (H, W), or (H, W, C) with C up to 4; got {image.shape}")
    if min(image.shape[:2]) < SMALLEST_SIDE:
        raise InputError(
            f"{name} must be at least {SMALLEST_SIDE} pixels a side; got {image.shape}"
        )
    if not np.isfinite(image).all():
        raise InputError(f"{name} has pixels that are NaN or infinite")
    colour = _without_alpha(image)
    if (colour == colour[0, 0]).all():
        raise InputError(f"{name} is of one colour, so there is nothing to align")
    return image


def _without_alpha(image: Image) -> Image:
    channels = np.atleast_3d(image)
    return channels[:, :, : 3 if channels.shape[2] >= 3 else 1]


def standardised(image: Image, device: str) -> pb.Tensor:
    """The image in grey, with a mean of 0 and a variance of 1."""
    colour = pb.tensor(_without_alpha(image), pb.float32, device)
    colour = colour / colour.abs().amax()  # Squares must stay within float32, whatever the units.
    grey = (colour * pb.tensor(_LUMA[: colour.shape[2]], device=device)).sum(2)
    return ((grey - grey.mean()) / grey.std().clamp(min=1e-12))[None, None]


def _extended(image: pb.Tensor, size: Size) -> pb.Tensor:
    """The image with its last row and column repeated up to `size`."""
    if image.shape[2:] == size:
        return image
    return pb.pad(image, (0, size[1] - image.shape[3], 0, size[0] - image.shape[2]), "replicate")


def pyramid_sizes(height: int, width: int) -> list[Size]:
    """Sizes that grow by √2, from a short side of about `COARSEST_SIDE` to the full size."""
    levels = max(math.floor(2 * math.log2(min(height, width) / COARSEST_SIDE)), 0)
    shrinks = (2 ** (level / 2) for level in range(levels, -1, -1))
    return [(round(height / shrink), round(width / shrink)) for shrink in shrinks]


def step_size(step: int) -> float:
    """In pixels of the current level. It falls along a cosine."""
    return STEP_PIXELS * (1 + math.cos(math.pi * step / STEPS_PER_LEVEL)) / 2


def optimise(
    fixed: pb.Tensor, moving: pb.Tensor, progress: Progress | None = None
) -> tuple[pb.Tensor, pb.Tensor]:
    """The field between standardised images of one size, and the loss at each level and step."""
    sizes = pyramid_sizes(*fixed.shape[2:])
    done, total = 0, STEPS_PER_LEVEL * sum(map(math.prod, sizes))
    field, losses = fixed.new_zeros(1, 2, *sizes[0]), []
    for size in sizes:
        level = _Level(_shrunk(fixed, size), _shrunk(moving, size), _grown(field, size))
        for step in range(STEPS_PER_LEVEL):
            losses.append(level.step(step_size(step)))
            done += math.prod(size)
            if progress is not None:
                progress(done, total)
        field = level.field().detach()
    return field, pb.stack(losses).reshape(len(sizes), STEPS_PER_LEVEL)


class _Level:
    """One size of the pyramid. It learns a smoothed increment to the coarser levels' field."""

    def __init__(self, fixed: pb.Tensor, moving: pb.Tensor, start: pb.Tensor) -> None:
        self.moving, self.start = moving, start
        self.similarity = objective.LocalCorrelation(fixed)
        self.smooth = objective.gaussian_filter(INCREMENT_SIGMA, 2, fixed.device)
        self.slopes = objective.Slopes(fixed.device)
        self.increment = pb.zeros_like(start, requires_grad=True)
        self.optimiser = pb.optim.Adam([self.increment])

    def field(self) -> pb.Tensor:
        return self.start + self.smooth(self.increment)

    def step(self, pixels: float) -> pb.Tensor:
        """Takes one step, and returns the loss before it. Nothing here waits for a GPU."""
        field = self.field()
        warped = pb.warp(self.moving, field, padding_mode="border")
        loss = objective.penalty(self.slopes(field)) - self.similarity(warped)
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.param_groups[0]["lr"] = pixels
        self.optimiser.step()
        return loss.detach()


def _shrunk(image: pb.Tensor, size: Size) -> pb.Tensor:
    if image.shape[2:] == size:
        return image
    return pb.interpolate(image, size, mode="bilinear", antialias=True)


def _grown(field: pb.Tensor, size: Size) -> pb.Tensor:
    """The field at a finer level, in that level's pixels."""
    stretch = pb.tensor([size[1] / field.shape[3], size[0] / field.shape[2]], device=field.device)
    return pb.interpolate(field, size, mode="bilinear") * stretch.reshape(1, 2, 1, 1)


def _warp_image(image: Image, field: pb.Tensor) -> Image:
    channels = pb.tensor(np.atleast_3d(image), pb.float32, field.device).permute(2, 0, 1)
    extended = _extended(channels[None], (field.shape[2], field.shape[3]))
    warped = pb.warp(extended, field, padding_mode="border")[0].permute(1, 2, 0)
    pixels = (warped if image.dtype.kind == "f" else warped.round()).numpy()
    return pixels.reshape(*field.shape[2:], *image.shape[2:]).astype(image.dtype)
