PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin
HAS_VERSION := -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != "$(PYTHON_VERSION)")' 2>/dev/null
INSTALLED := .venv/installed-$(PYTHON_VERSION)

.PHONY: install hooks demo test test-gpu gpu-report benchmark

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	@$(BIN)/python $(HAS_VERSION) || $(PYTHON) $(HAS_VERSION) || { echo 'Python $(PYTHON_VERSION) is needed, and $(PYTHON) is missing or another version: run `uv python install $(PYTHON_VERSION)` or get it from https://www.python.org/downloads/, or pass PYTHON=PATH.' >&2; exit 1; }
	$(BIN)/python $(HAS_VERSION) || $(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev,export,timm]'
	touch $@

hooks: install
	$(BIN)/pre-commit install

demo: install
	$(BIN)/dsanet demo

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses 2 --dist worksteal

test-gpu: install
	$(BIN)/pytest -m gpu

gpu-report: install
	$(BIN)/python -m benchmarks.gpu_report

benchmark: install
	$(BIN)/python -m benchmarks
