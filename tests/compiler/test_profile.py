"""Seeing what ran: profiles, and graphs in Graphviz's language."""

import json
import re
import shutil
import subprocess

import pytest

import pullback as pb
from pullback.graph.graph import _dot_label


def test_a_profile_lists_eager_and_compiled_kernels(device, tmp_path, capsys):
    x = pb.rand(1000, device=device, requires_grad=True)
    compiled = pb.jit(lambda x: (x * x).exp())
    with pb.profile(tmp_path / "trace.json") as profile:
        y = x.sin()
        z = compiled(y.detach())
    assert pb.allclose(z, (y * y).exp())
    assert y.requires_grad
    assert [(k.name, k.nbytes) for k in profile.kernels] == [("sin", 8000), ("mul_exp", 8000)]
    header, *rows, total = capsys.readouterr().out.splitlines()
    assert header.split()[:2] == ["kernel", "calls"]
    assert sum(float(row.split()[-1].rstrip("%")) for row in rows) == pytest.approx(100, abs=0.2)
    assert total.split()[:2] == ["total", "2"]
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    first, second = (event for event in events if event["ph"] == "X")
    assert (first["name"], second["args"]) == ("sin", {"bytes": 8000})
    assert first["ts"] < first["ts"] + first["dur"] <= second["ts"] + 1e-6


def test_a_profile_covers_composites_transfers_and_backward_passes(device):
    x = pb.rand(9, requires_grad=True)
    with pb.profile(quiet=True) as profile:
        pb.mse_loss(x.to(device), pb.zeros(9, device=device)).backward()
    names = [kernel.name for kernel in profile.kernels]
    assert names[-3:] == ["sub_square_mean", "fill", "sub_mul"]
    assert pb.allclose(x.grad, 2 * x / 9)


def test_a_profile_that_cannot_be_written_says_so(tmp_path):
    with pytest.raises(OSError, match="cannot write a profile"), pb.profile(tmp_path / "a" / "b"):
        pass


def test_graphs_export_to_graphviz():
    def fn(x):
        return pb.grad(pb.warp(x, x * 2.0).sum(), x)

    x = pb.rand(1, 2, 4, 4, requires_grad=True)
    compiled = pb.jit(fn)
    compiled(x)
    for graph in (pb.trace(fn, x), *compiled.graphs):
        text = graph.to_dot()
        assert len(re.findall(r"^  n\d+ \[label", text, re.MULTILINE)) == len(graph.nodes)
        assert text.count("->") == sum(len(node.inputs) for node in graph.nodes) + 1
        assert "GridSampleBackward" in text


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
def test_text_in_a_label_stays_text():
    source = f"digraph {{ a [label={_dot_label(HOSTILE)}]; }}"
    drawn = subprocess.run(
        ["dot", "-Tjson"], input=source, text=True, capture_output=True, check=True
    )
    (node,) = json.loads(drawn.stdout)["objects"]
    assert [step["text"] for step in node["_ldraw_"] if step["op"] == "T"] == [HOSTILE]


HOSTILE = 'a"]; b [label="\\N &lt; <b>\\'
