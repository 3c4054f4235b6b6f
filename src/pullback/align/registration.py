"""Aligning two images, from arrays to the result."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

import pullback as pb
from pullback.align.errors import InputError
from pullback.align.field import Field, between, kept_on, sides_of, warp_image
from pullback.align.geometry import (
    Array,
    Grid,
    Matrix,
    Orientation,
    Shape,
    check_affine,
    inverse,
    transform,
)
from pullback.align.images import Image, from_array
from pullback.align.mapping import Mapping, affine_part
from pullback.align.options import MetricName, Model, Options
from pullback.align.resampling import moved, positions_under
from pullback.align.solver import pyramid, quality
from pullback.align.solver.filters import Vectors, compiled, on_device, positions_of
from pullback.align.solver.layers import Layer
from pullback.align.solver.preparing import prepare, without_shared_border
from pullback.align.solver.pyramid import Progress
from pullback.align.solver.transforms import TRANSFORMS

SOLVING_BYTES = {2: 110, 3: 150}
"""For each pixel of the fixed image, by rank."""
STARTING_BYTES = {2: 135, 3: 185}
"""The same, from an initial field."""
PREPARING_BYTES = 48
"""For each pixel of the larger image."""
_ANY_ROOM = 100e6
_MOST_MATRIX_MISS = 0.01
"""In pixels, for a field that is only a matrix."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Alignment:
    """The result of `align`."""

    field: Field
    """What warps other images, and can be saved."""
    warped: Array
    """The moving image on the fixed one's pixels, with its own dtype and channels."""
    matrix: Matrix
    """The affine stage's motion, from the fixed image's world to the moving one's."""
    similarity_before: float
    """The mean squared local correlation where the images overlap, from 0 to 1."""
    similarity_after: float
    """The same, once they are aligned."""
    folded_share: float
    """The share of pixels at which the displacement turns the image over."""
    warnings: tuple[str, ...]
    """Why the result should not be trusted. It is empty if all looks well."""
    losses: NDArray[np.float32]
    """The metric before each step, as (levels, steps) with the coarsest level first."""
    metric: str = "correlation"
    """The metric that was used."""
    contrast: str = "mixed"
    """How the tones were found to relate: "same", "inverted", or "mixed" if that varies."""
    smoothness: float | None = None
    """The smoothness that was used. A matrix alone needs none."""

    @property
    def displacement(self) -> NDArray[np.float32]:
        """(rank, *fixed shape) in pixels, x first: warped[p] = moving[p + displacement[p]]."""
        return self.field.displacement


Initial = ArrayLike | Alignment | Field


def align(
    fixed: ArrayLike,
    moving: ArrayLike,
    *,
    model: Model = Options.model,
    metric: MetricName = Options.metric,
    smoothness: float | None = Options.smoothness,
    steps: int = Options.steps,
    initial: Initial | None = None,
    fixed_mask: ArrayLike | None = None,
    moving_mask: ArrayLike | None = None,
    fixed_affine: ArrayLike | None = None,
    moving_affine: ArrayLike | None = None,
    device: str = "cpu",
    progress: Progress | None = None,
) -> Alignment:
    """Finds the displacement that brings `moving` onto `fixed`.

    Each is (H, W) or (D, H, W), with perhaps a last axis of 1 to 4 channels, of which a second or
    fourth is alpha. A mask has its image's spatial shape, and is 0 where that is to be ignored. An
    affine maps array indices to the world, as nibabel's does.

    `model` is "translation", "rigid", "affine", "fold-free" or "dense". `metric` is "correlation"
    (local), "squares", "information" (mutual) or "self-similarity", and more `smoothness` makes the
    field stiffer; by default both follow from the pair. At most `steps` are taken at each level of
    the pyramid. `progress(done, total)` is called after each, weighed by their pixels.

    `initial` replaces the search for the rough position. It is "identity", a matrix from the fixed
    world to the moving one, or an earlier `Alignment` or `Field`. A model that is only a matrix
    starts from the one nearest to that.
    """
    options = Options(model, metric, smoothness, steps)
    if not (progress is None or callable(progress)):
        raise InputError(f"align: progress must be a function of (done, total); got {progress!r}")
    images = (
        from_array(fixed, "the fixed image", fixed_affine),
        from_array(moving, "the moving image", moving_affine),
    )
    masks = [
        None if mask is None else from_array(mask, f"the mask of {image.name}", rank=image.rank)
        for image, mask in zip(images, (fixed_mask, moving_mask), strict=True)
    ]
    if initial is not None:
        options = starting_from(initial, options, images[0].rank)
    device = pb.zeros((), device=device).device
    with pb.autocast(device, enabled=False):  # Positions need all of float32.
        return Pair(*images, *masks, device=device).align(options, progress)[0]


