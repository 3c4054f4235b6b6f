"""Dealing a graph's nodes into stages. PyTorch runs the even ones, and each odd one is a part.

Each side keeps the order of its own nodes, and a node goes to the first stage that has its inputs.
So a node that PyTorch keeps ends a part only if it both reads that part and is read by another.

A part takes and gives whole tensors that share no memory. So a view has no stage: each stage that
reads it takes it again from its source. A write is made inside a part only if the memory was born
there. Any other is PyTorch's, and keeps its place among all the nodes that touch that memory.
"""

import collections
import math
import operator
import re

import torch
from torch import Tensor
from torch.fx import Graph, Node

from pullback.torch import private
from pullback.torch.backend import nodes
from pullback.torch.backend.nodes import SYMBOLS, Storage, name_of, storages_of, tensors_of
from pullback.torch.backend.trials import Step, judge
from pullback.torch.private import example_of

_SIZES = frozenset(("dim", "ndim", "numel", "shape", "size"))
_HARMLESS = ("assert", "check", "item", "log_api_usage", "stride", "storage_offset", "sym_")
"""Parts of the names of calls that give no tensor, and yet change no mode."""
_HAS_SETTINGS = ("_norm", "dropout", "elu", "hardtanh", "interpolate", "softplus")
"""Parts of the names of layers whose numbers are settings, which seldom change."""
_WIDENS_RESIZES = "cuda"


class Schedule:
    def __init__(self, graph: Graph, device: torch.device) -> None:
        self.stages: dict[Node, int] = {}
        """For a view, the first stage in which it could be taken."""
        self.steps: dict[Node, Step] = {}
        """The nodes that pullback runs, and the views."""
        self.views: set[Node] = set()
        self.reasons: dict[Node, str] = {}
        """Why PyTorch runs each of its calls."""
        self.same: dict[Node, Node] = {}
        """What each write in place returns."""
        self.last_writes: dict[Storage, int] = {}
        """The last stage in which PyTorch writes to it."""
        self._device, self._nodes = device, [x for x in graph.nodes if x.op != "output"]
        self._inputs = storages_of(*(x for x in self._nodes if not nodes.is_call(x)))
        self._writes = find_writes(self._nodes)
        self._written = set[Storage]().union(*self._writes.values())
        self._readers: dict[Storage, list[Node]] = collections.defaultdict(list)
        for node in self._nodes:
            for storage in storages_of(*node.all_input_nodes) & self._written:
                self._readers[storage].append(node)
        self._varying = _varying_numbers(self._nodes)
        self._untracked = _untracked_views(self._nodes)
        self._widened = _widened_resizes(self._nodes)
        self._born: dict[Storage, int] = {}
        self._touched: dict[Storage, int] = {}
        self._latest, self._floor = [0, 0], 0
        for node in self._nodes:
            self._place(node)

    def _place(self, node: Node) -> None:
        ready = max((self.stages[x] for x in node.all_input_nodes), default=0)
        if not nodes.is_call(node):
            self.stages[node] = 0
        elif self._only_picks(node):
            self.stages[node] = ready
        elif isinstance(step := self._judge(node), Step) and nodes.is_view(node):
            self.stages[node], self.steps[node] = self._after_writes(node, ready), step
            self.views.add(node)
        else:
            self._place_work(node, step, ready)
        for storage in storages_of(node):
            self._born.setdefault(storage, self.stages[node])

    def _only_picks(self, node: Node) -> bool:
        """Whether it reckons with sizes, or takes an item of a tuple. Either side can do that."""
        given = [example_of(x) for x in node.all_input_nodes]
        if node.target is operator.getitem and not isinstance(example_of(node.args[0]), Tensor):
            if node.args[0] in self.views:
                self.views.add(node)
            return True
        if tensors_of(node) or example_of(node) is None:
            return False
        if any(isinstance(x, Tensor) for x in given):
            return name_of(node) in _SIZES
        homes = (getattr(home, name_of(node), None) for home in (operator, math))
        is_torch = name_of(node).startswith("sym_") or node.target is torch.Size
        return node.target in homes or is_torch

    def _judge(self, node: Node) -> Step | str:
        has_settings = any(part in name_of(node) for part in _HAS_SETTINGS)
        if self._varying.intersection(node.all_input_nodes) and not has_settings:
            return "it takes a number that keeps changing"
        if node in self._untracked:
            return "it is a view that is taken under no_grad"
        for x in nodes.statistics_of(node):
            readers = (each for storage in storages_of(x) for each in self._readers[storage])
            if nodes.is_call(x) or not all(x in nodes.statistics_of(each) for each in readers):
                return "something else uses its running statistics"
        step = judge(node, self._device, node in self._widened)
        is_loose = isinstance(step, Step) and nodes.is_view(node) and not step.keeps_alias
        if is_loose and storages_of(node) & self._written:
            return "it shares memory that is written, but has a history of its own"
        return step

    def _after_writes(self, node: Node, ready: int) -> int:
        """The first stage that follows the last barrier, and all uses of memory that is written."""
        earlier = (self._touched.get(x, 0) for x in storages_of(*node.all_input_nodes))
        return max(ready, self._floor, *earlier)

    def _place_work(self, node: Node, step: Step | str, ready: int) -> None:
        ready = self._after_writes(node, ready)
        stage = max(ready | 1, self._latest[1])
        if written := nodes.written_by(node):
            if storages_of(node) == storages_of(written):
                self.same[node] = self.same.get(written, written)
            if isinstance(step, Step) and {self._born[x] for x in storages_of(written)} != {stage}:
                step = "it writes to memory from outside the part"
        if isinstance(step, Step):
            self.steps[node], self._latest[1] = step, stage
        else:
            self.reasons[node] = step
            if is_barrier := self._is_barrier(node):
                ready = max(ready, self._latest[1])
            self._latest[0] = stage = max(ready + ready % 2, self._latest[0])
            self._floor = stage if is_barrier else self._floor
            self.last_writes.update(dict.fromkeys(self._writes[node], stage))
        self.stages[node] = stage
        touched = storages_of(*node.all_input_nodes) & self._written
        self._touched.update(dict.fromkeys(touched, stage))

    def _is_barrier(self, node: Node) -> bool:
        """Whether all before it must run before it, and all after it after.

        That holds for a change of mode, for a call of unknown code, and for a write to an input,
        which in another call may share its memory with any other input. A counter is exempt.
        """
        written = nodes.written_by(node)
        if self._writes[node] & self._inputs and not nodes.statistics_of(node):
            example = example_of(written) if written else None
            return example is None or example.ndim > 0 or example.is_floating_point()
        if any(x.op == "get_attr" and not tensors_of(x) for x in node.all_input_nodes):
            return True
        is_harmless = any(part in name_of(node) for part in _HARMLESS)
        return not (tensors_of(node) or written or is_harmless)


