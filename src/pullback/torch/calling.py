"""Calling a routine on PyTorch's tensors, and putting the call on PyTorch's tape.

As with single ops, plain tensors skip the dispatcher. Any others go through an operator that takes
the routine's key, so that transforms, modes and `torch.compile` see one call.
"""

import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from pullback.backends.cache import key_of
from pullback.backends.forking import delaying_forks
from pullback.compiler.program import NO_STASH, Stash
from pullback.errors import AutodiffError
from pullback.ops.rules import Needs
from pullback.torch import private, shortcuts
from pullback.torch.autograd import needs_of, recorder, saved_primals
from pullback.torch.execution import Launcher, describe, is_plain, is_transformed
from pullback.torch.routines import Routine, Split, spread
from pullback.torch.schemas import LIBRARY
from pullback.torch.shapes import TORCH_DTYPES
from pullback.torch.tracing import untraced

_Run = Callable[[Routine, Sequence[Tensor]], Sequence[Tensor]]

_MOST_ARGUMENTS = 32
"""The dispatcher has a limit, so more inputs go in a list, which `is_grads_batched` refuses."""

_by_key: weakref.WeakValueDictionary[str, Routine] = weakref.WeakValueDictionary()
_compiled: set[Routine] = set()
"""Those that a compiled graph may name."""
_numbers = itertools.count()
_defining = threading.Lock()


def call(routine: Routine, inputs: Sequence[Tensor], *, plain: bool = False) -> Sequence[Tensor]:
    """The routine's outputs. `plain` says that the inputs are already known to be so."""
    if plain or is_plain(inputs):
        return _record(routine, inputs, _launch)
    return _dispatch(routine, inputs)


def _launcher(routine: Routine, inputs: Sequence[Tensor], stash: Stash = NO_STASH) -> Launcher:
    if not (launcher := shortcuts.find((routine, stash), inputs)):
        launcher = routine.launcher(*map(describe, inputs), stash=stash)
        shortcuts.remember((routine, stash), inputs, launcher)
    return cast(Launcher, launcher)


