"""Graph files made by changing sound ones, with the checksum recomputed.

Blind changes stop at the first check. So most mutants change sizes and dtypes everywhere at once,
and then declare the outputs that the shape rules give: they test what the rules let through.
"""

import collections
import contextlib
import copy
import hashlib
import math
import random
import struct

import msgspec

from pullback.dtypes import DType
from pullback.graph import TensorType
from pullback.graph.file import _load_op, _StoredOp
from pullback.ops import OPS

SMALL = [0, 0, 1, 1, 1, 2, 2, 3, 4, 5, 7, 8, 16, 17, 33, 64, 130]
LARGE = [1000, 2**14, 2**16 + 1, 2**24, 2**29 - 1, 2**31 - 1, 2**31, 2**32 + 1, 2**57, 2**63 - 1,
         2**64 - 1]  # fmt: skip
FLOATS = [0.0, -0.0, 0.5, 1.0, -1.0, 2.5, 1e-45, 5e-324, 1e10, 3e38, -1e39, 1.7e308, math.inf,
          -math.inf, math.nan]  # fmt: skip
DTYPES = [dtype.value for dtype in DType]
JUNK = [None, True, -1, 2**64 - 1, math.nan, "", "\0\"\n", b"x", [], [[]], {}, {"name": "Exp"},
        msgspec.msgpack.Ext(1, b""), {1: 2}]  # fmt: skip


def unpack(contents):
    """The description in a file, and its constants' data."""
    (size,) = struct.unpack_from("<Q", contents, 12)
    return msgspec.msgpack.decode(contents[20 : 20 + size]), contents[20 + size : -32]


def pack(encoded, data=b""):
    """The file that holds an encoded description."""
    body = b"PULLBACK" + struct.pack("<IQ", 1, len(encoded)) + encoded + data
    return body + hashlib.sha256(body).digest()


def places(tree):
    """Each container in `tree`, with each of its keys."""
    for key in range(len(tree)) if isinstance(tree, list) else list(tree):
        yield tree, key
        if isinstance(tree[key], list | dict):
            yield from places(tree[key])


def leaf(number, shape, dtype):
    op = {"name": "Leaf", "options": {"shape": list(shape), "dtype": dtype}}
    return {"op": op, "inputs": [], "outputs": [[number, list(shape), dtype]]}


def single(op, types):
    """The description of a graph of one op. Its outputs are yet to be declared."""
    nodes = [leaf(number, *x) for number, x in enumerate(types)]
    inputs = list(range(len(types)))
    nodes.append({"op": copy.deepcopy(op), "inputs": inputs[:], "outputs": []})
    return {"nodes": nodes, "inputs": inputs, "outputs": [], "constants": [], "result": None}


def redeclare(description):
    """Gives each node the outputs of its rule, and returns if every rule accepted its node."""
    types = {}
    with contextlib.suppress(Exception):  # The loader is about to meet the same error.
        for node in description["nodes"]:
            op = _load_op(msgspec.convert(node["op"], _StoredOp), OPS)
            inferred = op.output_types(*(types[number] for number in node["inputs"]))
            numbers = [out[0] for out in node["outputs"]]
            numbers += [10**6 + len(types) + at for at in range(len(inferred))]
            pairs = list(zip(numbers, inferred, strict=False))
            types.update((number, TensorType(*x)) for number, x in pairs)
            node["outputs"] = [[number, list(x.shape), x.dtype.value] for number, x in pairs]
        description["outputs"] = description["outputs"] or [number for number, _ in pairs]
        description["result"] = list(range(len(description["outputs"])))
        return True
    return False


