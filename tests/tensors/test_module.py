"""Modules and containers: the tree, its state and its conversions."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

import pullback as pb
from pullback import nn


class Scaler(nn.Module):
    def __init__(self, value=2.0):
        super().__init__()
        self.register_buffer("count", pb.zeros((), dtype=pb.int64))
        self.register_buffer("scratch", pb.zeros(2), persistent=False)
        self.weight = nn.Parameter(pb.full((1, 2, 2, 2), value))
        self.register_parameter("bias", None)

    def forward(self, x):
        return x * self.weight


def test_large_modules_are_imported_on_first_use():
    code = (
        "import sys, pullback as pb\n"
        "assert not {'pullback.nn', 'pullback.align', 'torch', 'onnx'} & set(sys.modules)\n"
        "assert pb.nn.Module and not hasattr(pb, 'nothing')"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_shared_parts_are_listed_once_and_saved_under_every_name():
    shared = Scaler()
    model = nn.Sequential(shared, nn.Sequential({"inner": Scaler(3.0)}), shared)
    assert [name for name, _ in model.named_parameters()] == ["0.weight", "1.inner.weight"]
    assert [name for name, _ in model.named_modules()] == ["", "0", "1", "1.inner"]
    assert list(model.state_dict()) == [
        f"{at}.{name}" for at in ("0", "1.inner", "2") for name in ("weight", "count")
    ]
    model(pb.ones(1, 2, 2, 2)).sum().backward()
    assert shared.weight.grad.unbind()[0].tolist() == [[[12.0] * 2] * 2] * 2
    model.zero_grad()
    assert shared.weight.grad is None
    assert not model.eval()[1][0].training


def test_a_state_dict_is_a_snapshot_and_loads_into_the_modules_own_types(device):
    source, target = Scaler(), Scaler(0.0).to(device, pb.float16, memory_format=pb.channels_last)
    state, weight = source.state_dict(), target.weight
    source.weight.assign(pb.zeros(1, 2, 2, 2))
    assert target.load_state_dict(state | {"count": np.array(5)}) == ([], [])
    assert target.weight is weight
    assert (weight.dtype, weight.device, weight.requires_grad) == (pb.float16, device, True)
    assert weight.is_contiguous(pb.channels_last)
    assert (weight.sum().item(), target.count.item(), target.count.dtype) == (16, 5, pb.int64)
    assert target.scratch.device == device


def test_a_refused_state_dict_changes_nothing():
    module = Scaler()
    with pytest.raises(pb.PullbackError, match=r"missing: \['count'\], unexpected: \['other'\]"):
        module.load_state_dict({"weight": pb.zeros(1, 2, 2, 2), "other": pb.zeros(1)})
    with pytest.raises(pb.PullbackError, match=r"count is \(\), not \(3,\)"):
        module.load_state_dict({"weight": pb.zeros(1, 2, 2, 2), "count": pb.zeros(3)})
    assert module.weight.sum().item() == 16
    assert module.load_state_dict({"other": 1}, strict=False) == (["weight", "count"], ["other"])


def test_state_cannot_drop_out_unnoticed():
    module = Scaler()
    with pytest.raises(TypeError, match="'weight' must be a Parameter or None; got Tensor"):
        module.weight = module.weight * 2
    with pytest.raises(TypeError, match="'count' must be a Tensor"):
        module.count = 3
    with pytest.raises(ValueError, match="without dots"):
        module.register_buffer("a.b", pb.zeros(1))
    with pytest.raises(TypeError, match="must be a Module"):
        nn.Sequential(pb.relu)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_has_state_of_its_own(duplicate):
    original = nn.ParameterDict({"a": pb.ones(2)})
    original["tied"] = original["a"]
    twin = duplicate(original)
    twin["a"].assign(pb.zeros(2))
    assert [x.tolist() for x in (original["a"], *twin.parameters())] == [[1, 1], [0, 0]]
    assert twin["tied"] is twin["a"]


def test_lists_renumber_and_slice():
    a, b, c = Scaler(), Scaler(), Scaler()
    modules = nn.ModuleList([a, c]).insert(1, b)
    assert list(modules.named_children()) == [("0", a), ("1", b), ("2", c)]
    assert (list(modules[1:]), modules[-1], len(modules)) == ([b, c], c, 3)
    del modules[0]
    assert list(modules.named_children()) == [("0", b), ("1", c)]
    assert list(nn.Sequential(a, b)[1:].append(c).named_children()) == [("1", b), ("2", c)]
    with pytest.raises(IndexError, match="no index 2 in 2 items"):
        modules[2]
    assert repr(modules) == "ModuleList(\n  (0): Scaler()\n  (1): Scaler()\n)"


def test_a_child_may_point_back_to_its_owner():
    model = pb.nn.Sequential(pb.nn.Linear(2, 2))
    model[0].owner = model
    assert [name for name, _ in model.named_parameters()] == ["0.weight", "0.bias"]
    del model[0].owner


def test_modes_and_apply_do_not_return_to_an_owner():
    class Frozen(nn.Module):
        def train(self, mode=True):
            return super().train(False)

    owner, seen = nn.Sequential(nn.ReLU(), Frozen()), []
    owner[0].owner = owner[1].owner = owner
    assert [x.training for x in owner.train().modules()] == [True, True, False]
    assert not any(x.training for x in owner.eval().modules())
    owner.apply(seen.append)
    assert seen == [*owner, owner]
    assert "(owner): ..." in repr(owner)


def test_extra_state_is_saved_under_pytorchs_name():
    def model(library, names):
        class Named(library.Module):
            def get_extra_state(self):
                return self.names

            def set_extra_state(self, state):
                self.names = state

        made = library.Sequential(Named())
        made[0].names = names
        return made

    state, other = model(nn, ["cat"]).state_dict(), model(nn, [])
    assert state == model(torch.nn, ["cat"]).state_dict()
    other.load_state_dict(state)
    assert other[0].names == ["cat"]
    with pytest.raises(pb.PullbackError, match=r"missing: \['0._extra_state'\]"):
        other.load_state_dict({})


@pytest.mark.parametrize("name", ["state_dict", "_save_to_state_dict", "_load_from_state_dict"])
def test_an_override_that_would_be_passed_by_raises(name):
    model = nn.Sequential(type("Own", (nn.Module,), {name: lambda *_: None})())
    with pytest.raises(pb.PullbackError, match=f"Own.{name} would not be called"):
        model.load_state_dict(model.state_dict())
