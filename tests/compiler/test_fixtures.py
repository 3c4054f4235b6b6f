"""Files that earlier versions wrote. If one fails, mend the code: a fixture never changes."""

import subprocess
import sys

import numpy as np
import pytest

import pullback as pb
import stored
import table

TOLERANCE = 4 * table.TOLERANCE[pb.float32]  # That of second derivatives in the table of ops.


def fixtures(pattern):
    found = sorted(stored.FOLDER.glob(pattern))
    assert found, f"no fixture matches {pattern}"
    return pytest.mark.parametrize("path", found, ids=lambda path: path.stem)


def check_graph(path, device, wrap=lambda program: program):
    expected = dict(np.load(path.with_suffix(".npz")))
    names = [name for name in expected if name.startswith("input ")]
    inputs = [pb.tensor(expected.pop(name), device=device) for name in names]
    results = wrap(pb.load_graph(path, device))(*inputs)
    for actual, (name, values) in zip(results, expected.items(), strict=True):
        table.assert_close(actual.numpy(), values, TOLERANCE, name)


@fixtures("step-*.graph")
@pytest.mark.parametrize("wrap", [lambda fn: fn, pb.jit], ids=["eager", "jit"])
def test_a_saved_backward_pass_gives_its_gradients(path, wrap, device):
    check_graph(path, device, wrap)


@fixtures("ops-*.graph")
def test_every_saved_op_gives_its_values(path):
    check_graph(path, "cpu")


def test_every_op_option_and_rule_has_a_fixture():
    assert not stored.missing_features(), "run tools/write_fixtures.py ops VERSION"


@fixtures("checkpoint-*.safetensors")
def test_training_resumes_from_a_saved_checkpoint(path):
    saved, known = pb.load(path), stored.trainings(pb)
    runs = {name: known[name] for name in saved["runs"]}  # Later versions may know more.
    for name, state in saved["runs"].items():
        for key, part in runs[name].items():
            part.load_state_dict(state[key])
    pb.set_rng_state(saved["rng"])
    stored.train(runs, saved["steps left"])
    found = stored.weights(runs)
    for name, values in np.load(path.with_suffix(".npz")).items():
        table.assert_close(found[name], values, TOLERANCE, name)


@fixtures("checkpoint-*.safetensors")
def test_a_saved_checkpoint_keeps_each_dtype_and_container(path):
    saved = pb.load(path)
    assert repr(saved["plain"]) == repr(stored.PLAIN)
    for name, tensor in saved["samples"].items():
        np.testing.assert_array_equal(tensor.numpy(), stored.samples()[name], strict=True)
    assert len(saved["samples"]) >= 8


def test_the_writer_refuses_to_replace_a_fixture():
    tool = stored.FOLDER.parent.parent / "tools" / "write_fixtures.py"
    done = subprocess.run([sys.executable, tool, "step", "0.1"], capture_output=True, text=True)
    assert (done.returncode, "never written again" in done.stderr) == (1, True)
