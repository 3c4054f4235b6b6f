"""Kernels in `lang`, and for each family of ops the planner that picks among them.

`planning` says what a planner is, `operand` how it sees a tensor, and `arguments` how that reaches
a kernel. `plan` makes the result ready to run. `families` lists the modules that hold planners;
`creation` is a short one. Most kernels take their schedule from `mapping`.
"""
