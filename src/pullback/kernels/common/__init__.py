"""Schedules and arithmetic that several families share. Most kernels start from `mapping`."""
