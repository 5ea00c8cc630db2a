PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The release that development and CI use. Users get any that pyproject.toml allows.
TORCH ?= torch==2.13.0

.PHONY: demo test lint benchmarks

demo: $(VENV)/.installed
	$(BIN)/compmode demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest -q

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmarks: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks.zoo
	$(BIN)/python -m benchmarks.diagnoses
	$(BIN)/python -m benchmarks.sensitivity
	$(BIN)/python -m benchmarks.models
	$(BIN)/python -m benchmarks.op_db

$(VENV)/.installed: pyproject.toml $(wildcard compmode/boot/*.p*)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q "$(TORCH)" -e .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install -q "$(TORCH)" -e ".[dev]"
	touch $@
