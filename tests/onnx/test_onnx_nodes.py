"""ONNX's own node tests, from the installed package, for every op that `pb.onnx.load` takes."""

import functools
import warnings
from pathlib import Path

import numpy as np
import pytest
from packaging.version import Version

import pullback as pb

onnx = pytest.importorskip("onnx")

from pullback.onnx.protos import DTYPES  # noqa: E402
from pullback.onnx.readers import EXPANDED, READERS  # noqa: E402

pytestmark = pytest.mark.slow

CLAIMED = {*READERS, *EXPANDED, "If"}
HEADLINE = {"Conv", "ConvTranspose", "GridSample", "AffineGrid", "DeformConv", "RoiAlign", "Resize",
            "AveragePool", "MaxPool", "Gemm", "MatMul"}  # fmt: skip
CHANGED_IN_1_24 = {
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    "test_maxunpool_export_with_output_shape",
    "test_resize_downsample_scales_cubic_align_corners",
    "test_resize_downsample_scales_linear_align_corners",
}


@functools.cache
def node_tests():
    """They are made on import, which takes seconds, so not while pytest collects."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases()
    return [case for case in cases if "_expanded" not in case.name]


def as_array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def types_of(case):
    """0 stands for a sequence or an optional."""
    graph = case.model.graph
    return {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}


def check(case, device):
    """A test of a type that tensors cannot hold must be refused, by that type's name."""
    if not types_of(case) <= DTYPES.keys():
        with pytest.raises(pb.PullbackError, match=r"lacks: .*(tensors|values)"):
            pb.onnx.load(case.model)
        return
    model = pb.onnx.load(case.model, device=device)
    for inputs, outputs in case.data_sets:
        results = model(*(pb.tensor(as_array(x), device=device) for x in inputs))
        results = results if isinstance(results, tuple) else (results,)
        for result, output in zip(results, outputs, strict=True):
            ours, expected = result.numpy(), as_array(output)
            assert (ours.shape, ours.dtype) == (expected.shape, expected.dtype), case.name
            # These are the tolerances of ONNX's own runner.
            rtol = max(case.rtol, 2**-6) if result.dtype is pb.bfloat16 else case.rtol
            if result.is_floating_point():
                pair = ours.astype(np.float64), expected.astype(np.float64)
                np.testing.assert_allclose(*pair, rtol, case.atol, err_msg=case.name)
            else:
                np.testing.assert_array_equal(ours, expected, err_msg=case.name)


def test_the_manual_lists_the_ops():
    manual = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text(encoding="utf-8")
    assert ", ".join(sorted(CLAIMED)) in " ".join(manual.split())


def test_node_tests(device, is_software):
    """A GPU compiles too slowly for them all, so it takes the ops that matter most."""
    if is_software:
        pytest.skip("ONNX's node tests take too long on a software adapter")
    ops = CLAIMED if device == "cpu" else HEADLINE
    cases = [case for case in node_tests() if case.model.graph.node[0].op_type in ops]
    assert {case.model.graph.node[0].op_type for case in cases} >= HEADLINE
    for case in cases:
        if case.name in CHANGED_IN_1_24 and Version(onnx.__version__) < Version("1.24"):
            continue
        if device != "webgpu" or onnx.TensorProto.DOUBLE not in types_of(case):
            check(case, device)
