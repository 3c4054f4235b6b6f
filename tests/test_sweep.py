"""The sweep's calls are ones that both libraries take, and it finds a wrong result."""

from types import SimpleNamespace

import pytest

import pullback as pb
from benchmarks import sweep
from benchmarks.calls import CALLS

OPTIONS = SimpleNamespace(device="cpu", seed=0)


@pytest.mark.parametrize("name", [*CALLS][::6])
def test_a_drawn_call_agrees_with_pytorch(name):
    sweep.run(sweep.Case(name, "small", "last", "eager"), OPTIONS, is_timed=False)


def test_a_wrong_result_is_not_timed(monkeypatch):
    monkeypatch.setattr(pb, "sin", pb.cos)
    with pytest.raises(AssertionError, match="differ"):
        sweep.run(sweep.Case("sin", "small", "first", "eager"), OPTIONS)
