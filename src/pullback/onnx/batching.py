"""Freeing the batch size of an exported graph.

A trace has fixed sizes. So the model is traced at three batch sizes, and each integer constant
that differs between them is computed from the input's shape: two traces give a straight line, and
the third checks it. Anything else that differs is an error.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pullback.errors import ShapeError
from pullback.onnx.draft import Draft, DraftNode, Port, Ref
from pullback.onnx.protos import UnsupportedError

TRIAL_FACTORS = (7, 11, 17)
"""The batches are these multiples of the example's, so they divide as it does."""


def free_the_batch(trials: Sequence[Draft]) -> Draft:
    draft = trials[0]
    batches = [_batch(trial) for trial in trials]
    for trial in trials:
        if trial.nodes != draft.nodes or trial.constants.keys() != draft.constants.keys():
            raise _unsupported("its ops change")
    body, draft.nodes = draft.nodes, []
    first = next(port.value for port in draft.inputs if port.shape)
    batch = draft.node("Squeeze", draft.node("Shape", first, end=1))
    for ref in [ref for ref in draft.constants if ref not in draft.state]:
        values = [trial.constants[ref] for trial in trials]
        if any((x.shape, x.tobytes()) != (values[0].shape, values[0].tobytes()) for x in values):
            _compute(draft, ref, values, batch, batches)
    draft.nodes += body
    draft.inputs = _freed([trial.inputs for trial in trials], batches)
    draft.outputs = _freed([trial.outputs for trial in trials], batches)
    draft.prune()
    return draft


def _batch(draft: Draft) -> int:
    sizes = {port.shape[0] for port in draft.inputs if port.shape}
    if len(sizes) != 1 or not isinstance(size := sizes.pop(), int) or size == 0:
        raise ShapeError("onnx.export: dynamic_batch needs inputs whose first axes have one size")
    return size


def _unsupported(reason: str) -> UnsupportedError:
    return UnsupportedError(f"onnx.export: the batch cannot be dynamic, since {reason} with it")


def _compute(
    draft: Draft, ref: Ref, values: list[NDArray[Any]], batch: Ref, batches: list[int]
) -> None:
    if values[0].dtype != np.int64 or len({x.shape for x in values}) > 1:
        raise _unsupported("a constant other than a size changes")
    rise, run = values[1] - values[0], batches[1] - batches[0]
    if np.any((values[2] - values[0]) * run != rise * (batches[2] - batches[0])):
        raise _unsupported("a size grows other than in proportion")
    offset = values[0] * run - rise * batches[0]
    scaled = draft.node("Mul", batch, draft.constant(np.asarray(rise)))
    total = draft.node("Add", scaled, draft.constant(np.asarray(offset)))
    draft.nodes.append(DraftNode("Div", [total, draft.constant(np.array(run))], [ref], {}))
    del draft.constants[ref]


def _freed(trials: list[list[Port]], batches: list[int]) -> list[Port]:
    def size(*seen: Any) -> int | str | None:
        return seen[0] if len(set(seen)) == 1 else "batch" if list(seen) == batches else None

    return [
        ports[0]._replace(shape=tuple(map(size, *(port.shape for port in ports))))
        for ports in zip(*trials, strict=True)
    ]
