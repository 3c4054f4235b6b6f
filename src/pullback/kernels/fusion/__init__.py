"""The kernels of fused ops.

Prologues and epilogues need nothing of a kernel: it is handed a `virtual` buffer, whose loads and
stores run the formula. If it uses that buffer in any other way, the map runs as its own kernel.
"""
