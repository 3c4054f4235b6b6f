# `make demo` and `make test` set up all that they need in .venv.

PYTHON ?= python3
DEVICE ?= cpu
BIN := .venv/bin
DEVICE_EXTRA := $(filter cuda webgpu,$(firstword $(subst :, ,$(DEVICE))))
# NVIDIA's compiler has no build for macOS.
TEST_EXTRAS := align,dev,examples,mpi,onnx,webgpu$(if $(filter Darwin,$(shell uname -s)),,$(shell echo ,cuda))

.PHONY: demo quick test checked newest-torch lint benchmark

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

# The bridge's tests on the newest PyTorch, which is kept apart from the one that is the oracle.
newest-torch: .venv/has-test-tools
	$(BIN)/pip install -q --upgrade --target .venv/newest-torch torch
	PYTHONPATH=.venv/newest-torch $(BIN)/pytest -q -n auto --maxprocesses 8 tests/torch

lint: .venv/has-test-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

benchmark: .venv/has-test-tools
	$(BIN)/python -m benchmarks --device $(DEVICE)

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
