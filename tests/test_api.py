"""The public API takes the calls of the last release, and is documented."""

import inspect
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def tool():
    for extra in ("onnx", "mpi4py", "typer"):
        pytest.importorskip(extra)
    return runpy.run_path(str(ROOT / "tools" / "write_api.py"))


def test_each_break_since_the_release_is_in_the_changelog(tool):
    released = tool["LISTING"].read_text(encoding="utf-8").splitlines()
    changelog = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    unreleased = changelog.partition("\n## Unreleased")[2].partition("\n## ")[0]
    upgrades = unreleased.partition("### Breaks")[2].partition("\n### ")[0]
    broken = tool["breaks"](released, tool["listing"]().splitlines())
    assert [name for name in broken if f"`{name.removeprefix('$ ')}`" not in upgrades] == []


@pytest.mark.parametrize(
    ("old", "new", "is_broken"),
    [
        ("f(x, size=(1, 1))", "f(x, size=(1, 1), more=0, *, other=None)", False),
        ("f(x, *, dim=0)", "f(x, dim=0)", False),
        ("max(dim=0).values", "max(dim=0).values", False),
        ("f(x, y)", "f(x, y=None)", False),
        ("f(x)", "g(x)", True),
        ("f(x)", "f(x, y)", True),
        ("f(x, a=1)", "f(x, a=2)", True),
        ("f(x, a=1)", "f(x, *, a=1)", True),
        ("f(x, a=1)", "f(x, b=0, a=1)", True),
        ("jit().f(x, *, a=1)", "jit().f(x)", True),
        ("ir.Op(a): x -> out", "ir.Op(a): y -> out", True),
        ("$ pullback align --steps=30", "$ pullback align --steps=20", True),
    ],
)
def test_what_counts_as_a_break(tool, old, new, is_broken):
    assert bool(tool["breaks"]([old], [new])) == is_broken


def test_every_public_function_and_class_has_a_docstring(tool):
    objects = tool["public_objects"]()
    assert [name for name, x in objects.items() if callable(x) and not inspect.getdoc(x)] == []
