"""The functions that users call. Each reads its arguments as PyTorch would and applies ops.

What a module lists in `__all__` is public in `pullback`.
"""
