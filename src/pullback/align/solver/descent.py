"""The steps that every stage takes at one level of its pyramid."""

import math
from collections.abc import Callable

import pullback as pb

STEP_PIXELS = 0.5
EPSILON = 1e-3
BETAS = (0.6, 0.999)
"""With the usual 0.9, momentum would still be swinging when a level's few steps end."""
WORTH_COMPILING = {"cpu": 4e6, "gpu": 2e8}
"""Pixels times steps. Below this, tracing and compiling take longer than replays would save."""


def step_size(step: int, steps: int) -> float:
    """In pixels of the level. It falls along a cosine."""
    return STEP_PIXELS * (1 + math.cos(math.pi * step / steps)) / 2


def descend(
    loss: Callable[[], pb.Tensor],
    unknown: pb.Tensor,
    steps: int,
    pixels: int,
    after_step: Callable[[int], None] | None = None,
) -> pb.Tensor:
    """Lowers a mean over `pixels` with Adam, and gives its value before each step.

    Nothing here waits for a GPU.
    """
    # The gradients of a mean shrink as the image grows, so Adam's epsilon must too.
    optimiser = pb.optim.Adam([unknown], betas=BETAS, eps=EPSILON / pixels)

    def step() -> pb.Tensor:
        value = loss()
        value.backward()
        optimiser.step()
        optimiser.zero_grad()
        return value.detach()

    # The choice never depends on timing or on the cache, since the two can round differently.
    is_compiled = pixels * steps >= WORTH_COMPILING["cpu" if unknown.device == "cpu" else "gpu"]
    run, values = pb.jit(step) if is_compiled else step, []
    with pb.enable_grad():
        for index in range(steps):
            optimiser.param_groups[0]["lr"] = step_size(index, steps)
            values.append(run())
            if after_step is not None:
                after_step(pixels)
    return pb.stack(values)
