"""Turning Python into graphs: `jit`, `checkpoint`, `trace` and `profile`, on one `recorder`.

`jit` traces on placeholders, which have a type but no memory. Each tensor from outside gets one of
the `stand_ins`, which takes its ops, gradient and assignments, so tracing changes nothing of the
caller's. One trace is a `variant`: a graph, the `sources` that it reads, its `writes` to those and
its `results`. To be differentiated, a call also returns what its tape saved, and its backward pass
is that tape, walked inside another jitted function.

Python state reaches a replay in two ways. Our own code reads it through `autodiff.live`, and those
reads form a `script` that runs before each replay. For the user's code, each `attempt` to trace
runs under a `survey` of all that it can `reach`, from which come the `guards`; `watching` judges
what the trace changed, and `hazards` what it used up. A `family` holds the variants of one
`signature`, and makes inputs of the places that keep changing.
"""
