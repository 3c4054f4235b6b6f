"""The IR, tracing and the graph file."""

import dataclasses
import functools
import itertools
import math
import pickle
import struct

import msgspec
import numpy as np
import pytest

import pullback as pb
import table
from cases import CASES
from mutants import pack, unpack
from pullback import ir
from pullback.ops import OPS


def value(number, *shape, dtype=pb.float32):
    return ir.TensorIr(ir.TensorId(number), shape, dtype)


def ids_from(first):
    counter = itertools.count(first)
    return lambda: ir.TensorId(next(counter))


def names(program):
    return [node.op.name for node in program.nodes]


def test_create_infers_outputs_and_names_everything():
    a, b = value(0, 3, 1), value(1, 4, dtype=pb.float64)
    node = ir.Mul().create(a, b, new_id=ids_from(7))
    assert (node.a, node.b, node.out) == (a, b, value(7, 3, 4, dtype=pb.float64))
    assert (node.inputs, node.outputs) == ((a, b), (node.out,))
    assert str(node) == "%7: float64[3, 4] = Mul() %0 %1"
    assert not hasattr(node, "weight")


def test_a_repeated_input_is_named_as_a_tuple():
    parts = value(0, 2), value(1, 3)
    assert ir.Cat(0).create(*parts, new_id=ids_from(2)).parts == parts


def test_a_derivative_tells_its_output_from_that_of_its_op():
    node = ir.Derivative(ir.Exp(), 0).create(value(0), value(1), new_id=ids_from(2))
    assert (node.output_grad, node.result, node.out) == (value(0), value(1), value(2))


def test_create_checks_before_it_takes_an_id():
    new_id = ids_from(2)
    with pytest.raises(pb.PullbackError, match=r"Add.*\(2,\) and \(3,\)"):
        ir.Add().create(value(0, 2), value(1, 3), new_id=new_id)
    with pytest.raises(pb.PullbackError, match="takes the inputs"):
        ir.Add().create(value(0, 2), new_id=new_id)
    assert new_id() == ir.TensorId(2)


def test_nodes_are_frozen_comparable_hashable_and_picklable():
    def make(factor):
        return ir.Scale(factor).create(value(0, 2), new_id=ids_from(1))

    assert make(2.0) == make(2.0) == pickle.loads(pickle.dumps(make(2.0)))
    assert len({make(f) for f in (2.0, 2.0, 0.0, -0.0, math.nan, math.nan)}) == 4
    assert ir.Add() != ir.Sub()
    for frozen, field in ((make(2.0), "op"), (make(2.0).op, "factor"), (value(0), "shape")):
        with pytest.raises(AttributeError):
            setattr(frozen, field, None)


def test_a_graph_built_from_lists_is_hashable():
    leaf = ir.Leaf((2,), pb.float32).create(new_id=ids_from(0))
    graph = ir.Graph([leaf], [leaf.out], [leaf.out])
    assert {graph} == {ir.Graph((leaf,), leaf.outputs, leaf.outputs)}


def test_create_checks_the_types_of_options():
    node = ir.Sum([0]).create(value(0, 2), new_id=ids_from(1))
    assert {node.op} == {ir.Sum((0,))}
    assert ir.Scale(2).create(value(0), new_id=ids_from(1)).op == ir.Scale(2.0)
    for op in (ir.Scale("2"), ir.Derivative(ir.Sum((0,)), 0)):
        with pytest.raises(pb.PullbackError, match="Expected"):
            op.create(value(0), new_id=ids_from(1))


def test_every_op_is_exported():
    assert {name: getattr(ir, name) for name in OPS} == OPS
    assert set(OPS) <= set(ir.__all__)
    assert [name for name in ir.__all__ if not getattr(ir, name).__doc__] == []


@pytest.mark.parametrize("call", [pb.trace, pb.checkpoint, pb.jit, lambda f: pb.jvp(f, (), ())])
def test_a_result_in_place_of_a_function_is_refused(call):
    with pytest.raises(pb.PullbackError, match=r"takes a function.*got Tensor"):
        call(pb.ones(1))


