"""Linear algebra and `einsum`, beyond their rows in the table of ops."""

import numpy as np
import pytest
import torch

import pullback as pb
from table import assert_close


@pytest.mark.parametrize("size", [0, 1, 2, 3, 4, 5, 9, 20])
def test_every_size_matches_pytorch(size, device):
    rng = np.random.default_rng(size)
    a = np.linalg.qr(rng.normal(size=(19, size, size)))[0] * rng.uniform(0.5, 2, (19, 1, size))
    a, b = a.astype(np.float32), rng.normal(size=(19, size, 2)).astype(np.float32)

    def results(m, a, b):
        right = m.linalg.solve(a, b.mT, left=False)
        return m.linalg.inv(a), m.linalg.det(a), m.linalg.solve(a, b), right, a.matrix_exp()

    ours = results(pb, *(pb.tensor(x, device=device) for x in (a, b)))
    for found, expected in zip(
        ours, results(torch, *(torch.tensor(x).double() for x in (a, b))), strict=True
    ):
        assert_close(found.numpy(), expected.numpy(), 1e-5)


@pytest.mark.parametrize("size", [3, 6])
def test_a_singular_matrix_has_a_determinant_of_zero_and_no_inverse(size, device):
    a = pb.eye(size, device=device).repeat(5, 1, 1)
    a[3, 1] = 0
    assert a.det().tolist() == [1, 1, 1, 0, 1]
    with pytest.raises(pb.PullbackError, match="singular"):
        pb.linalg.inv(a).numpy()


def test_a_small_determinant_has_its_derivatives_at_a_singular_matrix(device):
    a = pb.tensor([[1.0, 2, 3], [2, 4, 6], [0, 1, 1]], device=device, requires_grad=True)
    (first,) = pb.grad(a.det(), a, create_graph=True)
    assert first.tolist() == [[-2, -2, 2], [1, 1, -1], [0, 0, 0]]
    assert pb.grad(first[2, 2], a)[0].tolist() == [[4, -2, 0], [-2, 1, 0], [0, 0, 0]]


def test_each_exponential_takes_its_own_squarings(device):
    angles = np.array([0, 1e-6, 0.5, 30, np.nan, 200, np.inf])
    a = pb.tensor([[[0, -x], [x, 0]] for x in angles.tolist()], device=device, requires_grad=True)
    out = pb.linalg.matrix_exp(a)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(out[:, 1, 0].numpy(), np.sin(angles), rtol=5e-5)
    (grad,) = pb.grad(out[2, 1, 0] * 1e12, a)
    np.testing.assert_allclose((grad[2, 1, 0] - grad[2, 0, 1]).item(), 1e12 * np.cos(0.5), 1e-5)


def test_random_equations_match_pytorch():
    rng = np.random.default_rng(0)
    for trial in range(60):
        sizes = dict(zip("abcD", rng.integers(1, 4, 4), strict=True))
        terms = ["".join(rng.choice([*sizes], rng.integers(4))) for _ in range(rng.integers(1, 5))]
        batches = [(2, 3)[rng.integers(3) :] if trial % 3 == 0 else () for _ in terms]
        arrays = []
        for term, batch in zip(terms, batches, strict=True):
            own = {name: 1 if rng.random() < 0.15 else size for name, size in sizes.items()}
            arrays.append(np.asarray(rng.integers(-3, 4, (*batch, *map(own.get, term)))))
        arrays = [x.astype(np.int64 if trial % 5 == 0 else np.float32) for x in arrays]
        equation = ",".join("..." * bool(b) + t for t, b in zip(terms, batches, strict=True))
        if trial % 2:
            used = rng.permutation(sorted({*"".join(terms)}))
            equation += f" -> {''.join(used[: rng.integers(4)])}{'...' * (trial % 4 == 1)}"
        found = pb.einsum(equation, *map(pb.tensor, arrays))
        expected = torch.einsum(equation, *map(torch.tensor, arrays))
        np.testing.assert_array_equal(found.numpy(), expected.numpy(), equation, strict=True)


def test_einsum_takes_lists_and_refuses_what_does_not_fit():
    a, b = pb.rand(2, 3), pb.rand(3, 4)
    assert pb.einsum(a, [0, 1], b, [..., 1, 2], [2, 0]).equal(pb.einsum("ij,jk->ki", [a, b]))
    for equation in ("ij", "ij,ik", "ijk,jk", "ii,jk", "ij,jk->il", "ij,jk->ii", "i2,jk", "i..,jk"):
        with pytest.raises(pb.PullbackError, match=r"^einsum: "):
            pb.einsum(equation, a, b)
