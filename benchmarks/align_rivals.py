"""The error and time of `align` beside OpenCV's DIS, scikit-image's TV-L1 and SimpleITK's demons.

OpenCV is not among the project's dependencies: `pip install opencv-python-headless`.
"""

import argparse
import functools
import time

import numpy as np
import SimpleITK
from skimage import color, registration

import pullback as pb
from benchmarks.align_pairs import GAIN, OFFSET, brain, motorcycle, moved, moved_brain, picture
from benchmarks.running import report
from pullback.align import align

try:
    import cv2
except ModuleNotFoundError:
    raise SystemExit("this comparison needs OpenCV: pip install opencv-python-headless") from None

PAIRS = {
    "Motorcycle": motorcycle,
    "`camera`, 12 px warp": lambda: moved(picture("camera"), pixels=12),
    "`coffee`, 12 px warp, noise": lambda: moved(picture("coffee"), pixels=12, noise=5, seed=1),
    "`chelsea`, 30° turn": lambda: moved(picture("chelsea"), pixels=6, turn=30, seed=2),
    "MNI152, 2 mm, 12 voxel warp": lambda: moved_brain(brain(2)[0], pixels=12),
}


def evened(fixed, moving):
    """Grey from 0 to 1, with the change of brightness undone, since the others assume none."""
    if fixed.shape[-1] == 3:
        return [color.rgb2gray(x).astype(np.float32) for x in (fixed, moving)]
    return [np.float32(x / 255).clip(0, 1) for x in ((fixed - OFFSET) / GAIN, moving)]


def ours(fixed, moving):
    return align(fixed, moving).displacement


def dis(fixed, moving):
    """The best preset, taken on to full resolution, which is more accurate still."""
    if fixed.ndim == 3:
        return None
    finder = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    finder.setFinestScale(0)
    flow = finder.calc(*((255 * x + 0.5).astype(np.uint8, "C") for x in (fixed, moving)), None)
    return np.moveaxis(flow, -1, 0)


def tv_l1(fixed, moving):
    """These are slower than its defaults, and more accurate on each of the 2-D pairs."""
    options = {"attachment": 40, "num_warp": 10, "prefilter": True}
    return registration.optical_flow_tvl1(fixed, moving, **options)[::-1]


def demons(fixed, moving, sigma):
    """Fast symmetric forces, with 50 iterations at each halving down to a side of 12."""
    itk, field = SimpleITK, None
    pair = [itk.GetImageFromArray(255 * x) for x in (fixed, moving)]
    for level in range(int(np.log2(min(fixed.shape) / 12)), -1, -1):
        shrunk = [itk.BinShrink(x, [2**level] * fixed.ndim) for x in pair]
        finder = itk.FastSymmetricForcesDemonsRegistrationFilter()
        finder.SetNumberOfIterations(50)
        finder.SetStandardDeviations(sigma)
        if field is None:
            field = finder.Execute(*shrunk)
        else:
            start = itk.Resample(field, shrunk[0], useNearestNeighborExtrapolator=True)
            field = finder.Execute(*shrunk, start)
    return np.moveaxis(itk.GetArrayFromImage(field), -1, 0)


RIVALS = {
    "DIS": [dis],
    "TV-L1": [tv_l1],
    "Demons": [functools.partial(demons, sigma=sigma) for sigma in (1.0, 2.0, 3.5)],
}
"""Where one has several settings, the most accurate on each pair is shown."""


def cell(pair, methods, images):
    outcomes = []
    for method in methods:
        seconds = []
        while len(seconds) < 3 and sum(seconds) < 4:
            start = time.perf_counter()
            field = method(*images)
            seconds.append(time.perf_counter() - start)
        if field is None:
            return "2-D only"
        outcomes.append((pair.error(field), min(seconds)))
    return "{:.2f} px, {:.2f} s".format(*min(outcomes))


def row(name):
    pair = PAIRS[name]()
    plain = evened(pair.fixed, pair.moving)
    theirs = (cell(pair, methods, plain) for methods in RIVALS.values())
    return name, cell(pair, [ours], pair[:2]), *theirs


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.align_rivals", description=__doc__)
    parser.add_argument("--only", default="", help="a part of the pairs' names")
    only = parser.parse_args().only
    cv2.setNumThreads(pb.get_num_threads())
    SimpleITK.ProcessObject.SetGlobalDefaultNumberOfThreads(pb.get_num_threads())
    names = [name for name in PAIRS if only in name]
    report("align rivals", "Mean error and time", ("Pair", "pullback", *RIVALS), map(row, names))


if __name__ == "__main__":
    main()
