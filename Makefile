PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Compiling only the modules that get imported saves minutes.
QUICKLY := --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
export NO_GCE_CHECK := true
export TF_CPP_MIN_LOG_LEVEL ?= 3

.PHONY: demo test lint bench backends peers

$(VENV)/.dev: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install $(QUICKLY) --editable '.[dev]'
	touch $@

demo: $(VENV)/.dev
	$(BIN)/python examples/digits.py

test: $(VENV)/.dev
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal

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
