"""Weighted sums of samples, and their two transposes: attention, correlation and hash grids.

An *item* is one query of one head, and has a row of channels. A *site* is one of its points with
the 2, 4 or 8 taps round it. A window is cut into such sites, so kernels see one kind of work.

Finding a site's taps costs more than reading one row. So a *crew* locates as many sites as it has
members, which are the lanes of a CPU's vector or a team of GPU threads. It posts their rows and
weights, and then takes the sites in turn, with its members along the channels.

- `sites` has the mathematics, on the sampler's taps, and `crews` the way that work is shared.
- `gather` reads the table: the sums, and the dot products.
- A splat writes it. `splat_cpu` gives each level one owner. `splat_sorted` sorts a GPU's sites by
  cell, and sums each run. Sorting a hash's taps would cost more than all the rest, so
  `splat_hashed` adds them in fixed point.
"""
