"""What pyproject.toml asks for can be installed beside PyTorch."""

import runpy
from pathlib import Path

import pytest
from packaging.requirements import Requirement

TOOL = runpy.run_path(str(Path(__file__).parents[1] / "tools" / "requirements.py"))

BUILDS = {
    "2.9.1+cu128": {"nvidia-cuda-nvrtc-cu12": "12.8.93"},
    "2.10.0+cu128": {"nvidia-cuda-nvrtc-cu12": "12.8.93", "cuda-bindings": "12.9.4"},
    "2.11.0+cu130": {"nvidia-cuda-nvrtc": "13.0.88", "cuda-bindings": "13.0.3"},
    "2.14.1+cu130": {"nvidia-cuda-nvrtc": "13.0.88", "cuda-bindings": "13.0.3"},
    "2.16.0+cu132": {"nvidia-cuda-nvrtc": "13.2.86", "cuda-bindings": "13.0.3"},
}
"""The versions that PyTorch's wheels pin, or their lowest. `make newest` has pip resolve it."""


@pytest.mark.parametrize("build", BUILDS)
def test_an_extra_for_cuda_admits_what_each_pytorch_pins(build):
    extra = "cuda12" if "+cu12" in build else "cuda"
    ours = {r.name: r.specifier for r in map(Requirement, TOOL["requirements"](extra))}
    assert [name for name, version in BUILDS[build].items() if version not in ours[name]] == []


@pytest.mark.parametrize(("extra", "generation"), [("cuda", 13), ("cuda12", 12)])
def test_an_extra_for_cuda_admits_the_rest_of_its_generation_and_no_other(extra, generation):
    for line in TOOL["PROJECT"]["optional-dependencies"][extra]:
        admitted = [
            major for major in range(11, 16) if f"{major}.99" in Requirement(line).specifier
        ]
        assert admitted == [generation], line


def test_every_requirement_has_a_lowest_version_for_make_lowest_to_test():
    for line in TOOL["requirements"](*TOOL["PROJECT"]["optional-dependencies"]):
        (pin,) = Requirement(TOOL["lowest"](line)).specifier
        assert pin.operator == "=="
        assert pin.version in Requirement(line).specifier
