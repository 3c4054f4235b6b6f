"""What WebGPU promises of every adapter. Kernels keep within it, so that all plan alike."""

STORAGE_BUFFERS = 8
UNIFORM_BUFFERS = 12
SHARED_BYTES = 16 << 10
MOST_THREADS = 256
AXIS_GROUPS = 65535
"""Workgroups along one axis of a dispatch."""
WINDOW_BYTES = 256
"""A binding starts at a multiple of this."""
