"""What planners work with. It knows no family of kernels.

`builder` says what a planner is, `operand` how it sees a tensor, and `arguments` how that reaches
a kernel. `repeats` plans once what a graph asks for many times.
"""
