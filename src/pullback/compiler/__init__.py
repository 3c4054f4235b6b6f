"""From ops to launches that run.

`passes` turns a graph into a quicker graph. `lowering` plans an op or a graph, `program` places the
launches in memory, and `runner` runs them. Eager ops take the last three steps too.
"""
