"""What each format's reader gives, and how that becomes frames: axes, size and geometry."""

import functools
import math
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from pullback.align.errors import InputError, reading
from pullback.align.geometry import Array, Matrix, Shape
from pullback.align.images import Image

MEGAPIXELS = 100.0
LETTERS = "TZYXCS"
"""Time, depth, rows, columns, channels, and the samples of a colour."""

Arrays = Generator[Array, None, None]
Reader = Callable[[int | None, Iterable[int]], Arrays]
"""Given the axis of time and indices along it, it gives those frames. Given None, the whole."""


@dataclass(frozen=True)
class Reading:
    """What the user, or the job, says about how to read a file."""

    megapixels: float = MEGAPIXELS
    axes: str | None = None
    """Letters for the file's axes, in place of its own."""
    is_hint: bool = False
    """Whether `axes` were meant for another file, and may not suit this one."""
    level: int = 0
    """Of a pyramid, from the finest."""
    part: int | None = None
    """Of a file or folder that holds several images."""
    rank: int | None = None
    """How many spatial axes the job needs, if it knows."""
    is_series: bool = False
    """Whether an axis that has no name, and is not needed for `rank`, runs over frames."""

    def __post_init__(self) -> None:
        if self.axes is not None:
            object.__setattr__(self, "axes", axes := self.axes.upper())
            if len(set(axes)) < len(axes) or not {"X", "Y"} <= set(axes) <= set(LETTERS):
                raise InputError(
                    f"axes must be letters of {LETTERS}, each at most once, with X and Y among "
                    f"them; got {axes!r}"
                )

    def check_size(self, shape: Sequence[int], channels: int, advice: str = "shrink it") -> None:
        """Up to four channels count as one pixel."""
        size = math.prod(map(int, shape)) * max(channels / 4, 1) / 1e6
        if size > self.megapixels:
            raise ValueError(
                f"its {' × '.join(map(str, shape))} pixels"
                f"{f' of {channels} channels' if channels > 4 else ''} come to {size:.6g} "
                f"megapixels, past the limit of {self.megapixels:g}; {advice}, or raise "
                "--max-megapixels"
            )

    def pick(self, names: Sequence[str], kind: str) -> int:
        """Which of a file's images is meant."""
        if len(names) == 1:
            return 0
        if self.part is not None and self.part < len(names):
            return self.part
        listed = "; ".join(f"{index}: {name}" for index, name in enumerate(names[:12]))
        more = "; …" if len(names) > 12 else ""
        raise ValueError(f"it holds {len(names)} {kind} ({listed}{more}); pick one with --part N")


@dataclass(frozen=True)
class Stored:
    """A file, as its header describes it. Nothing has been decoded."""

    axes: str
    """Any letter but `LETTERS` is an axis whose meaning the file does not give."""
    shape: Shape
    read: Reader
    affine: Matrix | None = None
    """4×4, from indices along X, Y and Z to the world."""
    facts: dict[str, Any] = field(default_factory=dict)
    """Keywords of `Image`."""
    is_streamed: bool = True
    """False if one frame cannot be read without the others."""
    advice: str = "shrink it"
    """What to do if it is too large."""


def all_at_once(load: Callable[[], Array]) -> Reader:
    """The reader for a library that gives only the whole array."""
    load = functools.cache(load)

    def read(time: int | None, indices: Iterable[int]) -> Arrays:
        for index in indices:
            yield load() if time is None else load().take(index, time)

    return read


def with_axes(stored: Stored, how: Reading) -> Stored:
    """With a meaning for every axis: the user's, the file's, or the only one that the job has."""
    own, given = stored.axes, how.axes
    unnamed = [letter for letter in own if letter not in LETTERS]
    if given is not None and given != own:
        # A plain TIFF may have been written from any array, so even its rows are in doubt.
        is_free = bool(unnamed) and stored.affine is None
        fits = len(given) == len(own) and (
            is_free or all(given.find(x) == own.find(x) for x in "XY")
        )
        if fits and (unnamed or not (how.is_hint and "T" in given)):
            is_colour = "S" in given and stored.shape[given.index("S")] in (3, 4)
            has_alpha = is_colour and stored.shape[given.index("S")] == 4
            facts = stored.facts | {"is_rgb": is_colour, "has_alpha": has_alpha}
            is_kept = given.find("S") == own.find("S")
            return replace(stored, axes=given, facts=stored.facts if is_kept else facts)
        if not how.is_hint:
            raise ValueError(f"--axes {given} does not fit its axes, which are {_sizes(stored)}")
    needed = "Z" * (how.rank == 3 and "Z" not in own) + "T" * (how.is_series and "T" not in own)
    if len(unnamed) == 1 and needed:
        own = own.replace(unnamed.pop(), needed[0])
    if unnamed or len(set(own)) < len(own):
        raise ValueError(
            f"it does not say what all of its axes are ({_sizes(stored)}); name them in that "
            "order with --axes, as in ZYX for depth, TYX for time or CYX for channels"
        )
    return replace(stored, axes=own)


