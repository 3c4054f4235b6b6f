"""Whether pullback can take a node, found by running its translation on tensors with no memory."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

import pullback as pb
from pullback.autodiff import views
from pullback.autodiff.trees import leaves, map_leaves
from pullback.backends import get_device
from pullback.dtypes import DType, bfloat16, float16, float32
from pullback.errors import OptionError
from pullback.graph import Shape
from pullback.planning.operand import Operand
from pullback.tensors import links
from pullback.torch import private
from pullback.torch.backend import nodes, table
from pullback.torch.backend.nodes import SYMBOLS, name_of, tensors_of
from pullback.torch.private import example_of
from pullback.torch.shapes import DTYPES
from pullback.torch.staging import SEED, Form, Trace, draw_from

_HALVES = {float16, bfloat16}


class Step(NamedTuple):
    """A node that has passed."""

    run: Callable[[Callable[[Node], Any]], Any]
    """Is given the way to look up an input."""
    keeps_alias: bool
    """For a view, whether a write to it reaches its source in pullback too."""


def hinted(x: Any) -> Any:
    """A number as it is in the call that is being compiled."""
    if isinstance(x, SYMBOLS) and (x := private.hint_of(x)) is None:
        raise OptionError("it takes or gives a size or a number that depends on a tensor's values")
    return x


def order_of(x: Tensor) -> Shape:
    sizes, strides = (tuple(map(hinted, each)) for each in (x.shape, x.stride()))
    return Operand(0, float32, sizes, strides).order


def _form(x: Tensor) -> Form:
    if x.dtype not in DTYPES:
        raise OptionError(f"pullback has no {x.dtype}")
    return Form(tuple(map(hinted, x.shape)), DTYPES[x.dtype], order_of(x))


def judge(node: Node, device: torch.device, is_widened: bool = False) -> Step | str:
    """How pullback runs the node on `device`, or why it does not.

    If it `is_widened`, it gives float32 whatever its example has. Later nodes then promote.
    """
    if name_of(node) == "scaled_dot_product_attention":
        return "its flash kernels are quicker"
    if not (tensors_of(node) or nodes.written_by(node)):
        return "it gives no tensor"
    if (translation := table.translation_of(node)) is None:
        return "pullback does not translate it"
    if reason := _objection(node, device):
        return reason
    results = tensors_of(nodes.written_by(node) or node)
    results, reasons = [x.float() for x in results] if is_widened else results, []
    for compute, dtype in _casts(node, results):
        run = functools.partial(_run, node, _call_of(node, translation), compute, dtype)
        try:
            return _try(node, run, results, device)
        except Exception as error:  # Whatever is wrong, PyTorch can still run the node.
            reasons.append(str(error).split("; got")[0])
    return reasons[0]


def _objection(node: Node, device: torch.device) -> str | None:
    given = [x for each in node.all_input_nodes for x in tensors_of(each)]
    is_number = name_of(node) not in table.CONVERSIONS and not nodes.is_view(node)
    # As in PyTorch, a number on the host may meet the tensors of a GPU.
    placed = [x for x in given if x.ndim or not (x.is_cpu and is_number)] + tensors_of(node)
    if any(x.device != device for x in placed):
        return f"it is not all on {device}"
    if name_of(node) in table.PRODUCTS and device.type == "cuda":
        is_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        if is_tf32 and tensors_of(node)[0].dtype is torch.float32:
            return "its TF32 products are quicker"
    return None


def _casts(node: Node, results: list[Tensor]) -> list[tuple[DType | None, DType | None]]:
    """The ways to try, each with the dtype for its float inputs and that for its result.

    Whatever autocast has done to the node shows in the dtype of its example.
    """
    wanted = DTYPES.get(results[0].dtype)
    if name_of(node) in table.LOWERED:
        return [(wanted, None)]
    given = {DTYPES.get(x.dtype) for each in node.all_input_nodes for x in tensors_of(each)}
    is_mixed = results[0].is_floating_point() and {wanted, *given} & _HALVES
    if (
        is_mixed
        and wanted in (float32, *_HALVES)
        and not (nodes.written_by(node) or nodes.is_view(node))
    ):
        return [(None, None), (float32, wanted)]
    return [(None, None)]


class _Call(NamedTuple):
    function: table.Translation
    args: Any
    kwargs: Any
    viewed: Node | None
    """The source, if PyTorch gives a view."""
    is_write: bool


def _call_of(node: Node, function: table.Translation) -> _Call:
    """Layers spell out options that pullback lacks, which do no harm at their defaults."""
    named, args, kwargs = nodes.named_arguments(node, defaults=False), node.args, node.kwargs
    if named:
        first, *others = (item for item in named.items() if not item[0].startswith("_"))
        args, kwargs = first[1:], dict(others)
    viewed = node.all_input_nodes[0] if nodes.is_view(node) else None
    return _Call(function, args, kwargs, viewed, nodes.written_by(node) is not None)


def _run(
    node: Node, call: _Call, compute: DType | None, dtype: DType | None, look_up: Callable[..., Any]
) -> Any:
    def read(x: Any) -> Any:
        if isinstance(x, pb.Tensor):
            return x.to(compute) if compute and x.dtype.is_floating_point else x
        return DTYPES.get(x, x) if isinstance(x, torch.dtype) else x

    args, kwargs = map_leaves(read, _plain(map_arg((call.args, call.kwargs), look_up)))
    out = call.function(*args, **kwargs)
    if call.is_write:
        return out
    if call.viewed is not None:
        # PyTorch's strides have allowed a view, whichever ones pullback has reckoned with.
        return look_up(call.viewed).view(out.shape) if name_of(node) in table.RESHAPES else out
    given = {id(x) for x in leaves((args, kwargs))}

    def finished(x: pb.Tensor) -> pb.Tensor:
        x = x.to(dtype) if dtype and x.dtype.is_floating_point else x
        return views.copy_of(x) if id(x) in given or links.source_of(x) is not None else x

    return map_leaves(finished, out)


def _plain(x: Any) -> Any:
    """FX has lists and dicts of its own, which cannot be changed."""
    if isinstance(x, dict):
        return {key: _plain(item) for key, item in x.items()}
    if isinstance(x, tuple | list):
        return (list if isinstance(x, list) else tuple)(map(_plain, x))
    return x


def _try(node: Node, run: Callable[..., Any], results: list[Tensor], device: torch.device) -> Step:
    inputs, expected = node.all_input_nodes, [_form(x)[:2] for x in results]
    forms = [_form(x) for each in inputs for x in tensors_of(each)]
    written, keeps_alias = nodes.written_by(node), False

    def attempt(seed: pb.Tensor, *leaves_given: pb.Tensor) -> list[pb.Tensor]:
        nonlocal keeps_alias
        draw_from(seed)
        given = (x.detach().clone() for x in leaves_given)

        def stand_in(x: Any) -> Any:
            return next(given) if isinstance(x, Tensor) else hinted(x)

        values = {each: map_leaves(stand_in, _plain(example_of(each))) for each in inputs}
        out = run(values.__getitem__)
        found = leaves(values[written] if written else out)
        if [(x.shape, x.dtype) for x in found] != expected:
            raise OptionError("pullback would give another shape or dtype")
        keeps_alias = all(links.is_view(x) or x is values[inputs[0]] for x in found if inputs)
        return []

    Trace(attempt, [SEED, *forms], get_device(str(device)))
    return Step(run, keeps_alias)
