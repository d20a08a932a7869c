PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: test lint pytest demo bench

test: $(VENV)/has-test
	$(MAKE) --no-print-directory -j2 lint pytest

lint: $(VENV)/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# One BLAS thread for each of the two test processes, or they spin against each other.
pytest: $(VENV)/has-test
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile

demo: $(VENV)/has-core
	$(BIN)/python examples/demo.py

# For example: make bench WORKLOADS="tall gzip"
bench: $(VENV)/has-peers
	$(BIN)/python -m benchmarks $(WORKLOADS)

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

INSTALL = $(BIN)/uv pip install --quiet --python $(BIN)/python

$(VENV)/has-core: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable .
	touch $@

$(VENV)/has-test: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable ".[test]"
	touch $@

$(VENV)/has-peers: pyproject.toml benchmarks/requirements.txt | $(BIN)/uv
	$(INSTALL) --editable ".[all]" --requirement benchmarks/requirements.txt
	touch $@
