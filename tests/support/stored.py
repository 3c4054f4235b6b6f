"""What the files in `fixtures` must hold between them, for their test and for their writer."""

import math
from pathlib import Path
from typing import Literal, get_args, get_origin

import msgspec
import numpy as np

import pullback as pb
from pullback import ir
from pullback.dtypes import TENSOR_DTYPES, to_numpy
from pullback.ops import OPS
from pullback.ops.elementwise import Smooth

FOLDER = Path(__file__).parents[1] / "fixtures"


def _choices(field):
    """Every value of an option that has only a few."""
    if field.type is bool:
        return False, True
    return get_args(field.type) if get_origin(field.type) is Literal else ()


def features(graph):
    """The words of the format that a graph uses."""
    found = set()
    for op in (node.op for node in graph.nodes):
        found.add(op.name)
        for field in msgspec.structs.fields(op):
            value = op.options[field.name]
            if _choices(field):
                found.add(f"{op.name} with {field.name}={value}")
            elif not field.required and value != field.default:
                found.add(f"{op.name} with {field.name}")
        if isinstance(op, ir.Derivative):
            found.add(f"Derivative of {op.of.name} by {op.wrt}")
    constants = (x for node in graph.nodes for x in node.outputs if x.id in graph.constants)
    return found | {f"a constant of {x.dtype}" for x in constants}


def all_features():
    """Each op, each choice of an option, each other option off its default, and each rule."""
    found = {*OPS, *(f"a constant of {dtype}" for dtype in TENSOR_DTYPES)}
    for name, kind in OPS.items():
        for field in msgspec.structs.fields(kind):
            found.update(f"{name} with {field.name}={value}" for value in _choices(field))
            if not (field.required or _choices(field)):
                found.add(f"{name} with {field.name}")
        if issubclass(kind, Smooth) and kind.fuses_rules:
            ruled = [at for at, x in enumerate(kind.input_names) if hasattr(kind, f"grad_{x}")]
            found.update(f"Derivative of {name} by {at}" for at in ruled)
    return found


def missing_features():
    return all_features().difference(*map(features, map(pb.load_graph, FOLDER.glob("*.graph"))))


def samples():
    """Values of each dtype, which all of them hold exactly."""
    return {
        str(dtype): np.array([[0, 1, 2], [3, 100, 255]]).astype(to_numpy(dtype))
        for dtype in TENSOR_DTYPES
    }


PLAIN = {"text": "größe", 3: [None, True, -7, 0.1], (1, "a"): (math.inf, -math.inf, ()), "": {}}
"""Each kind of value and container that a checkpoint can hold beside tensors."""


def trainings(m):
    """Runs that between them have every optimiser and schedule, in pullback or in PyTorch."""
    schedules = m.optim.lr_scheduler

    def warm_up(optimizer):
        parts = schedules.LinearLR(optimizer, 0.2, 1, 4), schedules.CosineAnnealingLR(optimizer, 5)
        return schedules.SequentialLR(optimizer, parts, [4])

    def run(kind, make_schedule, **options):
        layers = [m.nn.Conv2d(2, 3, 3, bias=False), m.nn.BatchNorm2d(3), m.nn.Tanh()]
        model = m.nn.Sequential(*layers, m.nn.Flatten(), m.nn.Linear(12, 2))
        optimizer = kind(model.parameters(), 0.05, **options)
        return {"model": model, "optimizer": optimizer, "schedule": make_schedule(optimizer)}

    return {
        "adam": run(m.optim.Adam, lambda x: schedules.CosineAnnealingLR(x, 8), amsgrad=True),
        "adamw": run(m.optim.AdamW, warm_up, weight_decay=0.1),
        "sgd": run(m.optim.SGD, lambda x: schedules.LambdaLR(x, lambda n: 0.8**n), momentum=0.9),
        "stepped": run(m.optim.SGD, lambda x: schedules.StepLR(x, 2, 0.5)),
        "milestones": run(m.optim.SGD, lambda x: schedules.MultiStepLR(x, [1, 4], 0.5)),
        "exponential": run(m.optim.SGD, lambda x: schedules.ExponentialLR(x, 0.8)),
    }


def train(runs, steps, convert=lambda x: x):
    """The batches come from pullback's random stream, through `convert`."""
    for _ in range(steps):
        x, target = convert(pb.randn(6, 2, 4, 4)), convert(pb.rand(6, 2))
        for run in runs.values():
            run["optimizer"].zero_grad()
            (run["model"](x) - target).square().mean().backward()
            run["optimizer"].step()
            run["schedule"].step()


def weights(runs):
    return {
        f"{name}.{key}": value.numpy()
        for name, run in runs.items()
        for key, value in run["model"].state_dict().items()
    }
