"""Scans: running sums, products and recurrences, in one launch or two.

A result is nested: the chunks before it + (the tiles before it + (... + its own element)). Each
level's total is the very value that its last element got. Rounding is monotonic, so a sum of terms
that are not negative never falls, and zeros leave it level, at any border. Adding offsets together
first, as most parallel scans do, would lose both.
"""
