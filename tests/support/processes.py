"""Running code in a Python of its own, without PyTorch."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs fork, signals or limits")


def start_python(code, **environment):
    """`code` can import the modules beside this one."""
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        cwd=Path(__file__).parent,
        env=os.environ | environment,
    )


def words_of(process):
    """What a process prints. It must succeed, and leave no error unraised."""
    try:
        output, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, output + errors
    assert "Exception ignored" not in errors, errors
    return output.split()


def run_python(code, **environment):
    return words_of(start_python(code, **environment))
