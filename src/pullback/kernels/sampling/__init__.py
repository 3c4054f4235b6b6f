"""Grid sampling: gathers for the samples and dgrid, and a reproducible scatter for dinput."""

from pullback.kernels.sampling import planner  # noqa: F401 - registers the planners.
