"""Grid sampling: gathers for the samples and dgrid, and a reproducible scatter for dinput.

A gather of any order of derivative is one pass over the points. With few channels a GPU workgroup
takes a patch of points; with many, a team of threads takes one point. The result is channels-last
only for 8 or more channels: if they are adjacent in the image, or if there are at least twice as
many samples as pixels.

The scatter takes several passes, since it first sorts the points. Each tile is then written once,
and taps that pass its side fall in a margin that is never written. CPUs add in float64 in a fixed
order. GPUs add in fixed point with 32-bit integer atomics, in 64 bits (128 for float64), scaled for
each tile and channel. A crowded tile is shared out and merged exactly, as far as a workspace of the
tensors' own size allows.

Two shortcuts serve a linear point for each pixel. The splat's own kernel may take dgrid. And a
warp that turns out to move nothing by more than a pixel is splatted as a stencil, with no sort.

- All share `taps`, the mathematics, and `points`, which loads a grid.
- The gathers: `gather` has the schedules, and `reading` what they do at each point. A CPU reads
  a smooth grid through `runs_cpu`.
- The scatter, or *splat*, gives each of the image's `tiles` one owner. The `bins_` modules sort the
  points by tile, and the `splat_` modules sum each tile: a CPU through `adding_cpu`; a GPU, which
  walks the tile's `visitors`, through `tile_sums`, `tile_rows` and `sum_layout`. Both write
  through `pixels`.
- `nearby` is the stencil, on every back end.
"""