def starting_from(initial: Initial, options: Options, rank: int) -> Options:
    """The options, with what `align` was given as `initial`, checked."""
    if isinstance(initial, str):
        if initial != "identity":
            raise InputError(
                f"align: initial must be 'identity', a matrix or a result; got {initial!r}"
            )
        return replace(options, initial="identity")
    if isinstance(initial, Alignment):
        initial = initial.field
    if isinstance(initial, Field):
        field = initial
        if not np.isfinite(field.displacement).all():
            raise InputError("the initial field has NaN or infinite values")
        fixed, moving = (side.grid().to_world for side in sides_of(field))
        nearest, miss = affine_part(field.displacement)
        initial = moving @ nearest @ inverse(fixed)
        if miss > _MOST_MATRIX_MISS and TRANSFORMS[options.model].has_field:
            options = replace(options, initial_field=field)
    rows = check_affine(initial, rank, "the initial transform").tolist()
    return replace(options, initial=tuple(map(tuple, rows)))


class Pair:
    """Two images that have been checked, and made ready to align on a device."""

    def __init__(
        self,
        fixed: Image,
        moving: Image,
        fixed_mask: Image | None = None,
        moving_mask: Image | None = None,
        *,
        device: str,
    ) -> None:
        if fixed.rank != moving.rank:
            raise InputError(
                f"{fixed.name} is {fixed.description}, but {moving.name} is {moving.description}; "
                "both must be 2-D, or both 3-D"
            )
        self.fixed, self.moving = fixed.without_palette(), moving.without_palette()
        _check_room(fixed, moving, device, SOLVING_BYTES)
        self.grids = fixed.grid(moving.affine), moving.grid(fixed.affine)
        self.layers = without_shared_border(
            _layer(self.fixed, self.grids[0], fixed_mask, device),
            _layer(self.moving, self.grids[1], moving_mask, device),
        )

    def align(self, options: Options, progress: Progress | None = None) -> tuple[Alignment, Image]:
        """The result, and the warped image with all that its file should say."""
        placed = [image.affine is not None for image in (self.fixed, self.moving)]
        solution = pyramid.solve(
            *self.layers, options, progress, is_scale_known=all(placed), start=self._start(options)
        )
        verdict = quality.judge(solution, options, is_scale_known=all(placed))
        field = between(self.fixed, self.moving, self._displacement(solution))
        solution = replace(solution, field=())
        self.layers[0].make_room()
        warped = warp_image(field, self.moving, device=self.layers[0].device)
        return Alignment(
            field=field,
            warped=warped.pixels,
            matrix=solution.pyramid.motion,
            similarity_before=verdict.before,
            similarity_after=verdict.after,
            folded_share=verdict.folded_share,
            warnings=verdict.warnings,
            losses=solution.losses,
            metric=solution.metric,
            contrast=("inverted", "mixed", "same")[solution.polarity + 1],
            smoothness=solution.smoothness,
        ), warped

    def _start(self, options: Options) -> Vectors:
        """What the initial field adds to the initial matrix, as the solver holds a field."""
        if (field := options.initial_field) is None:
            return ()
        layer, (fixed, moving) = self.layers[0], (side.grid() for side in sides_of(field))
        has_world = self.fixed.affine is not None or self.moving.affine is not None
        if has_world != (field.fixed_affine is not None) or (
            not has_world and fixed.shape != self.fixed.shape
        ):
            raise InputError(
                f"the initial field does not lie on {self.fixed.name}: they must both have a "
                f"geometry, or else one shape; got {fixed.shape} and {self.fixed.shape}"
            )
        grid, device = layer.grid, layer.device
        _check_room(self.fixed, self.moving, device, STARTING_BYTES)
        here = positions_under(grid.onto(fixed)[None, :-1], grid.shape, device)
        there = Mapping(field.displacement, device)(here)
        lengths = transform(np.diag(grid.spacing[::-1] / grid.spacing.min()))
        back = moved(lengths @ moving.onto(grid, inverse(np.array(options.initial))), there)
        return (back - positions_under(lengths[None, :-1], grid.shape, device)).split(1, 1)

    def _displacement(self, solution: pyramid.Solution) -> NDArray[np.float32]:
        """Both stages as one field, between the arrays as they are stored."""
        (fixed, moving), upright = self.grids, Orientation(self.grids[0])
        levels = solution.pyramid
        offset = fixed.onto(moving, levels.motion) - np.eye(fixed.rank + 1)
        along = upright.grid.onto(moving, levels.motion)[:-1, :-1]
        matrix = np.hstack([offset[:-1], along * levels.unit / upright.grid.spacing[::-1]])
        turn = tuple(upright.axes), upright.flipped
        matrices = on_device(matrix[None], self.layers[0].device)
        levels.fixed.make_room()
        return _as_stored(fixed.shape, matrices, levels.cropped(solution.field), turn).numpy()


