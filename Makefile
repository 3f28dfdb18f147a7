PYTHON ?= python3
VENV ?= .venv
PROMPT ?= Once upon a time
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --ignore tests/slow

.PHONY: run test test-slow lint

run: $(VENV)/.has-simdrt
	$(BIN)/simdrt generate -i "$$PROMPT" $(ARGS)

test: $(VENV)/.has-test
	$(PYTEST) -m "not other_target" $(ARGS)

test-slow: $(VENV)/.has-test $(VENV)/.has-reference
	$(PYTEST) -m other_target $(ARGS)
	$(BIN)/pytest tests/slow $(ARGS)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

export PROMPT

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "simdrt needs Python 3.11 or later: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-simdrt: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	@touch $@
