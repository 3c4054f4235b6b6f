"""Passes from graph to graph, and the analyses that running a graph needs."""

from pullback.compiler.lifetimes import last_uses, prune

__all__ = ["last_uses", "prune"]
