PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml $(wildcard setup.py src/feedline/image/*.[ch] src/feedline/image/*/*.[ch])

.PHONY: demo test lint bench

demo: $(VENV)/.installed
	$(BIN)/feedline demo $(if $(DATA),"$(DATA)")

test: lint
	$(BIN)/pytest

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed
	$(BIN)/python benchmarks/compare.py $(if $(DATA),--images "$(DATA)") $(ARGS)
	$(BIN)/python benchmarks/resume.py

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/.installed-dev: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@ $(VENV)/.installed
