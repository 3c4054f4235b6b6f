"""`torch.compile(model, backend="pullback")`.

Dynamo's graph has the calls that the model made, and pullback's functions have the same names. So
`table` translates each node, and `trials` tries that on tensors with no memory, to see that it
gives what Dynamo's example says. `patterns` finds fused ops beforehand. `scheduling` gathers the
nodes that passed into a few `parts`, and each part is a wrapped function. All else runs in PyTorch
between them, so PyTorch's own tape joins everything, and sizes stay free until a part is called.
"""
