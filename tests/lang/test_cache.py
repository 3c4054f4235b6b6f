"""The kernel cache is only a shortcut, whatever happens to its folder."""

import os
import time

import pytest

from processes import needs_posix, run_python, start_python, words_of
from pullback.backends import cache
from pullback.backends.cache import compile_cached

WORK = """
import pullback as pb
x = pb.ones(3, device={device!r})
print((x + x).sum().item(), pb.jit(lambda x: (x * 3).abs().amax())(x).item())
"""
RESULTS = ["6.0", "3.0"]
pytestmark = pytest.mark.slow

NO_COMPILER = """
from pullback.backends.cpu.machine import Machine
Machine._compile = None
if {device!r} == "cuda":
    from pullback.backends.cuda import compiler
    compiler._compile = print
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PULLBACK_CACHE_DIR", str(tmp_path))
    return tmp_path


def test_several_processes_fill_one_cache_and_the_next_compiles_nothing(folder, device):
    if device == "webgpu":
        pytest.skip("WebGPU leaves caching to its driver")
    processes = [start_python(WORK.format(device=device)) for _ in range(3)]
    assert [words_of(process) for process in processes] == [RESULTS] * 3
    assert {path.suffix for path in folder.iterdir()} == {".kernel", ".program"}
    assert run_python((NO_COMPILER + WORK).format(device=device)) == RESULTS


@needs_posix
def test_a_full_cache_is_left_clean_and_a_damaged_one_is_mended(folder):
    work = WORK.format(device="cpu")
    no_room = "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (100, r.RLIM_INFINITY))"
    assert run_python(no_room + work, PYTHONDONTWRITEBYTECODE="1") == RESULTS
    assert not list(folder.iterdir())
    run_python(work)
    first, second, cut, pipe, endless, *_ = sorted(folder.glob("*.kernel"))
    first.write_bytes(second.read_bytes())  # A sound kernel, under another's name.
    os.truncate(second, 2**32)
    os.truncate(cut, 100)
    pipe.unlink()
    os.mkfifo(pipe)
    endless.unlink()
    endless.symlink_to("/dev/zero")
    (folder / f"{'0' * 64}.kernel").symlink_to("absent")
    assert run_python(work) == RESULTS
    assert run_python(NO_COMPILER.format(device="cpu") + work) == RESULTS


def test_a_read_only_cache_is_read_and_an_unusable_one_only_costs_time(folder, monkeypatch):
    compiled = []

    def compile_source(source):
        compiled.append(source)
        return source.encode()

    def refuse(*_, **__):  # The superuser ignores permissions.
        raise PermissionError(13, "Permission denied")

    for compiler in ("one", "one", "other"):
        assert compile_cached("text", compiler, compile_source).data == b"text"
    monkeypatch.setattr(cache, "write_atomically", refuse)
    for source in ("text", "new", "new"):
        assert compile_cached(source, "one", compile_source).data == source.encode()
    monkeypatch.setenv("PULLBACK_CACHE_DIR", str(next(folder.iterdir()) / "under a file"))
    assert compile_cached("text", "one", compile_source).data == b"text"
    assert compiled == ["text", "text", "new", "new", "text"]


def test_one_process_keeps_the_cache_bounded_and_removes_only_its_own(folder, monkeypatch):
    monkeypatch.setattr(cache.KERNELS, "most_bytes", 20_000)
    abandoned, theirs = folder / f".{'0' * 16}.partial", folder / "notes.kernel"
    for path in abandoned, theirs:
        path.write_bytes(b"old")
        os.utime(path, (time.time() - 10_000,) * 2)
    for number in range(100):
        compile_cached(f"{number:1000}", "", str.encode)
    assert 15_000 < sum(path.stat().st_size for path in folder.iterdir()) < 23_000
    assert (abandoned.exists(), theirs.exists()) == (False, True)
