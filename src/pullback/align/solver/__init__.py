"""The mathematics of alignment.

`layers` makes both images ready, and `pyramid` goes from coarse to fine: a `search` for the rough
position, the `affine` stage, and then the `dense` one. Each lowers an `objective` by `descent`.
`quality` judges the result.
"""
