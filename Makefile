PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: demo test install stand-in-check gpu-check dist-check browser-check schema-check client-check

demo: install
	@$(BIN)/python examples/demo.py

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist loadfile
	OMP_WAIT_POLICY=passive $(BIN)/pytest bench --smoke -q -n 2 --dist loadfile --benchmark-disable

# The suite again, with every model on a strict stand-in for a GPU: with float64, and without.
stand-in-check: install
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist loadfile --stand-in=cuda -m "not slow and not checkpoints"
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist loadfile --stand-in=mps -m "not slow and not checkpoints"

# Downloads no model. It fails where there is no GPU, rather than skipping everything.
gpu-check: install
	$(BIN)/python -c "from dlmengine.loading.device import choose_device; choose_device('cuda')"
	$(BIN)/dlmengine doctor
	$(BIN)/pytest -m gpu
	$(BIN)/pytest bench/speed/test_gpu_speed.py --benchmark-quiet

dist-check: install
	PYTHON=$(PYTHON) bash python_tests/dist_check.sh

# Needs chromium and chromedriver on the PATH. SCREENSHOT=FILE keeps a picture of the playground.
browser-check: $(VENV)/.checks
	$(BIN)/pytest python_tests/check_playground.py

schema-check: $(VENV)/.checks
	$(BIN)/pytest python_tests/check_schema.py

client-check: install
	$(BIN)/pip install -q "lm-eval>=0.4.13" langchain-openai
	$(BIN)/pytest python_tests/check_clients.py

$(VENV)/.checks: $(VENV)/.installed
	$(BIN)/pip install -q "selenium>=4.25" "schemathesis>=4"
	@touch $@

install: $(VENV)/.installed

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# torch comes first and pinned, or pip picks the newest build, which is gigabytes.
$(VENV)/.installed: pyproject.toml setup.py $(shell find csrc -type f) | $(BIN)/python
	@echo "Installing into $(VENV) and compiling the extension: a few minutes, once."
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q "setuptools>=77" ninja pybind11
	$(BIN)/pip install -q --no-build-isolation -e ".[fit,serve,patterns,dev]"
	@touch $@
