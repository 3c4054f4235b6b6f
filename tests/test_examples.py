"""The quick version of each example learns, and draws its picture."""

import importlib
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "examples")
    pytest.importorskip("sklearn")

    def run_quickly(name):
        picture = tmp_path / "picture.png"
        found = importlib.import_module(name).main(["--quick", "--picture", str(picture)])
        assert picture.read_bytes().startswith(b"\x89PNG")
        return found

    return run_quickly


def test_the_spatial_transformer_reads_most_digits(run):
    assert run("spatial_transformer") > 0.5


def test_the_pretrained_resnet_sees_a_cat_matches_pytorch_and_fine_tunes(run):
    found = run("resnet")
    assert 281 <= found["class"] <= 285
    assert found["difference"] < 1e-3
    assert found["accuracy"] > 0.6


def test_the_unet_predicts_warps(run):
    before, after = run("unet")
    assert after < 0.8 * before


def test_the_distance_field_nears_the_true_distances(run):
    assert run("distance_field") < 10


def test_the_hash_grid_nears_the_true_distances(run):
    assert run("hash_grid") < 0.03
