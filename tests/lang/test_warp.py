"""Tensor-core instructions have the layouts that `lang.warp` says. Without a GPU they compile."""

import ml_dtypes
import numpy as np
import pytest

from foreign import compiling_device
from programs import run_plan
from pullback import lang
from pullback.backends import get_device
from pullback.dtypes import float32
from pullback.lang import warp

DTYPES = (ml_dtypes.bfloat16, np.float16, np.float32)


@pytest.fixture
def run(device):
    """Runs a warp on CUDA. The CPU's turn compiles it for the oldest tensor cores instead."""

    def run_warp(kernel, *data):
        def plan(p, *operands):
            p.launch(kernel, 1, *operands, threads=32)

        if device == "cpu":
            run_plan(compiling_device("sm_80"), plan, *data)
            return None
        if not get_device(device).target.has_tensor_cores:
            pytest.skip("only CUDA has tensor cores")
        return run_plan(device, plan, *data)

    return run_warp


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_warp_multiplies_matrices_that_it_copied(run, dtype):
    run_length = 16 // np.dtype(dtype).itemsize
    depth, transposed = 2 * run_length, dtype is not np.float32

    def kernel(k, out, a, b):
        k.shared(float32, 20_000).store(k.thread, 0.0)  # Puts what follows beyond 48 KB.
        left, right = (k.shared(a.dtype, 16 * depth) for _ in range(2))
        start, lane = k.thread * run_length, k.thread
        warp.copy_async(left, start, a.buffer, start, lane < 30)
        warp.commit_copies()
        warp.store_words(right, start, warp.load_words(b.buffer, start, 4, lane < 16))
        warp.wait_for_copies()
        k.barrier()
        sums = warp.mma(
            a.dtype,
            warp.load_matrices(left, lane % 16 * depth + lane // 16 * run_length),
            warp.load_matrices(right, lane * 8, 2, transposed=True)
            if transposed
            else warp.load_matrices(right, lane % 8 * depth + lane // 8 * run_length, 2),
            lang.constant(1, float32, 4),
        )
        for half in range(2):
            pair = lang.pack([sums[2 * half], sums[2 * half + 1]])
            out.buffer.store(half * 64 + lane * 2, pair, aligned=True)

    rng = np.random.default_rng(0)
    a, b = rng.integers(-9, 9, (16, depth)), rng.integers(-9, 9, (depth, 8))
    stored = b if transposed else b.T.copy()
    if results := run(kernel, np.zeros((16, 8), np.float32), a.astype(dtype), stored.astype(dtype)):
        a[15] = 0
        np.testing.assert_array_equal(results[0], a @ b + 1)


@pytest.mark.parametrize("dtype", DTYPES)
def test_words_hold_rounded_floats(run, dtype):
    def kernel(k, stored, back, x):
        shared = k.shared(float32, 128)
        words = warp.to_words(x.buffer.load(k.thread * 4, 4), stored.dtype)
        warp.store_words(k.reuse(shared, stored.dtype), k.thread * 4, words)
        k.barrier()
        words = warp.load_words(shared, k.thread * words.lanes, words.lanes)
        warp.store_words(stored.buffer, k.thread * 4, words)
        back.buffer.store(k.thread * 4, warp.from_words(words, stored.dtype))

    x = np.random.default_rng(0).standard_normal(128, np.float32)
    if results := run(kernel, np.zeros(128, dtype), np.zeros_like(x), x):
        tf32 = ((x.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)
        expected = tf32 if dtype is np.float32 else x.astype(dtype)
        np.testing.assert_array_equal(results[0], expected)
        np.testing.assert_array_equal(results[1], expected.astype(np.float32))
