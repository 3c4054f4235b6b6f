"""Holding a series still, against a reference that is made from the series itself."""

import dataclasses
import itertools
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from pullback.align.content import fill_for
from pullback.align.errors import InputError
from pullback.align.geometry import Array
from pullback.align.images import Image
from pullback.align.io import formats, results
from pullback.align.io.formats import Series
from pullback.align.io.staging import prepare_folder
from pullback.align.jobs.pair import Progress, Settings
from pullback.align.jobs.series import Corrected, is_blank, result_names, write_corrected
from pullback.align.registration import kept_by
from pullback.align.resampling import positions_under, resample
from pullback.align.tracking import Masks, Tracker, field_of_view

BATCH_PIXELS = {"cpu": 1 << 20, "cuda": 3 << 22, "webgpu": 1 << 21}
"""Enough to keep each kind of device busy. A batch's size never depends on its memory or load.

WebGPU promises buffers of only 128 MiB, and a volume's step holds 9 floats for each pixel in one.
"""
MOST_BATCH_FRAMES = 64
REFERENCE_FRAMES = 16, 128
"""An eighth of the frames make the reference, but no fewer or more than these."""
CLEAN = 0.7
"""Frames that match one of their number by less are noisy, and are averaged a second time."""

_T = TypeVar("_T")


def stabilise(
    series: Series, frame: int | None, out: Path, settings: Settings, progress: Progress
) -> dict[str, Any]:
    """Onto that `frame`, or else onto a mean of frames. It gives the summary."""
    if series.count < 2:
        raise InputError(
            f"{series.name} has no axis of time: its axes are {series.outline.axes}. If one of "
            "them is time, say so with --axes, as in TYX"
        )
    if frame is not None and frame >= series.count:
        raise InputError(f"--reference is {frame}, but the last frame is {series.count - 1}")
    settings.check_channel(series.outline)
    mask = settings.mask(settings.fixed_mask, series.outline)
    count = min(int(np.clip(series.count // 8, *REFERENCE_FRAMES)), series.count)
    chosen = np.linspace(0, series.count - 1, count).round().astype(int).tolist()
    first = _first_shown(series, chosen, settings)
    middle = sorted(chosen, key=lambda index: abs(index - series.count // 2))
    reference = _first_shown(series, middle if frame is None else [frame], settings)
    last = _first_shown(series, chosen[::-1], settings)
    view = field_of_view(
        first.channel(settings.channel), last.channel(settings.channel), settings.device
    )
    masks = Masks(None if mask is None else kept_by(mask, series.outline), view)
    names = result_names("stabilised", series, settings)
    names.insert(1, results.image_name("reference", first.as_mean()))
    inputs = settings.inputs(series.outline)
    prepare_folder(out, names, force=settings.force, inputs=inputs)
    if frame is None:
        reference = _mean_frame(series, chosen, reference, masks, settings)
    frames = _corrected(reference, masks, series.frames(), series.count, settings)
    facts: dict[str, object] = {"fixed": names[1], "reference_frame": frame}
    with results.replacing(out, inputs, force=settings.force) as aside:
        formats.write_image(reference.as_mean(), aside / names[1])
        return write_corrected(reference, series, frames, aside, names, settings, progress, facts)


def _first_shown(series: Series, indices: list[int], settings: Settings) -> Image:
    for frame in series.frames(indices):
        if not is_blank(frame.channel(settings.channel)):
            return frame.without_palette()
    raise InputError(f"{series.name} is constant where its reference would come from")


def _mean_frame(
    series: Series, chosen: list[int], reference: Image, masks: Masks, settings: Settings
) -> Image:
    """Of the chosen frames, once they are aligned to one of them."""
    background = fill_for(reference, None)
    for _ in range(2):
        floats = (_as_floats(frame) for frame in series.frames(chosen))
        (total, weight), similarities = np.zeros((2, *reference.channels.shape)), []
        for frame in _corrected(reference, masks, floats, len(chosen), settings, fill=np.nan):
            if not frame.warning:
                is_known = np.isfinite(frame.image.channels)
                total += np.where(is_known, frame.image.channels, 0)
                weight += is_known
                similarities.append(frame.similarity)
        mean = np.where(weight, total / np.maximum(weight, 1), background).astype(np.float32)
        reference = reference.lying_as(reference, mean)
        if np.median(similarities) > CLEAN:
            break
    return reference


def _as_floats(image: Image) -> Image:
    image = image.without_palette()
    return dataclasses.replace(image, pixels=image.pixels.astype(np.float32))


def _corrected(
    reference: Image,
    masks: Masks,
    frames: Iterable[Image],
    count: int,
    settings: Settings,
    fill: float | None = None,
) -> Iterator[Corrected]:
    """Batches are read, tracked, resampled and written side by side, each stage on a thread."""
    device, grid = settings.device, reference.grid()
    most = BATCH_PIXELS[device.partition(":")[0]] // grid.pixels
    batches = -(-count // int(np.clip(most, 1, MOST_BATCH_FRAMES)))
    tracker = Tracker(reference.channel(settings.channel), masks, settings.options, device)
    still = np.eye(reference.rank, reference.rank + 1)[None]
    read = _ahead(_batches(frames, -(-count // batches), settings))
    tracked = _ahead((images, pixels, tracker(leading)) for images, pixels, leading in read)

    def moved() -> Iterator[list[Corrected]]:
        values = None
        for images, pixels, tracks in tracked:
            dense = [None] * len(pixels)
            if tracks.displacements is None:
                positions = positions_under(tracks.matrices[:, :-1], reference.shape, device)
            else:
                positions = positions_under(still, reference.shape, device) + tracks.displacements
                dense = list(tracks.displacements.numpy())
            if values is None:
                values = _fill(reference, images[0], fill)
            warped = resample(pixels, positions, settings.interpolation, values)
            matrices = grid.to_world @ tracks.matrices @ grid.from_world
            found = zip(images, warped, matrices, dense, tracks.similarities, tracks.warnings)  # noqa: B905
            yield [Corrected(image.lying_as(image, x), *rest) for image, x, *rest in found]

    return itertools.chain.from_iterable(_ahead(moved()))


def _fill(reference: Image, frame: Image, fill: float | None) -> Array:
    """The reference's background, since the first frame may be blank."""
    if fill is not None:
        return fill_for(frame, fill)
    values = fill_for(reference, None)
    return (values if frame.pixels.dtype.kind == "f" else values.round()).astype(frame.pixels.dtype)


def _batches(
    frames: Iterable[Image], size: int, settings: Settings
) -> Iterator[tuple[list[Image], Array, Array]]:
    """Frames, their pixels and those to align by. The last is padded, so all share one program."""
    frames = iter(frames)
    while images := [frame.without_palette() for frame in itertools.islice(frames, size)]:
        padded = images + images[-1:] * (size - len(images))
        pixels = leading = np.stack([image.channels for image in padded])
        if settings.channel is not None:
            leading = np.stack([image.channel(settings.channel).channels for image in padded])
        yield images, pixels, leading


def _ahead(items: Iterator[_T]) -> Generator[_T, None, None]:
    """Makes each item on another thread, while the one before it is in use."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item
