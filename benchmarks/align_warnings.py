"""How often `align` warns of a right result, and how often of a grossly wrong one.

There are two draws of pairs, and the bounds of the test were tuned on only one. Results are sorted
by their true error, whatever their pair was made to be. Those between the two bounds count as
neither.
"""

import argparse
import collections
import itertools
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from skimage import color, data, transform

from benchmarks.align_pairs import brain, moved, moved_brain, picture
from benchmarks.running import report
from pullback.align import align

RIGHT, WRONG = 1.5, 6.0
"""Bounds on the mean error, in pixels. Volumes have half of each."""
COLUMNS = ("Results", "Count", "Warned")


class Draw(NamedTuple):
    pictures: str
    colours: str
    """Pictures whose channels make pairs."""
    side: int
    seed: int
    gentle: dict
    shrinking: tuple
    """Of the template at 2 mm, along each axis."""


DRAWS = {
    "tuned on": Draw(
        "camera astronaut coins rocket cell chelsea retina moon text",
        "retina hubble_deep_field coffee astronaut",
        192,
        0,
        {"pixels": 3, "turn": 8, "shift": (0.05, -0.04)},
        (2, 2, 2),
    ),
    "fresh": Draw(
        "brick clock coffee grass gravel hubble_deep_field immunohistochemistry "
        "microaneurysms page",
        "chelsea rocket immunohistochemistry colorwheel logo",
        256,
        100,
        {"pixels": 5, "turn": -17, "zoom": 1.08, "shift": (-0.03, 0.09)},
        (2, 3, 2),
    ),
}


def _square(image, side):
    return transform.resize(image[: min(image.shape), : min(image.shape)], (side, side))


def _counted(image, photons, seed):
    """Under shot noise, with so many photons at the brightest."""
    return np.float32(np.random.default_rng(seed).poisson(image.clip(0) * photons / image.max()))


def _channels(draw):
    """Pairs of channels and of stains, which share some structure and no contrast."""
    stains = color.rgb2hed(data.immunohistochemistry())
    yield stains[..., 0], stains[..., 2]
    yield data.immunohistochemistry()[..., 0], stains[..., 2]
    for name in draw.colours.split():
        yield getattr(data, name)()[..., 0], getattr(data, name)()[..., 2]


def picture_cases(draw):
    """Each is a kind, a pair and options. A pair with no truth has no right answer."""
    images = [_square(picture(name), draw.side) for name in draw.pictures.split()]
    for seed, (image, other) in enumerate(itertools.pairwise([*images, images[0]]), draw.seed):
        pair, model = moved(image, seed=seed, **draw.gentle), ("fold-free", "affine")[seed % 2]
        yield "clean", pair, {}
        noisy = (_counted(x, (30, 100, 300)[seed % 3], seed + n) for n, x in enumerate(pair[:2]))
        yield "shot noise", pair._replace(fixed=next(noisy), moving=next(noisy)), {"model": model}
        yield "other tones", pair._replace(fixed=np.abs(pair.fixed - pair.fixed.mean())), {}
        yield "blurred", pair._replace(fixed=ndimage.gaussian_filter(pair.fixed, 2.5)), {}
        yield "unrelated", pair._replace(moving=other, truth=None), {"model": model}
        yield "mirrored", pair._replace(moving=image[:, ::-1], truth=None), {}
        far = moved(image, turn=40 + 20 * (seed % 15), shift=0.1, noise=2, seed=seed)
        yield "bad start", far, {"initial": "identity"}
        turned = moved(image, turn=12, zoom=1.2, noise=2, seed=seed)
        yield "too simple a model", turned, {"model": ("translation", "rigid")[seed % 2]}
    for seed, (first, second) in enumerate(_channels(draw), draw.seed):
        first, second = (_square(x / x.max(), draw.side) * 255 for x in (first, second))
        for model in "fold-free", "affine":
            pair = moved(
                first, seed=seed, **draw.gentle | ({"pixels": 0} if model == "affine" else {})
            )
            yield "channels", pair._replace(moving=second), {"model": model}
        far = moved(first, shift=(0.3, 0.2), turn=60)._replace(moving=second)
        yield "bad start", far, {"initial": "identity"}


def volume_cases(draw):
    volume = transform.downscale_local_mean(brain(2)[0], draw.shrinking)
    inverted = np.where(volume > 40, 300 - volume, volume * 6.5)
    for seed, moving in enumerate((volume, inverted, _counted(volume, 30, draw.seed)), draw.seed):
        for model in "fold-free", "rigid":
            pair = moved_brain(volume, pixels=2 * (model != "rigid"), turn=6, noise=2, seed=seed)
            yield "volume", pair._replace(moving=moving), {"model": model}
        for turn, model in ((0, 180, 0), "fold-free"), ((0, 0, 170), "affine"), (45, "fold-free"):
            pair = moved_brain(volume, turn=turn, noise=2, seed=seed)._replace(moving=moving)
            yield "bad start", pair, {"model": model, "initial": "identity"}
        pair = moved_brain(volume, turn=12, noise=2, seed=seed)._replace(moving=moving)
        yield "too simple a model", pair, {"model": "translation"}


def outcomes(cases):
    """Each case's kind, whether it came out right, wrong or neither, and its warnings."""
    for kind, pair, options in cases:
        result = align(pair.fixed, pair.moving, **options)
        error = np.inf if pair.truth is None else pair.error(result.displacement)
        error *= pair.fixed.ndim - 1
        yield (
            kind,
            "Right" if error < RIGHT else "Wrong" if error > WRONG else "Neither",
            result.warnings,
        )


def rows(name):
    found, draw = collections.defaultdict(list), DRAWS[name]
    for _, verdict, warnings in outcomes(itertools.chain(picture_cases(draw), volume_cases(draw))):
        found[verdict].append(bool(warnings))
    for x in "Right", "Neither", "Wrong":
        yield f"{x}, {name}", str(len(found[x])), str(sum(found[x]))


def main():
    argparse.ArgumentParser("python -m benchmarks.align_warnings", description=__doc__).parse_args()
    report("align warnings", "Warnings", COLUMNS, (row for name in DRAWS for row in rows(name)))


if __name__ == "__main__":
    main()
