"""Grid sampling: gathers for the samples and dgrid, and a reproducible scatter for dinput.

- All share `taps`, the mathematics, and `points`, which loads a grid.
- The gathers: `gather` has the schedules, and `reading` what they do at each point.
- The scatter, or *splat*, gives each of the image's `tiles` one owner. The `bins_` modules sort the
  points by tile, and the `splat_` modules sum each tile: a CPU through `adding_cpu`; a GPU, which
  walks the tile's `visitors`, through `tile_sums`, `tile_rows` and `sum_layout`.
"""
