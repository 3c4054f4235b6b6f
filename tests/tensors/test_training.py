"""Whole training runs: repeated, resumed and compiled."""

import copy
import signal
import subprocess
import sys

import pytest

import pullback as pb
import resumable
from pullback import nn
from table import assert_close


def test_a_run_that_is_killed_and_resumed_ends_with_the_same_bits(tmp_path, device, threads):
    whole, again, broken = (tmp_path / name for name in ("whole", "again", "broken"))
    assert resumable.train(whole, device) == 1  # Autocast inside a step needs only one trace.
    threads(3)
    resumable.train(again, device)
    killed = subprocess.run([sys.executable, resumable.__file__, broken, device, "4"])
    halfway = pb.load(broken)
    assert (killed.returncode, halfway["step"]) == (-signal.SIGKILL, 3)
    resumable.train(broken, device)
    assert whole.read_bytes() == again.read_bytes() == broken.read_bytes()
    final = pb.load(whole)["model"]
    assert not any(pb.equal(final[name], halfway["model"][name]) for name in final)


def test_a_jitted_model_follows_its_mode_its_statistics_and_autocast():
    pb.manual_seed(0)
    eager = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4, momentum=None), nn.Dropout())
    model = copy.deepcopy(eager)
    jitted = pb.jit(model)
    for training, mixed in [(True, False), (False, False), (True, True)] * 2:
        x, outputs = pb.randn(9, 6), []
        for module, call in (eager, eager), (model, jitted):
            state = pb.get_rng_state()
            module.train(training)
            with pb.no_grad(), pb.autocast("cpu", enabled=mixed):
                outputs.append(call(x))
            pb.set_rng_state(state)
        assert outputs[0].dtype is outputs[1].dtype
        assert_close(outputs[1].numpy(), outputs[0].numpy(), 0.02 if mixed else 1e-3)
    assert (len(jitted.graphs), model[1].num_batches_tracked.item()) == (3, 4)
    assert_close(model[1].running_var.numpy(), eager[1].running_var.numpy(), 1e-2)


def test_a_jitted_model_notices_new_parts_and_new_buffers():
    model, x = nn.Sequential(nn.BatchNorm1d(4), nn.Identity()), pb.arange(36.0).reshape(9, 4)
    jitted = pb.no_grad(pb.jit(model))
    assert jitted(x).min() < 0
    model[1] = nn.ReLU()
    assert jitted(x).min() == 0
    model.half().float()
    jitted(x)
    assert model[0].running_mean[0].item() == pytest.approx(16 * (1 - 0.9**3), rel=1e-3)
