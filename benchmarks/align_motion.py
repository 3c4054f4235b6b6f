"""How often `align` recovers large motion, and whether it warns when it does not."""

import argparse

import numpy as np
from skimage import transform

from benchmarks.align_pairs import brain, moved, moved_brain, picture
from benchmarks.running import report
from pullback.align import align

TUNED_ON = ("camera", "astronaut", "brick", "coins", "gravel", "moon", "rocket")
OTHERS = ("cell", "chelsea", "clock", "coffee", "grass", "hubble_deep_field")
OTHERS += ("immunohistochemistry", "microaneurysms", "page", "retina", "text")
MOTIONS = {
    "20% shift": {"shift": (0.2, -0.2)},
    "30° turn": {"turn": 30},
    "1.3× in": {"zoom": 1 / 1.3},
    "1.3× out": {"zoom": 1.3},
    "all, in": {"shift": (-0.2, 0.2), "turn": -30, "zoom": 1 / 1.3, "pixels": 6},
    "all, out": {"shift": (0.2, 0.2), "turn": 30, "zoom": 1.3, "pixels": 6},
    "135° turn": {"shift": (0.1, -0.15), "turn": 135, "pixels": 6},
}
OUTSIDES = ("constant", "nearest", "mirror")
GROUPS = {
    f"{len(TUNED_ON)} pictures that it was tuned on": TUNED_ON,
    f"{len(OTHERS)} other pictures": OTHERS,
    "MNI152 at 4 mm": ("MNI152 at 4 mm",),
}
SUMMARY_COLUMNS = ("Images", "Pairs", "Within 1 pixel", "Median error", "Worst")


def outcome(pair):
    result = align(pair.fixed, pair.moving)
    is_warned = any("poor" in warning for warning in result.warnings)
    return f"{pair.error(result.displacement):.2f}{' (warned)' * is_warned}"


def picture_row(name):
    image, cells = picture(name, 256), []
    for seed, motion in enumerate(MOTIONS.values(), len(name)):
        cells.append(
            outcome(moved(image, noise=2, outside=OUTSIDES[seed % 3], seed=seed, **motion))
        )
    return name, *cells


def brain_row():
    """Each turn is about a random axis, and the shift is along all three."""
    volume, cells = transform.downscale_local_mean(brain(2)[0], 2), []
    for seed, motion in enumerate(MOTIONS.values()):
        axis = np.random.default_rng(seed).normal(size=3)
        spatial = {
            "shift": np.resize(motion.get("shift", 0), 3),
            "turn": motion.get("turn", 0) * axis / np.linalg.norm(axis),
            "pixels": motion.get("pixels", 0) / 2,
        }
        cells.append(outcome(moved_brain(volume, noise=2, seed=seed, **motion | spatial)))
    return "MNI152 at 4 mm", *cells


def summary(rows):
    for title, names in GROUPS.items():
        errors = [
            float(cell.split()[0]) for name, *cells in rows if name in names for cell in cells
        ]
        if len(errors) == len(names) * len(MOTIONS):
            counts = len(errors), sum(error < 1 for error in errors)
            yield title, *map(str, counts), f"{np.median(errors):.2f}", f"{max(errors):.2f}"


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.align_motion", description=__doc__)
    parser.add_argument("names", nargs="*", default=[*TUNED_ON, *OTHERS, "brain"])
    rows = [brain_row() if n == "brain" else picture_row(n) for n in parser.parse_args().names]
    report("align motion", "Mean error, in pixels", ("Image", *MOTIONS), rows)
    report("align motion summary", "Summary", SUMMARY_COLUMNS, summary(rows))


if __name__ == "__main__":
    main()
