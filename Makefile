PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST := $(VENV)-oldest
# Compiling only the modules that get imported saves minutes.
QUICKLY := --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
export NO_GCE_CHECK := true
export TF_CPP_MIN_LOG_LEVEL ?= 3

.PHONY: demo quick test test-all test-gpu test-oldest lint bench backends peers

$(VENV)/.dev: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install $(QUICKLY) --editable '.[dev]'
	touch $@

demo: $(VENV)/.dev
	$(BIN)/python examples/digits.py

test: $(VENV)/.dev
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal

test-all: $(VENV)/.dev
	TEST_ALL=1 $(BIN)/pytest --quiet --numprocesses 2 --dist worksteal

# One case of each test that needs no second process.
quick: $(VENV)/.dev
	TEST_QUICKLY=1 $(BIN)/pytest --quiet --numprocesses 2 --dist worksteal

# Checks for a machine with GPUs. Without one they are skipped.
test-gpu: $(VENV)/.dev
	$(BIN)/pytest --quiet -rs tests/gpu

# The oldest supported TensorFlow and Keras. TensorFlow 2.19's protobuf cannot import a newer tensorflow-metadata.
$(OLDEST)/.dev: pyproject.toml
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install $(QUICKLY) --editable '.[dev]' 'tensorflow==2.19.*' 'keras==3.16.*' 'tensorflow-metadata<1.18'
	touch $@

test-oldest: $(OLDEST)/.dev
	$(OLDEST)/bin/pytest --quiet --numprocesses 2 --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Optional: with these, `make test` also trains on JAX and torch, and `make bench` also races DALI and Grain.
backends: $(VENV)/.dev
	$(BIN)/pip install $(QUICKLY) jax torch==2.13.0

peers: $(VENV)/.dev
	$(BIN)/pip install $(QUICKLY) --editable '.[peers]'

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(BENCH)
