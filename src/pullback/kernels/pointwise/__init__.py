"""Ops whose outputs are independent of each other: constructors, elementwise ops and copies.

Axes are merged where they can be, and walked in the output's memory order.
"""
