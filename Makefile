PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: demo test install

demo: install
	@$(BIN)/python examples/demo.py

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest

install: $(VENV)/.installed

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# torch comes first and pinned, or pip picks the newest build, which is gigabytes.
$(VENV)/.installed: pyproject.toml setup.py $(shell find csrc -type f) | $(BIN)/python
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q "setuptools>=77" ninja pybind11
	$(BIN)/pip install -q --no-build-isolation -e ".[fit,dev]"
	@touch $@
