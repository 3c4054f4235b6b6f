"""The error of `align` under each metric, where the tones of the two images differ."""

import argparse

import numpy as np
from scipy import ndimage
from skimage import data, transform

from benchmarks.align_pairs import brain, moved, moved_brain, picture
from benchmarks.running import report
from pullback.align import align

METRICS = "auto", "correlation", "information", "self-similarity"
PICTURES = "astronaut", "chelsea", "coffee", "rocket"
SIDE = 192
MOTION = {"pixels": 5, "turn": 6, "noise": 2}
TONES = {
    "Folded about the mean": lambda x: np.abs(x - x.mean()),
    "Winding every 44 levels": lambda x: np.cos(x / 7),
    "Cut into shuffled bands": lambda x: ndimage.gaussian_filter(x, 0.7) // 20 * 5 % 12,
    "Only the strength of edges": lambda x: ndimage.gaussian_gradient_magnitude(x, 1),
}


def pairs():
    grey = [moved(picture(name, SIDE)[:, :SIDE], **MOTION) for name in PICTURES]
    for name, tones in TONES.items():
        yield name, [pair._replace(fixed=tones(pair.fixed)) for pair in grey]
    colours = (transform.resize(getattr(data, name)(), (SIDE, SIDE)).T * 255 for name in PICTURES)
    yield "Red and blue", [moved(x[0], **MOTION)._replace(moving=x[2]) for x in colours]
    volume = transform.downscale_local_mean(brain(2)[0], 2)
    pair = moved_brain(volume, pixels=2, turn=6, noise=2)
    inverted = np.where(volume > 40, 300 - volume, volume * 6.5)
    yield "MNI152 at 4 mm, its tissues inverted", [pair._replace(moving=inverted)]


def row(name, some):
    errors = [[x.error(align(*x[:2], metric=y).displacement) for y in METRICS] for x in some]
    return name, *(f"{x:.2f}" for x in np.median(errors, 0))


def main():
    argparse.ArgumentParser("python -m benchmarks.align_metrics", description=__doc__).parse_args()
    columns = "Tones", *(f"`{name}`" for name in METRICS)
    report("align metrics", "Median error, in pixels", columns, (row(*x) for x in pairs()))


if __name__ == "__main__":
    main()
