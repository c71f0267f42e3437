PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 2

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check install --quiet --constraint constraints.txt
PYTEST := $(BIN)/python -m pytest --numprocesses $(WORKERS) --dist loadfile

.PHONY: demo test test-slow lint constraints

demo: $(VENV)/.installed
	$(BIN)/trapezia demo $(ARGS)

test: $(VENV)/.installed-dev
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(addprefix $(VENV)/upstream/,mamba_ssm tilelang nvidia)
	TRAPEZIA_TEST_UPSTREAM=$(VENV)/upstream $(PYTEST) -m slow $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Pin what is installed now. torch's CUDA libraries and Triton follow from torch's own pins.
constraints: $(VENV)/.installed-dev
	$(BIN)/python -m pip list --format freeze --exclude-editable \
		| grep -viE '^(pip|setuptools|triton|nvidia-.*|cuda-.*)==' | sed 's/+.*//' > constraints.txt

# torch goes first, since DeepSpeed's build looks for it.
$(VENV)/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) torch==2.13.0
	$(PIP) --editable .
	touch $@

# A CPU build of torch brings no Triton, and the tests interpret and compile the GPU kernels.
$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/python -c "import triton" 2>/dev/null || test "$$(uname)" != Linux || $(PIP) triton==3.6.0
	$(PIP) --editable ".[dev]"
	touch $@

# Only mamba-ssm's Python part, whose Triton kernels the adapter's test interprets. It is kept apart, and
# out of pip's cache, so that it never passes for a real installation.
$(VENV)/upstream/mamba_ssm: | $(VENV)/.installed-dev
	MAMBA_SKIP_CUDA_BUILD=TRUE MAMBA_FORCE_BUILD=TRUE $(PIP) --no-deps --no-build-isolation --no-cache-dir \
		--target $(VENV)/upstream mamba-ssm==2.3.2.post1

# What traces mamba-ssm's MIMO kernels.
$(VENV)/upstream/tilelang: | $(VENV)/.installed-dev
	$(PIP) --no-deps --no-compile --target $(VENV)/upstream \
		tilelang==0.1.8 apache-tvm-ffi==0.1.9 ml-dtypes==0.7.0 z3-solver==4.15.4.0

# A newer ptxas than Triton's.
$(VENV)/upstream/nvidia: | $(VENV)/.installed-dev
	$(PIP) --no-deps --target $(VENV)/upstream nvidia-cuda-nvcc==13.3.73
