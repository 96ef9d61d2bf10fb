PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

# Without bytecode, each `kcc` that a test starts would compile its sources again.
unexport PYTHONDONTWRITEBYTECODE

# Idle BLAS threads spin, and slow the simulator down.
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n auto --dist worksteal

.PHONY: demo test lint crosscheck bench

$(VENV)/ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[cuda,dev]'
	touch $@

# Pinned to one botocore. Left to find such a set, pip searches for many minutes.
S3_SERVER := 'moto[server]==5.2.7' boto3==1.43.117 aiobotocore==3.10.0

QUANTISER := compressed-tensors==0.21.0 transformers==5.27.1

# Triton comes last, since a CUDA build of torch brings an older one.
$(VENV)/peers: $(VENV)/ready
	$(BIN)/pip install --quiet --editable '.[dask,remote]' $(S3_SERVER) $(QUANTISER) torch==2.13.0
	$(BIN)/pip install --quiet triton==3.9.0
	touch $@

demo: $(VENV)/ready
	PATH="$(BIN):$$PATH" examples/demo.sh

test: lint
	$(PYTEST)

lint: $(VENV)/ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# Needs Debian's lld-22, llvm-22 and g++.
crosscheck: $(VENV)/peers
	$(PYTEST) tests/crosscheck

# Needs an H100, and the peers that docs/performance.md lists.
bench:
	$(PYTHON) -m bench.suite
	$(PYTHON) -m bench.launch
	$(PYTHON) -m bench.fusion
	$(PYTHON) -m bench.expert_layers
	$(PYTHON) -m bench.mma_sync
	$(PYTHON) -m bench.loader
	$(PYTHON) -m bench.sweep
	$(PYTHON) -m bench.held_out
	$(PYTHON) -m bench.plot
