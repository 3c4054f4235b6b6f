"""Inverses, compositions, points and ITK's transform files."""

import numpy as np
import pytest

from pullback.align.io.transforms import read_matrix

itk = pytest.importorskip("SimpleITK")


@pytest.mark.parametrize("name", ["motion.tfm", "motion.mat", "motion.h5"])
def test_an_itk_matrix_is_read_into_ras(name, tmp_path):
    motion = itk.Euler3DTransform((3, -4, 5), 0.1, -0.2, 0.3, (7, 8, -9))
    itk.WriteTransform(motion, tmp_path / name)
    found = read_matrix(tmp_path / name, is_anatomical=True) @ (10, 20, 30, 1)
    np.testing.assert_allclose(found[:3] * (-1, -1, 1), motion.TransformPoint((-10, -20, 30)))
