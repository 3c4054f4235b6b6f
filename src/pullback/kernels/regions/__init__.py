"""Ops on boxes. All of them are gathers, and the CPU and GPUs share their schedules.

For a gradient, a pixel finds its boxes in bitsets for each row and column, and adds them in order.
"""