def test_trace_shows_ops_under_their_own_names():
    def loss(x, w):
        hidden = pb.silu(x @ w).relu().sigmoid().tanh()
        return pb.mse_loss((hidden + hidden - hidden * hidden) * 0.5, hidden)

    program = pb.trace(loss, pb.ones(2, 3), pb.ones(3, 4))
    assert isinstance(program, ir.Graph)
    assert " ".join(names(program)) == (
        "Leaf Leaf Matmul Swish Relu Sigmoid Tanh Add Mul Sub Scale MseLoss"
    )
    assert "= Scale(factor=0.5)" in str(program)


def test_a_traced_gradient_is_computed_afresh(device):
    def gradient(x):
        (x * x * x).sum().backward()
        return x.grad

    x = pb.ones(3, device=device, requires_grad=True)
    program = pb.trace(gradient, x)
    assert x.grad is None
    assert program(pb.tensor([1.0, 2.0, 3.0], device=device)).tolist() == [3, 12, 27]


def test_trace_drops_unused_ops_but_keeps_a_backward_pass():
    def step(x):
        x.exp()
        loss = x.sin().sum()
        loss.backward()
        return loss

    found = names(pb.trace(step, pb.ones(3, requires_grad=True)))
    assert "Exp" not in found
    assert "Derivative" in found


def test_trace_tells_apart_a_tensor_given_twice_and_captured():
    x = pb.tensor([1.0])
    program = pb.trace(lambda a, b: a * 100 + b * 10 + x, x, x)
    x.assign(pb.tensor([9.0]))
    assert program(pb.tensor([3.0]), pb.tensor([2.0])).item() == 321


def test_a_program_is_differentiable_but_not_through_no_grad():
    def function(x):
        with pb.no_grad():
            scale = x * 2
        return (x * scale + x * x.detach()).sum()

    x = pb.tensor([5.0], requires_grad=True)
    assert pb.grad(pb.trace(function, pb.ones(1))(x), x)[0].item() == 15


@pytest.mark.parametrize("read", [float, bool, np.asarray, pb.Tensor.numpy, np.from_dlpack])
def test_trace_refuses_to_freeze_a_value(read):
    with pytest.raises(pb.PullbackError, match="traced tensor"):
        pb.trace(lambda x: read(x.sum()), pb.ones(2))
    assert pb.ones(2).sum().item() == 2


def test_a_program_checks_its_inputs():
    program = pb.trace(pb.exp, pb.ones(2))
    for inputs, cause in [
        ((pb.ones(3),), r"shape \(2,\); got \(3,\)"),
        ((pb.ones(2, dtype=pb.float64),), "be float32; got float64"),
        ((), "takes 1 inputs"),
    ]:
        with pytest.raises(pb.PullbackError, match=cause):
            program(*inputs)


@pytest.mark.parametrize("row", CASES, ids=lambda row: row.name)
def test_each_row_and_its_gradients_survive_a_file(row, tmp_path):
    with_gradients = functools.partial(table.with_gradients, row)
    inputs = table.make_inputs(row, row.dtypes[0], "cpu")
    program = pb.trace(with_gradients, *inputs)
    program.save(tmp_path / "graph")
    loaded = pb.load_graph(tmp_path / "graph")
    assert loaded == program
    assert hash(loaded) == hash(program)
    assert table.bits(loaded(*inputs)) == table.bits(with_gradients(*inputs))


def test_constants_and_nested_results_survive_a_file(device, tmp_path):
    weights = pb.tensor([[1.5, math.inf], [3.0, 4.0]], dtype=pb.bfloat16).T
    mask = pb.tensor([True, False])
    program = pb.trace(lambda x: (x * weights, [None, (mask,)], x), pb.ones(2))
    program.save(tmp_path / "a gräph")
    loaded = pb.load_graph(str(tmp_path / "a gräph"), device=device)
    product, (nothing, (same_mask,)), x = loaded(pb.tensor([2.0, 1.0], device=device))
    assert product.tolist() == [[3.0, 3.0], [math.inf, 4.0]]
    assert (nothing, same_mask.tolist(), x.tolist()) == (None, [True, False], [2.0, 1.0])
    assert same_mask.device == device


@pytest.fixture
def saved(tmp_path):
    bias = pb.tensor([1.0, 2.0])
    pb.trace(lambda x: (x + bias).sum(0), pb.ones(3, 2)).save(tmp_path / "graph")
    return tmp_path / "graph"