class Mutator:
    def __init__(self, files):
        self.files = files
        self.graphs = [unpack(contents)[0] for contents in files]
        self.uses = collections.defaultdict(list)
        """By an op's name, its options and its inputs' types wherever it stands."""
        self.words = collections.defaultdict(set)
        """By an option's name, each text that it holds somewhere."""
        for nodes in (graph["nodes"] for graph in self.graphs):
            types = {out[0]: out[1:] for node in nodes for out in node["outputs"]}
            for node in nodes:
                self.uses[node["op"]["name"]].append(
                    (node["op"], [*map(types.get, node["inputs"])])
                )
                for key, value in node["op"]["options"].items():
                    self.words[key].update([value] if isinstance(value, str) else [])

    def mutant(self, number):
        """The contents of a file, which depend only on the sound files and `number`."""
        self.rng = rng = random.Random(number)
        if rng.random() < 0.1:
            return self._damaged()
        # An op with more options has more ways to be wrong.
        weights = [1 + 4 * len(kind.__struct_fields__) for kind in OPS.values()]
        (name,), graph = rng.choices(list(OPS), weights), rng.choice(self.graphs)
        is_whole = rng.random() < 0.15
        for _ in range(rng.choice([1, 30, 30, 30])):
            changed = copy.deepcopy(graph) if is_whole else single(*rng.choice(self.uses[name]))
            changed["inputs"] += [number for number, _ in changed["constants"]]
            changed["constants"] = []
            for _ in range(rng.choice([1, 1, 2, 3])):
                self._change(changed["nodes"])
            if redeclare(changed):
                break
        return pack(msgspec.msgpack.encode(changed))

    def _damaged(self):
        description, data = unpack(self.rng.choice(self.files))
        if self.rng.random() < 0.7:
            container, key = self.rng.choice(list(places(description)))
            container[key] = self.rng.choice([*JUNK, self._like(key, container[key])])
            return pack(msgspec.msgpack.encode(description), data)
        encoded = bytearray(msgspec.msgpack.encode(description))
        at = self.rng.randrange(len(encoded))
        encoded[at : at + self.rng.randrange(3)] = self.rng.randbytes(self.rng.randrange(3))
        return pack(bytes(encoded), data)

    def _change(self, nodes):
        rng, last = self.rng, nodes[-1]
        spots = [spot for node in nodes for spot in places(node["op"]["options"])]
        own = [spot for node in nodes if node["inputs"] for spot in places(node["op"]["options"])]
        kind = rng.random()
        if kind < 0.05 or not spots:
            last["op"]["name"] = rng.choice(self._kin(last["op"]))
        elif kind < 0.1 and last["inputs"]:
            last["inputs"] = self._like("inputs", last["inputs"])
        elif kind < 0.2:  # The same axis comes or goes in every shape and option.
            grows, at = rng.random() < 0.5, rng.choice([0, -1])
            for axes in (x[key] for x, key in spots if isinstance(key, str)):
                if isinstance(axes, list) and axes:
                    axes.insert(at, copy.copy(axes[at])) if grows else axes.pop(at)
        else:
            container, key = rng.choice(own if own and kind < 0.5 else spots)
            old, new = container[key], self._like(key, container[key])
            everywhere = rng.random() < 0.6 and isinstance(old, int | str)
            for x, at in spots if everywhere else [(container, key)]:
                if x[at] is old or (type(x[at]) is type(old) and x[at] == old):
                    x[at] = new

    def _kin(self, op):
        """The ops that have the options of `op`."""
        fields = {name: set(kind.__struct_fields__) for name, kind in OPS.items()}
        return [name for name in OPS if fields[name] == op["options"].keys()] or list(OPS)

    def _like(self, key, old):
        """A value that may pass for `old`."""
        rng = self.rng
        if isinstance(old, bool):
            return not old
        if isinstance(old, float):
            return rng.choice([*FLOATS, *FLOATS, self._like(key, 1)])
        if isinstance(old, int):
            nearby = [min(old + 1, 2**64 - 1), max(old - 1, -(2**63))]
            size = rng.choice(rng.choice([SMALL, nearby, LARGE]))
            return -size if rng.random() < 0.1 and 0 < size < 2**63 else size
        if isinstance(old, str):
            is_name = key == "name"
            return rng.choice(
                DTYPES if old in DTYPES else sorted(OPS if is_name else self.words[key]) or [""]
            )
        if isinstance(old, list):
            repeated = copy.deepcopy(old[-1:]) or [1]
            return rng.choice(
                [old[1:], old[:-1], old[::-1], old + repeated, old + 9 * repeated, []]
            )
        return rng.choice([None, 3, -1, "int32", "int64", [1.5, 1.5]])
