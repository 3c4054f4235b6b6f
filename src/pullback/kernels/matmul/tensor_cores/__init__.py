"""Contractions on tensor cores, as pipelined implicit matrix products.

Shared memory holds a ring of stages, filled by asynchronous copies that gather as they go.
Warpgroups multiply them on sm_90, and warps on any other GPU from sm_80 on. A long depth is split,
and the parts are added in a fixed order. Channels that are not in aligned runs are repacked first,
within the size of the op's own tensors.

A product takes the tile, orientation and split with the least estimated time. The estimate has
three numbers for each tile, which `tools/tune_tiles.py` fits to timings of randomly drawn layers on
an H100. `tests/support/emulator.py` runs these kernels in NumPy, to test them without a GPU.

Strict float32 takes them too, on sm_90: `thirds` splits each number into three of bfloat16.

`walks` restates a contraction operand by operand, `tiles` chooses how to cut it up, and `schedule`
launches it. The kernel there is made of `staging`, `multipliers` and `results`.
"""
