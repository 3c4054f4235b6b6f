"""Contractions on tensor cores, as pipelined implicit matrix products.

`walks` restates a contraction operand by operand, `tiles` chooses how to cut it up, and `schedule`
launches it. The kernel there is made of `staging`, `multipliers` and `results`.
"""
