"""Turning Python into graphs: `jit`, `checkpoint`, `trace` and `profile`, on one `recorder`.

`jit` traces on placeholders, which have a type but no memory. Each tensor from outside gets one of
the `stand_ins`, which takes its ops, gradient and assignments, so tracing changes nothing of the
caller's. Library code reads Python state through `autodiff.live`; those reads form a `script` that
runs before each replay. One trace is a `variant`. To be differentiated, a call also returns what
its tape saved, and its backward pass is that tape, walked inside another jitted function.
"""
