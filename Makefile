# Each target sets up .venv first. Choose another with: make test PYTHON=python3.12 VENV=.venv-3.12
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# pip compiles nothing here, so without Python's own cache each process would spend seconds on it.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow lint wheel-check reference

demo: $(VENV)/.installed
	$(BIN)/labeldp train --data digits --method alibi --epsilon 4 \
		--out runs/demo-$$(date +%Y%m%d-%H%M%S)

test: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m 'not slow' $(ARGS)

test-slow: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel-check: $(VENV)/.installed-dev
	bash .ci/wheel-check $(BIN)/python

reference: $(VENV)/.installed
	$(BIN)/python docs/build_api.py

$(BIN)/python:
	$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Python 3.11 or later is needed; name it with PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[dev]'
	touch $@ $(VENV)/.installed
