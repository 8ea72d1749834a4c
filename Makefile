PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export NO_GCE_CHECK := true
export TF_CPP_MIN_LOG_LEVEL ?= 3

.PHONY: demo test lint bench

$(VENV)/.dev: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: $(VENV)/.dev
	$(BIN)/python examples/digits.py

test: $(VENV)/.dev
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(BENCH)
