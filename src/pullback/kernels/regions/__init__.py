"""Ops on boxes. All of them are gathers, and the CPU and GPUs share their schedules."""

from pullback.kernels.regions import align, nms, pool  # noqa: F401 - registers the planners.
