"""GPU convolutions with few channels in a group, from tiles in shared memory.

A workgroup owns a *tile* of outputs, and copies the source that they meet, their *halo*, to shared
memory once. A thread or a warp then keeps a *patch* of the tile in registers. A patch's shape and
the op's options specialise a kernel; a tile's shape is given at launch. A strided transpose takes
all its phases from one halo.

- `planners` decides which convolutions come here, and `problem` restates them.
- `fma` and `mma` hold the kernels for layers, on multiply-adds and on tensor cores; `layers` cuts
  up their work. `fma_weights`, `mma_weights` and `weights` do the same for weight gradients.
- `tiles` searches for the tile of least cost. A cost counts the instructions of a thread.
- `boxes` moves a box between memory and a workgroup. In shared memory it lies as `planes`,
  `pixels` or `cells`.
"""
