"""Kernels in `lang`, and for each family of ops the planner that picks among them.

A kernel is a Python function that is run once, on symbolic values, to write its instructions.
Python's `if` and `for` specialise and unroll; `k.when` and `k.range` branch at run time. Sizes and
strides are launch arguments, so new image sizes do not compile. Narrow dtypes exist only in memory:
a load widens them to 32 bits.

The mathematics (formulas, taps, weights, index maps) is written once. Schedules are written twice:
for CPUs, with explicit vectors and tasks, and for GPUs, with workgroups and shared memory. CUDA and
WebGPU share theirs.

Kernels take any strides, and results follow their inputs, by the rule of
`planning.operand.is_channels_last`. `registry` is the table of planners. `pointwise.creation` is a
short example, and each other package explains its method.
"""