@compiled
def _as_stored(
    shape: Shape, matrices: pb.Tensor, field: Vectors, turn: tuple[Shape, Shape]
) -> pb.Tensor:
    axes, flipped = turn
    unflipped = (x.flip(flipped) if flipped else x for x in field)
    stored = tuple(x.movedim(tuple(range(-len(axes), 0)), axes) for x in unflipped)
    return positions_of(shape, matrices[..., : len(shape) + 1 + len(field)], stored)[0].contiguous()


def _check_room(fixed: Image, moving: Image, device: str, solving: dict[int, int]) -> None:
    """Running out later would waste the work, and on a CPU the system might kill the process."""
    pixels, others = math.prod(fixed.shape), math.prod(moving.shape)
    preparing = max(pixels, others) * PREPARING_BYTES + 4 * (fixed.pixels.size + moving.pixels.size)
    needs = {"cpu": 4 * fixed.rank * pixels + fixed.pixels.nbytes}
    needs[device] = max(pixels * solving[fixed.rank] + others * 8, preparing)
    for name, need in needs.items():
        if need > _ANY_ROOM and need > (room := _room_on(name)):
            raise InputError(
                f"aligning {moving.name} onto {fixed.name} needs about {need / 1e9:.1f} GB on "
                f"{name}, which has {room / 1e9:.1f} GB free; crop or shrink the images, or use "
                "another device"
            )


def _room_on(device: str) -> float:
    room = pb.available_memory(device)
    return math.inf if room is None else room


def _layer(image: Image, grid: Grid, mask: Image | None, device: str) -> Layer:
    return prepare(image, grid, None if mask is None else kept_by(mask, image), device)


def kept_by(mask: Image, image: Image) -> Array:
    """The pixels of `image` that `mask` keeps. If both lie in the world, their grids may differ."""
    mask = mask.without_palette()
    kept: Array = (np.nan_to_num(mask.colours) != 0).any(-1)
    if mask.has_alpha:
        kept &= mask.channels[..., -1] > 0
    if mask.rank == image.rank and mask.affine is not None and image.affine is not None:
        kept = kept_on(image, mask, kept)
    elif mask.shape != image.shape:
        raise InputError(
            f"{mask.name} must have the shape of {image.name}, {image.shape}; got {mask.shape}"
        )
    if not kept.any():
        raise InputError(f"{mask.name} is 0 all over {image.name}, so it leaves nothing to align")
    return kept
