"""The mean of many images, in their mean shape.

Each round aligns all onto the mean so far and averages them. It then undoes the mean of their
fields, so that no one image's shape stays in it, and least of all that of the first.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import pullback as pb
from pullback.align.content import fill_for
from pullback.align.errors import InputError
from pullback.align.field import Warp, between, sides_of, transformed, vectors_between
from pullback.align.geometry import Array, nearest_rotation, transform
from pullback.align.images import Image
from pullback.align.io import formats, results
from pullback.align.io.staging import SUMMARY, prepare_folder, staged
from pullback.align.jobs import cohort, workers
from pullback.align.jobs.pair import Progress, Settings, paired
from pullback.align.resampling import positions_under, times

ROUNDS = 4


@dataclass(frozen=True)
class _Share:
    """What one image adds to the mean. Shares are summed, so memory does not grow with them."""

    values: Array
    """(*spatial, channels), with a mean of 0 and a variance of 1, and 0 where it does not reach."""
    reach: Array
    tones: Array
    """Each channel's mean and deviation."""
    shape: Array
    """The displacement in the world, less its rigid part."""
    pose: Array
    """That part: the turn, and the shift from the middle of the image's own grid."""
    count: int = 1

    def __add__(self, other: "_Share") -> "_Share":
        names = (field.name for field in dataclasses.fields(self))
        return _Share(*(getattr(self, name) + getattr(other, name) for name in names))


def build_template(
    paths: Sequence[Path],
    out: Path,
    settings: Settings,
    rounds: int,
    spread: workers.Map,
    progress: Progress,
    note: Callable[[str], None],
) -> tuple[Path, list[cohort.Row]]:
    """The template's file, and the rows of the cohort that is then aligned onto it."""
    cohort.folder_names(paths)
    start, digests = _first_readable(paths, settings)
    mark, earlier = cohort.fingerprint(settings, str(rounds), *digests), results.read_summary(out)
    done = earlier["rounds"] if earlier.get("fingerprint") == mark else 0
    file = out / results.image_name("template", start.image().as_mean())
    names = [file.name, cohort.TABLE, SUMMARY]
    prepare_folder(out, names, force=settings.force or done > 0, inputs=paths)
    done, total = done * file.exists(), (rounds + 1) * len(paths)
    how = formats.Reading(settings.reading.megapixels, rank=start.image().rank)

    def advance(count: int, _: int) -> None:
        progress(done * len(paths) + count, total)

    facts: dict[str, object] = {"files": names, "fingerprint": mark, "template": file.name}
    while done < rounds:
        fixed, options = cohort.reference(file, how) if done else start, settings.options
        if settings.has_field and done == 0 and rounds > 1:  # Or all would take the first's detail.
            options = dataclasses.replace(options, model="affine")
        work = functools.partial(_share, fixed, dataclasses.replace(settings, options=options))
        mean = _mean(
            fixed.image(), _summed(paths, spread(work, paths), advance, note), settings.device
        )
        done += 1
        with staged(out, force=True) as aside:
            formats.write_image(mean, aside / file.name)
            results.write_summary(facts | {"rounds": done}, aside / SUMMARY)
    fixed, facts = cohort.reference(file, how), facts | {"rounds": done}
    return file, cohort.align_cohort(fixed, paths, out, settings, spread, advance, note, **facts)


def _summed(
    paths: Sequence[Path],
    shares: Iterable[_Share | str],
    progress: Progress,
    note: Callable[[str], None],
) -> _Share:
    """In the order of the paths, so that the bits do not depend on who finished first."""
    total = None
    for count, (path, share) in enumerate(zip(paths, shares, strict=True), 1):
        if isinstance(share, str):
            note(f"{path} is left out of this round: {share}")
        else:
            total = share if total is None else total + share
        progress(count, len(paths))
    if total is None or total.count < 2:
        raise InputError("a template needs at least two images that can be aligned")
    return total


def _first_readable(
    paths: Sequence[Path], settings: Settings
) -> tuple[cohort.Reference, list[str]]:
    """The image that gives the template its grid, and the digests of all that can be opened."""
    start, digests, errors = None, [], []
    for path in paths:
        try:
            found = cohort.reference(path, settings.reading)
            digests.append(found.digest)
            if start is None and found.image():
                start = found
        except pb.PullbackError as error:
            errors.append(error)
    if start is None:
        raise errors[0]
    return start, digests


def _share(fixed: cohort.Reference, settings: Settings, path: Path) -> _Share | str:
    """Or else why the image cannot be used."""
    settings = dataclasses.replace(settings, device=workers.own(settings.device))
    try:
        template = fixed.image().without_palette()
        image = formats.read_image(path, settings.beside(template)).without_palette()
        if image.rank == template.rank and image.colours.shape[-1] != template.colours.shape[-1]:
            raise InputError(f"its channels are not the {template.colours.shape[-1]} of the first")
        result = paired(template, image, (None, None), settings).align(settings.options)[0]
    except (pb.PullbackError, MemoryError) as error:
        return str(error)
    warp = Warp(result.field, image, settings.device)
    floats = dataclasses.replace(image, pixels=image.channels.astype(np.float32))
    warped = warp(floats, "linear", np.full(floats.pixels.shape[-1], np.nan))
    reach = np.asarray(np.isfinite(warped.channels).all(-1, keepdims=True))
    if image.has_alpha:
        reach &= warped.channels[..., -1:] > np.nanmax(floats.channels[..., -1]) / 2
    if not reach.any():
        return "it does not overlap the others"
    shown = warped.colours[reach[..., 0]]
    tones = np.array([shown.mean(0, np.float64), shown.std(0, np.float64) + 1e-30])
    values = np.where(reach, (warped.colours - tones[0]) / tones[1], 0).astype(np.float32)
    here, there = (side.grid() for side in sides_of(result.field))
    turn = nearest_rotation(result.matrix[:-1, :-1])
    middle = transformed(result.matrix, here.centre)
    unposed = transform(turn.T, here.centre - turn.T @ middle) @ there.to_world
    shape = vectors_between(result.field, here.to_world, unposed, settings.device).numpy()
    return _Share(
        values, reach.astype(np.float32), tones, shape, transform(turn, middle - there.centre)
    )


def _mean(last: Image, shares: _Share, device: str) -> Image:
    last = last.as_mean()
    mean, deviation = shares.tones / shares.count
    values = shares.values / np.maximum(shares.reach, 1) * deviation + mean
    values = np.where(shares.reach > 0, values, fill_for(last, None)).astype(np.float32)
    grid, pose = last.grid(), shares.pose / shares.count
    turn = nearest_rotation(pose[:-1, :-1])
    back = grid.from_world @ transform(turn, pose[:-1, -1] + grid.centre - turn @ grid.centre)
    still = (back @ grid.to_world - np.eye(grid.rank + 1))[None, :-1]
    shape = pb.tensor(shares.shape[None] / shares.count, device=device)
    displacement = times(back[:-1, :-1], shape) + positions_under(still, grid.shape, device)
    image = last.lying_as(last, values)
    warp = Warp(between(last, last, displacement[0].numpy()), image, device, backwards=True)
    pixels = warp(image, "cubic", fill_for(image, None)).pixels
    pixels = pixels.clip(np.nanmin(image.pixels), np.nanmax(image.pixels))
    if last.pixels.dtype.kind != "f":
        pixels = pixels.round().clip(0, np.iinfo(last.pixels.dtype).max)
    return dataclasses.replace(last, pixels=pixels.astype(last.pixels.dtype))
