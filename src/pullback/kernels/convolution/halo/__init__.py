"""GPU convolutions with few channels in a group, from tiles in shared memory.

A workgroup owns a *tile* of outputs, and copies the source that they meet, their *halo*, to shared
memory once. A thread or a warp then keeps a *patch* of the tile in registers. A patch's shape and
the op's options specialise a kernel; a tile's shape is given at launch.

`fma` and `mma` hold the kernels for layers, and their `_weights` modules those for weight
gradients. `planes`, `pixels` and `cells` are the three layouts of a box in shared memory.
"""
