"""Saving and loading."""

import json
import math
import os
import re

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import pullback as pb
from pullback.dtypes import TENSOR_DTYPES


def described(item):
    """Everything about a nest that should survive, in a form that compares."""
    if isinstance(item, pb.Tensor):
        return item.dtype, item.shape, item.numpy().tobytes()
    if isinstance(item, dict):
        return dict, [(described(key), described(value)) for key, value in item.items()]
    if isinstance(item, list | tuple):
        return type(item), [described(part) for part in item]
    return repr(item)


def test_a_flat_dict_is_a_plain_file_both_ways(tmp_path):
    values = pb.arange(6).reshape(2, 3).T
    tensors = {f"a.{dtype}": values.to(dtype) for dtype in TENSOR_DTYPES}
    tensors |= {"0-d": pb.tensor(1.5), "empty": pb.zeros(0, 3), "größe": pb.ones(1)}
    pb.save(tensors, tmp_path / "ours")
    theirs = safetensors.torch.load_file(tmp_path / "ours")
    assert theirs.keys() == tensors.keys()
    assert theirs["a.bfloat16"].dtype is torch.bfloat16
    assert theirs["a.bfloat16"].tolist() == values.tolist()
    safetensors.torch.save_file(theirs, tmp_path / "theirs", {"format": "pt"})
    assert described(pb.load(tmp_path / "ours")) == described(tensors)
    loaded = pb.load(str(tmp_path / "theirs"))
    assert described(dict(sorted(loaded.items()))) == described(dict(sorted(tensors.items())))


def test_a_nest_comes_back_whole(tmp_path, device):
    x = pb.ones(2, device=device)
    nest = {
        "a": {"b": x, 0: [x * 2, (), None], (1, "c"): {}},
        "a.b": x * 3,
        "__metadata__": x * 4,
        "plain": (math.inf, -math.inf, math.nan, -0.0, 0.1, 2**70, True, "inf\n\udc80"),
        "tag": {"tensor": "a.b"},
    }
    pb.save(nest, tmp_path / "nest")
    loaded = pb.load(tmp_path / "nest", device=device)
    assert described(loaded) == described(nest)
    assert (loaded["a.b"].device, pb.load(tmp_path / "nest")["a.b"].device) == (device, "cpu")
    pb.save(loaded, tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == (tmp_path / "nest").read_bytes()


def test_every_cut_and_every_changed_byte_is_refused(tmp_path):
    path, nest = tmp_path / "file", {"w": pb.arange(4.0), "step": 7}
    pb.save(nest, path)
    whole = path.read_bytes()
    name = range(whole.index(b"__metadata__"), whole.index(b"pullback") + len("pullback"))
    for at in range(len(whole)):
        path.write_bytes(whole[:at])
        with pytest.raises(pb.PullbackError, match="cut short"):
            pb.load(path)
        if at not in name:  # Under another name, our entry is just some other tool's.
            path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
            with pytest.raises(pb.PullbackError, match=re.escape(f"cannot load {path}")):
                pb.load(path)


def test_other_files_are_explained(tmp_path):
    path = tmp_path / "file"
    with pytest.raises(OSError, match="No such file") as missing:
        pb.load(path)
    assert isinstance(missing.value, pb.PullbackError)
    torch.save({}, path)
    with pytest.raises(pb.PullbackError, match=r"as torch\.save writes"):
        pb.load(path)
    pb.trace(pb.exp, pb.ones(1)).save(path)
    with pytest.raises(pb.PullbackError, match="load_graph"):
        pb.load(path)
    safetensors.numpy.save_file({"q": np.zeros(2, np.int8)}, path)
    with pytest.raises(pb.PullbackError, match="'q' has the dtype I8"):
        pb.load(path)
    safetensors.numpy.save_file({"q": np.zeros(2)}, path, {"pullback": json.dumps({"version": 2})})
    with pytest.raises(pb.PullbackError, match=r"version 2 .* upgrade"):
        pb.load(path)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "file"
    pb.save({"step": 1}, path)
    with pytest.raises(TypeError, match=r"Linear at 'run.0'; save its .state_dict\(\)"):
        pb.save({"run": [pb.nn.Linear(1, 1)]}, path)

    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(pb.PullbackError, match="No space left"):
        pb.save({"step": 2}, path)
    assert (pb.load(path), list(tmp_path.iterdir())) == ({"step": 1}, [path])


def test_what_was_trained_is_trained_after_loading(tmp_path):
    x = pb.ones(2)
    saved = [x, x.clone().requires_grad_(), pb.nn.Parameter(x), pb.nn.Parameter(x, False)]
    pb.save(saved, tmp_path / "state")
    found = pb.load(tmp_path / "state")
    assert [(type(y), y.requires_grad) for y in found] == [
        (type(y), y.requires_grad) for y in saved
    ]
