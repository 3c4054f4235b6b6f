"""Kernels in `lang`, and for each family of ops the planner that picks among them."""