def _sizes(stored: Stored) -> str:
    names = (letter if letter in LETTERS else "?" for letter in stored.axes)
    return ", ".join(f"{name} = {size}" for name, size in zip(names, stored.shape, strict=True))


class Series:
    """The frames of a file, which are read when they are needed. A plain image is one frame."""

    def __init__(self, path: Path, stored: Stored, how: Reading) -> None:
        self.path, self._stored = path, stored
        sizes = dict(zip(stored.axes, stored.shape, strict=True))
        if not {"X", "Y"} <= set(sizes):
            raise ValueError(f"it is not an image: its axes are {_sizes(stored)}")
        self.count: int = sizes.get("T", 1)
        spatial = [letter for letter in stored.axes if letter in "ZYX"]
        flat = [letter for letter in spatial if sizes[letter] == 1]
        if len(spatial) == 3 and flat:  # A volume of one slice is a 2-D image.
            spatial.remove("Z" if "Z" in flat else flat[-1])
        shape = [sizes[letter] for letter in spatial]
        channels = sizes.get("C", 1) * sizes.get("S", 1)
        how.check_size(shape if stored.is_streamed else [*shape, *[self.count] * (self.count > 1)],
                       channels, stored.advice)  # fmt: skip
        if self.count == 0:
            raise ValueError("it has no frames")
        letters = stored.axes.replace("T", "")
        self._moves = [letters.index(x) for x in (*spatial, "C", "S") if x in letters]
        facts = dict(stored.facts)
        if "C" in sizes:
            facts["is_rgb"] = facts["has_alpha"] = False
        self.outline = Image(
            str(path),
            np.broadcast_to(False, (*shape, *[channels] * (channels > 1))),
            len(shape),
            None if stored.affine is None else in_plane(stored.affine, spatial),
            axes=stored.axes,
            **facts,
        )
        """All about a frame but its pixels and their dtype."""

    @property
    def name(self) -> str:
        return self.outline.name

    def frames(self, indices: Iterable[int] | None = None) -> Generator[Image, None, None]:
        time = self._stored.axes.index("T") if "T" in self._stored.axes else None
        with reading(self.path):
            for array in self._stored.read(time, range(self.count) if indices is None else indices):
                pixels = np.moveaxis(array, self._moves, range(len(self._moves)))
                pixels = pixels.astype(pixels.dtype.newbyteorder("="), copy=False)
                yield replace(self.outline, pixels=pixels.reshape(self.outline.pixels.shape))

    def frame(self, index: int) -> Image:
        [image] = self.frames([index])
        return image

    def image(self) -> Image:
        """The only frame."""
        if self.count > 1:
            raise InputError(
                f"{self.name} is a series of {self.count} frames ({_sizes(self._stored)}), where "
                "one image is needed; `pullback stabilise` makes a reference from a series, and "
                "--axes says that an axis is not time"
            )
        return self.frame(0)


def in_plane(affine: Matrix, letters: Sequence[str]) -> Matrix:
    """The affine for these axes. A slice lies in the plane of the world's two nearest axes."""
    axes, world = ["XYZ".index(letter) for letter in letters], [0, 1, 2]
    if len(axes) == 2:
        world.pop(int(np.abs(np.cross(*affine[:3, axes].T)).argmax()))
    return affine[np.ix_([*world, 3], [*axes, 3])]


def as_stored(image: Image, axes: str) -> Array:
    """A frame of a picture or a stack, with the axes `axes`."""
    own = "ZYX"[-image.rank :]
    if len(set(image.axes) & set("ZYX")) == image.rank and image.format == "npy":
        own = "".join(letter for letter in image.axes if letter in "ZYX")
    channel = [letter for letter in axes if letter in "CS"]
    pixels = image.channels if channel else image.channels[..., 0]
    return pixels.transpose([(own + "".join(channel)).index(letter) for letter in axes])


def own_axes(image: Image) -> str:
    """The axes that the frame had in its TIFF or `.npy` file, or else those of its pixels."""
    count, own = image.channels.shape[-1], image.axes.replace("T", "")
    if image.format in ("tiff", "npy") and len(own) == image.rank + (count > 1):
        return own
    channel = "S" if image.is_rgb or image.has_alpha else "C" * (count > 1)
    return "ZYX"[-image.rank :] + channel
