"""Each mistake gets a PullbackError that is also the expected built-in, and names its cause."""

import subprocess
import sys

import numpy as np
import pytest

import pullback as pb
from foreign import compiling_device

X = pb.ones(2, 3)
LEAF = pb.ones(2, requires_grad=True)


def subtract_in_place(x):
    x -= 1


MISTAKES = [
    (lambda: X + pb.ones(4), ValueError, r"add.*\(2, 3\) and \(4,\)"),
    (lambda: X + np.ones(3), TypeError, "not numpy.ndarray"),
    (lambda: np.ones(3) + X, TypeError, "not numpy.ndarray"),
    (lambda: pb.exp([1.0]), TypeError, "exp.*not list"),
    (lambda: pb.sum(np.ones(3)), TypeError, "sum.*pb.tensor"),
    (lambda: X + pb.ones(3, device=compiling_device("neon")), RuntimeError, "cpu and neon"),
    (lambda: X.to("gpu"), ValueError, "'cpu', 'cuda'.*got 'gpu'"),
    (lambda: X.to("cpu:1"), RuntimeError, "no cpu:1"),
    (lambda: X.to(np.float32), TypeError, "dtype must be one of"),
    (lambda: X & X, TypeError, "integers or bool; got float32"),
    (lambda: -(X > 0), TypeError, "neg.*bool"),
    (lambda: pb.where(X, X, X), TypeError, "condition must be bool"),
    (lambda: X.clamp(), ValueError, "min, max or both"),
    (lambda: X.long().mean(), TypeError, "mean.*int64"),
    (lambda: X.sum(2), IndexError, "dim 2 is out of range"),
    (lambda: X.sum((0, -2)), ValueError, "repeat"),
    (lambda: X[:0].amax(0), ValueError, "empty"),
    (lambda: X.reshape(4, -1), ValueError, "6 elements"),
    (lambda: X.reshape(-2, -3), ValueError, "at least 0"),
    (lambda: X.reshape(2.0, 3), TypeError, "integers"),
    (lambda: X.permute(0, 0), ValueError, "each axis"),
    (lambda: X.expand(4, 3), ValueError, r"\(2, 3\) to \(4, 3\)"),
    (lambda: X.narrow(1, 2, 2), ValueError, "leave shape"),
    (lambda: X.split([1, 1], 1), ValueError, "add up"),
    (lambda: X[:0].unflatten(1, (2, 2)), ValueError, "do not make up axis 1"),
    (lambda: pb.chunk([1.0], 2), TypeError, "chunk.*not list"),
    (lambda: X[0, 0].argmax(1), IndexError, "argmax: dim 1"),
    (lambda: X.var(correction="1"), TypeError, "correction: expects a number"),
    (lambda: X.nan_to_num(posinf=[1]), TypeError, "posinf: expects a number"),
    (lambda: X.long().round(decimals=1), TypeError, "decimals are for floats"),
    (lambda: X.long().masked_fill(X > 0, -np.inf), ValueError, "-inf is not a value of int64"),
    (lambda: X[2], IndexError, "index 2 is out of range for axis 0 of size 2"),
    (lambda: X[0, 0, 0], IndexError, "too many"),
    (lambda: pb.jit(lambda: X[X > 0])(), RuntimeError, "pb.where"),
    (lambda: X[X[0] > 0], IndexError, r"mask of shape \(3,\)"),
    (lambda: X[::0], IndexError, "step"),
    (lambda: X.__setitem__(0, X), ValueError, "does not broadcast"),
    (lambda: pb.cat([X, X.T]), ValueError, "differ only on axis 0"),
    (lambda: pb.cat([]), ValueError, "at least one"),
    (lambda: pb.stack([X, X[0]]), ValueError, "equal"),
    (lambda: X.item(), ValueError, "one element"),
    (lambda: pb.tensor([[1], [1, 2]]), ValueError, "equal lengths"),
    (lambda: pb.tensor([X[0, 0].bfloat16()]), TypeError, "pb.stack"),
    (lambda: pb.tensor(["a"]), TypeError, "real numbers"),
    (lambda: pb.tensor(np.ones(2, np.uint16)), TypeError, "not uint16; pass dtype="),
    (lambda: pb.tensor([1], requires_grad=True), TypeError, "only float"),
    (lambda: pb.Tensor((2, 3)), TypeError, "pb.tensor"),
    (lambda: pb.zeros(-1), ValueError, "at least 0"),
    (lambda: pb.zeros(2**50), MemoryError, "4,503,599,627,370,496 bytes"),
    (lambda: pb.zeros(2, layout=1), TypeError, "got layout"),
    (lambda: pb.full((1,), 300, dtype=pb.uint8), ValueError, "300 is not a value of uint8"),
    (lambda: pb.arange(0, 5, -1), ValueError, "do not lead"),
    (lambda: pb.rand(2, dtype=pb.int32), TypeError, "floats"),
    (lambda: pb.randint(3, 3, (1,)), ValueError, "exceed"),
    (lambda: pb.randint(300, (1,), dtype=pb.uint8), ValueError, "all of uint8"),
    (lambda: pb.mse_loss(X, X, reduction="max"), ValueError, "'mean', 'sum', 'none'"),
    (lambda: X.sum().backward(), RuntimeError, "does not require a gradient"),
    (lambda: (LEAF * 2).backward(), RuntimeError, r"shape \(2,\) needs a gradient"),
    (lambda: (LEAF * 2).backward(X), ValueError, r"\(2,\); got \(2, 3\)"),
    (lambda: (LEAF * 2).assign(LEAF), RuntimeError, "only a leaf"),
    (lambda: LEAF.assign(X), ValueError, r"shape \(2,\); got \(2, 3\)"),
    (lambda: subtract_in_place(LEAF), RuntimeError, "no_grad"),
    (lambda: subtract_in_place(LEAF[0]), RuntimeError, "or a view of one"),
    (lambda: subtract_in_place(X.expand(2, 2, 3)), ValueError, "expanded"),
    (lambda: X[0].add_(X), ValueError, r"add_: a result of shape \(2, 3\)"),
    (lambda: X.int().div_(2), TypeError, "div_: a float32 result"),
    (lambda: setattr(LEAF, "data", X.int()), TypeError, "holds floats"),
    (lambda: X.unsqueeze_(1), AttributeError, r"x = x.unsqueeze\("),
    (lambda: pb.nn.ReLU().register_forward_hook(print), AttributeError, "no hooks"),
    (lambda: pb.nn.functional, AttributeError, "import pullback as F"),
    (lambda: pb.long, AttributeError, "pb.int64"),
    (lambda: pb.nn.ModuleList([None]), TypeError, "cannot hold None"),
    (lambda: pb.tensor([1, 300], dtype=pb.uint8), ValueError, "tensor: 300 is not"),
    (lambda: pb.tensor(np.nan, dtype=pb.int32), ValueError, "nan is not"),
    (lambda: X.cuda("cpu"), ValueError, "takes an index"),
    (lambda: pb.bmm(X[None], X.T.expand(2, 3, 2)), ValueError, "does not broadcast"),
    (lambda: pb.unfold(X[None], 3), ValueError, "does not fit"),
    (lambda: pb.unfold(X[None], 1, stride=0), ValueError, "the others 1"),
    (lambda: pb.mse_loss(X, X, weight=X[0]), ValueError, "weight must have"),
    (lambda: pb.jvp(pb.exp, X, X), TypeError, "tuples"),
    (lambda: pb.jvp(pb.exp, (X,), (X.T,)), ValueError, "tangent"),
    (lambda: pb.trace(lambda x: 1.0, X), TypeError, "must return tensors"),
    (lambda: pb.optim.Adam(LEAF), TypeError, r"\[x\]"),
    (lambda: pb.optim.Adam([LEAF * 2]), ValueError, "leaves"),
    (lambda: pb.optim.Adam([LEAF, LEAF]), ValueError, "twice"),
    (lambda: pb.optim.Adam([LEAF], lr=-1), ValueError, "at least 0"),
    (lambda: pb.optim.Adam([LEAF], betas=(0.9, 1)), ValueError, "betas"),
    (lambda: pb.plans.select(X), TypeError, "Args of pb.plans"),
    (lambda: pb.set_num_threads(0), ValueError, "at least 1"),
]


@pytest.mark.parametrize(("mistake", "builtin", "cause"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_mistake(mistake, builtin, cause):
    with pytest.raises(pb.PullbackError, match=cause) as caught:
        mistake()
    assert isinstance(caught.value, builtin)


@pytest.mark.parametrize(
    ("absent", "code", "extra"),
    [
        ("cuda", "pb.ones(1, device='cuda')", "cuda"),
        ("wgpu", "pb.ones(1, device='webgpu')", "webgpu"),
        ("typer", "from pullback.cli import main; main()", "align"),
    ],
)
def test_a_missing_extra_says_what_to_install(absent, code, extra):
    script = f"import sys; sys.modules[{absent!r}] = None; import pullback as pb; {code}"
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert finished.returncode != 0
    assert f"pip install '.[{extra}]'" in finished.stderr.splitlines()[-1]
