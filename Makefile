VENV ?= .venv
PROMPT ?= Once upon a time
ifeq ($(OS),Windows_NT)
PYTHON ?= python
BIN := $(VENV)/Scripts
else
PYTHON ?= python3
BIN := $(VENV)/bin
endif
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --ignore tests/slow
# These hold a model of 3 billion weights, so nothing runs beside them.
LARGE := tests/slow/test_forms.py tests/slow/test_real_weights.py

.PHONY: run test test-slow lint

run: $(VENV)/.has-simdrt
	$(BIN)/simdrt generate -i "$$PROMPT" $(ARGS)

test: $(VENV)/.has-test
	$(PYTEST) -m "not other_target" $(ARGS)

test-slow: $(VENV)/.has-test $(VENV)/.has-reference
	$(PYTEST) -m other_target $(ARGS)
	$(BIN)/pytest --numprocesses 2 --dist loadfile tests/slow $(LARGE:%=--ignore %) $(ARGS)
	$(BIN)/pytest $(LARGE) $(ARGS)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

export PROMPT

$(VENV)/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "simdrt needs Python 3.11 or later: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-simdrt: pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/.has-%: pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/pip install --quiet --editable ".[$*]"
	@touch $@
