"""Ops on boxes. All of them are gathers, and the CPU and GPUs share their schedules."""
