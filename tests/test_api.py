"""The public API is what tests/api.txt pins, and is documented."""

import inspect
import runpy
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def tool():
    for extra in ("onnx", "mpi4py", "typer"):
        pytest.importorskip(extra)
    return runpy.run_path(str(Path(__file__).parent.parent / "tools" / "write_api.py"))


def test_the_api_is_the_pinned_one(tool):
    pinned = tool["LISTING"].read_text(encoding="utf-8").splitlines()
    current = tool["listing"]().splitlines()
    assert sorted({*pinned} - {*current}) == [], "released programs may rely on these"
    assert sorted({*current} - {*pinned}) == [], "if these are for good, run tools/write_api.py"


def test_every_public_function_and_class_has_a_docstring(tool):
    objects = tool["public_objects"]()
    assert [name for name, x in objects.items() if callable(x) and not inspect.getdoc(x)] == []