def find_writes(graph: list[Node]) -> dict[Node, set[Storage]]:
    """The memory that each may change. Where PyTorch counts more writes, any reader may."""
    known = {x: storages_of(written) if (written := nodes.written_by(x)) else set() for x in graph}
    counts = collections.Counter(storage for storages in known.values() for storage in storages)
    suspect = {
        storage
        for node in graph
        for x in tensors_of(node)
        for storage in [id(x.untyped_storage())]
        if x.is_inference() or private.version_of(x) > counts[storage]
    }
    return {
        node: known[node]
        | storages_of(*nodes.statistics_of(node))
        | (suspect & storages_of(*node.all_input_nodes))
        for node in graph
    }


def _untracked_views(graph: list[Node]) -> set[Node]:
    """Those that would pass on a gradient if they were taken again later, in another mode."""
    found, pending, is_on = set[Node](), set[Node](), torch.is_grad_enabled()
    for node in filter(nodes.is_call, graph):
        if name_of(node) == "_set_grad_enabled":
            found, is_on = found | pending, node.args[0]
        elif not is_on and nodes.is_view(node) and any(x.requires_grad for x in tensors_of(node)):
            pending.add(node)
    return found


def _widened_resizes(graph: list[Node]) -> set[Node]:
    """Those to which autocast gives float32, as Dynamo's examples fail to show."""
    found, states = set[Node](), [torch.is_autocast_enabled(_WIDENS_RESIZES)]
    for node in filter(nodes.is_call, graph):
        if name_of(node) == "_enter_autocast":
            device_type, _, is_on = (*node.args, True, True)[:3]
            states.append(is_on if device_type == _WIDENS_RESIZES else states[-1])
        elif name_of(node) == "_exit_autocast" and len(states) > 1:
            states.pop()
        elif node.target is torch.nn.functional.interpolate and states[-1]:
            x, mode = example_of(node), (nodes.named_arguments(node) or {}).get("mode")
            if x.device.type == _WIDENS_RESIZES and x.dtype.itemsize == 2 and mode != "area":
                found.add(node)
    return found


def _varying_numbers(graph: list[Node]) -> set[Node]:
    """Those that Dynamo has left free, other than sizes. Each new value would cost a new trace."""
    shapes = " ".join(f"{x.shape} {x.stride()}" for node in graph for x in tensors_of(node))
    sizes = set(re.findall(r"\w+", shapes))
    found: set[Node] = set()
    for node in (x for x in graph if isinstance(example_of(x), SYMBOLS)):
        symbols = re.findall(r"\w+", str(example_of(node)))
        is_free = node.op == "placeholder" and not sizes.issuperset(symbols)
        if is_free or name_of(node) == "item" or found.intersection(node.all_input_nodes):
            found.add(node)
    return found
