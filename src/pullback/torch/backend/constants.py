"""Constants that a model makes on the host and then copies to its GPU, as RAFT does 50 times.

Each such copy would wait for the GPU. So PyTorch makes them once, and they are kept there.
"""

from typing import Any

from torch.fx import GraphModule, Node

from pullback.torch.backend import nodes, table
from pullback.torch.backend.nodes import SYMBOLS, name_of, storages_of, tensors_of
from pullback.torch.private import version_of

_MOST_BYTES = 1 << 20


def keep_host_constants(module: GraphModule) -> None:
    """Turns each such copy into a buffer of the module, unless something could write to it."""
    graph, on_host, values = module.graph, set[Node](), dict[Node, Any]()
    if any(name_of(node) == "_enter_autocast" for node in graph.nodes):  # Dtypes would differ.
        return
    returned = storages_of(*graph.output_node().all_input_nodes)
    for node in [*graph.nodes]:
        if not (on_host.issuperset(node.all_input_nodes) and _is_fixed(node)):
            continue
        if all(x.is_cpu for x in tensors_of(node)):
            on_host.add(node)
        elif node.all_input_nodes and storages_of(node).isdisjoint(returned):
            module.register_buffer(name := f"kept_{node.name}", _value(node, values))
            with graph.inserting_before(node):
                kept = graph.get_attr(name)
            node.replace_all_uses_with(kept, propagate_meta=True)
            graph.erase_node(node)
    for node in sorted(on_host, reverse=True):
        if not node.users:
            graph.erase_node(node)


def _is_fixed(node: Node) -> bool:
    """Whether it is a known function of its inputs alone, with small results that never change."""
    results = tensors_of(node)
    if not (results and nodes.is_call(node) and table.translation_of(node)):
        return False
    return "dropout" not in name_of(node) and not any(
        any(isinstance(size, SYMBOLS) for size in x.shape)
        or x.nbytes > _MOST_BYTES
        or x.requires_grad
        or x.is_inference()
        or version_of(x)
        for x in results
    )


def _value(node: Node, known: dict[Node, Any]) -> Any:
    if node not in known:
        known[node] = nodes.run(node, lambda x: _value(x, known))
    return known[node]
