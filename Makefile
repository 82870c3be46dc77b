PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# LNT needs old versions of common packages, so the tests' server has an environment of its own.
LNT_VENV := .venv-lnt
PYTEST := $(BIN)/pytest --numprocesses=2 --dist=worksteal
PIP_FLAGS := --quiet --no-compile
# The tests start hundreds of interpreters, so what the first one compiles is kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow lint install runtime gpu-bundle

demo: install
	$(BIN)/dispatch-profiler generate --suite=smoke
	$(BIN)/dispatch-profiler compile
	$(BIN)/dispatch-profiler profile --output=results.csv --export=tuned.json

test: lint
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.dev-tools $(LNT_VENV)/.installed
	$(PYTEST) -m slow

lint: $(VENV)/.dev-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

runtime: | $(BIN)/pip
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist ./runtime-wheel

gpu-bundle: $(VENV)/.dev-tools
	rm -rf gpu-bundle
	$(BIN)/python benchmarks/gpu_bundle.py gpu-bundle $(BUNDLE_FLAGS)

install: $(VENV)/.installed

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install $(PIP_FLAGS) --constraint constraints.txt --editable .
	touch $@

$(VENV)/.dev-tools: $(VENV)/.installed
	$(BIN)/pip install $(PIP_FLAGS) --constraint constraints.txt --editable '.[dev]'
	touch $@

$(LNT_VENV)/.installed: tests/lnt-requirements.txt
	$(PYTHON) -m venv $(LNT_VENV)
	$(LNT_VENV)/bin/pip install $(PIP_FLAGS) --requirement $<
	touch $@
