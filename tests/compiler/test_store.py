"""Stored programs: the store saves all the compiler's work, and changes nothing else."""

import dataclasses
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import pullback as pb
from foreign import compiling_device
from processes import run_python, start_python, words_of
from pullback.autodiff import dispatch, programs
from pullback.backends import cache, get_device
from pullback.compiler import keys, store
from pullback.ops.arithmetic import Mul
from small_step import make_step, train

TRAIN = "import small_step; print(small_step.train({device!r}))"
NO_COMPILER = """
import sys
from pullback.autodiff import programs
from pullback.backends import get_device
import small_step
step = small_step.make_step({device!r})
programs.decompose = programs.optimise = programs.compile_graph = None
type(get_device({device!r})).compile = None
print(small_step.digest(step))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PULLBACK_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(store, "is_open", True)
    return tmp_path


@pytest.fixture
def built(folder, monkeypatch):
    """The programs that were not found in the store."""
    made, build = [], programs.compile_graph

    def record(*arguments):
        made.append(build(*arguments))
        return made[-1]

    monkeypatch.setattr(programs, "compile_graph", record)
    return made


@pytest.mark.slow
def test_processes_share_a_store_and_the_next_compiles_nothing(device, folder, monkeypatch):
    processes = [start_python(TRAIN.format(device=device)) for _ in range(2)]
    monkeypatch.setattr(store, "is_open", False)
    expected = [train(device)]
    assert [words_of(process) for process in processes] == [expected] * 2
    assert run_python(NO_COMPILER.format(device=device), PYTHONHASHSEED="1") == expected


def test_a_stored_program_is_the_one_that_was_compiled(device, built):
    expected = train(device)
    assert train(device) == expected
    assert len(built) == len(list(cache.cache_folder().glob("*.program"))) == 1
    (path,) = cache.cache_folder().glob("*.program")
    assert store.fetch(path.stem, get_device(device), None) == built[0]


def test_a_program_for_cuda_is_stored_with_its_cubins(folder):
    pytest.importorskip("cuda.bindings")
    device = get_device(compiling_device("sm_90"))
    x = pb.zeros(1024, 1024, dtype=pb.bfloat16, device=device.name)
    graph = pb.trace(lambda x: x @ x, x)
    program = store.fetch(
        "0" * 64, device, lambda: programs.compile_graph(graph, device, [x._array.layout])
    )
    assert max(call.code.shared_bytes for call in program.calls) > 48 << 10
    assert store.fetch("0" * 64, device, None) == program


def flip_a_bit(path, _):
    data = bytearray(path.read_bytes())
    data[-len(data) // 3] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "deleted": lambda path, _: path.unlink(),
    "empty": lambda path, _: os.truncate(path, 0),
    "cut": lambda path, _: os.truncate(path, path.stat().st_size - 1),
    "flipped": flip_a_bit,
    "another's": lambda path, other: shutil.copy(other, path),
}


@pytest.mark.parametrize("kind", ["program", "kernel"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_compiled_again_and_mended(device, folder, built, kind, damage):
    x = pb.arange(6.0, device=device)
    pb.jit(lambda x: x.cos() - x)(x)
    other = next(folder.glob(f"*.{kind}"))
    before = set(folder.iterdir())

    def check(count):
        assert pb.jit(lambda x: x * x + x)(x).tolist() == [0, 2, 6, 12, 20, 30]
        assert len(built) == count

    check(2)
    (path,) = set(folder.glob("*.program")) - before
    DAMAGE[damage](
        path if kind == "program" else folder / f"{built[1].calls[0].code.binary.key}.kernel", other
    )
    check(3)
    check(3)


def test_a_store_that_cannot_be_written_is_still_read(device, built, monkeypatch):
    def refuse(*_):
        raise OSError(28, "No space left on device")

    x = pb.ones(3, device=device)
    pb.jit(lambda x: x + 1)(x)
    monkeypatch.setattr(cache, "write_atomically", refuse)
    for number in (1, 2, 2):
        assert pb.jit(lambda x, n=number: x + n)(x).tolist() == [1 + number] * 3
    assert len(built) == 3


def test_the_store_is_bounded_and_pushes_out_no_kernel(folder, monkeypatch):
    monkeypatch.setattr(cache.PROGRAMS, "most_bytes", 2000)
    for size in range(2, 50):
        pb.jit(pb.tanh)(pb.ones(size))
    assert 1000 < sum(path.stat().st_size for path in folder.glob("*.program")) < 2500
    assert list(folder.glob("*.kernel"))


def test_whatever_differs_has_a_program_of_its_own(device, built):
    x = pb.arange(1.0, 17.0, device=device).reshape(4, 4)
    shifted = pb.arange(17.0, device=device)[1:].reshape(4, 4)

    def slope(function):
        return lambda x: pb.grad(function(leaf := x.detach().requires_grad_()).sum(), leaf)[0]

    cases = [
        *((lambda x: x + x, y) for y in (x, x.T, x[:2], shifted, x.int())),
        *((lambda x, n=n: 1 / (x * n), x) for n in (0.0, -0.0, 2.0)),
        *((lambda x, n=n: x + pb.tensor([0, 0, 0, n], device=device), x) for n in (1.0, 2.0)),
        *((lambda x, n=n: x.sum(n), x) for n in (0, 1)),
        *((slope(function), x) for function in (pb.sin, pb.cos)),
        (lambda x: x - x.T, x),
        (lambda x: x.T - x, x),
    ]
    for function, y in cases * 2:
        found, expected = (f(y).numpy() for f in (pb.jit(function), function))
        np.testing.assert_array_equal(found, expected)
    assert len(built) == len(cases)


def test_the_key_covers_the_target_and_the_compiler(device, monkeypatch):
    opened = get_device(device)
    found = [keys.program_key("graph", opened, [])]
    for change in ({"is_checked": not opened.target.is_checked}, {"multiprocessors": 7}):
        monkeypatch.setattr(opened, "target", dataclasses.replace(opened.target, **change))
        found.append(keys.program_key("graph", opened, []))
    monkeypatch.setattr(type(opened), "compiler", "a newer one")
    assert len({*found, keys.program_key("graph", opened, []), None}) == 5


def test_an_op_from_outside_the_package_is_not_stored(folder):
    for factor in (2, 3):

        class Scaled(Mul, frozen=True):
            def formula(self, a, b, factor=factor):
                return a * b * factor

        step = pb.jit(lambda x, op=Scaled(): dispatch.apply(op, x, x))  # noqa: B008
        assert step(pb.ones(2)).tolist() == [factor] * 2
    assert not list(folder.glob("*.program"))


EDITED = """
import pathlib, pullback as pb
path = pathlib.Path(pb.__file__).parent / "ops" / "arithmetic.py"
x = pb.full((2,), 3.0)
for step in {steps!r}:
    if step.startswith("x"):
        print(pb.jit(eval("lambda x: " + step))(x)[0].item())
    else:
        path.write_text(path.read_text() + step)
