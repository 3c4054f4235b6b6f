"""The kernel of a `Stencil`: small filters of several fields, with the arithmetic on both sides.

One kernel serves every rank and back end. A workgroup, or a CPU task, owns a tile of rows and
columns, and slides it through some planes. Each plane takes three passes:

1. `down`: a thread takes a column, loads a run of its rows, computes every field from them, and
   filters along y in registers. Neighbouring threads load neighbours, so nothing need be aligned.
2. `along`: a thread takes a run of one row from shared memory, and filters it along x.
3. `through`: a thread takes a position, and adds it to the sums that wait for this plane, one for
   each tap along z. The oldest is then whole, and goes through the epilogue.

A dense filter is only staged by the first pass, and has all its taps in the second. A CPU has a
vector where a GPU has neighbouring threads, and its stack in place of shared memory.

`tiles` sizes the work, `group` has what the passes share, and `planners` launches them.
"""
