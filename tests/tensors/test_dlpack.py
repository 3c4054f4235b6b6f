import ctypes
import gc
import weakref

import numpy as np
import pytest
import torch

import pullback as pb
from pullback.dtypes import TENSOR_DTYPES


@pytest.fixture
def shared(device):
    """A device whose memory PyTorch can address."""
    if device == "webgpu" or (device == "cuda" and not torch.cuda.is_available()):
        pytest.skip(f"PyTorch cannot address {device}")
    return device


@pytest.mark.parametrize("dtype", TENSOR_DTYPES, ids=str)
def test_memory_is_shared_both_ways(dtype, shared):
    theirs = (
        (torch.arange(24, device=shared) % 5).to(getattr(torch, str(dtype))).reshape(4, 6).T[1:]
    )
    ours = pb.from_dlpack(theirs)
    assert (ours.dtype, ours.device, ours.stride()) == (dtype, shared, theirs.stride())
    assert ours.tolist() == theirs.tolist()
    back = torch.from_dlpack(ours)
    assert (back.data_ptr(), back.dtype, back.stride()) == (
        theirs.data_ptr(),
        theirs.dtype,
        theirs.stride(),
    )


def test_exported_memory_outlives_the_tensor_and_is_not_reused(shared):
    theirs = torch.from_dlpack(pb.full((1000,), 7.0, device=shared)[10:])
    others = [pb.zeros(1000, device=shared) for _ in range(20)]
    assert theirs.tolist() == [7] * 990
    assert all(x.sum().item() == 0 for x in others)


def test_exported_memory_is_released_in_the_end():
    memory = pb.backends.get_device("cpu").memory
    np.from_dlpack(pb.ones(1 << 18))
    before = memory.reserved_bytes
    for _ in range(30):
        np.from_dlpack(pb.ones(1 << 18))
    assert memory.reserved_bytes <= before


def test_imported_memory_lives_as_long_as_a_view_of_it():
    source = np.arange(6.0)
    alive = weakref.ref(source)
    view = pb.from_dlpack(source[::-1])[1:]
    del source
    gc.collect()
    assert (view * 1).tolist() == [4, 3, 2, 1, 0]
    del view
    assert alive() is None


def test_negative_strides_are_packed_for_libraries_that_refuse_them():
    assert torch.from_dlpack(pb.from_dlpack(np.arange(3.0)[::-1])).tolist() == [2, 1, 0]


def test_read_only_empty_and_scalar_arrays():
    for source in (np.broadcast_to(np.float32(2), (2, 3)), np.zeros((0, 3)), np.array(4)):
        np.testing.assert_array_equal(
            np.from_dlpack(pb.from_dlpack(source) + 1), source + 1, strict=True
        )


def test_an_import_can_take_gradients():
    x = pb.from_dlpack(torch.tensor([1.0, 2.0])).requires_grad_()
    (x * x).sum().backward()
    assert torch.from_dlpack(x.grad).tolist() == [2, 4]


def test_any_device_can_export_a_copy_to_the_cpu(device):
    x = pb.arange(3, device=device)
    copied = np.from_dlpack(x, device="cpu", copy=True)
    # Early releases of NumPy 2 mark every import as read-only.
    np.ctypeslib.as_array((ctypes.c_int64 * 3).from_address(copied.ctypes.data))[:] += 1
    assert (copied.tolist(), x.tolist()) == ([1, 2, 3], [0, 1, 2])


def test_work_is_ordered_with_another_cuda_stream(shared):
    if shared != "cuda":
        pytest.skip("only CUDA has streams")
    with torch.cuda.stream(torch.cuda.Stream()):
        theirs = torch.zeros(1 << 20, device="cuda")
        torch.cuda._sleep(50_000_000)
        theirs += 1
        ours = pb.from_dlpack(theirs)
        for _ in range(200):
            ours = ours + 1
        assert torch.from_dlpack(ours).min().item() == 201


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ([1.0], "__dlpack__"),
        (np.ones(2, np.complex64), "not complex64"),
        (torch.ones(2, requires_grad=True), "detach"),
    ],
)
def test_what_cannot_be_shared_says_why(source, cause):
    with pytest.raises(pb.PullbackError, match=cause):
        pb.from_dlpack(source)
