"""The mathematics of alignment.

`preparing` makes `layers` of both images, and `pyramid` goes from coarse to fine: a `search` for
the rough position, the `linear` stage, and then the `dense` one, which `folds` mends. Each lowers
one of the `metrics`, within what one of the `transforms` allows. `quality` judges the result.
"""
