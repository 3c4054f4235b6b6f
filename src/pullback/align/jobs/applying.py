"""Using transforms: on images, series and points, and as files for other tools."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pullback.align.content import looks_like_labels
from pullback.align.errors import InputError
from pullback.align.field import Field, Warp, made_ready, mapped_points, sides_of, transformed
from pullback.align.geometry import inverse
from pullback.align.images import Image
from pullback.align.io import formats, motions, points, transforms
from pullback.align.io.formats import Reading, Series
from pullback.align.io.staging import prepare_folder, staged
from pullback.align.resampling import Interpolation

Note = Callable[[str], None]


@dataclass(frozen=True)
class Chain:
    """Transforms in the order in which they act on an image, and what to do with them."""

    paths: Sequence[Path]
    is_inverse: bool = False
    like: Path | None = None
    """The image on whose pixels the result lies."""
    reading: Reading = dataclasses.field(default_factory=Reading)
    device: str = "cpu"
    force: bool = False

    def target(self, rank: int | None = None) -> Image | None:
        how = dataclasses.replace(self.reading, is_hint=True, rank=rank)
        return None if self.like is None else formats.open_series(self.like, how).outline

    def field(self, source: Image | None = None, target: Image | None = None) -> Field:
        """All as one, not yet inverted. ITK's transforms take their grids from the two images."""
        fixed, moving = (source, target) if self.is_inverse else (target, source)
        *earlier, last = self.paths
        field = None
        for path, grid in [*((path, None) for path in earlier), (last, fixed)]:
            if motions.open_fields(path):
                raise InputError(f"{path} holds a field for each frame, so it warps only a series")
            link = transforms.read_transform(path, grid, moving)
            field = link if field is None else field.then(link, device=self.device)
            moving = sides_of(field)[0]
        assert field is not None
        return field

    def output(self, out: Path | None, source: Path, suffix: str) -> Path:
        """The file to write. By default it is named after the source, and is beside the field."""
        if out is None or os.path.isdir(
            out
        ):  # Unlike Path's, it does not raise if it may not look.
            beside = self.paths[-1]
            folder = out or (beside if os.path.isdir(beside) else beside.parent)
            return folder / f"{formats.stem_of(source)}_warped{suffix}"
        return out

    def write(self, out: Path, writer: Callable[[Path], None], *sources: Path) -> None:
        inputs = [*self.paths, self.like, *sources]
        prepare_folder(out.parent, [out.name], force=self.force, inputs=inputs)
        with staged(out.parent, force=self.force) as aside:
            writer(aside / out.name)


def apply_to_image(
    chain: Chain,
    path: Path,
    out: Path | None,
    interpolation: Interpolation | None,
    fill: float | None,
    note: Note,
    progress: Callable[[int, int], None],
) -> Path:
    """Frames are read, warped and written in turn. It gives the file that it wrote."""
    series, like, fields = _opened(chain, path, note)
    frames = series.frames()
    first = next(frames)
    out = chain.output(out, path, formats.SUFFIXES[first.format][0])
    if interpolation is None and looks_like_labels(first):
        note(f"{path} looks like labels, so none are blended; --interpolation linear would blend")
        interpolation = "labels"
    way = interpolation or "linear"
    ready, values = made_ready(first, way, fill)
    formats.check_fits(ready, series.count, out)
    warps = (Warp(x, first, chain.device, like, backwards=chain.is_inverse) for x in fields)
    start = next(warps)
    if not start.reaches(first):
        note(f"the result is blank: does {path} lie as the field's image did?")

    def warped() -> Iterator[Image]:
        warp = start
        for number, frame in enumerate(itertools.chain([first], frames), 1):
            frame = frame if way == "labels" else frame.without_palette()
            yield dataclasses.replace(warp(frame, way, values), storage=ready.storage)
            progress(number, series.count)
            warp = next(warps, warp)

    chain.write(out, lambda to: formats.write_series(warped(), series.count, to), path)
    return out


def _opened(chain: Chain, path: Path, note: Note) -> tuple[Series, Image | None, Iterable[Field]]:
    """The image, the grid to put it on, and its one field or that of each frame."""
    by_frame, field = motions.open_fields(chain.paths[0]), None
    if by_frame is None and not any(map(transforms.is_itks, chain.paths)):
        field = chain.field()  # Ours know their rank, which may settle the image's axes.
    rank = None if field is None else len(field.moving_shape)
    series = formats.open_series(
        path, dataclasses.replace(chain.reading, rank=rank, is_series=True)
    )
    like = chain.target(series.outline.rank)
    if by_frame is None:
        field = field or chain.field(series.outline, like)
        _note_folds(chain, field, note)
        return series, like, [field]
    if by_frame.count != series.count:
        raise InputError(
            f"{chain.paths[0]} holds the motion of {by_frame.count} frames, "
            f"but {path} has {series.count}"
        )
    fields = by_frame.fields(chain.device)
    if len(chain.paths) > 1:
        rest = dataclasses.replace(chain, paths=chain.paths[1:]).field(None, like)
        fields = (each.then(rest, device=chain.device) for each in fields)
    return series, like, fields


def _note_folds(chain: Chain, field: Field, note: Note) -> None:
    if chain.is_inverse and (share := (field.jacobian(device=chain.device) <= 0).mean()):
        note(f"the field folds at {share:.2%} of its pixels, where it has no true inverse")


def apply_to_points(
    chain: Chain, path: Path, out: Path | None, coordinates: points.Coordinates | None, note: Note
) -> Path:
    """Points move as their image does: from the moving one to the fixed one, unless inverted."""
    like = chain.target()
    field = chain.field(None, like)
    end, start = sides_of(field)[:: -1 if chain.is_inverse else 1]
    table = points.read_points(path, start.rank)
    coordinates = coordinates or table.coordinates or "world"
    given = transformed(points.to_world(start, coordinates), table.points)
    if not any(map(transforms.is_itks, chain.paths)):
        share = points.share_inside(start, given)
        advice = "--coordinates says what they measure, and --inverse which image they are on"
        if share == 0:
            raise InputError(f"no point of {path} lies in {start.name}; {advice}")
        if share < 0.9:
            note(f"{1 - share:.0%} of the points lie outside {start.name}; {advice}")
    found = mapped_points(field, given, backwards=not chain.is_inverse)
    found = transformed(inverse(points.to_world(end, coordinates)), found)
    out = chain.output(out, path, path.suffix)
    chain.write(out, lambda to: points.write_points(table, found, to), path)
    return out


def convert(chain: Chain, out: Path, note: Note) -> None:
    transforms.check_name(out)
    field = _whole(chain, note)
    chain.write(out, lambda to: transforms.write_transform(field, to, chain.device))


def write_jacobian(chain: Chain, out: Path, note: Note, *, is_log: bool) -> tuple[float, float]:
    """It gives the least and the greatest determinant."""
    field = _whole(chain, note)
    values, place = field.jacobian(device=chain.device), sides_of(field)[0]
    with np.errstate(divide="ignore", invalid="ignore"):
        image = dataclasses.replace(place, pixels=np.log(values) if is_log else values)
    image = dataclasses.replace(image, format="nifti" if place.header else "tiff")
    formats.check_fits(image, 1, out)
    chain.write(out, lambda to: formats.write_image(image, to))
    return float(values.min()), float(values.max())


def _whole(chain: Chain, note: Note) -> Field:
    field = chain.field(None, chain.target())
    _note_folds(chain, field, note)
    return field.inverse(device=chain.device) if chain.is_inverse else field