def rewrite(path, change):
    """Edits the description, and recomputes the checksum."""
    description, data = unpack(path.read_bytes())
    change(description)
    path.write_bytes(pack(msgspec.msgpack.encode(description), data))


def test_any_changed_or_missing_byte_is_noticed(saved):
    contents = saved.read_bytes()
    for at in range(len(contents)):
        for damaged in (
            contents[:at],
            contents[:at] + bytes([contents[at] ^ 1]) + contents[at + 1 :],
        ):
            saved.unlink()  # Some file systems flush a file that is overwritten.
            saved.write_bytes(damaged)
            with pytest.raises(pb.PullbackError, match="cannot load the graph"):
                pb.load_graph(saved)


def test_a_newer_version_asks_for_an_upgrade(saved):
    contents = saved.read_bytes()
    saved.write_bytes(contents[:8] + struct.pack("<I", 2) + contents[12:])
    with pytest.raises(pb.PullbackError, match=r"version 2.*upgrade"):
        pb.load_graph(saved)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda d: d["nodes"][2]["op"].update(name="os.system"), "does not have"),
        (lambda d: d["nodes"][3]["op"]["options"].update(axes=[5]), "axes must be"),
        (lambda d: d["nodes"][3]["op"]["options"].update(axes="0"), "Expected `array`"),
        (lambda d: d["nodes"][3]["op"]["options"].update(extra=1), "option 'extra' of Sum.*newer"),
        (lambda d: d["nodes"][3]["op"]["options"].pop("axes"), "has the options"),
        (lambda d: d["nodes"][2].update(outputs=[[2, [9, 2], "float32"]]), "shape rule"),
        (lambda d: d["nodes"][2].update(inputs=[0, 3]), "no earlier node"),
        (lambda d: d["nodes"].append(d["nodes"][3]), "defined twice"),
        (lambda d: d.update(inputs=[]), "each Leaf"),
        (lambda d: d.update(constants=[[1, 4]]), "too long or damaged"),
        (lambda d: d.update(constants=[[1, 4], [1, 4]]), "listed once"),
        (lambda d: d.update(result=functools.reduce(lambda x, _: [x], range(600), 0)), "nests"),
        (lambda d: d["nodes"][2]["op"].update(name="x" * 10**6), "x…$"),
        (lambda d: d.update(result=[4]), "1 outputs"),
    ],
)
def test_a_graph_that_breaks_a_rule_is_refused(saved, change, cause):
    rewrite(saved, change)
    with pytest.raises(pb.PullbackError, match=cause):
        pb.load_graph(saved)


def test_an_option_that_a_file_lacks_takes_its_default(saved):
    """As it will when an op gains an option."""
    program = pb.load_graph(saved)
    rewrite(saved, lambda d: d["nodes"][3]["op"]["options"].pop("keepdim"))
    assert pb.load_graph(saved) == program


def test_a_graph_that_would_not_load_is_not_saved(saved):
    class Sum(ir.Sum, frozen=True):
        pass

    program = pb.load_graph(saved)
    *others, last = program.nodes
    for op, cause in [(Sum((0,)), "not an op of pullback.ir"), (ir.Sum((1,)), "shape rule")]:
        node = ir.Node(op, last.inputs, last.outputs)
        edited = dataclasses.replace(program, nodes=(*others, node))
        with pytest.raises(pb.PullbackError, match=cause):
            edited.save(saved)
    assert pb.load_graph(saved) == program


def test_file_errors_name_the_path_and_lose_nothing(saved, monkeypatch):
    with pytest.raises(OSError, match="absent") as caught:
        pb.load_graph(saved.parent / "absent")
    assert isinstance(caught.value, pb.PullbackError)

    def fail(*_):
        raise OSError(28, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr("os.replace", fail)
    with pytest.raises(pb.PullbackError, match="No space"):
        pb.trace(pb.exp, pb.ones(1)).save(saved)
    assert [path.read_bytes() for path in saved.parent.iterdir()] == [before]


def test_a_program_is_frozen_and_picklable(saved):
    program = pb.load_graph(saved)
    assert pickle.loads(pickle.dumps(program))(pb.ones(3, 2)).tolist() == [6, 9]
    with pytest.raises(dataclasses.FrozenInstanceError):
        program.nodes = ()
    with pytest.raises(TypeError):
        program.constants[ir.TensorId(1)] = b""
