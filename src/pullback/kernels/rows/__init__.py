"""Ops that reduce a row and then broadcast over it, in one launch: softmax and the norms.

`programs` states each op once, against the `Row` of `row`. `cpu` and `gpu` are the two schedules,
which keep a row in a cache or in registers. Rows that suit neither take the op's decomposition.
"""