"""


@pytest.mark.slow
def test_edited_source_meets_no_stale_program(folder):
    def run(*steps):
        return run_python(EDITED.format(steps=steps), PYTHONPATH=str(folder / "source"))

    shutil.copytree(Path(pb.__file__).parent, folder / "source" / "pullback")
    assert run("x * x", "# An edit.\n", "x * x * x") == ["9.0", "27.0"]
    assert run("Mul.formula = lambda self, a, b: a + b\n", "x * x") == ["9.0"]
    assert len(list(folder.glob("*.program"))) == 1  # Nothing was stored after an edit.
    assert run("x * x") == ["6.0"]


def test_a_stored_program_has_its_graph_and_its_profile(device, built):
    seen = []
    for _ in range(2):
        step = make_step(device)
        with pb.profile(quiet=True) as profile:
            loss = step().item()
        kernels = [(run.name, run.nbytes) for run in profile.kernels]
        seen.append((loss, kernels, str(*step.func.graphs)))
    assert (seen[0], len(built)) == (seen[1], 1)
    assert "Map(" in seen[1][2]
    assert all(nbytes > 0 for _, nbytes in seen[1][1])


def test_a_stored_program_reports_a_bad_index(device, built):
    x, good, bad = (pb.tensor(data, device=device) for data in ([1.0, 2.0], [1], [2]))
    assert pb.jit(pb.gather)(x, 0, good).tolist() == [2]
    with pytest.raises(IndexError, match="gather"):
        pb.jit(pb.gather)(x, 0, bad).tolist()
    assert len(built) == 1