def _launch(routine: Routine, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    return _launcher(routine, inputs).run(inputs)


def _run(routine: Routine, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """`call`, where nothing is to be differentiated."""
    launcher = shortcuts.find((routine, NO_STASH), inputs)
    return launcher.run(inputs) if launcher else call(routine, inputs)


class _Call(NamedTuple):
    routine: Routine
    needs: Needs
    split: Split | None
    run: _Run


def _record(routine: Routine, inputs: Sequence[Tensor], run: _Run) -> Sequence[Tensor]:
    needs = needs_of(inputs)
    if private.is_in_forward_mode():
        return _recorded(_Call(routine, (True,) * len(inputs), None, run), *inputs)
    if not (True in needs and True in routine.depends(needs)):
        return run(routine, inputs)
    split = None if run is not _launch and is_transformed() else routine.split(needs)
    return _recorded(_Call(routine, needs, split, run), *inputs)


def _forward(ctx: Any, call: _Call, *inputs: Tensor) -> Sequence[Tensor]:
    routine, needs, split, run = call
    ctx.routine, ctx.split, ctx.depends = routine, split, routine.depends(needs)
    ctx.set_materialize_grads(False)
    if split is None:
        outputs = run(routine, inputs)
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)
    else:
        ctx.stasher = None
        if run is _launch and split.extra > 1:
            ctx.stasher = _launcher(split.forward, inputs, split.stash)
        made = ctx.stasher.run(inputs) if ctx.stasher else run(split.forward, inputs)
        outputs, extra = made[: len(routine.outputs)], made[len(routine.outputs) :]
        stored, ctx.first_kept = map(made.__getitem__, split.stored), len(extra)
        ctx.save_for_backward(*extra, *itertools.compress(inputs, split.kept), *stored)
    if False in ctx.depends:
        pairs = zip(outputs, ctx.depends, strict=True)
        ctx.mark_non_differentiable(*[x for x, depends in pairs if not depends])
    return outputs


def _backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    pairs = zip(grads, ctx.depends, strict=True)
    present = tuple([depends and grad is not None for grad, depends in pairs])
    if True not in present:
        return (None,) * len(ctx.needs_input_grad)
    split, saved, given = ctx.split, ctx.saved_tensors, itertools.compress(grads, present)
    if split and not (torch.is_grad_enabled() or private.is_in_forward_mode()):
        routine, found = split.backward(present)
        run = (
            functools.partial(_run_on_stash, ctx.stasher, split.stash.room) if ctx.stasher else _run
        )
        return None, *spread(run(routine, (*saved, *given)) if True in found else (), found)
    kept, first = (split.kept, ctx.first_kept) if split else ((True,) * len(saved), 0)
    routine = ctx.routine.vjp(ctx.needs_input_grad[1:], kept, present)
    return None, *_call_derived(routine, (*saved[first : first + sum(kept)], *given))


def _run_on_stash(
    stasher: Launcher, room: int, routine: Routine, inputs: Sequence[Tensor]
) -> Sequence[Tensor]:
    """The first inputs are the stash that `stasher` made.

    Eager mode frees each saved value as it goes. To need no more memory than that, the last
    backward pass writes its temporary values over those that it has done with.
    """
    stashed, is_last = stasher.stashed, not private.is_graph_kept()
    pieces, key = stashed[-1].piece + 1, (routine, stasher)
    launcher = is_last and shortcuts.find(key, inputs)
    if is_last and not launcher and is_plain(inputs):
        values = [x.description(inputs[0].device) for x in stashed]
        launcher = routine.launcher(
            *values, *map(describe, inputs[pieces:]), stash=Stash(len(stashed), 0, room)
        )
        shortcuts.remember(key, inputs, launcher)
    if not launcher:
        return _run(routine, (*(x.view(inputs) for x in stashed), *inputs[pieces:]))
    torch.autograd.graph.increment_version(inputs[:pieces])  # If this pass fails, none can follow.
    return cast(Launcher, launcher).run(inputs)


def _jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
    present = tuple(tangent is not None for tangent in tangents)
    with saved_primals(ctx) as primals:
        given = (*primals, *itertools.compress(tangents, present))
        moved = _call_derived(ctx.routine.jvp(present), given)
        return tuple(
            primals[0].new_zeros(out.shape, dtype=TORCH_DTYPES[out.dtype])
            if depends and tangent is None
            else (tangent if depends else None)
            for tangent, out, depends in zip(moved, ctx.routine.outputs, ctx.depends, strict=True)
        )


def _call_derived(routine: Routine, inputs: Sequence[Tensor]) -> list[Tensor | None]:
    return spread(call(routine, inputs) if routine.outputs else (), routine.present)


_recorded = recorder("Routine", _forward, _backward, _jvp)


def _dispatch(routine: Routine, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    routine, count = routine.foreseeable(), min(len(inputs), _MOST_ARGUMENTS)
    rest = [[*inputs[count:]]] if len(inputs) > count else []
    with delaying_forks(), _defining:
        operator = _operator(count, bool(rest), len(routine.outputs))
    returned = operator(_key(routine), *inputs[:count], *rest)
    return (returned,) if len(routine.outputs) == 1 else tuple(returned)


def _key(routine: Routine) -> str:
    """It covers the results' forms, since PyTorch keeps compiled graphs on disk by their text."""
    if _key not in routine.known:
        forms = [(x.shape, x.dtype) for x in routine.outputs], routine.orders
        key = f"{routine.name} {next(_numbers)} {key_of(repr(forms).encode())[:16]}"
        _by_key[key], routine.known[_key] = routine, key
    return str(routine.known[_key])


def _find(key: str) -> Routine:
    if (routine := _by_key.get(key)) is None:
        raise AutodiffError(
            f"wrap: this graph calls {key.split()[0]}, a function of another process. "
            "A wrapped function can be compiled, but not exported"
        )
    if routine.is_stale and routine.is_stale():
        raise AutodiffError(
            f"wrap: Python state that {routine.name} reads has changed, which torch.compile "
            "cannot see. Pass that value as an argument"
        )
    return routine


def _flat(arguments: Sequence[Any]) -> list[Any]:
    *first, last = arguments
    return [*first, *last] if isinstance(last, list) else [*first, last]


@functools.cache
def _operator(count: int, has_rest: bool, outputs: int) -> Any:
    name = f"routine_{count}{'_more' * has_rest}_{outputs}"
    arguments = [
        "str key",
        *(f"Tensor x{at}" for at in range(count)),
        *["Tensor[] rest"] * has_rest,
    ]
    tags = (torch.Tag.pt2_compliant_tag,)
    LIBRARY.define(
        f"{name}({', '.join(arguments)}) -> ({', '.join(['Tensor'] * outputs)})", tags=tags
    )
    overload = getattr(torch.ops.pullback, name).default

    def kernel(function: _Run) -> Callable[..., Any]:
        def unpacked(key: str, *arguments: Any) -> Any:
            results = function(_find(key), _flat(arguments))
            return results[0] if outputs == 1 else tuple(results)

        return unpacked

    for key, function in (("CPU", _kernel), ("CUDA", _kernel), ("Autograd", _autograd_kernel)):
        LIBRARY.impl(name, untraced(kernel(function)), key)
    torch.library.register_fake(overload, kernel(_fake_kernel), lib=LIBRARY)
    torch.library.register_vmap(overload, _vmap_rule, lib=LIBRARY)
    return overload


def _kernel(routine: Routine, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    return routine.launcher(*map(describe, inputs), stash=NO_STASH).run(inputs)


def _autograd_kernel(routine: Routine, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    if is_plain(inputs):
        return _record(routine, inputs, _launch)
    below = private.below_autograd()

    def redispatch(routine: Routine, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        with below:
            return _dispatch(routine, inputs)

    with private.single_level():
        return _record(routine, inputs, redispatch)


def _fake_kernel(routine: Routine, inputs: Sequence[Tensor]) -> list[Tensor]:
    _compiled.add(routine)
    device = inputs[0].device
    return [
        torch.empty_permuted(x.shape, order, dtype=TORCH_DTYPES[x.dtype], device=device)
        for x, order in zip(routine.outputs, routine.orders, strict=True)
    ]


def _vmap_rule(info: Any, dims: Sequence[Any], key: str, *arguments: Any) -> Any:
    pairs = [*zip(_flat(arguments), _flat(dims[1:]), strict=True)]
    routine = _find(key).vmap(tuple(axis is not None for _, axis in pairs), int(info.batch_size))
    results = call(routine, [x if axis is None else x.movedim(axis, 0) for x, axis in pairs])
    return (results[0], 0) if len(results) == 1 else (tuple(results), (0,) * len(results))
