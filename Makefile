# `make demo` and `make test` set up all that they need in .venv.

PYTHON ?= python3
DEVICE ?= cpu
BIN := .venv/bin
DEVICE_EXTRA := $(filter cuda webgpu,$(firstword $(subst :, ,$(DEVICE))))
# NVIDIA's compiler has no build for macOS.
TEST_EXTRAS := align,dev,examples,mpi,onnx,webgpu$(if $(filter Darwin,$(shell uname -s)),,$(shell echo ,cuda))

.PHONY: demo quick test checked lint benchmark windows aarch64 newest-torch lowest

demo: .venv/has-align $(DEVICE_EXTRA:%=.venv/has-%)
	$(BIN)/pullback align --example --out out/example --force --device $(DEVICE)

quick: lint
	$(BIN)/pytest -q -n auto --maxprocesses 8 --quick

test: lint
	$(BIN)/pytest -q -n auto --maxprocesses 8

# The ops and their property tests again, with kernels that trap any access out of bounds.
CHECKED := rows stencils winograd ops sampling resampling pooling regions gathering convolution reduction views jit_random samplers
checked: .venv/has-test-tools
	$(BIN)/pytest -q -n auto --maxprocesses 8 --checked $(CHECKED:%=tests/*/test_%.py) \
		-k 'not (compile_for or compiles_for or when_compiled or thread_count)'

lint: .venv/has-test-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

benchmark: .venv/has-test-tools
	$(BIN)/python -m benchmarks --device $(DEVICE)

# Other machines and versions than those of .venv. Each has an environment of its own in build/.
windows aarch64:
	PYTHON=$(PYTHON) .ci/emulate $@

# PyTorch comes first and is then held, so that pip fails where it would take an older one.
newest-torch:
	$(PYTHON) -m venv --clear --upgrade-deps build/$@
	build/$@/bin/pip install -q --no-compile torch
	build/$@/bin/pip install -q --no-compile -e '.[cuda,dev]' $$(build/$@/bin/pip freeze | grep ^torch==)
	build/$@/bin/pip freeze | grep -E '^(torch|cuda-bindings|nvidia-cuda-nvrtc)=='
	build/$@/bin/pytest -q tests/torch tests/lang/test_cuda_driver.py
	build/$@/bin/pytest -q --quick tests/ops/test_ops.py -k for_cuda

# A sample of all the tests with CUDA 12, and then of those that compile for CUDA with 13.
lowest:
	$(PYTHON) -m venv --clear --upgrade-deps build/$@
	build/$@/bin/pip install -q --no-compile -e '.[dev]' torch==2.13.0 \
		$$($(PYTHON) tools/requirements.py --lowest align cuda12 examples mpi onnx webgpu)
	build/$@/bin/pytest -q --quick
	build/$@/bin/pip install -q --no-compile $$($(PYTHON) tools/requirements.py --lowest cuda)
	build/$@/bin/pytest -q --quick -k 'compile_for or compiles_for or cuda_driver'

$(BIN)/pip:
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("pullback needs Python 3.11 or newer; try make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/has-test-tools: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q -e '.[$(TEST_EXTRAS)]'
	touch $@

.venv/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e '.[$*]'
	touch $@
